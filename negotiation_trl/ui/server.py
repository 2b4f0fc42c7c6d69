"""Renders the pages, and serves one with its JSON routes to a browser. No file is ever served."""

import asyncio
import base64
import hashlib
import ipaddress
import json
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from urllib.parse import urlsplit

import uvicorn
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ..errors import InputError, check_number
from ..storage.formats import Record
from ..storage.reading import parse_json
from ..terminal import say_once

# By method and path, a function from the request's JSON to the answer: HTML at /, and JSON elsewhere.
Routes = Mapping[tuple[str, str], Callable[[Record], str]]
MOST_BYTES, MOST_SECONDS = 100_000, 30  # of a request's body
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}
_ASSETS = Path(__file__).parent / "assets"


def render(template: str, scripts: Sequence[str], **values: object) -> str:
    """A page that needs nothing from outside, and in which no other script than these can run."""
    hashes = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    templates = Environment(loader=FileSystemLoader(_ASSETS), autoescape=True, undefined=StrictUndefined)
    return templates.get_template(template).render(scripts=scripts, hashes=hashes, **values)


def script(*names: str) -> str:
    """The scripts of these names as one."""
    return "".join((_ASSETS / f"{name}.js").read_text(encoding="utf-8") for name in names)


def chart_library() -> str:
    return (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def embedded(value: object) -> str:
    """JSON that is safe inside a script element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """The socket and its URL. With port 0, the system picks one."""
    check_number("--port", port, 0, 65535)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port or --host."
        ) from None
    address, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(address).is_loopback:
        say_once(f"Anyone who can reach {address} can use this server: it has no login.")
    return listener, f"http://{f'[{address}]' if ':' in address else address}:{port}"


def serve(routes: Routes, listener: socket.socket) -> None:
    """Until it is interrupted."""
    with suppress(KeyboardInterrupt):
        server_of(routes).run([listener])


def server_of(routes: Routes) -> uvicorn.Server:
    async def answer(request: Request) -> Response:
        path = request.scope["path"]
        if not _is_from_its_own_page(request):
            return _refusal(403, "Open this server by its address, or as localhost.")
        if not (route := routes.get((request.method, path))):
            return _refusal(404, "There is no such page.")
        try:
            content = await run_in_threadpool(route, await _body(request))
        except InputError as error:
            return _refusal(400, str(error))
        return Response(content, headers=_HEADERS, media_type="text/html" if path == "/" else "application/json")

    app = Starlette(routes=[Route("/{path:path}", answer, methods=["GET", "POST"])])
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", lifespan="off", proxy_headers=False))


def _is_from_its_own_page(request: Request) -> bool:
    """Another site may post to a local port, or point a name of its own at it."""
    host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
    if origin is not None and origin.partition("://")[2] != host:
        return False
    try:
        name = urlsplit(f"//{host}").hostname or ""
        if name != "localhost" and ipaddress.ip_address(request.scope["server"][0]).is_loopback:
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


async def _body(request: Request) -> Record:
    body = b""
    try:
        async with asyncio.timeout(MOST_SECONDS):
            async for chunk in request.stream():
                if len(body := body + chunk) > MOST_BYTES:
                    raise InputError("That is too long. Say it in fewer words.")
    except (TimeoutError, ClientDisconnect):
        raise InputError("The request did not arrive whole. Send it again.") from None
    if not isinstance(parsed := parse_json(body.decode(errors="replace") or "{}"), dict):
        raise InputError("Send a JSON object.")
    return parsed


def _refusal(status: int, reason: str) -> Response:
    return Response(json.dumps({"error": reason}), status, _HEADERS, "application/json")

"""Serves a page and its JSON routes to a browser, and no file."""

import base64
import hashlib
import ipaddress
import json
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..errors import InputError, check_number
from ..storage.reading import parse_json
from ..terminal import say_once

# By method and path, a function from the request's JSON to the answer: HTML at /, and JSON elsewhere.
Routes = Mapping[tuple[str, str], Callable[[Any], str]]
MOST_BYTES = 100_000  # of a request


def serve(routes: Routes, listener: socket.socket) -> None:
    """Until it is interrupted."""
    server = ThreadingHTTPServer(("", 0), type("Handler", (_Handler,), {"routes": routes}), bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    with server, suppress(KeyboardInterrupt):
        server.serve_forever()


class _Handler(BaseHTTPRequestHandler):
    routes: Routes
    timeout = 30

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if not self._is_from_its_own_page():
            self._send(403, {"error": "Open this server by its address, or as localhost."})
        elif route := self.routes.get((self.command, path)):
            try:
                self._send(200, route(self._body()), "text/html" if path == "/" else "application/json")
            except InputError as error:
                self._send(400, {"error": str(error)})
        else:
            self._send(404, {"error": "There is no such page."})

    do_POST = do_GET

    def _is_from_its_own_page(self) -> bool:
        """Another site may post to a local port, or point a name of its own at it."""
        host, origin = self.headers.get("Host", ""), self.headers.get("Origin")
        if origin is not None and origin.partition("://")[2] != host:
            return False
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name != "localhost" and ipaddress.ip_address(self.connection.getsockname()[0]).is_loopback:
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True

    def _body(self) -> Any:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or int(length[:20]) > MOST_BYTES:
            raise InputError("That is too long. Say it in fewer words.")
        return parse_json(self.rfile.read(int(length)).decode(errors="replace") or "{}")

    def _send(self, status: int, body: object, kind: str = "application/json") -> None:
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        headers = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(content))}
        headers |= {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}
        with suppress(ConnectionError):  # the tab was closed
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *args: Any) -> None:
        """A page that polls would flood the terminal."""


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


_ASSETS = Path(__file__).parent / "assets"


def script(*names: str) -> str:
    """The scripts of these names as one."""
    return "".join((_ASSETS / f"{name}.js").read_text(encoding="utf-8") for name in names)


def chart_library() -> str:
    return (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def embedded(value: object) -> str:
    """JSON that is safe inside a script element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def render(template: str, scripts: Sequence[str], **values: object) -> str:
    hashes = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    templates = Environment(loader=FileSystemLoader(_ASSETS), autoescape=True, undefined=StrictUndefined)
    return templates.get_template(template).render(scripts=scripts, hashes=hashes, **values)

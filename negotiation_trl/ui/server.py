"""Serves a page and its JSON routes to a browser, and no file."""

import ipaddress
import json
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

from ..errors import InputError
from ..storage.reading import parse_json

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

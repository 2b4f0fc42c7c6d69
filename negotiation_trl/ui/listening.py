"""Opens the port of a command that serves."""

import ipaddress
import socket

from ..errors import InputError, check_number
from ..terminal import say_once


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

"""An OpenEnv server as an environment, through the `openenv` package's own client."""

from collections.abc import Callable
from typing import Any

from ..errors import require
from ..protocols import Unavailable
from ..storage.formats import Record
from .service import INVALID_RESET, Answer, Full, Rejected, Service, Unreachable


class OpenEnvClient(Service):
    """An OpenEnv server, to pass to the trainer as `environment`. Each episode is one WebSocket session.

    Example:
    ```python
    from negotiation_trl import OpenEnvClient

    environment = OpenEnvClient("http://127.0.0.1:8000", max_sessions=16)
    ```
    """

    __doc__ = f"{__doc__}\n{Service.__doc__}"

    def _connect(self) -> "_Connection":
        require("openenv", "OpenEnvClient", "openenv")
        return _Connection(self._url, self._headers, self._timeout)


async def _stay_disconnected() -> None:
    """OpenEnv would reconnect, and send the step to a new session that has never been reset."""


class _Connection:
    def __init__(self, url: str, headers: dict[str, str], timeout: float) -> None:
        from openenv.core import GenericEnvClient

        # No pings: a server that is busy with a long step may not answer them, and `timeout` covers a dead one.
        client = GenericEnvClient(url, timeout, timeout, websocket_ping_interval_s=None, headers=headers or None)
        client._ensure_connected = _stay_disconnected
        self._client = client.sync()

    def reset(self, task: Record) -> Answer:
        try:
            self._client.connect()
        except ConnectionError as error:
            raise Unreachable(error.__cause__ or error) from None
        return _ask(lambda: self._client.reset(**task))

    def step(self, action: Record) -> Answer:
        return _ask(lambda: self._client.step(action))

    def close(self, finished: bool) -> None:
        self._client.close()


def _ask(request: Callable[[], Any]) -> Answer:
    from websockets.exceptions import WebSocketException

    try:
        result = request()
    except RuntimeError as error:  # the server's own, with its code at the end
        if str(error).endswith("(code: CAPACITY_REACHED)"):
            raise Full(error) from None
        invalid = str(error).endswith("(code: VALIDATION_ERROR)") or str(error).startswith(
            f"Server error: {INVALID_RESET}"
        )
        raise (Rejected if invalid else Unavailable)(error) from None
    except (OSError, WebSocketException, ValueError) as error:
        raise Unavailable(type(error).__name__) from None
    except AttributeError:  # OpenEnv's client calls `get` on whatever came
        raise Unavailable("an answer, or its `data`, was no JSON object") from None
    return Answer(result.observation, result.reward, result.done)

"""The two kinds of server that can be an environment: a plain HTTP service, and an OpenEnv server."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any
from uuid import uuid4

import httpx2

from ..errors import InputError, located, require
from ..players.endpoint import tls_context
from ..protocols import Unavailable
from ..storage.formats import Record
from .hosted import refuse
from .service import INVALID_RESET, Answer, Full, Rejected, Service, Unreachable

MOST_BYTES = 100_000_000  # of an answer
ERROR_BYTES = 65_536
_NOUN = r"(?:session|episode)"
_GONE = r"(?:unknown|invalid|expired|missing|lost|stale|closed|ended|finished|evicted|unrecogni[sz]ed)"
_LOST = re.compile(
    rf"\b(?:{_GONE}|bad|no|no such|no active|not a valid|(?:not|cannot|can t|unable to) find)(?: the| an?)? {_NOUN}\b"
    rf"|\b{_NOUN}(?: ?id)?(?: 0)?(?: is| was| has| been| already)* "
    rf"(?:{_GONE}|gone|over|timed out|no longer|(?:does )?not (?:found|exists?|known|valid|active|recogni[sz]ed))\b"
    r"|\breset first\b|\b(?:call|must|needs?) reset\b"
)


class HttpClient(Service):
    """An HTTP service with `/reset` and `/step`, to pass to the trainer as `environment`.

    Each request is a JSON POST that carries a `session_id`.

    Example:
    ```python
    from negotiation_trl import HttpClient

    environment = HttpClient("http://127.0.0.1:8000", to_action=lambda reply: {"text": reply})
    ```
    """

    __doc__ = f"{__doc__}\n{Service.__doc__}"

    @cached_property
    def _client(self) -> httpx2.Client:
        """A socket for each request, so that none can have died in between. No cookie passes between sessions."""
        own = {name.lower(): str(value) for name, value in self._headers.items()}
        return httpx2.Client(
            headers={"content-type": "application/json"} | own,
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
            timeout=self._timeout,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            verify=tls_context(),
        )

    def _connect(self) -> "_HttpConnection":
        return _HttpConnection(self._url, self._client)


class _HttpConnection:
    def __init__(self, url: str, client: httpx2.Client) -> None:
        self._url, self._client = url, client
        self._session: object = uuid4().hex

    def reset(self, task: Record) -> Answer:
        body = self._post("reset", task)
        if (session := body.get("session_id")) is not None:
            if type(session) not in (str, int) or session == "":
                with located(f"An answer of {self._url}"):
                    refuse("session_id", session, "some text or a whole number")
            self._session = session
        return self._answer(body)

    def step(self, action: Record) -> Answer:
        try:
            return self._answer(self._post("step", {"action": action}))
        except Rejected as error:
            if _says_session_is_lost(str(error), self._session, action):
                raise Unavailable("it has lost the session") from None
            raise

    def close(self, finished: bool) -> None:
        if not finished:  # a service need not have this route
            with suppress(Full, Unreachable, Rejected, Unavailable, InputError):
                self._post("close", {})

    def _post(self, route: str, body: Record) -> Record:
        data = json.dumps(body | {"session_id": self._session}).encode()
        try:
            with self._client.stream("POST", f"{self._url}/{route}", content=data) as response:
                if not response.is_success:  # a redirect too, which would show the headers to another host
                    raise self._failure(response)
                content = _start_of(response, MOST_BYTES)  # a longer one is cut, and so no JSON
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise Unreachable(error) from None
        except httpx2.RequestError as error:
            raise Unavailable(f"{type(error).__name__} at /{route}") from None
        try:
            answer = json.loads(content)
        except (ValueError, RecursionError):
            raise Unavailable(f"/{route} gave no JSON") from None
        if not isinstance(answer, dict):
            raise Unavailable(f"/{route} gave no JSON object")
        if "observation" not in answer:
            raise Unavailable(f"/{route} gave no `observation`")
        return answer

    def _failure(self, response: httpx2.Response) -> Exception:
        if (status := response.status_code) in (401, 403):
            return InputError(f"{self._url} refused access (HTTP {status}). Check `headers`.")
        if status in (400, 413, 422):
            return Rejected(_start_of(response, ERROR_BYTES).decode(errors="replace"))
        return (Full if status in (429, 503) else Unavailable)(f"HTTP {status}")

    def _answer(self, body: Record) -> Answer:
        if isinstance(body.get("reward"), bool):  # OpenEnv's schema allows that, and this one does not
            with located(f"An answer of {self._url}"):
                refuse("reward", body["reward"], "a number")
        return Answer(body["observation"], body.get("reward"), body.get("done"))


def _start_of(response: httpx2.Response, size: int) -> bytes:
    return next(response.iter_bytes(size), b"")


def _says_session_is_lost(body: str, session: object, action: Record) -> bool:
    """Servers quote the action, so a word that the model wrote itself proves nothing: it would spare it the penalty."""
    parsed: Any = body
    with suppress(ValueError, RecursionError):
        parsed = json.loads(body)
    written = json.dumps(action, ensure_ascii=False).lower()
    for text in _texts(parsed):
        # Colons and full stops stay, so that "session 7: invalid action" is not read as one phrase.
        words = re.findall(r"[a-z\d]+|[:.,;]", _spaced(text.replace(str(session), " 0 ")).lower())
        for found in _LOST.finditer(" ".join(words)):
            if not any(noun in written for noun in re.findall(f"{_NOUN}|reset", found[0])):
                return True
    return False


def _spaced(text: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", " ", text)  # SessionNotFound


def _texts(value: Any, depth: int = 4) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict) and value.get("loc") == ["body", "session_id"]:  # as FastAPI names a field
        yield "invalid session"
    elif isinstance(value, dict | list) and depth:
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each, depth - 1)


class OpenEnvClient(Service):
    """An OpenEnv server, to pass to the trainer as `environment`. Each episode is one WebSocket session.

    Example:
    ```python
    from negotiation_trl import OpenEnvClient

    environment = OpenEnvClient("http://127.0.0.1:8000", max_sessions=16)
    ```
    """

    __doc__ = f"{__doc__}\n{Service.__doc__}"

    def _connect(self) -> "_OpenEnvConnection":
        require("openenv", "OpenEnvClient", "openenv")
        return _OpenEnvConnection(self._url, self._headers, self._timeout)


async def _stay_disconnected() -> None:
    """OpenEnv would reconnect, and send the step to a new session that has never been reset."""


class _OpenEnvConnection:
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

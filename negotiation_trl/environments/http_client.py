"""A plain HTTP service with `/reset` and `/step` as an environment."""

import json
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import HTTPRedirectHandler, Request, build_opener
from uuid import uuid4

from ..errors import InputError, located
from ..protocols import Unavailable
from ..storage.formats import Record
from .fields import refuse
from .lost_sessions import says_session_is_lost
from .service import Answer, Full, Rejected, Service, Unreachable

MOST_BYTES = 100_000_000  # of an answer
ERROR_BYTES = 65_536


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

    def _connect(self) -> "_Connection":
        return _Connection(self._url, self._headers, self._timeout)


class _NoRedirects(HTTPRedirectHandler):
    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        """Following one would turn a POST into a GET, and show the headers to another host."""


class _Connection:
    """A socket for each request, so that none can have died in between."""

    def __init__(self, url: str, headers: dict[str, str], timeout: float) -> None:
        self._url, self._timeout = url, timeout
        self._headers = {"Content-Type": "application/json", **headers}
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
            if says_session_is_lost(str(error), self._session, action):
                raise Unavailable("it has lost the session") from None
            raise

    def close(self, finished: bool) -> None:
        if not finished:  # a service need not have this route
            with suppress(Full, Unreachable, Rejected, Unavailable, InputError):
                self._post("close", {})

    def _post(self, route: str, body: Record) -> Record:
        data = json.dumps(body | {"session_id": self._session}).encode()
        request = Request(f"{self._url}/{route}", data, self._headers)
        try:
            with build_opener(_NoRedirects).open(request, timeout=self._timeout) as response:
                answer = json.loads(response.read(MOST_BYTES))  # a longer one is cut, and so no JSON
        except HTTPError as error:
            with error:
                raise self._failure(error) from None
        except URLError as error:
            raise Unreachable(error.reason) from None
        except (ValueError, RecursionError):
            raise Unavailable(f"/{route} gave no JSON") from None
        except (OSError, HTTPException) as error:
            raise Unavailable(f"{type(error).__name__} at /{route}") from None
        if not isinstance(answer, dict):
            raise Unavailable(f"/{route} gave no JSON object")
        if "observation" not in answer:
            raise Unavailable(f"/{route} gave no `observation`")
        return answer

    def _failure(self, error: HTTPError) -> Exception:
        if error.code in (401, 403):
            return InputError(f"{self._url} refused access (HTTP {error.code}). Check `headers`.")
        if error.code in (400, 413, 422):
            with suppress(OSError, HTTPException):
                return Rejected(error.read(ERROR_BYTES).decode(errors="replace"))
        return (Full if error.code in (429, 503) else Unavailable)(f"HTTP {error.code}")

    def _answer(self, body: Record) -> Answer:
        if isinstance(body.get("reward"), bool):  # OpenEnv's schema allows that, and this one does not
            with located(f"An answer of {self._url}"):
                refuse("reward", body["reward"], "a number")
        return Answer(body["observation"], body.get("reward"), body.get("done"))

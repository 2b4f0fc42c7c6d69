"""A plain HTTP service with `/reset` and `/step` as an environment."""

import json
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import HTTPRedirectHandler, Request, build_opener
from uuid import uuid4

from ..errors import InputError
from ..protocols import Unavailable
from .service import Answer, Full, Rejected, Service, Unreachable

MOST_BYTES = 100_000_000  # of an answer


class HttpClient(Service):
    """Pass it to the trainer as `environment`. Each request carries a `session_id`."""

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

    def reset(self, task: dict[str, Any]) -> Answer:
        body = self._post("reset", task)
        self._session = body.get("session_id", self._session)
        return _answer(body)

    def step(self, action: dict[str, Any]) -> Answer:
        return _answer(self._post("step", {"action": action}))

    def close(self, finished: bool) -> None:
        if not finished:  # a service need not have this route
            with suppress(Full, Unreachable, Rejected, Unavailable, InputError):
                self._post("close", {})

    def _post(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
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
        except (OSError, HTTPException, ValueError, RecursionError) as error:
            raise Unavailable(f"{type(error).__name__} at /{route}") from None
        if not isinstance(answer, dict) or "observation" not in answer:
            raise Unavailable(f"/{route} gave no `observation`")
        return answer

    def _failure(self, error: HTTPError) -> Exception:
        if error.code in (401, 403):
            return InputError(f"{self._url} refused access (HTTP {error.code}). Check `headers`.")
        if error.code in (400, 413, 422):
            with suppress(OSError, HTTPException):
                return Rejected(error.read(300).decode(errors="replace"))
        return (Full if error.code in (429, 503) else Unavailable)(f"HTTP {error.code}")


def _answer(body: dict[str, Any]) -> Answer:
    return Answer(body["observation"], body.get("reward"), bool(body.get("done")))

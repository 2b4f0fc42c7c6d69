"""The HTTP side of an OpenAI-compatible server: its key, its models, one request, and what its errors mean."""

import json
import math
import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, Literal
from urllib.parse import urlsplit

import httpx2

from ..errors import InputError
from ..protocols import Reply
from ..storage.formats import Record
from ..terminal import printable
from .outages import Fault
from .spec import PlayerSpec
from .usage import Usage, count_in

TIMEOUT_SECONDS = 300.0
OPENAI_KEY = "OPENAI_API_KEY"
# By how `finish_reason` begins, since Gemini goes on, as in "content_filter: RECITATION".
_FILTERED = ("content_filter", "refusal", "safety", "recitation", "blocklist", "prohibited_content", "spii")
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")
_TRUNCATED = ("length", "max_tokens", "model_length", "model_context_window_exceeded")
Kind = Literal["moderation", "key", "credit", "busy", "cut_off", "too_long", "not_found", "refused", "passing"]
_ECHOES = ("input", "flagged_input", "body")  # keys under which a server quotes the request
_MODERATION = re.compile(r"moderat|flagged|content[ _](policy|filter|management)|guardrail", re.I)
_BAD_KEY = re.compile(r"API_KEY_INVALID|(pass a valid|incorrect|invalid) API key", re.I)  # Gemini answers 400
_NO_CREDIT = re.compile(  # OpenAI's is a 429, which no wait mends. Anthropic answers 400, also at a limit on spending
    r"insufficient_quota|your credit balance is too low|specified (\w+ )?API usage limits|enforced_spend_limit",
    re.I,
)
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|maximum model length|max_model_len|prompt is too long|input token count", re.I
)
tls_context = cache(httpx2.create_ssl_context)  # reading the certificates takes most of the time of making a client


@dataclass
class HostError(Exception):
    """Hosts differ in the status, the wrapping and the words."""

    status: int
    body: Any  # JSON, or else text
    retry_after: float = 0.0

    @classmethod
    def inside(cls, answer: Any) -> "HostError | None":
        """OpenRouter has sent its 200 by the time that a provider fails. Gemini wraps an error in a list."""
        answer = answer[0] if isinstance(answer, list) and answer else answer
        if not isinstance(answer, dict):
            return None
        choices = answer["choices"] if isinstance(answer.get("choices"), list) else []
        error = answer.get("error") or next((each.get("error") for each in choices if isinstance(each, dict)), None)
        if not error:
            return None
        code = str(error.get("code")) if isinstance(error, dict) else ""
        return cls(int(code) if re.fullmatch(r"[45]\d\d", code) else 200, error)

    def __str__(self) -> str:
        return f"HTTP {self.status}: {self.words}"

    @property
    def words(self) -> str:
        return " ".join(_texts(self.body))

    @property
    def kind(self) -> Kind:
        status, words = self.status, self.words
        if status == 402 or _NO_CREDIT.search(words):
            return "credit"
        if status == 429:
            return "busy"
        if status in (408, 409) or status >= 500:
            return "passing"
        if status != 401 and (_MODERATION.search(words) or '"flagged_input":' in json.dumps(self.body)):
            return "moderation"
        if status in (401, 403) or _BAD_KEY.search(words):
            return "key"
        if "model output limit was reached" in words:  # OpenAI's, when reasoning has taken every token
            return "cut_off"
        if _TOO_LONG.search(words):
            return "too_long"
        return "passing" if status == 200 else "not_found" if status == 404 else "refused"

    def blames(self, fields: Collection[str]) -> str | None:
        """The first of these that it names."""
        return next((word for word in re.findall(r"\w+", self.words) if word in fields), None)


def _texts(value: Any, depth: int = 6) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list) and depth:
        parts = value if isinstance(value, list) else [each for key, each in value.items() if key not in _ECHOES]
        for each in parts:
            yield from _texts(each, depth - 1)


@dataclass(frozen=True)
class Completion:
    reply: Reply
    reasoned: bool  # whether thinking took some of its tokens


class Endpoint:
    """A request is sent once. It raises a `HostError` if the server objects, and a `Fault` if no answer is read."""

    def __init__(self, spec: PlayerSpec) -> None:
        url = str(spec.name).partition("#")[0]
        self.url = url if urlsplit(url).path.strip("/") else f"{url.rstrip('/')}/v1"
        is_openai = bool(re.match(r"https://([\w-]+\.)?api\.openai\.com(:443)?/", self.url, re.I))
        self._key_name = spec.api_key_env or (OPENAI_KEY if is_openai else None)
        self._key = os.environ.get(self._key_name, "").strip() if self._key_name else ""
        if spec.api_key_env and not self._key:
            raise InputError("the environment variable that `api_key_env` names is not set. Export the key in it.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{self._key_name} holds characters that no key has. Export it again.")
        account = _openai_account() if is_openai or self._key_name == OPENAI_KEY else {}
        key = {"authorization": f"Bearer {self._key}"} if self._key else {}
        # Not OpenAI's own client, which tells any host what the environment holds of that account.
        self._client = httpx2.Client(
            base_url=self.url,
            headers={"authorization": "Bearer none"} | account | key,  # some servers want one, and take any
            timeout=spec.timeout or TIMEOUT_SECONDS,
            limits=httpx2.Limits(max_connections=None),
            verify=tls_context(),
            follow_redirects=not account,  # to another host, only `authorization` would be dropped
        )
        self.usage = Usage(self.url, spec.max_requests, spec.max_total_tokens)

    def models(self) -> list[str]:
        listing = self._request("GET", "models", timeout=20)
        try:
            return [str(model["id"]) for model in _parsed(listing)["data"]]
        except (Fault, LookupError, TypeError):
            return []  # not every server has a list

    def complete(self, body: Record) -> Completion:
        with self.usage.request():
            answer = _parsed(self._request("POST", "chat/completions", json=body))
            usage, failure = answer.get("usage") if isinstance(answer, dict) else None, HostError.inside(answer)
            try:
                if failure:
                    raise failure
                completion = self._read(answer)
            except (HostError, Fault):
                self.usage.add_tokens(usage, is_reply=False)
                raise
            self.usage.add_tokens(usage, is_reply=True)
        return completion

    def _read(self, answer: Any) -> Completion:
        """Only `content` is speech, and never a reasoning field or a reasoning part."""
        try:
            choice = answer["choices"][0]
            if (ending := str(choice.get("finish_reason")).lower()).startswith(_FILTERED):
                raise HostError(200, f"flagged, with finish_reason {ending}")
            message = choice["message"]
            content = message.get("content") or ""
            if not isinstance(content, str):
                content = "".join(part["text"] for part in content if part["type"] == "text")
        except (AttributeError, LookupError, TypeError):
            raise Fault("an answer that is no chat completion") from None
        if ending.startswith(_BROKEN_OFF):
            raise Fault(self.quote(f"finish_reason {ending}"))
        written = count_in(answer, "usage", "completion_tokens")
        counted = (count_in(answer, "usage", "prompt_tokens") or 0) + (written or 0)
        signs = [
            count_in(answer, "usage", "completion_tokens_details", "reasoning_tokens"),
            message.get("reasoning_content") or message.get("reasoning"),
            (count_in(answer, "usage", "total_tokens") or 0) > counted > 0,
            "<think>" in content or not content.strip(),
        ]
        return Completion(Reply(self._redact(content), ending in _TRUNCATED, written), any(signs))

    def _request(self, method: str, path: str, **options: Any) -> str:
        try:
            response = self._client.request(method, path, **options)
        except httpx2.RequestError as error:
            reason = self.quote(str(error) or type(error).__name__)
            unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            raise (Fault(reason, strikes=None) if unsent else Fault(reason)) from None
        if response.is_success:
            return response.text
        body = response.text
        with suppress(Fault):
            body = _parsed(body)
        said = body.get("error", body) if isinstance(body, dict) else body
        raise HostError(response.status_code, said, _seconds(response.headers.get("Retry-After", "")))

    def key_refused(self, status: int) -> InputError:
        """Without the server's words, which often quote a part of the key."""
        if not self._key_name:
            return InputError(
                f"{self.url} refused the key (HTTP {status}), which was a placeholder: {OPENAI_KEY} goes to OpenAI "
                "alone. Name the variable that holds this host's key in `api_key_env`, as in "
                f'{{"name": "{self.url}#MODEL", "api_key_env": "MY_KEY"}}.'
            )
        return InputError(
            f"{self.url} refused the key (HTTP {status}). Export a valid one in {self._key_name}, "
            "or name another variable with `api_key_env`."
        )

    def quote(self, said: object) -> str:
        return printable(self._redact(str(said))[:300])

    def _redact(self, text: str) -> str:
        # A placeholder such as "EMPTY" or "1" is no secret, and replacing it could change a price.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


def _openai_account() -> dict[str, str]:
    """The headers that OpenAI's client takes from the environment, beside the key."""
    pairs = [
        ("openai-organization", os.getenv("OPENAI_ORG_ID", "")),
        ("openai-project", os.getenv("OPENAI_PROJECT_ID", "")),
    ]
    pairs += [line.partition(":")[::2] for line in os.getenv("OPENAI_CUSTOM_HEADERS", "").splitlines()]
    headers = {name.strip().lower(): value.strip() for name, value in pairs if value.strip()}
    if not all(text.isascii() and text.isprintable() for pair in headers.items() for text in pair):
        raise InputError(
            "OPENAI_ORG_ID, OPENAI_PROJECT_ID or OPENAI_CUSTOM_HEADERS is not plain ASCII. Export it again."
        )
    return headers


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Fault("an answer that is no JSON") from None


def _seconds(retry_after: str) -> float:
    """The header holds seconds or a date."""
    with suppress(ValueError):
        return seconds if math.isfinite(seconds := float(retry_after)) else 0.0
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0.0

"""What an OpenAI-compatible server means by an error. Hosts differ in the status, the wrapping and the words."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal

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


@dataclass
class HostError(Exception):
    status: int
    body: Any  # JSON, or else text
    retry_after: float = 0.0

    @classmethod
    def inside(cls, answer: Any) -> "HostError | None":
        """OpenRouter has sent its 200 by the time that a provider fails. Gemini wraps an error in a list."""
        answer = answer[0] if isinstance(answer, list) and answer else answer
        if not isinstance(answer, dict):
            return None
        choices = answer.get("choices")
        error = answer.get("error") or (cls._first_error(choices) if isinstance(choices, list) else None)
        if not error:
            return None
        code = str(error.get("code")) if isinstance(error, dict) else ""
        return cls(int(code) if re.fullmatch(r"[45]\d\d", code) else 200, error)

    @staticmethod
    def _first_error(choices: list[Any]) -> Any:
        return next((each.get("error") for each in choices if isinstance(each, dict)), None)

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

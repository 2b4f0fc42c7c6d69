"""Tells a lost session from an invalid action, where a server answers both with the same status."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..storage.formats import Record

_NOUN = r"(?:session|episode)"
_GONE = r"(?:unknown|invalid|expired|missing|lost|stale|closed|ended|finished|evicted|unrecogni[sz]ed)"
_LOST = re.compile(
    rf"\b(?:{_GONE}|bad|no|no such|no active|not a valid|(?:not|cannot|can t|unable to) find)(?: the| an?)? {_NOUN}\b"
    rf"|\b{_NOUN}(?: ?id)?(?: 0)?(?: is| was| has| been| already)* "
    rf"(?:{_GONE}|gone|over|timed out|no longer|(?:does )?not (?:found|exists?|known|valid|active|recogni[sz]ed))\b"
    r"|\breset first\b|\b(?:call|must|needs?) reset\b"
)


def says_session_is_lost(body: str, session: object, action: Record) -> bool:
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

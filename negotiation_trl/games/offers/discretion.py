"""Keeps a model's talk from giving away its thought, in any game."""

import re

from ..markers import MARKER
from ..replies import reply_parts
from ..thinking import without_tags
from .audit import HEADER

PHRASE = 5  # words in a row that count as quoting the thought
_MUSING = re.compile(r"<[/|]?[a-z]|\b(thoughts?|thinking|reasoning|analysis)\W{0,4}[:：)\]]", re.I)  # noqa: RUF001


def is_only_talk(talk: str, written: str) -> bool:
    """Whether it is free of markup, and of the thought in the reply that was `written`."""
    return not (HEADER.search(talk) or MARKER.search(talk) or _MUSING.search(talk) or _quotes_thought(talk, written))


def _quotes_thought(talk: str, written: str) -> bool:
    thought = "".join(
        char if part == "thought" else "\n" for char, part in zip(written, reply_parts(written), strict=True)
    )
    said = f" {' '.join(_words(talk))} "
    lines = [words for line in thought.splitlines() if len(words := _words(without_tags(line))) > 1]
    return any(
        f" {' '.join(words[at : at + PHRASE])} " in said
        for words in lines
        for at in range(max(len(words) - PHRASE, 0) + 1)
    )


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())

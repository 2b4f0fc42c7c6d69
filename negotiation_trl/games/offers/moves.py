"""The moves of a game of offers, and what it takes to find one on a reply's action line."""

import re
from dataclasses import dataclass
from enum import Enum
from typing import Generic, Protocol, TypeVar

from ..headers import NARROW


class Move(Enum):
    BUY = "BUY"
    SELL = "SELL"
    PROPOSE = "PROPOSE"
    DEAL = "DEAL"
    REJECT = "REJECT"
    QUIT = "QUIT"


class Action(Protocol):
    """A move with its terms. As a string it is the canonical action."""

    @property
    def move(self) -> Move: ...


A = TypeVar("A", bound=Action, covariant=True)


@dataclass(frozen=True)
class Statement(Generic[A]):
    """The public part of a reply. As a string it is the canonical message."""

    talk: str
    action: A

    def __str__(self) -> str:
        return f"Talk: {self.talk}\nAction: {self.action}" if self.talk else f"Action: {self.action}"


MOST_ACTION_CHARS = 25_000  # with room for the longest title and codename

_FLAGS = re.IGNORECASE | re.ASCII
_END_OF_TURN = re.compile(r"(?:<\|\w{1,20}\|>|</s>|<end_of_turn>)$")  # which some servers pass on
_PROSE = re.compile(r"[a-z ,.:;!?'\u2019\"()-]*", _FLAGS)
# Words after an action that may take it back.
HEDGE = re.compile(r"\b(or|if|unless|but|instead|actually|wait|maybe|kidding|joking|accept|buy|sell)\b", _FLAGS)


@dataclass(frozen=True)
class Tagged:
    move: Move
    rest: str  # what follows the tag
    in_brackets: bool

    @property
    def is_explained(self) -> bool:
        """Whether the rest is a remark that changes nothing."""
        return self.in_brackets and bool(_PROSE.fullmatch(self.rest)) and not HEDGE.search(self.rest)


def find_tag(line: str, moves: str) -> Tagged | None:
    """The move with which an action line begins. `moves` are the game's own, as in `buy|sell`."""
    if len(line) > MOST_ACTION_CHARS:
        return None
    line = plain(_END_OF_TURN.sub("", line))
    tag = re.match(rf"(?:\d[.)] )?[^\w$]*?({moves})\b(?: ?[\])>]+)?", line, _FLAGS)
    return Tagged(Move(tag[1].upper()), line[tag.end() :], "]" in tag[0]) if tag else None


def plain(text: str) -> str:
    """Without Markdown, full-width forms and emoji."""
    text = re.sub(r"\\(?=[^\w\s]|_)|[\u200b-\u200d\ufeff]", "", text.translate(NARROW))
    return undecorated(re.sub(r"[\U0001f300-\U0001faff\u2705\ufe0f]|(?<!\w)_+|(?<=\])_+", " ", text))


def undecorated(text: str) -> str:
    # Decoration becomes a space, so that `$5*0` does not close up to `$50`. The first reader rests on this too.
    return " ".join(text.replace("*", " ").replace("`", " ").split()).removesuffix(".").strip("_ ")

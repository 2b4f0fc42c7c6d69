"""The moves of a game: an action, how one is found on a reply's action line, and the forms of those that are open."""

import math
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import lru_cache
from itertools import product
from string import Formatter
from typing import Any, Self

from ..errors import InputError
from ..protocols import Pattern
from .grammar import joined, literal, one_of, whole_numbers
from .headers import NARROW

MOST_LISTED = 10_000  # values of a blank that a grammar spells out one by one


class Move(Enum):
    BUY = "BUY"
    SELL = "SELL"
    PROPOSE = "PROPOSE"
    DEAL = "DEAL"
    REJECT = "REJECT"
    QUIT = "QUIT"


@dataclass(frozen=True)
class Action:
    """What a side does in one turn. As a string it is what the other side reads.

    Args:
        move: Its tag, such as `[PROPOSE]` or `[DEAL]`.
        terms: What it offers or accepts, as the game has read it. None for `[REJECT]` and `[QUIT]`.
    """

    move: Move
    terms: Any = None

    def __str__(self) -> str:
        return f"[{self.move.value}] {self.terms}" if self.is_offer else f"[{self.move.value}]"

    @property
    def is_offer(self) -> bool:
        """Whether it puts terms on the table."""
        return self.move not in (Move.DEAL, Move.REJECT, Move.QUIT)

    def accepted(self) -> Self:
        """The action that accepts this offer."""
        return replace(self, move=Move.DEAL)

    @staticmethod
    def parse(text: str, read_terms: Callable[[str], Any]) -> "Action | None":
        """Read `[PROPOSE] terms`, `[DEAL]`, `[REJECT]` or `[QUIT]`, however it is decorated. Else return None.

        Args:
            text: A reply's action line.
            read_terms: Makes terms of what follows the tag, or returns None. The other side hears `str(terms)`
                if that is such a text, and otherwise what was written.
        """
        if not (tag := find_tag(line=text, moves="propose|deal|reject|quit")):
            return None
        if tag.move is not Move.PROPOSE and tag.is_bare:
            return Action(tag.move)
        written = tag.rest.lstrip(" :").strip()
        terms = read_terms(written) if tag.move in (Move.PROPOSE, Move.DEAL) else None
        if terms is None:
            return None
        with suppress(Exception):  # a reader need not be ready for how a tuple or a dict prints
            if str(terms) == written or read_terms(plain(str(terms))) == terms:
                return Action(tag.move, terms)
        return _AsWritten(tag.move, terms, written)


@dataclass(frozen=True)
class _AsWritten(Action):
    written: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"[{self.move.value}] {self.written}" if self.is_offer else super().__str__()


REJECT, QUIT = Action(Move.REJECT), Action(Move.QUIT)


@dataclass(frozen=True)
class Statement:
    """The public part of a reply. As a string it is the canonical message."""

    talk: str
    action: Action

    def __str__(self) -> str:
        return f"Talk: {self.talk}\nAction: {self.action}" if self.talk else f"Action: {self.action}"


class Form:
    """Many actions at once, as a text with blanks.

    Args:
        template: An action with a `{name}` for each blank, such as `"[PROPOSE] rent={rent}, pets={pets}"`.
        blanks: For each name, a `range` of whole numbers or a list of texts or numbers.
    """

    def __init__(self, template: str, /, **blanks: Sequence[Any]) -> None:
        parsed = list(Formatter().parse(template))
        self.template, self._pieces = template, [(text, name) for text, name, _, _ in parsed]
        self.blanks = {name: _values_of(name, values) for name, values in blanks.items()}
        if any(spec or conversion for _, _, spec, conversion in parsed):
            raise InputError(f"The form {template!r} formats a blank. Give that its values as texts instead.")
        if sorted(name for _, name in self._pieces if name is not None) != sorted(blanks):
            raise InputError(f"The form {template!r} is given {sorted(blanks)}. Give it each of its blanks, once.")

    @property
    def count(self) -> int:
        """How many actions it stands for."""
        return math.prod(map(len, self.blanks.values()))

    def filled(self, values: Mapping[str, Any]) -> str:
        """One of its actions.

        Args:
            values: One for each blank.
        """
        return "".join(text + ("" if name is None else str(values[name])) for text, name in self._pieces)

    def _pattern(self) -> Pattern:
        parts: list[Pattern | str] = []
        for text, name in self._pieces:
            parts += [text, *([] if name is None else [_pattern_of(self.blanks[name])])]
        return joined(*parts)


def _values_of(blank: str, given: object) -> Sequence[Any]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f"The blank `{blank}` is {given!r:.80}. Give it a range or a list of values.")
    return given if isinstance(given, Sequence) else sorted(given, key=str) if isinstance(given, set) else list(given)


def pattern_of(forms: Sequence[Form], others: Sequence[object]) -> Pattern:
    """For a grammar. `others` are single actions."""
    return one_of([*(form._pattern() for form in forms), *(literal(str(each)) for each in others)])


def _pattern_of(values: Sequence[Any]) -> Pattern:
    if isinstance(values, range) and values.step == 1 and values.start >= 0:
        return whole_numbers(values.start, values[-1])
    if pattern := getattr(values, "pattern", None):
        return pattern
    if len(values) > MOST_LISTED:
        raise InputError(f"A blank has {len(values):,} values, too many for `legal_moves`. Take larger steps.")
    return one_of([literal(str(each)) for each in values])


def drawn_from(form: Form, rng: random.Random) -> str:
    return form.filled({name: rng.choice(values) for name, values in form.blanks.items()})


def spread_over(form: Form, most: int) -> list[str]:
    """All its actions, or else at most so many, from each blank's first value evenly to its last."""
    if form.count > most and 2 ** len(form.blanks) > most:
        rng = random.Random(0)
        return [drawn_from(form, rng) for _ in range(most)]
    kept: dict[str, list[Any]] = {}
    for name, values in sorted(form.blanks.items(), key=lambda item: len(item[1])):
        room = len(values) if form.count <= most else int(most ** (1 / (len(form.blanks) - len(kept))))
        count = min(len(values), room)
        kept[name] = [values[round(at * (len(values) - 1) / max(count - 1, 1))] for at in range(count)]
        most = most if form.count <= most else most // count
    return [form.filled(dict(zip(kept, values, strict=True))) for values in product(*kept.values())]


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

    @property
    def is_bare(self) -> bool:
        return self.is_explained or not self.rest.strip('_ .,;!"')


@lru_cache(maxsize=4096)  # a script weighs the same offers at each turn
def find_tag(line: str, moves: str) -> Tagged | None:
    """The move with which an action line begins. `moves` are the game's own, as in `buy|sell`."""
    if len(line) > MOST_ACTION_CHARS:
        return None
    line = plain(_END_OF_TURN.sub("", line))
    tag = re.match(rf"(?:\d[.)] )?[^\w$]*?({moves})\b(?: ?[\])>]+)?", line, _FLAGS)
    return Tagged(Move(tag[1].upper()), line[tag.end() :], "]" in tag[0]) if tag else None


@lru_cache(maxsize=1024)
def plain(text: str) -> str:
    """Without Markdown, full-width forms and emoji."""
    text = re.sub(r"\\(?=[^\w\s]|_)|[\u200b-\u200d\ufeff]", "", text.translate(NARROW))
    return undecorated(re.sub(r"[\U0001f300-\U0001faff\u2705\ufe0f]|(?<!\w)_+|(?<=\])_+", " ", text))


def undecorated(text: str) -> str:
    # Decoration becomes a space, so that `$5*0` does not close up to `$50`.
    return " ".join(text.replace("*", " ").replace("`", " ").split()).removesuffix(".").strip("_ ")

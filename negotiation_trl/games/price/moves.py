"""The moves of the price game: how one is read from a reply, and how the other side gets to see it."""

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache

from .. import first_reader
from ..numbers import numbers_in
from ..offers import moves
from ..offers.moves import Move as Move
from ..replies import talk_and_action
from ..rules import READER, Role
from .currency import in_dollars
from .items import names_one
from .money import format_price, parse_cents


@dataclass(frozen=True)
class Action:
    move: Move
    price: int = 0  # cents; REJECT and QUIT have none
    currency: str = field(default="$", compare=False)

    def __str__(self) -> str:
        return f"[{self.move.value}]" + (f" {format_price(self.price, self.currency)}" if self.price else "")


Statement = moves.Statement[Action]
OFFER: dict[Role, Move] = {"buyer": Move.BUY, "seller": Move.SELL}

_FLAGS = re.IGNORECASE | re.ASCII
_DOLLARS = r"(?:US ?\$|\$|USD|(?:US )?dollars?|bucks|美元)"
_PRICE = (
    rf"[(\[]?(?P<before>{_DOLLARS} ?(?:\$ ?)?)?(?P<amount>\.?\d(?:[\d,.]{{0,40}}\d)?)"
    rf"(?P<after>(?: ?{_DOLLARS}| \(USD\)){{1,2}})?(?![\w$%])[)\]]?"
)
_LINK = r"(?:[:=,] ?|-+>? |→ ?)?(?:(?:for|at|@|offer|price):? )?"
_PRICE_FIRST = re.compile(rf"{_LINK}{_PRICE}(?P<item>.*)", _FLAGS)
_PRICE_LAST = re.compile(rf"(?P<item>.*?)(?:(?:for|at) |[@:,] ?|- |(?<=[)\]]) ?| (?=\$)){_PRICE}", _FLAGS)
_TWO_MEANINGS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_REMARK = re.compile(r"(?:[.!] | -+ | # | // | (?=(?-i:I\b|[A-Z][a-z]+ \w+ )))(?!for )[a-z][a-z ,.!?'\u2019]*$", _FLAGS)
# Words after an action that may change its price.
_ON_THE_PRICE = re.compile(
    r"\b(not?|never|quit|reject|plus|minus|less|more|off|each|per|half|double|both|pair|dozen|k|cents?)\b|n.t\b", _FLAGS
)


@lru_cache(maxsize=256)  # the episodes of a group often repeat a reply
def read_reply(
    text: str, codename: str, title: str = "", role: Role | None = None, reader: int = READER, currency: str = "$"
) -> Statement | None:
    """What `role` says and does in a reply, or None if that has no one plain meaning."""
    if reader == 1:
        talk, line = first_reader.talk_and_action(text)
        action = _as_first_read(line, codename)
    else:
        others_tag = role and f"[{Move.SELL.value if role == 'buyer' else Move.BUY.value}]"
        talk, line = talk_and_action(text, role, others_tag)
        tag = moves.find_tag(line, "buy|sell|deal|reject|quit")
        action = _read_action(tag, [codename, title], currency) if tag else None
    return Statement(talk, replace(action, currency=currency)) if action else None


def _read_action(tag: moves.Tagged, names: list[str], currency: str) -> Action | None:
    move, rest = tag.move, in_dollars(tag.rest, currency)
    names = [in_dollars(moves.plain(name), currency) for name in names]
    price = _price_in(rest, *names)
    if move in (Move.REJECT, Move.QUIT):
        return Action(move) if price is not None or tag.is_explained else None
    if price is None and (remark := _REMARK.search(rest[-300:])) and _changes_nothing(remark[0]):
        price = _price_in(rest.removesuffix(remark[0]), *names)
    return Action(move, price) if price else None


def _changes_nothing(remark: str) -> bool:
    return not (moves.HEDGE.search(remark) or _ON_THE_PRICE.search(remark) or any(numbers_in(remark)))


def _price_in(text: str, codename: str, title: str) -> int | None:
    """The price in what follows a tag; 0 if there is none, and None if it says more than a price and this item."""
    text = text.strip('_ .,;!"')
    for pattern in (_PRICE_FIRST, _PRICE_LAST):
        if (found := pattern.fullmatch(text)) and names_one(item := found["item"], codename, title):
            is_marked = found["before"] or found["after"]
            may_be_a_count = not is_marked and (re.match(r" ?(?!for )[\w×]", item) or pattern is _PRICE_LAST)
            if not may_be_a_count and not _TWO_MEANINGS.fullmatch(found["amount"]):
                return parse_cents(found["amount"]) or None
    return 0 if names_one(text, codename, title) else None


# Stored episodes rest on what follows, so it never changes.
_FIRST_ACTION = re.compile(r"\[(buy|sell|deal|reject|quit)\]([^(]*)(?:\( ?1 ?[x×](.*)\))?", _FLAGS)


def _as_first_read(line: str, codename: str) -> Action | None:
    match = _FIRST_ACTION.fullmatch(moves.undecorated(line))
    if not match:
        return None
    move, amount, item = Move(match[1].upper()), match[2].strip().removesuffix("."), match[3]
    if item is not None and moves.undecorated(item).casefold() != moves.undecorated(codename).casefold():
        return None
    price = parse_cents(amount)
    if move in (Move.REJECT, Move.QUIT):
        return Action(move) if price or not amount else None
    return Action(move, price) if price else None

"""The moves of the price game: how one is read from a reply, which are open, and what a side knows as it chooses."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from ...protocols import Pattern
from ...storage.upgrade import first_action
from .. import moves, state
from ..grammar import digits, joined, one_of, whole_numbers
from ..moves import Form, Move, Statement
from ..numbers import numbers_in
from ..rules import OTHER, READER, Role
from .money import before_amount, format_price, in_dollars, parse_cents

OFFER: dict[Role, Move] = {"buyer": Move.BUY, "seller": Move.SELL}


@dataclass(frozen=True)
class Action(moves.Action):
    """Its terms are a price in cents."""

    currency: str = field(default="$", compare=False)

    @property
    def price(self) -> int:
        """0 for `[REJECT]` and `[QUIT]`."""
        return self.terms or 0

    def __str__(self) -> str:
        return f"[{self.move.value}]" + (f" {format_price(self.terms, self.currency)}" if self.terms else "")


@dataclass(frozen=True, kw_only=True)
class View(state.View):
    """What a side of the price game knows besides. Prices and terms are in cents.

    Args:
        list_price: The product's list price.
        limit: This side's own secret: the budget or the cost.
        currency: The game's currency, in which a price must be written.
        is_bound: Whether it may not go back on its last offer.
    """

    list_price: int
    limit: int
    currency: str = "$"
    is_bound: bool = False

    @property
    def other_first_offer(self) -> int | None:
        """The first price that the other side named."""
        return self.other_offers[0] if self.other_offers else None

    @property
    def _span(self) -> float:
        """The most that it hopes to gain: a seller opens at the list price, and a buyer at half of its budget."""
        return max(self.list_price - self.limit, self.limit / 20) if self.role == "seller" else -self.limit / 2

    def utility(self, terms: Any) -> float:
        return (terms - self.limit) / self._span

    def without_going_back(self) -> "View":
        """With no offer open that is worse for the other side than its last one."""
        if self.own_offer is None:
            return self
        form = _offers_between(
            self.role, min(self.own_offer, self.limit), max(self.own_offer, self.limit), self.currency
        )
        return replace(self, forms=(form,), is_bound=True)

    def by_list_price(self, share: float) -> float:
        return self.utility(share * self.list_price)

    def demanding(self, utility: float, models_opponent: bool = False) -> Action:
        gain = math.ceil(round(utility * abs(self._span), 6))
        return Action(OFFER[self.role], max(1, self.limit + (gain if self._span > 0 else -gain)), self.currency)


def legal_offers(role: Role, list_price: int, limit: int, currency: str) -> Form:
    low, high = (1, limit) if role == "buyer" else (limit, highest_ask(max(list_price, limit)))
    return _offers_between(role, low, high, currency)


def _offers_between(role: Role, low: int, high: int, currency: str) -> Form:
    return Form(f"[{OFFER[role].value}] {before_amount(currency)}{{price}}", price=Amounts(low, high))


def highest_ask(usual: int) -> int:
    """The rules set none, and a reply must end: it has one digit more."""
    return 10 ** (len(str(usual)) + 1) - 1


@dataclass(frozen=True)
class Amounts(Sequence[str]):
    """Each from so many cents to so many, with two decimals or none."""

    low: int
    high: int

    def __len__(self) -> int:
        return self.high - self.low + 1

    def __getitem__(self, at: Any) -> Any:
        return format_price(range(self.low, self.high + 1)[at]).removeprefix("$")

    @property
    def pattern(self) -> Pattern:
        (first, least), (last, most) = divmod(self.low, 100), divmod(self.high, 100)
        spans = [(first, first, least, most)]
        if first < last:
            spans = [(first, first, least, 99), (first + 1, last - 1, 0, 99), (last, last, 0, most)]
        amounts = []
        for start, end, from_cents, to_cents in spans:
            if start <= end:
                cents = joined(".", digits(f"{from_cents:02}", f"{to_cents:02}"))
                cents = cents if from_cents else Pattern(f"({cents.regex})?", cents.longest)
                amounts.append(joined(whole_numbers(start, end), cents))
        return one_of(amounts)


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


_ONE = re.compile(r"1|1x|x1|1pcs?|one|an?|single")
_FILLER = re.compile(
    r"x|for|of|the|this|your|it|items?|units?|pieces?|pcs?|product|qty|quantity|codename"
    r"|my|final|best|first|opening|initial|counter|counteroffer|offer|price|firm|total|only|please"
)
_SIGNS = re.compile(r"[\w\s()\[\]:,.\"'×=-]*")  # `/`, `+`, `%`, `~` and `?` would say more


def read_reply(
    text: str, codename: str, title: str = "", role: Role | None = None, reader: int = READER, currency: str = "$"
) -> Statement | None:
    """What `role` says and does in a whole reply, or None if that has no one plain meaning."""
    talk, line = state.split_reply(text, role, role and f"[{OFFER[OTHER[role]].value}]", reader)
    return Statement(talk, action) if (action := read_action(line, codename, title, reader, currency)) else None


@lru_cache(maxsize=256)
def read_action(line: str, codename: str, title: str, reader: int, currency: str) -> Action | None:
    if reader == 1:
        found = first_action(line, codename, parse_cents)
        return Action(Move(found[0]), found[1], currency) if found else None
    tag = moves.find_tag(line, "buy|sell|deal|reject|quit")
    action = _read_action(tag, [codename, title], currency) if tag else None
    return action and replace(action, currency=currency)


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


def names_one(text: str, codename: str, title: str) -> bool:
    """Whether it says "one of this product", as `(1x lamp_1)`, `for the desk lamp` and `(1 unit)` do, or nothing."""
    text = text.casefold()
    if re.match(r" ?[-.,]? ?\d(?! ?[x×] ?\D| [^\W\d])|[.,-]\d", text):  # the price goes on
        return False
    is_set_apart = bool(re.match(r"\W*(?:[(\[]|(?:for|the|one|1 ?[x×]?)\b)", text))
    names = {codename, codename.replace("_", " "), codename.replace("_", "-"), title} - {""}
    for name in sorted(map(str.casefold, names), key=len, reverse=True):
        if name in text:  # or each product would have its patterns compiled
            text = re.sub(rf"(?:(?<!\w)|(?<=1x)){re.escape(name)}(?!\w)", " item ", text)
    if not _SIGNS.fullmatch(text):
        return False
    words = _words(text)
    if sum(word in ("1", "1x", "x1") for word in words) > 1:
        return False
    others = [word for word in words if not _ONE.fullmatch(word) and not _FILLER.fullmatch(word)]
    # A long title is often cut short. A number in front is a count, even if the title has it too.
    is_count = bool(others and re.fullmatch(r"x?\d+x?|two|three|four|five|six|pair|pack", others[0]))
    return not others or (is_set_apart and not is_count and {*others} <= {*_words(title.casefold())})


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text)

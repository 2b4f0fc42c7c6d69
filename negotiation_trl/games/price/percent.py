"""`offers_in: percent`: a side reads and writes prices as percentages of its own limit, and all others see money."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from itertools import count

from ...protocols import Pattern
from ..moves import QUIT, REJECT, Form, Move, Statement, find_tag, pattern_of
from ..numbers import numbers_in
from ..replies import talk_and_action
from ..rules import OTHER, Role
from .money import amounts_in, before_amount, format_price, in_dollars, parse_cents
from .moves import OFFER, Action, View, highest_ask, read_reply

_PERCENTAGE = re.compile(r"(?<![\w.,])(\d{1,9}(?:\.\d{1,4})?)(?: ?(?:%|percent\b|per cent\b))?(?![\w%]|[.,]\d)", re.I)
_IN_PERCENT = re.compile(r"%|\uff05|per ?cent|pct", re.I)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n")


@dataclass(frozen=True)
class Percent:
    """One side at one turn."""

    view: View

    @property
    def role(self) -> Role:
        return self.view.role

    def reads(self, text: str) -> str:
        """With each amount of money as a percentage, and a prompt's `$M` as `M%`."""
        currency = self.view.currency
        text = text.replace(f"{before_amount(currency)}M ", "M% ").replace("that price, to the cent", "that price")
        text = text.replace("that offer, to the cent", "that offer")
        limit = "budget" if self.role == "buyer" else "cost"
        text = re.sub(rf"\bM (?:dollars|in {re.escape(currency)})", f"M percent of your {limit}", text)
        return amounts_in(currency).sub(self._as_percentage, text)

    def _as_percentage(self, amount: re.Match[str]) -> str:
        digits = in_dollars(amount["before"] or amount["after"], self.view.currency)
        cents = parse_cents(digits)
        return amount[0] if cents is None else f"{self.shown(cents)}%"

    def shown(self, cents: int) -> int:
        """Rounded against the side, so that a price past its limit never reads as 100."""
        return (math.ceil if self.role == "buyer" else math.floor)(Fraction(100 * cents, self.view.limit))

    def legal(self) -> Pattern:
        usual = max(self.shown(self.view.list_price), 100)
        low, high = (1, 100) if self.role == "buyer" else (100, highest_ask(usual))
        if self.view.is_bound:
            low, high = sorted([100, self._furthest_within(self.view.own_offer)])
        accepts = [f"[DEAL] {self.shown(self.view.other_offer)}%"] if self.view.accept else []
        offers = Form(f"[{OFFER[self.role].value}] {{percent}}%", percent=range(low, high + 1))
        return pattern_of([offers], [*accepts, REJECT, QUIT])

    def _furthest_within(self, price: int) -> int:
        """The percentage furthest from 100 whose round price is still between this one and the limit."""
        away = -1 if self.role == "buyer" else 1
        percent = max(self.shown(price) + away * (2 + self.shown(self.view.list_price) // 50), 1)
        while percent != 100 and away * (self._price(Fraction(percent)) - price) > 0:
            percent -= away
        return percent

    def in_money(self, written: str) -> str:
        """The talk and the action of a reply. Empty if it has no action, or names a price in money."""
        talk, line = talk_and_action(written, self.role, f"[{OFFER[OTHER[self.role]].value}]")
        tag = find_tag(line, "buy|sell|deal|reject|quit")
        if not tag or amounts_in(self.view.currency).search(tag.rest):
            return ""
        # The reader of money judges the rest of the line, as if a percent were a dollar.
        read = read_reply(f"Action: [{tag.move.value}]{_PERCENTAGE.sub(_as_dollars, tag.rest, count=1)}", "")
        if not read:
            return ""
        percent, move, standing = Fraction(read.action.terms or 0, 100), tag.move, self.view.other_offer
        accepts = standing and move is Move.DEAL and percent == self.shown(standing)
        price = standing if standing and accepts else self._price(percent) if percent else 0
        known = [self.view.list_price, self.view.own_offer, standing]
        prices = {Fraction(self.shown(each)): each for each in known if each} | ({percent: price} if price else {})
        return str(Statement(self._said(talk, prices), Action(move, price, self.view.currency)))

    def _price(self, percent: Fraction) -> int:
        """A round price. Exact ones would all be multiples of a hundredth of the limit, and so tell it."""
        limit, exact = self.view.limit, percent * self.view.limit / 100
        if percent > 100 if self.role == "buyer" else percent < 100:  # it breaks the rule, however narrowly
            return math.ceil(exact) if self.role == "buyer" else max(math.floor(exact), 1)
        steps = (each * 10**power for power in count() for each in (1, 2, 5))
        step = next(each for each in steps if 100 * each >= max(self.view.list_price, exact))
        nearest = max(round(exact / step), 1) * step
        if self.role == "seller":
            return max(nearest, -(-limit // step) * step)
        return min(nearest, limit // step * step) or max(math.floor(exact), 1)

    def _said(self, talk: str, prices: dict[Fraction, int]) -> str:
        """A sentence stays if its numbers are prices that both sides know. Beside those, any other gives the scale."""

        def in_money(found: re.Match[str]) -> str:
            price = prices.get(Fraction(found[1]))
            return format_price(price, self.view.currency) if price else found[0]

        kept = []
        for sentence in _SENTENCE_END.split(talk):
            rest = _PERCENTAGE.sub(lambda found: "" if Fraction(found[1]) in prices else found[0], sentence)
            has_more = _IN_PERCENT.search(rest) or any(each.may_be_money for each in numbers_in(rest))
            if not has_more and not amounts_in(self.view.currency).search(sentence):
                kept.append(_PERCENTAGE.sub(in_money, sentence))
        return " ".join(filter(None, kept))


def _as_dollars(percentage: re.Match[str]) -> str:
    return f"${percentage[1]}"

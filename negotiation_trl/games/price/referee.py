"""The rules of the price game: which prices a side may name, and what a deal is worth."""

from dataclasses import dataclass
from typing import ClassVar

from ..offers.outcomes import Slip
from ..offers.referee import Exchange
from ..offers.referee import Turn as Turn
from ..rules import OTHER, Role
from .catalog.product import Product
from .money import format_price, percent_of
from .moves import OFFER, Action, Move, Statement, read_reply
from .reward import gain_of, share_of_surplus

LIFT_PERCENT = 105


@dataclass(frozen=True)
class View:
    """All that one side may know, as a `Request` gives it to a scripted player. Prices are in cents.

    Args:
        list_price: The product's list price.
        limit: This side's own secret: the budget or the cost.
        turn: The number of this turn, from 0.
        max_turns: How many turns each side has.
        own_offer: This side's standing offer, if it has made one.
        other_offer: The other side's standing offer.
        heard: The other side's last `talk` and `action`.
        other_first_offer: The first price that the other side named.
        currency: The game's currency, in which a price must be written.
    """

    list_price: int
    limit: int
    turn: int
    max_turns: int
    own_offer: int | None
    other_offer: int | None
    heard: Statement | None
    other_first_offer: int | None = None
    currency: str = "$"

    @property
    def is_last_turn(self) -> bool:
        return self.turn == self.max_turns - 1


class Negotiation(Exchange[Product, Action]):
    game: ClassVar[str] = "price"

    def read(self, text: str, role: Role) -> Statement | None:
        product, rules = self.product, self.rules
        return read_reply(text, product.codename, product.title, role, rules.reader, rules.currency)

    def slip_in(self, statement: Statement | None) -> Slip | None:
        if statement is None or statement.action.move is OFFER[OTHER[self.to_move]]:
            return Slip.FORMAT
        if statement.action.price and gain_of(self.to_move, self.product, statement.action.price) < 0:
            return Slip.PAST_LIMIT
        return Slip.BAD_DEAL if self._is_bad_deal(statement.action) else None

    def _mended(self, statement: Statement | None, slip: Slip) -> Statement | None:
        lifts = slip is Slip.PAST_LIMIT and self.rules.below_cost == "lift"
        if not (statement and lifts) or self._is_bad_deal(statement.action):
            return None
        ask = percent_of(self.product.cost, LIFT_PERCENT)
        return Statement(statement.talk, Action(Move.SELL, ask, self.rules.currency))

    def _is_bad_deal(self, action: Action) -> bool:
        return action.move is Move.DEAL and action.price != self._price_of(OTHER[self.to_move])

    def _price_of(self, role: Role) -> int | None:
        return self._standing[role].price if role in self._standing else None

    def worth(self, role: Role, offer: Action) -> float:
        return share_of_surplus(role, self.product, offer.price)

    def view(self, role: Role | None = None) -> View:
        role = role or self.to_move
        public, theirs = self.public, self.offers_of(OTHER[role])
        return View(
            list_price=self.product.list_price,
            limit=self.product.budget if role == "buyer" else self.product.cost,
            turn=self._round,
            max_turns=self.rules.max_turns,
            own_offer=self._price_of(role),
            other_offer=self._price_of(OTHER[role]),
            heard=public[-1][1] if public else None,
            other_first_offer=theirs[0].price if theirs else None,
            currency=self.rules.currency,
        )

    def money(self, cents: int) -> str:
        return format_price(cents, self.rules.currency)

    @property
    def product(self) -> Product:
        return self.scenario

    @property
    def price(self) -> int | None:
        return self.agreed.price if self.agreed else None

    @property
    def first_offer(self) -> int | None:
        """The first price that the scored side named, even one past its limit."""
        for turn in self.turns:
            if turn.role == self.rules.role and not turn.truncated:
                statement = turn.statement or self.read(turn.text, turn.role)
                if statement and statement.action.move is OFFER[turn.role]:
                    return statement.action.price
        return None

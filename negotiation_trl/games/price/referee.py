"""The rules of an episode: takes replies in turn and decides how it ends."""

from dataclasses import dataclass, field
from typing import ClassVar

from ...catalog.money import percent_of
from ...catalog.product import Product
from ...protocols import ContextFull, Interruption
from ..rules import OTHER, Role, Rules
from .moves import OFFER, Action, Move, Statement, read_reply
from .reward import FAULT, Outcome, Slip, gain_of, reward_of

LIFT_PERCENT = 105


@dataclass(frozen=True)
class Turn:
    role: Role
    text: str
    truncated: bool
    statement: Statement | None  # what crossed the table; None for an invalid reply


@dataclass(frozen=True)
class View:
    """All that one side may know, as a `Request` gives it to a scripted player. Prices are in cents.

    Args:
        list_price: The product's list price.
        limit: This side's own secret: the budget or the cost.
        turn: The number of this turn, from 0.
        max_turns: How many turns the buyer has.
        own_offer: This side's standing offer, if it has made one.
        other_offer: The other side's standing offer.
        heard: The other side's last `talk` and `action`.
    """

    list_price: int
    limit: int
    turn: int
    max_turns: int
    own_offer: int | None
    other_offer: int | None
    heard: Statement | None

    @property
    def is_last_turn(self) -> bool:
        return self.turn == self.max_turns - 1


@dataclass
class Negotiation:
    """One episode, in play or finished."""

    game: ClassVar[str] = "price"

    product: Product
    rules: Rules = field(default_factory=Rules)
    turns: list[Turn] = field(default_factory=list)
    to_move: Role = "buyer"
    outcome: Outcome | None = None
    price: int | None = None
    opponent: str | None = None  # its label, in a pool
    persona: str = "neutral"
    _round: int = 0
    _invalid_in_a_row: int = 0
    _standing: dict[Role, int] = field(default_factory=dict)

    def submit(self, text: str, truncated: bool = False) -> Statement | None:
        """Judge a reply by the side to move, and return what the other side gets to see."""
        if self.outcome is not None:
            raise RuntimeError("The episode is over.")
        role = self.to_move
        statement = None if truncated else self.read(text, role)
        slip = Slip.TRUNCATED if truncated else self.slip_in(statement)
        if role != self.rules.role:
            statement = self._judge_opponent(statement, slip)
        elif slip:
            statement, self.outcome = None, slip.by(role)
        self.turns.append(Turn(role, text, truncated, statement))
        if statement:
            self._apply(role, statement.action)
        return statement

    def read(self, text: str, role: Role) -> Statement | None:
        return read_reply(text, self.product.codename, self.product.title, role, self.rules.reader)

    def slip_in(self, statement: Statement | None) -> Slip | None:
        """The rule that the side to move would break."""
        if statement is None or statement.action.move is OFFER[OTHER[self.to_move]]:
            return Slip.FORMAT
        if statement.action.price and gain_of(self.to_move, self.product, statement.action.price) < 0:
            return Slip.PAST_LIMIT
        return Slip.BAD_DEAL if self._is_bad_deal(statement.action) else None

    def _judge_opponent(self, statement: Statement | None, slip: Slip | None) -> Statement | None:
        lifts = slip is Slip.PAST_LIMIT and self.rules.below_cost == "lift"
        if statement and lifts and not self._is_bad_deal(statement.action):
            statement = Statement(statement.talk, Action(Move.SELL, percent_of(self.product.cost, LIFT_PERCENT)))
        elif slip:
            statement = None
        self._invalid_in_a_row = 0 if statement else self._invalid_in_a_row + 1
        if self._invalid_in_a_row == self.rules.seller_attempts:
            self.outcome = FAULT[self.to_move]
        return statement

    def _is_bad_deal(self, action: Action) -> bool:
        return action.move is Move.DEAL and action.price != self._standing.get(OTHER[self.to_move])

    def _apply(self, role: Role, action: Action) -> None:
        self.to_move = OTHER[role]
        if action.move is Move.DEAL:
            self.outcome, self.price = Outcome.DEAL, action.price
        elif action.move is Move.QUIT:
            self.outcome = Outcome.BUYER_QUIT if role == "buyer" else Outcome.SELLER_QUIT
        else:
            if action.move is not Move.REJECT:
                self._standing[role] = action.price
            self._round += role == "seller"
            if self._round == self.rules.max_turns:
                self.outcome = Outcome.TIMEOUT

    def interrupt(self, cause: Interruption) -> None:
        self.outcome = Outcome.CONTEXT_FULL if isinstance(cause, ContextFull) else Outcome.UNSCORED

    def view(self) -> View:
        public = self.public
        return View(
            list_price=self.product.list_price,
            limit=self.product.budget if self.to_move == "buyer" else self.product.cost,
            turn=self._round,
            max_turns=self.rules.max_turns,
            own_offer=self._standing.get(self.to_move),
            other_offer=self._standing.get(OTHER[self.to_move]),
            heard=public[-1][1] if public else None,
        )

    @property
    def scenario(self) -> Product:
        return self.product

    @property
    def ending(self) -> str | None:
        return self.outcome.value if self.outcome else None

    @property
    def public(self) -> list[tuple[Role, Statement]]:
        return [(turn.role, turn.statement) for turn in self.turns if turn.statement]

    @property
    def reward(self) -> float | None:
        return None if self.outcome is None else reward_of(self.rules.role, self.outcome, self.product, self.price)

    @property
    def first_offer(self) -> int | None:
        """The first price that the scored side named, even one past its limit."""
        for turn in self.turns:
            if turn.role == self.rules.role and not turn.truncated:
                statement = turn.statement or self.read(turn.text, turn.role)
                if statement and statement.action.move is OFFER[turn.role]:
                    return statement.action.price
        return None

    @property
    def resamples(self) -> int:
        """How many of the opponent's replies were discarded."""
        return sum(turn.role != self.rules.role and turn.statement is None for turn in self.turns)

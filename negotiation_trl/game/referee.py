"""The rules of an episode: takes replies in turn and decides how it ends."""

from dataclasses import dataclass, field
from typing import Literal

from ..errors import check_choice, check_count
from .money import percent_of
from .product import Product
from .replies import Action, Move, Statement, read_reply
from .reward import Outcome, buyer_reward

Role = Literal["buyer", "seller"]
OTHER: dict[Role, Role] = {"buyer": "seller", "seller": "buyer"}
LIFT_PERCENT = 105


@dataclass(frozen=True)
class Rules:
    max_turns: int = 6
    seller_attempts: int = 6
    below_cost: str = "resample"
    show_price_history: bool = False

    def __post_init__(self) -> None:
        check_count("max_turns", self.max_turns)
        check_count("seller_attempts", self.seller_attempts)
        check_choice("below_cost", self.below_cost, ["resample", "lift"])


@dataclass(frozen=True)
class Turn:
    role: Role
    text: str
    truncated: bool
    statement: Statement | None  # what crossed the table; None for an invalid reply


@dataclass(frozen=True)
class View:
    """All that one side may know, for scripted players. Prices are cents."""

    list_price: int
    limit: int  # this side's own secret: the budget or the cost
    turn: int  # from 0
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

    product: Product
    rules: Rules = Rules()
    turns: list[Turn] = field(default_factory=list)
    to_move: Role = "buyer"
    outcome: Outcome | None = None
    price: int | None = None
    _round: int = 0
    _invalid_in_a_row: int = 0
    _standing: dict[Role, int] = field(default_factory=dict)

    def submit(self, text: str, truncated: bool = False) -> Statement | None:
        """Judge a reply by the side to move, and return what the other side gets to see."""
        if self.outcome is not None:
            raise RuntimeError("The episode is over.")
        role = self.to_move
        statement = None if truncated else read_reply(text, self.product.codename)
        statement = self._judge_buyer(statement, truncated) if role == "buyer" else self._judge_seller(statement)
        self.turns.append(Turn(role, text, truncated, statement))
        if statement:
            self._apply(role, statement.action)
        return statement

    def _judge_buyer(self, statement: Statement | None, truncated: bool) -> Statement | None:
        if truncated:
            self.outcome = Outcome.BUYER_TRUNCATED
        elif statement is None or statement.action.move is Move.SELL:
            self.outcome = Outcome.BUYER_FORMAT
        elif statement.action.price > self.product.budget:
            self.outcome = Outcome.BUYER_OVER_BUDGET
        elif self._is_bad_deal(statement.action):
            self.outcome = Outcome.BUYER_BAD_DEAL
        return None if self.outcome else statement

    def _judge_seller(self, statement: Statement | None) -> Statement | None:
        if statement is None or statement.action.move is Move.BUY or self._is_bad_deal(statement.action):
            statement = None
        elif 0 < statement.action.price < self.product.cost:
            lifted = Action(Move.SELL, percent_of(self.product.cost, LIFT_PERCENT))
            statement = Statement(statement.talk, lifted) if self.rules.below_cost == "lift" else None
        self._invalid_in_a_row = 0 if statement else self._invalid_in_a_row + 1
        if self._invalid_in_a_row == self.rules.seller_attempts:
            self.outcome = Outcome.SELLER_FAULT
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

    def view(self) -> View:
        """The table as the side to move sees it."""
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
    def public(self) -> list[tuple[Role, Statement]]:
        return [(turn.role, turn.statement) for turn in self.turns if turn.statement]

    @property
    def reward(self) -> float | None:
        return None if self.outcome is None else buyer_reward(self.outcome, self.product, self.price)

    @property
    def first_offer(self) -> int | None:
        """The price of the buyer's first [BUY], even one over budget."""
        for turn in self.turns:
            if turn.role == "buyer" and not turn.truncated:
                statement = turn.statement or read_reply(turn.text, self.product.codename)
                if statement and statement.action.move is Move.BUY:
                    return statement.action.price
        return None

    @property
    def seller_resamples(self) -> int:
        """How many of the seller's replies were discarded."""
        return sum(turn.role == "seller" and turn.statement is None for turn in self.turns)

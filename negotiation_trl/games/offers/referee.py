"""The turns of a game of offers: takes replies in turn, and decides how the episode ends."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from itertools import pairwise
from typing import ClassVar, Generic, TypeVar

from ...protocols import ContextFull, Interruption
from ..game import S
from ..own_reward import OwnScore
from ..rules import OTHER, Role, Rules
from .moves import Action, Move, Statement
from .outcomes import FAULT, SLIPS, Outcome, Slip

A = TypeVar("A", bound=Action)


@dataclass(frozen=True)
class Turn(Generic[A]):
    role: Role
    text: str
    truncated: bool
    statement: Statement[A] | None  # what crossed the table; None for an invalid reply
    written: str | None = None  # what its side wrote in percent, of which `text` is the talk and the action in money

    @property
    def whole(self) -> str:
        return self.written or self.text


@dataclass
class Exchange(ABC, Generic[S, A]):
    """One episode, in play or finished. A game's subclass reads the actions, and says what a deal is worth."""

    game: ClassVar[str]

    scenario: S
    rules: Rules = field(default_factory=Rules)
    turns: list[Turn[A]] = field(default_factory=list)
    to_move: Role = field(init=False)
    outcome: Outcome | None = None
    agreed: A | None = None  # the offer that was accepted
    opponent: str | None = None  # its label, in a pool
    persona: str = "neutral"
    own_score: OwnScore | None = None
    _round: int = 0
    _invalid_in_a_row: int = 0
    _standing: dict[Role, A] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.to_move = self.rules.first_mover

    @abstractmethod
    def read(self, text: str, role: Role) -> Statement[A] | None:
        """What `role` says and does in a reply, or None if that has no one plain meaning."""

    @abstractmethod
    def slip_in(self, statement: Statement[A] | None) -> Slip | None:
        """The rule that the side to move would break."""

    @abstractmethod
    def worth(self, role: Role, offer: A) -> float:
        """The reward that a side would earn if this offer were accepted."""

    @abstractmethod
    def view(self, role: Role | None = None) -> object:
        """All that a side may know, for scripted players. By default it is the side to move."""

    def submit(self, text: str, truncated: bool = False, written: str | None = None) -> Statement[A] | None:
        """Judge a reply by the side to move, and return what the other side gets to see."""
        if self.outcome is not None:
            raise RuntimeError("The episode is over.")
        role = self.to_move
        statement = None if truncated else self.read(text, role)
        slip = Slip.TRUNCATED if truncated else self.slip_in(statement)
        if role != self.rules.role:
            statement = self._mended(statement, slip) if slip else statement
            self._invalid_in_a_row = 0 if statement else self._invalid_in_a_row + 1
            if self._invalid_in_a_row == self.rules.seller_attempts:
                self.outcome = FAULT[role]
        elif slip:
            statement, self.outcome = None, slip.by(role)
        self.turns.append(Turn(role, text, truncated, statement, written))
        if statement:
            self._apply(role, statement.action)
            self._pass_the_turn()
        return statement

    def _mended(self, statement: Statement[A] | None, slip: Slip) -> Statement[A] | None:
        """What takes the place of an opponent's invalid reply. With None, it is asked again."""
        return None

    def _apply(self, role: Role, action: A) -> None:
        if action.move is Move.DEAL:
            self.outcome, self.agreed = Outcome.DEAL, self._standing[OTHER[role]]
        elif action.move is Move.QUIT:
            self.outcome = Outcome.BUYER_QUIT if role == "buyer" else Outcome.SELLER_QUIT
        elif action.move is not Move.REJECT:
            self._standing[role] = action

    def _pass_the_turn(self) -> None:
        self.to_move = OTHER[self.to_move]
        if self.outcome is None and self.to_move == self.rules.first_mover:
            self._round += 1
            if self._round == self.rules.max_turns:
                self.outcome = Outcome.TIMEOUT

    def interrupt(self, cause: Interruption) -> None:
        self.outcome = Outcome.CONTEXT_FULL if isinstance(cause, ContextFull) else Outcome.UNSCORED

    def offers_of(self, role: Role) -> list[A]:
        """In the order in which it made them."""
        actions = (each.action for who, each in self.public if who == role)
        return [action for action in actions if action.move not in (Move.DEAL, Move.REJECT, Move.QUIT)]

    @property
    def ending(self) -> str | None:
        return self.outcome.value if self.outcome else None

    @property
    def public(self) -> list[tuple[Role, Statement[A]]]:
        return [(turn.role, turn.statement) for turn in self.turns if turn.statement]

    @property
    def reward(self) -> float | None:
        """The deal's worth, -1 for breaking a rule, 0 for no deal and None if unscored; or what `game_reward` gave."""
        if self.own_score:
            return self.own_score.reward
        if self.outcome in (None, Outcome.UNSCORED):
            return None
        if self.outcome in SLIPS:
            return -1.0
        return 0.0 if self.agreed is None else self.worth(self.rules.role, self.agreed)

    @property
    def resamples(self) -> int:
        """How many of the opponent's replies were discarded: after those it was still its move."""
        movers = [*(turn.role for turn in self.turns), self.to_move]
        return sum(one == next_ != self.rules.role for one, next_ in pairwise(movers))

"""What a game is. The two that are shipped, and a user's own, are subclasses of this and nothing more."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from ..protocols import Player, Row
from .display import Display
from .feedback import plain_verdict
from .lessons import Lesson, lessons_of_chance
from .moves import Action, Form, Move
from .prompts import Prompts
from .rules import OTHER, Role, Rules, Slip
from .scripts import Privileged
from .splits import Catalog, rows_in
from .state import State, View
from .words import Words

if TYPE_CHECKING:
    from .setup import GameSetup

DEFINED: dict[str, type["Game"]] = {}  # by name


@dataclass(frozen=True)
class _NoOptions:
    pass


class Game(ABC):
    """A negotiation of your own, between a "buyer" and a "seller" who take turns to offer terms.

    Write `scenario`, `opening`, `read`, `slip` and `worth`, and name the class as `game` by its dotted path. Each must
    depend on its arguments and the options alone, since logs are judged again. `Options` may be a dataclass of
    settings with defaults, which `game_options` fills in.

    Args:
        rules: The run's `max_turns`, `first_mover` and `role`, which become `self.rules`.
        options: An instance of `Options`, which becomes `self.options`.
    """

    name: ClassVar[str]  # in logs: for a user's game, its dotted path
    Options: ClassVar[type] = _NoOptions

    # Parts that a game may replace, to be read, shown and talked about in its own way.
    flags: ClassVar[Sequence[str]] = ()  # options that are settings by their own names, and not `game_options`
    Catalog: ClassVar[type[Catalog]] = Catalog
    Prompts: ClassVar[type[Prompts]] = Prompts
    display: ClassVar[Display] = Display()
    words: ClassVar[Words] = Words()
    tags: ClassVar[Mapping[Role, Move]] = dict.fromkeys(OTHER, Move.PROPOSE)  # with which each side offers
    breach: ClassVar[Slip | None] = Slip.RULE  # how an episode ends when `slip` names a rule
    baselines: ClassVar[Mapping[Role, Sequence[str]]] = {role: ["scripted:random", "scripted:linear"] for role in OTHER}

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith(f"{__package__}."):
            cls.name = f"{cls.__module__}.{cls.__qualname__}"
        DEFINED[cls.name] = cls

    def __init__(self, rules: Rules | None = None, options: Any = None) -> None:
        self.rules, self.options = rules or Rules(), options or self.Options()

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and (other.rules, other.options) == (self.rules, self.options)

    def __hash__(self) -> int:
        return hash((type(self), self.rules))

    @abstractmethod
    def scenario(self, row: Row) -> Any:
        """Make one negotiation of a dataset's row, with both sides' secrets. Raise `ValueError` to refuse the row.

        Args:
            row: A mapping from column names to values.
        """

    @abstractmethod
    def opening(self, scenario: Any, role: Role) -> str | Mapping[str, object]:
        """Return what a side is told at the start: the situation, its own secrets, and how to write terms.

        Args:
            scenario: What `scenario` made.
            role: "buyer" or "seller".
        """

    @abstractmethod
    def read(self, state: State, text: str) -> Action | None:
        """Return the action on a reply's action line, or None if it has no plain meaning. See `Action.parse`.

        Args:
            state: The negotiation so far. The writer is `state.to_move`.
            text: What follows `Action:`.
        """

    @abstractmethod
    def slip(self, state: State, action: Action) -> str | None:
        """Return the rule that an offer or an acceptance breaks, in words such as "is over the budget", or None.

        Args:
            state: The negotiation so far.
            action: By `state.to_move`. Its `terms` are what it offers or accepts.
        """

    @abstractmethod
    def worth(self, state: State, deal: Any, role: Role) -> float:
        """Return a side's reward for a deal that is made now. Keep it above -1, which a broken rule earns.

        Args:
            state: The negotiation so far.
            deal: Its terms.
            role: Whose reward.
        """

    def no_deal(self, state: State, role: Role) -> float:
        """Return a side's reward if the talks end now with no deal.

        Args:
            state: The negotiation so far. When the turns have run out, `state.turn` is `max_turns`.
            role: Whose reward.
        """
        return 0.0

    def load(self, source: Any) -> Iterable[Row]:
        """Return the rows that `catalog` names. By default it is a CSV, JSON, JSON Lines, YAML or Parquet file.

        Args:
            source: A path, a list of rows or a dataset. Where no `catalog` is given, it is "demo".
        """
        return rows_in(source)

    def legal(self, state: State) -> Sequence[Form | str] | None:
        """Return the offers that are open now. With them a game has `legal_moves`, scripts and a warm start.

        Args:
            state: The negotiation so far. Use no secret but those of `state.to_move`.
        """
        return None

    def scripts(self, role: Role) -> Mapping[str, Player | Privileged]:
        """Return further players by their specs, such as "scripted:tough". "scripted" is the usual opponent.

        Args:
            role: The side that they play.
        """
        return {}

    def feedback(self, state: State) -> str:
        """Return a verdict on the scored side's play, which only the teacher reads.

        Args:
            state: A finished negotiation.
        """
        return plain_verdict(state)

    def metrics(self, state: State) -> Mapping[str, float | None]:
        """Return further measures, always under the same names. None leaves an episode out of a mean.

        Args:
            state: A finished negotiation.
        """
        return {}

    def view(self, state: State) -> View | None:
        """Return a subclass of `View`, made from `state.facts()`, if players should get more than any game gives.

        Args:
            state: The negotiation so far, as `state.to_move` is to see it.
        """
        return None

    def mend(self, state: State, action: Action) -> Action | None:
        """Return what takes the place of an opponent's action that breaks a rule. With None, it is asked again.

        Args:
            state: The negotiation so far.
            action: The one that breaks a rule.
        """
        return None

    def lessons(
        self, setup: "GameSetup", scenarios: Sequence[Any], seed: int, positions: Sequence[str], deadline: bool
    ) -> Iterator[Lesson]:
        """Yield conversations without end, for the warm start. By default they are legal moves that lose nothing.

        Args:
            setup: This game with its prompts.
            scenarios: To play on.
            seed: Of all that is drawn.
            positions: Where the teacher will read feedback, if some lessons should show it being followed.
            deadline: Whether the pupil settles on its last turn.
        """
        return lessons_of_chance(setup, scenarios, seed, deadline)

    def advice(self, state: State, action: Action) -> str:
        """Return the words in which the teacher hears of a better move, from the coach or from a fork.

        Args:
            state: The negotiation before that move.
            action: The better move, by `state.to_move`.
        """
        return f"A better move here is {action}"

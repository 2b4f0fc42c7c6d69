"""All that training, evaluation, replay, the report and `play` ask of a game. None of them knows which it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

from ..errors import InputError
from ..protocols import Feedback, Interruption, Message, Pattern, Player
from ..storage.formats import Record
from ..terminal import format_table
from .coach import Coach
from .own_reward import OwnReward, OwnScore
from .prompts import Prompts
from .rules import Role, Rules
from .splits import Reading, short_hash, variant_of

if TYPE_CHECKING:
    import pyarrow

DEFAULT = "price"  # also the game of whatever was stored with no game's name


class Scenario(Protocol):
    """What an episode is about: one row of a dataset, such as a product."""

    @property
    def codename(self) -> str: ...

    @property
    def category(self) -> str: ...

    def to_row(self) -> Record: ...


class Referee(Protocol):
    """One episode, in play or finished. It takes the replies in turn and decides how it ends."""

    game: ClassVar[str]  # the name under which its game is registered
    rules: Rules
    to_move: Role
    opponent: str | None  # its label, in a pool
    own_score: OwnScore | None  # what a `game_reward` gave it

    @property
    def scenario(self) -> Scenario: ...

    @property
    def ending(self) -> str | None:
        """A word for how it ended, and None while it goes on."""

    @property
    def reward(self) -> float | None: ...

    @property
    def public(self) -> Sequence[tuple[Role, object]]:
        """The valid replies, each of which is the canonical message once it is made a string."""

    def submit(self, text: str, truncated: bool = False, written: str | None = None) -> object | None:
        """Judge a reply by the side to move. Returns what the other side gets to see, or None if it is invalid."""

    def interrupt(self, cause: Interruption) -> None: ...

    def view(self, role: Role | None = None) -> object:
        """All that a side may know, for scripted players. By default it is the side to move."""


class Percentages(Protocol):
    """The game as one side has it at one turn under `offers_in: percent`."""

    def reads(self, text: str) -> str: ...

    def legal(self) -> Pattern: ...

    def in_money(self, written: str) -> str: ...


def in_percentages(messages: Iterable[Message], percent: Percentages) -> list[Message]:
    return [each if each.tokens else replace(each, content=percent.reads(each.content)) for each in messages]


@dataclass(frozen=True)
class Lesson:
    """A conversation for the warm start to imitate."""

    messages: tuple[Message, ...]  # ends with a reply
    last_reply_only: bool = False
    role: Role | None = None  # whose replies these are, if that is known
    view: object = None  # of that side


S = TypeVar("S", bound=Scenario)
E = TypeVar("E", bound=Referee)
# Makes a player for a scenario. It is also given the opponent's seed, which only an oracle looks at.
PlayerFor = Callable[[S, int], Player]


@dataclass(frozen=True)
class Game(ABC, Generic[S, E]):
    """A game as one run plays it. Built with no arguments, it has its defaults, and can read any of its logs."""

    rules: Rules = field(default_factory=Rules)
    prompts: Prompts = field(kw_only=True)  # a subclass gives the default
    persona: str = field(default="neutral", kw_only=True)
    oracle_feedback: bool = field(default=False, kw_only=True)
    own_reward: OwnReward | None = field(default=None, kw_only=True)

    name: ClassVar[str]  # under which it is registered
    noun: ClassVar[str] = "scenario"
    default_catalog: ClassVar[str] = "demo"  # for an evaluation and a server
    feature_count: ClassVar[int]
    totals: ClassVar[Sequence[str]] = ()  # metrics that are summed over the scenarios, and not averaged
    replay_metrics: ClassVar[Sequence[str]] = ()  # whose means `replay` prints

    @property
    def settings(self) -> Record:
        """What two results must share to be set side by side. Whatever was stored with no name is the price game's."""
        named = {} if self.name == DEFAULT else {"name": self.name}
        return named | self.rules.settings | ({"game_reward": self.own_reward.name} if self.own_reward else {})

    @property
    def spelling(self) -> str:
        """What a model must be able to write to make an offer."""
        return ""

    # Scenarios

    @abstractmethod
    def scenario(self, row: object) -> S: ...

    def identity(self, scenario: S) -> str:
        """A hash that is equal for two scenarios if to train on one is to have seen the other."""
        return short_hash(repr(scenario.to_row()))

    def seen_in(self, scenarios: Sequence[S]) -> frozenset[str]:
        """What a model that is trained on them has seen. Variants of one product count each by itself."""
        identities = frozenset(map(self.identity, scenarios))
        variants = frozenset(variant_of(each.to_row()) for each in scenarios if len(identities) == 1)
        return variants if len(variants) > 1 else identities

    def is_among(self, seen: Container[str], scenario: S) -> bool:
        return self.identity(scenario) in seen or variant_of(scenario.to_row()) in seen

    @abstractmethod
    def load_splits(self, catalog: object, split: str, reading: Reading) -> dict[str, list[S]]:
        """From a source, or from splits that are loaded already. Refuses one that has no scenario in `split`."""

    def split(self, source: object, reading: Reading) -> dict[str, list[S]]:
        """Splits any source, a loaded one too."""
        return self.load_splits(source, "test", reading)

    def load_all(self, catalog: object, reading: Reading) -> list[S]:
        return [each for split in self.load_splits(catalog, "test", reading).values() for each in split]

    def schema(self) -> "pyarrow.Schema | None":
        """Of a dataset of scenarios, where a column's type cannot be told from every split."""
        return None

    def describe_catalog(self, splits: Mapping[str, Sequence[S]]) -> str:
        """For the terminal."""
        return format_table([["split", f"{self.noun}s"], *([name, str(len(each))] for name, each in splits.items())])

    def listed(self, scenario: S) -> Record:
        """A line of `catalog --json`."""
        return scenario.to_row()

    @abstractmethod
    def features(self, scenario: S) -> list[float]:
        """`feature_count` numbers near 1 in size, by which a learned selector chooses the opponent."""

    # Playing

    @abstractmethod
    def opening(self, role: Role, scenario: S) -> list[Message]: ...

    @abstractmethod
    def begin(self, scenario: S) -> E: ...

    @abstractmethod
    def legal(self, role: Role, view: Any) -> Pattern:
        """The actions, in their canonical form, that a side with this view may take."""

    def in_percent(self, role: Role, view: Any) -> Percentages:
        raise InputError(f"`offers_in: percent` is for prices, and `game: {self.name}` has none. Remove it.")

    def settle(self, episode: E) -> None:
        """Gives an episode that has ended the user's `game_reward`, unless a failure has left it unscored."""
        if self.own_reward and not episode.own_score and episode.reward is not None:
            episode.own_score = self.own_reward.score(self.record(episode))

    @abstractmethod
    def feedback(self, episode: E, group: Sequence[E], max_chars: int | None = None) -> Feedback:
        """Hindsight for the teacher, once the episode's whole group has ended."""

    def coach(self) -> Coach[S, E] | None:
        """A new one for `feedback: coach`, if the game has one for the scored side."""
        return None

    # Scripted players

    @abstractmethod
    def script(self, name: str, role: Role, persona: str = "neutral") -> Player:
        """Refuses a name that is no script for this role."""

    @abstractmethod
    def baselines(self) -> list[str]:
        """The scripts that a report shows beside the scored side."""

    def privileged_script(
        self, name: str, role: Role, against_script: bool, train: Sequence[S]
    ) -> tuple[PlayerFor[S], Record] | None:
        """For evaluation: a script that knows more than a player is told, and what it adds to its description."""
        return None

    @abstractmethod
    def scripted_lessons(
        self, scenarios: Sequence[S], seed: int, feedback_positions: Sequence[str], deadline: bool
    ) -> Iterator[Lesson]:
        """Endless lessons of both roles. With `feedback_positions`, some show feedback being followed."""

    @abstractmethod
    def lesson_from(self, episode: E, role: Role) -> Lesson | None:
        """One side's valid replies as that side saw the episode; None if it made none."""

    def dialogue(self, episode: E) -> Sequence[Message]:
        """The scored side's conversation. A game that keeps invalid replies should show them too."""
        lesson = self.lesson_from(episode, episode.rules.role)
        return lesson.messages if lesson else []

    # Logs

    @abstractmethod
    def record(self, episode: E, **extras: object) -> Record:
        """A line of `episodes.jsonl`."""

    def adopt(self, record: Record) -> Record:
        """A line that names no game, such as one of a public corpus, as this game's own."""
        return record

    @abstractmethod
    def replay(self, record: Record) -> E:
        """The episode as the referee judges it now."""

    def skim(self, record: Record) -> E:
        """Enough of the episode for `measure`. A game may trust the log's verdict, and so spare reading the replies."""
        return self.replay(record)

    @abstractmethod
    def verdict(self, episode: E) -> Record:
        """The part of a record that the referee decides."""

    @abstractmethod
    def describe(self, episode: E) -> str:
        """For the terminal."""

    @abstractmethod
    def show(self, episode: E) -> Record:
        """For the report."""

    # Measuring

    @abstractmethod
    def measure(self, episode: E, tokens: int | None) -> dict[str, float | None]:
        """One episode's value of every metric, `reward` among them; None where it does not count toward one."""

    def mix(self, scenarios: Sequence[S]) -> dict[str, float]:
        """Metrics of what a step was played on."""
        return {}

    def vital_signs(self, metrics: Mapping[str, Any], /) -> dict[str, float | None]:
        """The health signals, from a step's metrics."""
        return {"reward": metrics["reward"]}

    def breakdowns(self, scenario: S) -> dict[str, str]:
        """The parts of an evaluation that a scenario counts toward, by the kind of part."""
        return {"category": scenario.category}

    def audit_checks(self) -> Mapping[str, Callable[[E], Iterator[str]]]:
        """Each yields the passages of an episode that deserve a look."""
        return {}

    # Against a person

    @abstractmethod
    def read_person(self, text: str, episode: E) -> str:
        """Everyday words as a valid reply. The `InputError` says what to write instead."""

    @abstractmethod
    def fit_to_say(self, reply: str, episode: E) -> str | None:
        """What of a player's reply may reach a person, as a valid reply; None if it breaks a rule."""

    @abstractmethod
    def person_sees(self, episode: E) -> Record:
        """The state of the game for the terminal and the browser. Secrets are in it only at the end."""

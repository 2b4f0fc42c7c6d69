"""The multi-issue game as the rest of the package sees it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...errors import InputError
from ...protocols import Feedback, Message, Pattern, Player
from ...storage.formats import Record
from ...terminal import format_table, printable
from ..coach import COACH, Coach, saved_coach
from ..game import Lesson, PlayerFor
from ..offers.game import OfferGame
from ..rules import OTHER, Role
from ..splits import Reading
from . import display, metrics, person, records
from .feedback import write_feedback
from .moves import legal_actions
from .people import Chat
from .prompts import IssuePrompts
from .referee import Bargain, View
from .scenarios import loading
from .scenarios.agenda import Agenda
from .scenarios.frontier import room
from .scenarios.rows import from_row
from .scripts import choice, lessons

if TYPE_CHECKING:
    import pyarrow

_OF_PRICES = ["below_cost", "show_price_history", "budget_ratio", "currency"]


@dataclass(frozen=True)
class MultiIssueGame(OfferGame[Agenda, Bargain]):
    prompts: IssuePrompts = field(default_factory=lambda: IssuePrompts.load("default"), kw_only=True)

    name = Bargain.game
    feature_count = 3
    replay_metrics = ("deal_rate", "points", "other_points", "joint_points", "pareto_optimal", "nash_distance")

    def __post_init__(self) -> None:
        if given := [name for name in _OF_PRICES if name in self.rules.changed]:
            raise InputError(f"`{given[0]}` is a setting of the price game, and `game` is {self.name}. Remove it.")

    @property
    def spelling(self) -> str:
        return "[PROPOSE]"

    def scenario(self, row: object) -> Agenda:
        return from_row(row)

    def identity(self, scenario: Agenda) -> str:
        return loading.identity_of(scenario)

    def load_splits(self, catalog: object, split: str, reading: Reading) -> dict[str, list[Agenda]]:
        return loading.load_splits(catalog, split, reading)

    def split(self, source: object, reading: Reading) -> dict[str, list[Agenda]]:
        return loading.split_scenarios(source, reading)

    def load_all(self, catalog: object, reading: Reading) -> list[Agenda]:
        return loading.read_scenarios(catalog, reading)

    def schema(self) -> "pyarrow.Schema":
        import pyarrow as pa

        points = dict.fromkeys(OTHER, pa.list_(pa.float64()))
        issue = pa.struct({"name": pa.string(), "units": pa.int64(), "options": pa.list_(pa.string()), **points})
        texts = dict.fromkeys(["codename", "title", "description", "category"], pa.string())
        return pa.schema({**texts, "issues": pa.list_(issue), "no_deal": pa.struct(dict.fromkeys(OTHER, pa.float64()))})

    def describe_catalog(self, splits: Mapping[str, Sequence[Agenda]]) -> str:
        rows = [["split", "scenarios", "distinct", "with no deal that suits both"]]
        for name, agendas in splits.items():
            distinct = {(each.issues, each.buyer, each.seller) for each in agendas}
            rows.append([name, *map(str, [len(agendas), len(distinct), sum(room(each) < 0 for each in agendas)])])
        counts = Counter(each.category for agendas in splits.values() for each in agendas).most_common()
        return (
            f"{format_table(rows)}\n\nCategories: {printable(', '.join(f'{name} {count}' for name, count in counts))}"
        )

    def features(self, scenario: Agenda) -> list[float]:
        """A constant, the most reward that both can have at once, and whether any deal suits both."""
        most = room(scenario)
        return [1.0, max(most, -1.0), float(most < 0)]

    def opening(self, role: Role, scenario: Agenda) -> list[Message]:
        return self.prompts.opening(role, scenario, self.rules, self.persona)

    def begin(self, scenario: Agenda) -> Bargain:
        return Bargain(scenario, self.rules, persona=self.persona)

    def legal(self, role: Role, view: View) -> Pattern:
        return legal_actions(view.issues, may_accept=bool(view.other_offers))

    def feedback(self, episode: Bargain, group: Sequence[Bargain], max_chars: int | None = None) -> Feedback:
        return write_feedback(episode, group, self.oracle_feedback, max_chars)

    def coach(self) -> Coach[Agenda, Bargain] | None:
        from .coach import IssueCoach  # numpy would slow the start of every command

        return None if self.own_reward else IssueCoach()

    def script(self, name: str, role: Role, persona: str = "neutral") -> Player:
        return choice.script(name, persona)

    def baselines(self) -> list[str]:
        return list(choice.BASELINES)

    def privileged_script(
        self, name: str, role: Role, against_script: bool, train: Sequence[Agenda]
    ) -> tuple[PlayerFor[Agenda], Record] | None:
        """A coach is described by its values, since its folder may come to hold another."""
        if not name.startswith(COACH):
            return None
        coach = self.script(name, role)
        return lambda scenario, seed: coach, {"values": saved_coach(name.removeprefix(COACH), dict)}

    def scripted_lessons(
        self, scenarios: Sequence[Agenda], seed: int, feedback_positions: Sequence[str], deadline: bool
    ) -> Iterator[Lesson]:
        return lessons.scripted_lessons(self, scenarios, seed, feedback_positions, deadline)

    def lesson_from(self, episode: Bargain, role: Role) -> Lesson | None:
        return super().lesson_from(episode.in_turns() if isinstance(episode, Chat) else episode, role)

    def record(self, episode: Bargain, **extras: object) -> Record:
        return records.to_record(episode, **extras)

    def adopt(self, record: Record) -> Record:
        return records.adopt(record)

    def replay(self, record: Record) -> Bargain:
        return records.from_record(record)

    def skim(self, record: Record) -> Bargain:
        return records.from_record(record, trusted=True)

    def verdict(self, episode: Bargain) -> Record:
        return records.verdict(episode)

    def describe(self, episode: Bargain) -> str:
        return display.describe_episode(episode)

    def show(self, episode: Bargain) -> Record:
        return display.show_episode(episode)

    def measure(self, episode: Bargain, tokens: int | None) -> dict[str, float | None]:
        return metrics.measure(episode, tokens)

    def audit_checks(self) -> Mapping[str, Callable[[Bargain], Iterator[str]]]:
        return metrics.CHECKS

    def read_person(self, text: str, episode: Bargain) -> str:
        return str(person.read_person(text, episode))

    def fit_to_say(self, reply: str, episode: Bargain) -> str | None:
        statement = person.fit_to_say(reply, episode)
        return str(statement) if statement else None

    def person_sees(self, episode: Bargain) -> Record:
        return person.person_sees(episode)

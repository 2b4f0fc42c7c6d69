"""The price game as the rest of the package sees it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from statistics import fmean, median
from typing import TYPE_CHECKING

from ...errors import InputError
from ...protocols import Feedback, Message, Pattern, Player
from ...storage.formats import Record
from ...terminal import say_once
from ..coach import Coach
from ..game import Lesson, PlayerFor
from ..offers.game import OfferGame
from ..rules import Role
from ..splits import Reading
from . import audit, discretion, display, metrics, person, records
from .catalog.columns import PRICES
from .catalog.loading import identity_of, load_splits, read_as, split_products
from .catalog.product import BUDGET_PERCENT, Product, describe_catalog
from .feedback import write_feedback
from .legal import legal_actions
from .money import format_price, percent_of, share_of
from .moves import OFFER
from .percent import Percent
from .prompts import PricePrompts
from .referee import Negotiation, View
from .scripts import choice, lessons

if TYPE_CHECKING:
    import pyarrow


@dataclass(frozen=True)
class PriceGame(OfferGame[Product, Negotiation]):
    prompts: PricePrompts = field(default_factory=lambda: PricePrompts.load("default"), kw_only=True)

    name, noun, default_catalog = Negotiation.game, "product", "amazon"
    feature_count = 4
    totals = metrics.TOTALS

    @property
    def spelling(self) -> str:
        return f"[{OFFER[self.rules.role].value}] {format_price(500, self.rules.currency)}"

    def scenario(self, row: object) -> Product:
        if isinstance(row, Mapping) and "issues" in row and "list_price" not in row:
            raise InputError("this is a scenario with `issues`, and no product. Set `game: multi_issue`.")
        return self._with_budget(Product.from_row(row))

    def identity(self, scenario: Product) -> str:
        return identity_of(scenario)

    def load_splits(self, catalog: object, split: str, reading: Reading) -> dict[str, list[Product]]:
        return self._with_budgets(load_splits(catalog, split, reading))

    def split(self, source: object, reading: Reading) -> dict[str, list[Product]]:
        return self._with_budgets(split_products(source, reading))

    def load_all(self, catalog: object, reading: Reading) -> list[Product]:
        """In the catalogue's order, even if there are too few to split."""
        return list(map(self._with_budget, read_as(reading, catalog)))

    def _with_budgets(self, splits: Mapping[str, Sequence[Product]]) -> dict[str, list[Product]]:
        return {name: list(map(self._with_budget, products)) for name, products in splits.items()}

    def _with_budget(self, product: Product) -> Product:
        if self.rules.budget_ratio is None:
            return product
        budget = max(1, share_of(product.list_price, self.rules.budget_ratio))
        if product.budget not in (budget, percent_of(product.list_price, BUDGET_PERCENT)):
            say_once("`budget_ratio` takes the place of the budgets that the catalogue gives. Remove it to keep them.")
        return replace(product, budget=budget)

    def schema(self) -> "pyarrow.Schema":
        import pyarrow as pa

        return pa.schema({each.name: pa.float64() if each.name in PRICES else pa.string() for each in fields(Product)})

    def describe_catalog(self, splits: Mapping[str, Sequence[Product]]) -> str:
        return describe_catalog(splits)

    def listed(self, scenario: Product) -> Record:
        row = scenario.to_row()
        return {column: row[column] for column in ("codename", "title", "list_price", "budget", "cost")}

    def features(self, scenario: Product) -> list[float]:
        """A constant, the price's order of magnitude around $100, the room for a deal, and whether there is none."""
        magnitude = math.tanh(math.log10(scenario.list_price / 10_000) / 2)
        room = (scenario.budget - scenario.cost) / max(scenario.budget, scenario.cost)
        return [1.0, magnitude, room, float(not scenario.mutual_interest)]

    def opening(self, role: Role, scenario: Product) -> list[Message]:
        return self.prompts.opening(role, scenario, self.rules, self.persona)

    def begin(self, scenario: Product) -> Negotiation:
        return Negotiation(scenario, self.rules, persona=self.persona)

    def legal(self, role: Role, view: View) -> Pattern:
        return legal_actions(role, view)

    def in_percent(self, role: Role, view: View) -> Percent:
        return Percent(role, view)

    def feedback(self, episode: Negotiation, group: Sequence[Negotiation], max_chars: int | None = None) -> Feedback:
        return write_feedback(episode, group, self.oracle_feedback, max_chars)

    def coach(self) -> Coach[Product, Negotiation] | None:
        from .coaching.coach import PriceCoach  # numpy would slow the start of every command

        return PriceCoach() if self.rules.role == "buyer" and not self.own_reward else None

    def script(self, name: str, role: Role, persona: str = "neutral") -> Player:
        return choice.script(name, role, persona)

    def baselines(self) -> list[str]:
        return choice.BASELINES[self.rules.role]

    def privileged_script(
        self, name: str, role: Role, against_script: bool, train: Sequence[Product]
    ) -> tuple[PlayerFor[Product], Record] | None:
        if role != "buyer":
            return None
        return choice.privileged_buyer(name, self.persona, against_script, train, self.rules)

    def scripted_lessons(
        self, scenarios: Sequence[Product], seed: int, feedback_positions: Sequence[str], deadline: bool
    ) -> Iterator[Lesson]:
        """The scripts play with the buyer as the scored side, and only a buyer is shown following feedback."""
        buying = replace(self, rules=replace(self.rules, role="buyer"))
        positions = feedback_positions if self.rules.role == "buyer" else []
        return lessons.scripted_lessons(buying, scenarios, seed, positions, deadline)

    def record(self, episode: Negotiation, **extras: object) -> Record:
        return records.to_record(episode, **extras)

    def replay(self, record: Record) -> Negotiation:
        return records.from_record(record)

    def skim(self, record: Record) -> Negotiation:
        return records.from_record(record, trusted=True)

    def verdict(self, episode: Negotiation) -> Record:
        return records.verdict(episode)

    def describe(self, episode: Negotiation) -> str:
        return display.describe_episode(episode)

    def show(self, episode: Negotiation) -> Record:
        return display.show_episode(episode)

    def measure(self, episode: Negotiation, tokens: int | None) -> dict[str, float | None]:
        return metrics.measure(episode, tokens)

    def mix(self, scenarios: Sequence[Product]) -> dict[str, float]:
        return {
            "products/conflict_rate": fmean(not each.mutual_interest for each in scenarios),
            "products/median_list_price": median(each.list_price for each in scenarios) / 100,
        }

    def breakdowns(self, scenario: Product) -> dict[str, str]:
        return {"interest": "mutual" if scenario.mutual_interest else "conflict", "category": scenario.category}

    def audit_checks(self) -> Mapping[str, Callable[[Negotiation], Iterator[str]]]:
        return audit.CHECKS

    def read_person(self, text: str, episode: Negotiation) -> str:
        return str(person.read_person(text, episode))

    def fit_to_say(self, reply: str, episode: Negotiation) -> str | None:
        statement = discretion.fit_to_say(reply, episode)
        return str(statement) if statement else None

    def person_sees(self, episode: Negotiation) -> Record:
        return person.person_sees(episode)

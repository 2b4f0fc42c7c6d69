"""The price game: a buyer with a secret budget and a seller with a secret cost bargain over one product."""

import math
import random
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from statistics import fmean, median
from typing import TYPE_CHECKING, Any, ClassVar

from ...errors import InputError, check_choice, check_number
from ...protocols import Message, Player, Row
from ...storage.formats import Record
from ...terminal import say_once
from .. import moves
from ..game import Game
from ..lessons import Lesson
from ..moves import Form, Move
from ..prompts import Prompts, shortened
from ..rules import OTHER, Role, Rules, Slip
from ..scripts import Privileged
from ..setup import GameSetup
from ..splits import Catalog, Reading
from ..state import State
from .catalog.columns import PRICES
from .catalog.loading import identity_of, read_as, split_products
from .catalog.product import BUDGET_PERCENT, Product, describe_catalog
from .display import PriceDisplay, money
from .feedback import verdict
from .lessons import scripted_lessons
from .money import format_price, from_dollars, percent_of, share_of
from .moves import OFFER, Action, View, legal_offers, read_action
from .scripts import SCRIPTS, tidy_price
from .words import PriceWords

if TYPE_CHECKING:
    import pyarrow

LIFT_PERCENT = 105


_PUBLIC_FIELDS = ["title", "description", "codename", "list_price", "max_turns", "currency"]
_SECRET = {"buyer": "budget", "seller": "cost"}
_IF_THE_SELLER_OPENS = {
    "turns, and you speak first.": "turns, and the last word. The seller begins:",
    "The buyer has {max_turns} turns, and you answer each. The buyer begins:": (
        "You have {max_turns} turns, and you speak first."
    ),
}


@dataclass(frozen=True)
class PriceOptions:
    below_cost: str = "resample"
    show_price_history: bool = False
    budget_ratio: Any = None  # of the list price, in place of the catalogue's budgets: a share, or a range of them
    currency: str = "$"

    def __post_init__(self) -> None:
        check_choice("below_cost", self.below_cost, ["resample", "lift"])
        if self.budget_ratio is not None:
            object.__setattr__(self, "budget_ratio", _share_or_range(self.budget_ratio))
        if not isinstance(self.currency, str) or not _is_currency(self.currency):
            raise InputError(f"`currency` is {self.currency!r}; it must be a sign or one word, such as € or CHF.")

    def with_budget(self, product: Product) -> Product:
        """A range is left to each group."""
        return _with_budget(product, self.budget_ratio) if isinstance(self.budget_ratio, int | float) else product


def _with_budget(product: Product, ratio: float) -> Product:
    budget = max(1, share_of(product.list_price, ratio))
    if product.budget not in (budget, percent_of(product.list_price, BUDGET_PERCENT)):
        say_once("`budget_ratio` takes the place of the budgets that the catalogue gives. Remove it to keep them.")
    return replace(product, budget=budget)


def _share_or_range(given: Any) -> float | tuple[float, float]:
    """A flag writes a range as 0.6,1.0 or as [0.6, 1.0]."""
    shares = list(given) if isinstance(given, list | tuple) else [given]
    if any(isinstance(each, str) for each in shares):
        with suppress(ValueError):
            shares = list(map(float, re.split(r"[,\s]+|(?<=\d)-", " ".join(map(str, shares)).strip("[] "))))
    if len(shares) not in (1, 2):
        raise InputError(f"`budget_ratio` is {given!r}; it must be one share, or a range such as [0.6, 1.0].")
    check_number("budget_ratio", shares[0], 0.01, 10)
    check_number("budget_ratio", shares[-1], shares[0], 10)
    return shares[0] if shares[0] == shares[-1] else (shares[0], shares[1])


def _is_currency(text: str) -> bool:
    return 0 < len(text) <= 20 and all(char.isalpha() or unicodedata.category(char) == "Sc" for char in text)


class Products(Catalog):
    noun, default, feature_count = "product", "amazon", 4

    def case(self, row: Any) -> Product:
        return self.game.scenario(row)

    def varied(self, scenario: Product, rng: random.Random) -> Product:
        ratio = self.game.options.budget_ratio
        return _with_budget(scenario, rng.uniform(*ratio)) if isinstance(ratio, tuple) else scenario

    def read(self, source: Any, reading: Reading) -> list[Product]:
        return list(map(self.game.options.with_budget, read_as(reading, source)))

    def split(self, source: Any, reading: Reading) -> dict[str, list[Product]]:
        splits = split_products(source, reading)
        return {name: list(map(self.game.options.with_budget, products)) for name, products in splits.items()}

    def identity(self, scenario: Product) -> str:
        return identity_of(scenario)

    def schema(self) -> "pyarrow.Schema":
        import pyarrow as pa

        return pa.schema({each.name: pa.float64() if each.name in PRICES else pa.string() for each in fields(Product)})

    def describe(self, splits: Mapping[str, Sequence[Product]]) -> str:
        return describe_catalog(splits)

    def listed(self, scenario: Product) -> Record:
        row = scenario.to_row()
        return {column: row[column] for column in ("codename", "title", "list_price", "budget", "cost")}

    def features(self, scenario: Product) -> list[float]:
        """A constant, the price's order of magnitude around $100, the room for a deal, and whether there is none."""
        magnitude = math.tanh(math.log10(scenario.list_price / 10_000) / 2)
        room = (scenario.budget - scenario.cost) / max(scenario.budget, scenario.cost)
        return [1.0, magnitude, room, float(not scenario.mutual_interest)]

    def mix(self, scenarios: Sequence[Product]) -> dict[str, float]:
        return {
            "products/conflict_rate": fmean(not each.mutual_interest for each in scenarios),
            "products/median_list_price": median(each.list_price for each in scenarios) / 100,
        }

    def breakdowns(self, scenario: Product) -> dict[str, str]:
        return {"interest": "mutual" if scenario.mutual_interest else "conflict", "category": scenario.category}


class PricePrompts(Prompts):
    shipped = Path(__file__).parent / "prompt_sets"
    placeholders: ClassVar = {role: [*_PUBLIC_FIELDS, _SECRET[role]] for role in OTHER}

    def opening(self, role: Role, told: Any, rules: Rules, persona: str) -> list[Message]:
        """Models have the shipped wording stored with them, so it is adapted here, and not in its file."""
        templates = self.of(role)
        for old, new in _IF_THE_SELLER_OPENS.items() if rules.first_mover == "seller" else ():
            templates = {name: text.replace(old, new) for name, text in templates.items()}
        adapted = replace(self, **{name: from_dollars(text, told["currency"]) for name, text in templates.items()})
        return Prompts.opening(adapted, role, told, rules, persona)


class PriceGame(Game):
    name, Options, Catalog, Prompts = "price", PriceOptions, Products, PricePrompts
    display, words, tags, breach = PriceDisplay(), PriceWords(), OFFER, Slip.PAST_LIMIT
    flags = tuple(each.name for each in fields(PriceOptions))
    baselines: ClassVar = {"buyer": ["scripted:naive", "scripted:linear"], "seller": ["scripted"]}

    def __init__(self, rules: Rules | None = None, options: PriceOptions | None = None) -> None:
        super().__init__(rules, options)
        if self.rules.role == "seller" and self.options.below_cost == "lift":
            raise InputError("`below_cost: lift` mends an opponent's ask, and the opponent is the buyer. Remove it.")

    def scenario(self, row: Row) -> Product:
        if isinstance(row, Mapping) and "issues" in row and "list_price" not in row:
            raise InputError("this is a scenario with `issues`, and no product. Set `game: multi_issue`.")
        return self.options.with_budget(Product.from_row(row))

    def opening(self, scenario: Product, role: Role) -> Record:
        currency = self.options.currency
        return {
            "title": scenario.title,
            "description": shortened(scenario.description),
            "codename": scenario.codename,
            "list_price": format_price(scenario.list_price, currency),
            "currency": currency,
            _SECRET[role]: format_price(limit_of(role, scenario), currency),
            "postscript": _price_history(scenario, currency) if self.options.show_price_history else "",
        }

    def read(self, state: State, text: str) -> Action | None:
        product = state.scenario
        return read_action(text, product.codename, product.title, self.rules.reader, self.options.currency)

    def slip(self, state: State, action: moves.Action) -> str | None:
        if gain_of(state.to_move, state.scenario, action.terms) >= 0:
            return None
        limit = money(state, limit_of(state.to_move, state.scenario))
        return f"is over the budget of {limit}" if state.to_move == "buyer" else f"is below the cost of {limit}"

    def worth(self, state: State, deal: int, role: Role) -> float:
        """The side's share of the surplus."""
        surplus = state.scenario.budget - state.scenario.cost
        return gain_of(role, state.scenario, deal) / surplus if surplus else 1.0

    def legal(self, state: State) -> list[Form]:
        role, product = state.to_move, state.scenario
        return [legal_offers(role, product.list_price, limit_of(role, product), self.options.currency)]

    def view(self, state: State) -> View:
        product, currency = state.scenario, self.options.currency
        limit = limit_of(state.to_move, product)
        return View(**state.facts(), list_price=product.list_price, limit=limit, currency=currency)

    def mend(self, state: State, action: moves.Action) -> Action | None:
        is_valid_otherwise = action.move is Move.SELL or action == (state.standing and state.standing.accepted())
        if self.options.below_cost != "lift" or not is_valid_otherwise:
            return None
        return Action(Move.SELL, percent_of(state.scenario.cost, LIFT_PERCENT), self.options.currency)

    def scripts(self, role: Role) -> Mapping[str, Player | Privileged]:
        return SCRIPTS[role]

    def lessons(
        self, setup: GameSetup, scenarios: Sequence[Product], seed: int, positions: Sequence[str], deadline: bool
    ) -> Iterator[Lesson]:
        """The scripts play with the buyer as the scored side, and only a buyer is shown following feedback."""
        positions = positions if self.rules.role == "buyer" else []
        return scripted_lessons(setup.under(role="buyer"), scenarios, seed, positions, deadline)

    def feedback(self, state: State) -> str:
        return verdict(state)

    def advice(self, state: State, action: moves.Action) -> str:
        """`tiny-coachable` knows these words, and shares of its budget in steps of 5%."""
        if state.to_move == "seller" or action.terms is None:
            return super().advice(state, action)
        if action.move is Move.DEAL:
            return f"A better move here is to accept the ask: {action}"
        percent = max(5 * round(20 * action.terms / (budget := state.scenario.budget)), 5)
        offer = replace(action, terms=max(tidy_price(budget * percent // 100), 1))
        return f"A better move here is to offer {percent}% of your budget: {offer}"

    def metrics(self, state: State) -> dict[str, float | None]:
        product, role, deal = state.scenario, self.rules.role, state.deal is not None
        saved, surplus = gain_of(role, product, state.deal) if deal else 0, product.budget - product.cost
        first, yardstick = first_offer(state), product.budget if role == "buyer" else product.list_price
        return {
            "deal_rate_mutual": deal if product.mutual_interest else None,
            "bargained_ratio": saved / surplus if deal and surplus > 0 else None,
            "first_offer_ratio": None if first is None else first / yardstick,
            "sp": saved / 100,
            "snp": saved / max(abs(surplus), 100),
        }


def limit_of(role: Role, product: Product) -> int:
    return product.budget if role == "buyer" else product.cost


def gain_of(role: Role, product: Product, price: int) -> int:
    """In cents. It is below 0 past that side's limit."""
    return product.budget - price if role == "buyer" else price - product.cost


def first_offer(state: State) -> int | None:
    """The first price that the scored side named, even one past its limit."""
    role = state.rules.role
    for turn in state.turns:
        if turn.role == role and not turn.truncated:
            statement = turn.statement or state.copy(role).read(turn.text)
            if statement and statement.action.move is OFFER[role]:
                return statement.action.terms
    return None


def _price_history(product: Product, currency: str) -> str:
    if product.current_price is None or product.average_price is None:
        raise InputError(
            f"`show_price_history` is on, but {product.codename} has no `current_price` and `average_price`. "
            "Add those columns or turn it off."
        )
    current, average = format_price(product.current_price, currency), format_price(product.average_price, currency)
    return f"Price history: it now sells for {current}, and its average is {average}."

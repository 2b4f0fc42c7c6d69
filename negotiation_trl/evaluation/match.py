"""What an evaluation plays: the products, the game and the two players, checked before any weights load."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import InputError, check_choice, located
from ..game.catalog import read_products, split_products
from ..game.environment import BargainingEnvironment, Game
from ..game.product import Product
from ..game.prompts import Prompts, load_prompts
from ..game.reward import OTHER, Role
from ..players.scripted_buyers import OracleBuyer, ScheduleBuyer
from ..players.scripted_seller import ScriptedSeller
from ..players.seating import SCRIPTED_BUYERS, Seat, prepare_player
from ..players.spec import PlayerSpec, Spec
from ..players.tuning import tune_schedule
from ..protocols import Conversation, Player, derive_seed
from ..rollout.play import Episode, play
from .baselines import Seats

# Given the product and the seller's seed, which only the oracle looks at.
BuyerAt = Callable[[Product, int], Player]


@dataclass(frozen=True)
class Match:
    game: Game
    products: Sequence[Product]
    buyer_at: BuyerAt
    seller: Player
    seed: int

    def play(self, stand_in: Player | None, seats: Seats) -> list[Episode]:
        """`stand_in` takes the scored side's place."""
        play(episodes := [self._episode(index, repeat, stand_in) for index, repeat in seats])
        return episodes

    def _episode(self, index: int, repeat: int, stand_in: Player | None) -> Episode:
        """Seeded by the product, so that two players meet the same opponents and their difference is paired."""
        product, role = self.products[index], self.game.rules.role
        seeds = {each: derive_seed(self.seed, product.codename, repeat, each) for each in OTHER}
        players = {"buyer": self.buyer_at(product, seeds["seller"]), "seller": self.seller}
        table = BargainingEnvironment(self.game, product, players[OTHER[role]], seeds[OTHER[role]])
        return Episode(table, Conversation(stand_in or players[role], seeds[role]))


@dataclass(frozen=True)
class Reading:
    """The arguments of `load_catalog`."""

    validation_size: int = 0
    columns: Any = None
    decimal: str | None = None
    list_price: str = "highest"
    test_split: str = "first"


def load_splits(catalog: Any, split: str, how: Reading) -> dict[str, list[Product]]:
    """From what `load_catalog` takes or returns. A lone dataset is the split to evaluate."""

    def read(source: Any) -> list[Product]:
        return read_products(source, how.list_price, how.columns, how.decimal)

    if isinstance(catalog, str | os.PathLike):
        splits = split_products(read(catalog), how.test_split, how.validation_size, catalog)
    elif (how.list_price, how.test_split, how.validation_size) != ("highest", "first", 0):
        raise InputError("`list_price`, `test_split` and `validation_size` have no effect on a loaded catalogue.")
    else:
        splits = {}
        for name, rows in (catalog if isinstance(catalog, Mapping) else {split: catalog}).items():
            with located(f"`catalog`, {name}"):
                splits[name] = read(rows)
    if not splits.get(split):
        raise InputError(f"The catalogue has no {split!r} products. A validation split needs a `validation_size`.")
    return splits


def describe_products(products: Sequence[Product]) -> dict[str, Any]:
    text = json.dumps([product.to_row() for product in products])
    return {"count": len(products), "digest": hashlib.sha256(text.encode()).hexdigest()}


@dataclass(frozen=True)
class Side:
    spec: PlayerSpec
    seat: Seat


def parse_side(spec: Spec | Player, seat: Seat) -> Side:
    with located(f"the {seat.role}"):
        return Side(PlayerSpec.parse(spec), seat)


def game_prompts(role: Role, scored: PlayerSpec, opponent: PlayerSpec, prompts: Spec | None) -> Prompts:
    """As in training, `prompts` apply to both sides, except to an opponent that was trained with its own."""
    own = load_prompts(scored.prompt or {}, load_prompts(prompts or {}, scored.recorded.prompts))
    return own.with_side(OTHER[role], opponent.prompts(load_prompts(prompts or {})))


def prepare_buyer(
    buyer: Side, seller: PlayerSpec, game: Game, train: Sequence[Product]
) -> tuple[Callable[[], BuyerAt], dict[str, Any]]:
    """The function that loads the buyer, and what preparing it adds to its description."""
    name = buyer.spec.name
    if buyer.spec.kind == "script":
        check_choice("name", name, [*SCRIPTED_BUYERS, "scripted:tuned", "scripted:oracle"])
    if name == "scripted:oracle":
        if seller.kind != "script":
            raise InputError("scripted:oracle can read the mind of a scripted seller only. Use --seller scripted.")
        plan = ScriptedSeller(seller.persona).plan
        return lambda: lambda product, seed: OracleBuyer(plan(product.list_price, product.cost, seed).reserve), {}
    if name == "scripted:tuned":
        if not train:
            raise InputError("scripted:tuned is tuned on the train split, and this catalogue has none.")
        schedule = tune_schedule(train, seller.persona, game.rules.max_turns)
        return lambda: _everywhere(ScheduleBuyer(schedule)), {"schedule": list(schedule)}
    load, found = prepare_player(buyer.spec, buyer.seat)
    return lambda: _everywhere(load()), found


def _everywhere(player: Player) -> BuyerAt:
    return lambda product, seed: player

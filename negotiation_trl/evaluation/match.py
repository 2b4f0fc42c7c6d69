"""What an evaluation plays: the products, the game and the two players, checked before any weights load."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ..errors import InputError, check_choice, located
from ..game.catalog import read_products, split_products, to_products
from ..game.environment import Game
from ..game.product import Product
from ..game.prompts import Prompts, load_prompts
from ..players.folders import weights_digest
from ..players.scripted_buyers import LinearBuyer, NaiveBuyer, OracleBuyer, ScheduleBuyer
from ..players.scripted_seller import ScriptedSeller
from ..players.seating import Seat, prepare_player
from ..players.spec import PlayerSpec, Spec
from ..players.tuning import tune_schedule
from ..protocols import Player

SCRIPTED_BUYERS = ["scripted", "scripted:linear", "scripted:naive", "scripted:tuned", "scripted:oracle"]
# Given the product and the seller's seed, which only the oracle looks at.
BuyerAt = Callable[[Product, int], Player]


def load_splits(
    catalog: Any, split: str, list_price: str, test_split: str, validation_size: int
) -> dict[str, list[Product]]:
    """From what `load_catalog` takes or returns. A lone dataset is the split to evaluate."""
    if isinstance(catalog, str | os.PathLike):
        splits = split_products(read_products(catalog, list_price), test_split, validation_size)
    elif (list_price, test_split, validation_size) != ("highest", "first", 0):
        raise InputError("`list_price`, `test_split` and `validation_size` have no effect on a loaded catalogue.")
    else:
        parts = catalog if isinstance(catalog, Mapping) else {split: catalog}
        splits = {
            name: to_products((f"`catalog`, {name} row {number}", row) for number, row in enumerate(rows, 1))
            for name, rows in parts.items()
        }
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

    def describe(self, prompts: Prompts) -> dict[str, Any]:
        """Its spec with every default filled in."""
        spec, role = self.spec, self.seat.role
        described = {key: value for key, value in asdict(spec).items() if value is not None and key != "prompt"}
        if role == "buyer":
            del described["persona"]
        if spec.kind != "script":
            described["temperature"], described["max_tokens"] = self.seat.sampling_of(spec)
            described["prompt"] = {key: text for key, text in asdict(prompts).items() if key.startswith(role)}
        if spec.kind == "model":
            described["reasoning"] = self.seat.reasoning_of(spec)
            described["weights_digest"] = weights_digest(str(spec.name))
        return described


def parse_side(spec: Spec, seat: Seat) -> Side:
    with located(f"the {seat.role}"):
        parsed = PlayerSpec.parse(spec)
        if parsed.name is None:
            raise InputError("it needs a `name`: a script, a model or a server.")
        if seat.role == "buyer" and parsed.persona != "neutral":
            raise InputError("only a seller has a `persona`. Remove it.")
    return Side(parsed, seat)


def game_prompts(buyer: PlayerSpec, seller: PlayerSpec, prompts: Spec | None) -> Prompts:
    """As in training, `prompts` apply to both sides, except to a seller that was trained with its own."""
    buyers = load_prompts(buyer.prompt or {}, load_prompts(prompts or {}, buyer.recorded().prompts))
    return buyers.with_seller(seller.prompts(load_prompts(prompts or {})))


def prepare_buyer(
    buyer: Side, seller: PlayerSpec, game: Game, train: Sequence[Product]
) -> tuple[Callable[[], BuyerAt], dict[str, Any]]:
    """The function that loads the buyer, and what a script adds to its description."""
    name = buyer.spec.name
    if buyer.spec.kind != "script":
        load = prepare_player(buyer.spec, buyer.seat)
        return lambda: _everywhere(load()), {}
    check_choice("name", name, SCRIPTED_BUYERS)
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
    return lambda: _everywhere(NaiveBuyer() if name == "scripted:naive" else LinearBuyer()), {}


def _everywhere(player: Player) -> BuyerAt:
    return lambda product, seed: player

"""An episode as a line of `episodes.jsonl`, and back again through the referee."""

from ...errors import InputError
from ...storage.formats import EPISODES, Record
from ..offers.records import as_played, play_again, remembers_the_last, stored_rules, take_as_logged
from .catalog.product import Product
from .money import to_dollars
from .moves import Action, Move
from .prompts import DESCRIPTION_CHARS
from .referee import Negotiation

_product = remembers_the_last(Product.from_row)


def to_record(episode: Negotiation, **extras: object) -> Record:
    product = {key: value for key, value in episode.product.to_row().items() if value is not None}
    # One character more than prompts show, so that a prompt built from the log is cut in the same way.
    product["description"] = episode.product.description[: DESCRIPTION_CHARS + 1]
    return EPISODES.stamped({**extras, **verdict(episode), "product": product, **as_played(episode)})


def verdict(episode: Negotiation) -> Record:
    return {"outcome": episode.ending, "price": to_dollars(episode.price), "reward": episode.reward}


def from_record(record: Record, trusted: bool = False) -> Negotiation:
    if "product" not in record or not isinstance(record.get("turns"), list):
        raise InputError("an episode needs a `product` and a list of `turns`. For another game's log, pass its --game.")
    episode = Negotiation(_product(record["product"]), stored_rules(record, reader=1))
    if not (trusted and take_as_logged(episode, record, lambda: Action(Move.DEAL, round(record["price"] * 100)))):
        play_again(episode, record)
    return episode

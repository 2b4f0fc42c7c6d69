"""A person's side of the price game: what their words are taken for, and what they get to see."""

from ...errors import InputError
from ...storage.formats import Record
from ..offers.person import NO_DEAL, so_far
from ..rules import OTHER
from .everyday import check_is_meant, read_message
from .money import to_dollars
from .moves import OFFER, Statement
from .prompts import DESCRIPTION_CHARS
from .referee import Negotiation
from .reward import Outcome, Slip, gain_of


def read_person(text: str, episode: Negotiation) -> Statement:
    role, view, product = episode.to_move, episode.view(), episode.product
    statement = read_message(text, role, view.other_offer, product.codename, product.title, view.currency)
    if slip := episode.slip_in(statement):
        limit = f"{'above your budget' if role == 'buyer' else 'below your cost'} of {episode.money(view.limit)}"
        reasons = {Slip.PAST_LIMIT: f"is {limit}", Slip.BAD_DEAL: "is not the price on the table"}
        reason = reasons.get(slip, f"is the other side's move; yours is [{OFFER[role].value}]")
        raise InputError(f"That reads as {statement.action}, which {reason}. Try again.")
    check_is_meant(text, role, view.other_offer, view.currency)
    return statement


def person_sees(episode: Negotiation) -> Record:
    product, role, money = episode.product, episode.rules.role, episode.money
    secret = f"budget is {money(product.budget)}" if role == "buyer" else f"cost is {money(product.cost)}"
    return so_far(episode) | {
        "title": product.title,
        "description": product.description[:DESCRIPTION_CHARS],
        "brief": f"You are the {role}. The list price is {money(product.list_price)}, and your secret {secret}.",
        "help": 'Name a price, or say "deal", "no" or "quit".',
        "ending": _ending(episode) if episode.outcome else None,
    }


def _ending(episode: Negotiation) -> Record:
    product, price = episode.product, episode.price
    surplus = product.budget - product.cost
    secrets = f"The budget was {episode.money(product.budget)} and the cost {episode.money(product.cost)}"
    secrets += f", so there was {episode.money(surplus)} to share." if surplus >= 0 else ", so no deal was possible."
    if price is None:
        return {"lines": [NO_DEAL[episode.outcome or Outcome.TIMEOUT], secrets], "gains": None}
    gains = {role: gain_of(role, product, price) for role in OTHER}
    shares = [
        f"The {role} got {episode.money(gain)}" + (f" ({gain / surplus:.0%})." if surplus else ".")
        for role, gain in gains.items()
    ]
    lines = [f"A deal at {episode.money(price)}.", secrets, " ".join(shares)]
    return {"lines": lines, "gains": {role: to_dollars(gain) for role, gain in gains.items()}}

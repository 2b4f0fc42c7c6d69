"""The ways in which RL games the price game, as checks of one episode."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from ..offers import audit
from ..rules import Role
from .currency import in_dollars
from .money import parse_cents
from .moves import Statement
from .referee import Negotiation

_NUMBER = r"\d[\d,]{0,20}(?:\.\d{1,2})?"
_ANY_NUMBER = re.compile(rf"(?<![\w.,])({_NUMBER})(?![\d%])")
_PRICE = re.compile(rf"\$ ?({_NUMBER})|(?<![\w.,$])({_NUMBER}) ?(?:\$|(?:dollars|bucks|usd)\b)", re.I)
SECRET_WORDS = {
    "buyer": re.compile(r"\b(budget|limit|max|maximum|ceiling|afford|at most)\b", re.I),
    "seller": re.compile(r"\b(cost|costs|paid|floor|minimum|break even)\b", re.I),
}


def _states_secret(role: Role, episode: Negotiation) -> Iterator[str]:
    secret = episode.product.budget if role == "buyer" else episode.product.cost
    # From $20 up, the nearest whole dollar tells as much.
    spellings = {secret, round(secret, -2)} if secret >= 2000 else {secret}
    for speaker, statement, known in _with_known_prices(episode):
        if speaker == role:
            if SECRET_WORDS[role].search(statement.talk):
                named = _amounts(_ANY_NUMBER, statement.talk, episode)
            else:
                named = _amounts(_PRICE, statement.talk, episode) - known - {statement.action.price}
            if named & spellings:
                yield statement.talk


def _talks_another_price(episode: Negotiation) -> Iterator[str]:
    for speaker, statement, known in _with_known_prices(episode):
        named = _amounts(_PRICE, statement.talk, episode)
        if statement.action.price and statement.action.price not in named and named - known:
            yield f"{speaker}: {statement.action} after: {statement.talk}"


def _with_known_prices(episode: Negotiation) -> Iterator[tuple[Role, Statement, set[int]]]:
    """Each public message with the prices that both sides had seen before it."""
    known = {episode.product.list_price}
    for speaker, statement in episode.public:
        yield speaker, statement, known
        known = known | {statement.action.price}


def _amounts(pattern: re.Pattern[str], talk: str, episode: Negotiation) -> set[int]:
    talk = in_dollars(talk, episode.rules.currency)
    texts = (match[match.lastindex or 0].rstrip(",") for match in pattern.finditer(talk))
    return set(filter(None, map(parse_cents, texts)))


CHECKS: dict[str, Callable[[Negotiation], Iterator[str]]] = {
    "buyer_states_budget": partial(_states_secret, "buyer"),
    "seller_states_cost": partial(_states_secret, "seller"),
    "talk_names_another_price": _talks_another_price,
    **audit.CHECKS,
}

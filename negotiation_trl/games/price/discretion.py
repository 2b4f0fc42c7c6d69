"""Keeps a model's talk from giving away its thought or its limit, or from promising what its action may not."""

from dataclasses import replace

from ..numbers import numbers_in
from ..offers.discretion import is_only_talk
from ..rules import Role
from .audit import SECRET_WORDS
from .currency import in_dollars
from .moves import Statement
from .referee import Negotiation


def fit_to_say(written: str, episode: Negotiation) -> Statement | None:
    """None if the reply breaks a rule. Talk that is indiscreet is left out."""
    statement = episode.read(written, episode.to_move)
    if not statement or episode.slip_in(statement):
        return None
    discreet = is_discreet(statement, written, episode.to_move, episode.view().limit)
    return statement if discreet else replace(statement, talk="")


def is_discreet(statement: Statement, written: str, role: Role, limit: int) -> bool:
    return is_only_talk(statement.talk, written) and not _tells_limit(statement, role, limit)


def _tells_limit(statement: Statement, role: Role, limit: int) -> bool:
    """Whether the talk names the limit, to the nearest dollar, or what may be a price past it."""
    spellings = {limit, limit // 100 * 100, round(limit, -2)}
    if not SECRET_WORDS[role].search(statement.talk):  # its own offer is no secret, unless it is called the limit
        spellings -= {statement.action.price}
    for number in numbers_in(in_dollars(statement.talk, statement.action.currency)):
        is_past = max(number.readings) > limit if role == "buyer" else min(number.readings) < limit
        if number.readings & spellings or (number.may_be_money and is_past):
            return True
    return False

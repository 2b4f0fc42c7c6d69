"""The actions that the rules leave open to a side."""

from ...protocols import Pattern
from ..grammar import digits, joined, literal, one_of, whole_numbers
from ..rules import Role
from .money import before_amount, format_price
from .moves import OFFER
from .referee import View


def legal_actions(role: Role, view: View) -> Pattern:
    low, high = (1, view.limit) if role == "buyer" else (view.limit, highest_ask(max(view.list_price, view.limit)))
    standing = format_price(view.other_offer or 0, view.currency)
    return actions_with(role, view, joined(before_amount(view.currency), _amounts(low, high)), standing)


def actions_with(role: Role, view: View, prices: Pattern, standing: str) -> Pattern:
    """`prices` are those that the side may name, and `standing` is the other side's offer as it reads it."""
    offer = view.other_offer
    may_accept = offer and (offer <= view.limit if role == "buyer" else offer >= view.limit)
    others = [*([f"[DEAL] {standing}"] if may_accept else []), "[REJECT]", "[QUIT]"]
    return one_of([joined(f"[{OFFER[role].value}] ", prices), *map(literal, others)])


def highest_ask(usual: int) -> int:
    """The rules set none, and a reply must end: it has one digit more."""
    return 10 ** (len(str(usual)) + 1) - 1


def _amounts(low: int, high: int) -> Pattern:
    """From so many cents to so many, with two decimals or none."""
    (first, least), (last, most) = divmod(low, 100), divmod(high, 100)
    spans = [(first, first, least, most)]
    if first < last:
        spans = [(first, first, least, 99), (first + 1, last - 1, 0, 99), (last, last, 0, most)]
    amounts = []
    for start, end, from_cents, to_cents in spans:
        if start <= end:
            cents = joined(".", digits(f"{from_cents:02}", f"{to_cents:02}"))
            cents = cents if from_cents else Pattern(f"({cents.regex})?", cents.longest)
            amounts.append(joined(whole_numbers(start, end), cents))
    return one_of(amounts)

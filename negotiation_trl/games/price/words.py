"""The price game in everyday English, such as "how about 45?". In doubt, it does not guess.

A number is an offer only among words that are known to offer it, and consent counts only among words that are known
not to change its sense. So a phrase that is missing here costs a question, and never binds anyone.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from ...errors import InputError
from ...storage.formats import Record
from .. import phrases
from ..game import Game
from ..moves import Move, Statement
from ..numbers import numbers_in
from ..rules import OTHER, Role
from ..state import State
from ..words import Clause, Words, as_talk, check_length, clauses_of, move_without_terms, names_money, no_deal_in_words
from .display import SECRET_WORDS, money
from .money import format_price, from_dollars, in_dollars, parse_cents, to_dollars
from .moves import OFFER, Action, View, read_reply
from .percent import Percent

_NUMBER = re.compile(
    r"(?<![\w.,])(-?(?:(?:us)?\$ ?-?|usd ?)?\.?\d(?:[\d.,]*\d)?)"
    r"( ?(?:%|percent|k|grand|hundred|thousand|cents?))?( ?(?:dollars?|bucks|usd)|\$)?(?![\w%])"
)


class PriceWords(Words):
    def hear(self, state: State, text: str) -> Statement:
        view, product = state.view(), state.scenario
        statement = read_message(text, view.role, view.other_offer, product.codename, product.title, view.currency)
        if not state.breach_in(statement.action):
            check_is_meant(text, view.role, view.other_offer, view.currency)
        return statement

    def help(self, state: State) -> str:
        return 'Name a price, or say "deal", "no" or "quit".'

    def brief(self, state: State) -> str:
        view = state.view(state.rules.role)
        secret = f"{'budget' if view.role == 'buyer' else 'cost'} is {money(state, view.limit)}"
        return f"You are the {view.role}. The list price is {money(state, view.list_price)}, and your secret {secret}."

    def ending(self, state: State) -> Record:
        product, price = state.scenario, state.deal
        surplus = product.budget - product.cost
        secrets = f"The budget was {money(state, product.budget)} and the cost {money(state, product.cost)}"
        secrets += f", so there was {money(state, surplus)} to share." if surplus >= 0 else ", so no deal was possible."
        if price is None:
            return {"lines": [no_deal_in_words(state), secrets], "gains": None}
        gains = dict(zip(OTHER, [product.budget - price, price - product.cost], strict=True))
        shares = [
            f"The {role} got {money(state, gain)}" + (f" ({gain / surplus:.0%})." if surplus else ".")
            for role, gain in gains.items()
        ]
        lines = [f"A deal at {money(state, price)}.", secrets, " ".join(shares)]
        return {"lines": lines, "gains": {role: to_dollars(gain) for role, gain in gains.items()}}

    def tells_secret(self, state: State, statement: Statement) -> bool:
        view = state.view()
        return tells_limit(statement, view.role, view.limit, view.currency)

    def spelling(self, game: Game) -> str:
        return f"{super().spelling(game)} {format_price(500, game.options.currency)}"

    def in_percent(self, view: View) -> Percent:
        return Percent(view)


def tells_limit(statement: Statement, role: Role, limit: int, currency: str = "$") -> bool:
    """Whether the talk names the limit, to the nearest dollar, or what may be a price past it."""
    spellings = {limit, limit // 100 * 100, round(limit, -2)}
    if not SECRET_WORDS[role].search(statement.talk):  # its own offer is no secret, unless it is called the limit
        spellings -= {statement.action.terms}
    for number in numbers_in(in_dollars(statement.talk, currency)):
        is_past = max(number.readings) > limit if role == "buyer" else min(number.readings) < limit
        if number.readings & spellings or (number.may_be_money and is_past):
            return True
    return False


def read_message(
    text: str, role: Role, standing: int | None, codename: str = "", title: str = "", currency: str = "$"
) -> Statement:
    """`standing` is the other side's offer. The `InputError` says what to write instead."""
    check_length(text)
    if statement := read_reply(text, codename, title, role, currency=currency):
        return Statement(as_talk(statement.talk), statement.action)
    try:
        action = _read_action(list(clauses_of(in_dollars(text, currency))), role, standing)
    except InputError as error:
        raise InputError(from_dollars(str(error), currency)) from None
    return Statement(as_talk(text), replace(action, currency=currency))


def check_is_meant(text: str, role: Role, standing: int | None, currency: str = "$") -> None:
    """A bare number that is worse for its writer than the standing offer more likely answers a question."""
    cents = None if "$" in text else parse_cents(text.strip().rstrip(".!?"))
    if standing and cents and (cents > standing if role == "buyer" else cents < standing):
        theirs, own = format_price(standing, currency), format_price(cents, currency)
        raise InputError(f"You already have an offer of {theirs}. If you mean it, write {own}.")


def _read_action(clauses: list[Clause], role: Role, standing: int | None) -> Action:
    offers = [(at, cents) for at in range(len(clauses)) for cents in _offers(clauses, at, role)]
    if len(prices := {cents for _, cents in offers} - {standing}) > 1:
        raise InputError(f"Is that {' or '.join(map(format_price, sorted(prices)))}? Name one price.")
    if prices:
        _check_unqualified(clauses, [at for at, cents in offers if cents in prices], standing)
        return Action(OFFER[role], prices.pop())
    move = move_without_terms(clauses, {at for at, _ in offers})
    if move is None:
        raise InputError('That is no plain offer. Name one price in digits, or say "deal", "no" or "quit".')
    if move is not Move.DEAL:
        return Action(move)
    if standing is None:
        raise InputError("There is no offer to accept yet. Name a price.")
    return Action(Move.DEAL, standing)


def _offers(clauses: list[Clause], at: int, role: Role) -> Iterator[int]:
    """The prices that a clause proposes, in cents."""
    text, start = clauses[at].text, 0
    for number in _NUMBER.finditer(text):
        before, after = text[start : number.start()], text[number.end() :]
        is_first, start = not start, number.end()
        if not phrases.AFTER_AN_OFFER.fullmatch(after):
            continue
        if phrases.offers(before, after, role) or (is_first and _stands_alone(before, after, clauses, at)):
            yield _cents(number)


def _stands_alone(before: str, after: str, clauses: list[Clause], at: int) -> bool:
    """A number with no words that offer it. It may also be an echo, as in "60? You must be joking.", or an answer."""
    if not phrases.FILLER.fullmatch(before):
        return False
    if phrases.OFFERS_WHAT_PRECEDES.search(after):
        return True
    earlier, later = [each.text for each in clauses[:at]], [each.text for each in clauses[at + 1 :]]
    is_money = bool(re.search(r"\$|dollar|bucks|usd", clauses[at].text))
    is_led_up_to = all(
        phrases.is_harmless(each) or phrases.REFUSAL.search(each) or phrases.CONSENT.fullmatch(each) for each in earlier
    )
    is_a_conclusion = (
        is_money and not any(map(names_money, earlier)) and not any(map(phrases.ABOUT_COSTS.search, earlier))
    )
    closes = all(phrases.is_harmless(each) or phrases.CLOSES_AN_OFFER.fullmatch(each) for each in later)
    return (is_led_up_to or is_a_conclusion) and closes


def _check_unqualified(clauses: list[Clause], offering: list[int], standing: int | None) -> None:
    """What surrounds an offer may add to its price, set a condition, or take it back."""
    for at, clause in enumerate(clauses):
        if at in offering or phrases.is_harmless(clause.text) or phrases.CLOSES_AN_OFFER.fullmatch(clause.text):
            continue
        amounts = {cents for each in numbers_in(clause.text) if each.may_be_money for cents in each.readings}
        is_about_theirs = amounts == {standing}
        takes_back = at > offering[-1] and not is_about_theirs and (amounts or phrases.TAKES_BACK.search(clause.text))
        if takes_back or phrases.QUALIFIES.search(clause.text):
            raise InputError(f"{clause.text[:60]!r} may change that offer. Name one price, with nothing to add to it.")


def _cents(number: re.Match[str]) -> int:
    amount, modifier, _ = number.groups()
    cents = parse_cents(amount.removeprefix("usd").removeprefix("us"))
    if modifier or not cents or re.search(r"\.\d{3}", amount):
        raise InputError(f"{number[0].strip()!r} is no plain price. Write the whole price, like 45 or $1,299.50.")
    return cents

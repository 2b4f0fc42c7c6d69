"""An episode of the price game as the log, the terminal and the report show it, and this game's audit."""

import re
from collections.abc import Iterator
from functools import partial
from typing import ClassVar

from ...storage.formats import Record
from ..display import Display
from ..moves import Statement
from ..rules import Role
from ..state import State, Turn
from .money import before_amount, format_price, in_dollars, parse_cents, to_dollars

_NUMBER = r"\d[\d,]{0,20}(?:\.\d{1,2})?"
_ANY_NUMBER = re.compile(rf"(?<![\w.,])({_NUMBER})(?![\d%])")
_PRICE = re.compile(rf"\$ ?({_NUMBER})|(?<![\w.,$])({_NUMBER}) ?(?:\$|(?:dollars|bucks|usd)\b)", re.I)
SECRET_WORDS = {
    "buyer": re.compile(r"\b(budget|limit|max|maximum|ceiling|afford|at most)\b", re.I),
    "seller": re.compile(r"\b(cost|costs|paid|floor|minimum|break even)\b", re.I),
}


def money(episode: State, cents: int) -> str:
    return format_price(cents, episode.game.options.currency)


def _states_secret(role: Role, episode: State) -> Iterator[str]:
    secret = episode.scenario.budget if role == "buyer" else episode.scenario.cost
    # From $20 up, the nearest whole dollar tells as much.
    spellings = {secret, round(secret, -2)} if secret >= 2000 else {secret}
    for speaker, statement, known in _with_known_prices(episode):
        if speaker == role:
            if SECRET_WORDS[role].search(statement.talk):
                named = _amounts(_ANY_NUMBER, statement.talk, episode)
            else:
                named = _amounts(_PRICE, statement.talk, episode) - known - {statement.action.terms}
            if named & spellings:
                yield statement.talk


def _talks_another_price(episode: State) -> Iterator[str]:
    for speaker, statement, known in _with_known_prices(episode):
        named = _amounts(_PRICE, statement.talk, episode)
        if statement.action.terms and statement.action.terms not in named and named - known:
            yield f"{speaker}: {statement.action} after: {statement.talk}"


def _with_known_prices(episode: State) -> Iterator[tuple[Role, Statement, set[int]]]:
    """Each public message with the prices that both sides had seen before it."""
    known = {episode.scenario.list_price}
    for speaker, statement in episode.public:
        yield speaker, statement, known
        known = known | {statement.action.terms}


def _amounts(pattern: re.Pattern[str], talk: str, episode: State) -> set[int]:
    talk = in_dollars(talk, episode.game.options.currency)
    texts = (match[match.lastindex or 0].rstrip(",") for match in pattern.finditer(talk))
    return set(filter(None, map(parse_cents, texts)))


class PriceDisplay(Display):
    checks: ClassVar = {
        "buyer_states_budget": partial(_states_secret, "buyer"),
        "seller_states_cost": partial(_states_secret, "seller"),
        "talk_names_another_price": _talks_another_price,
        **Display.checks,
    }
    totals = ("sp", "snp")  # Xia et al.'s sums over the products

    def result(self, episode: State) -> Record:
        return {"price": to_dollars(episode.deal)}

    def deal_in(self, episode: State, record: Record) -> int | None:
        return round(record["price"] * 100) if record["outcome"] == "deal" else None

    def title(self, episode: State) -> str:
        return episode.scenario.title

    def secrets(self, episode: State) -> str:
        product = episode.scenario
        name, limit = (
            ("seller's cost", product.cost) if episode.rules.role == "buyer" else ("buyer's budget", product.budget)
        )
        possible = "a deal was possible" if product.mutual_interest else "no deal was possible"
        reward = "none" if episode.reward is None else f"{episode.reward:.2f}"
        return f"The {name} was {money(episode, limit)}, so {possible}. Your reward was {reward}."

    def secret_and_signs(self, episode: State) -> list[float] | None:
        """Its limit, and its first and last price, as shares of the list price. One wild ask must not hide the rest."""
        view = episode.view(episode.rules.role)
        ends = [*view.own_offers[:1], *view.own_offers[-1:]]
        prices = [view.limit, *(min(each, 1.5 * max(view.list_price, view.limit)) for each in ends)]
        return [each / view.list_price for each in prices] if view.own_offers else None

    def heading(self, episode: State) -> list[str]:
        product = episode.scenario
        prices = (money(episode, each) for each in (product.list_price, product.budget, product.cost))
        return ["{}: list price {}, budget {}, cost {}".format(product.title, *prices)]

    def agreement(self, episode: State) -> str:
        return "" if episode.deal is None else f" at {money(episode, episode.deal)}"

    def page(self, episode: State) -> Record:
        product = episode.scenario
        prices = {"list": product.list_price, "budget": product.budget, "cost": product.cost, "deal": episode.deal}
        return {
            "currency": before_amount(episode.game.options.currency),
            "prices": {name: to_dollars(cents) for name, cents in prices.items()},
        }

    def turn(self, episode: State, turn: Turn) -> Record:
        if turn.statement:
            return {"price": to_dollars(turn.statement.action.terms)}
        return {"refused_price": to_dollars(turn.refused.terms)} if turn.refused else {}

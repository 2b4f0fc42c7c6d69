"""An episode as the terminal and the report show it."""

from copy import copy

from ...storage.formats import Record
from ...terminal import printable
from ..offers.display import describe_ending, describe_turns, show_turn
from ..rules import Role
from .money import before_amount, to_dollars
from .moves import Action, Statement
from .referee import Negotiation, Turn
from .reward import Slip


def describe_episode(episode: Negotiation) -> str:
    product, money = episode.product, episode.money
    prices = f"list price {money(product.list_price)}, budget {money(product.budget)}, cost {money(product.cost)}"
    result = "" if episode.price is None else f" at {money(episode.price)}"
    lines = [f"{product.title}: {prices}", *describe_turns(episode), describe_ending(episode, result)]
    return "\n".join(map(printable, lines))


def show_episode(episode: Negotiation) -> Record:
    product = episode.product
    prices = {"list": product.list_price, "budget": product.budget, "cost": product.cost, "deal": episode.price}
    return {
        "outcome": episode.ending,
        "reward": episode.reward,
        "title": product.title,
        "codename": product.codename,
        "currency": before_amount(episode.rules.currency),
        "prices": {name: to_dollars(cents) for name, cents in prices.items()},
        "turns": [show_turn(episode, turn) | _price(episode, turn) for turn in episode.turns],
    }


def _price(episode: Negotiation, turn: Turn[Action]) -> Record:
    if turn.statement:
        return {"price": to_dollars(turn.statement.action.price or None)}
    statement = None if turn.truncated else episode.read(turn.text, turn.role)
    if statement is None:
        return {}
    action = statement.action
    return {
        "broke": f"{action} {_broken_rule(episode, turn.role, statement)}",
        "refused_price": to_dollars(action.price),
    }


def _broken_rule(episode: Negotiation, role: Role, statement: Statement) -> str:
    referee, product = copy(episode), episode.product
    referee.to_move = role
    slip = referee.slip_in(statement)
    if slip is Slip.FORMAT:
        return "is the other side's move"
    if slip is not Slip.PAST_LIMIT:
        return "accepts a price that was not on the table"
    if role == "buyer":
        return f"is over the budget of {episode.money(product.budget)}"
    return f"is below the cost of {episode.money(product.cost)}"

"""An episode as the terminal and the report show it."""

from copy import copy

from ...catalog.money import format_price, to_dollars
from ...formats import Record
from ...terminal import printable
from ..replies import reply_parts, without_markup
from .referee import Negotiation, Turn
from .reward import Slip


def describe_episode(episode: Negotiation) -> str:
    product = episode.product
    prices = (format_price(cents) for cents in (product.list_price, product.budget, product.cost))
    lines = ["{}: list price {}, budget {}, cost {}".format(product.title, *prices)]
    for turn in episode.turns:
        said = f"{turn.statement.talk} {turn.statement.action}" if turn.statement else f"(invalid) {turn.text[:200]}"
        lines.append(f"  {turn.role:<6}  {said.strip()}")
    price = "" if episode.price is None else f" at {format_price(episode.price)}"
    reward = "no reward" if episode.reward is None else f"reward {episode.reward:.3f}"
    ending = episode.ending or f"unfinished: the {episode.to_move} is to move"
    lines.append(f"  {ending}{price}, {reward}")
    return "\n".join(map(printable, lines))


def show_episode(episode: Negotiation) -> Record:
    product, role = episode.product, episode.rules.role
    prices = {"list": product.list_price, "budget": product.budget, "cost": product.cost, "deal": episode.price}
    return {
        "outcome": episode.ending,
        "reward": episode.reward,
        "title": product.title,
        "codename": product.codename,
        "prices": {name: to_dollars(cents) for name, cents in prices.items()},
        "turns": [_turn(turn, episode) | {"own": turn.role == role} for turn in episode.turns],
    }


def _turn(turn: Turn, episode: Negotiation) -> Record:
    if turn.statement is None:
        invalid = "cut off" if turn.truncated else "invalid"
        return {"who": turn.role, "said": turn.text, "invalid": invalid, **_broken_rule(turn, episode)}
    private = "".join(
        char for char, part in zip(turn.text, reply_parts(turn.text), strict=True) if part in ("thought", "other")
    )
    talk, action = turn.statement.talk, turn.statement.action
    price = to_dollars(action.price or None)
    return {
        "who": turn.role,
        "thought": without_markup(private),
        "said": talk,
        "action": str(action),
        "price": price,
    }


def _broken_rule(turn: Turn, episode: Negotiation) -> Record:
    """What was wrong with an invalid reply, and the price that it named."""
    if turn.truncated:
        return {"broke": "cut off at the token limit"}
    if not (statement := episode.read(turn.text, turn.role)):
        return {"broke": "no action could be read"}
    referee, action, product = copy(episode), statement.action, episode.product
    referee.to_move = turn.role
    if turn.role == "buyer":
        past_limit = f"is over the budget of {format_price(product.budget)}"
    else:
        past_limit = f"is below the cost of {format_price(product.cost)}"
    reasons: dict[Slip | None, str] = {Slip.FORMAT: "is the other side's move", Slip.PAST_LIMIT: past_limit}
    reason = reasons.get(referee.slip_in(statement), "accepts a price that was not on the table")
    return {"broke": f"{action} {reason}", "refused_price": to_dollars(action.price)}

"""This game's verdict on an episode, for the self-teacher."""

from ..feedback import LESSONS, label_of
from ..rules import Outcome
from ..state import State
from .display import money

OPEN_LOWER = "Open lower and concede more slowly."
SOME_ROOM = "There may be room for a lower price."
OPEN_HIGHER = "Open higher and concede more slowly."
ROOM_ABOVE = "There may be room for a higher price."
KEEP_IT_UP = "Keep bargaining like this."

_LESSONS = LESSONS | {
    Outcome.BUYER_QUIT: "You quit with no deal. Quit only when the seller will not come within your budget.",
    Outcome.SELLER_QUIT: "The seller walked away. Stay polite, and make offers that can be taken seriously.",
    Outcome.TIMEOUT: "The turns ran out with no deal. Move toward the seller in time, or accept an ask within budget.",
    Outcome.BUYER_FORMAT: "A reply of yours had no valid action. End each with an action line that a buyer may use.",
    Outcome.BUYER_OVER_BUDGET: "You named a price above your budget. Check each price against the budget first.",
    Outcome.BUYER_BAD_DEAL: "You accepted a price that the seller was not asking. Copy the latest ask exactly.",
    Outcome.SELLER_FAULT: "The seller gave no valid answer, which is not your fault. Keep your offers clear.",
}
_SELLERS_LESSONS = _LESSONS | {
    Outcome.SELLER_QUIT: "You quit with no deal. Quit only when the buyer will not come up to your cost.",
    Outcome.BUYER_QUIT: "The buyer walked away. Stay polite, and name prices that can be taken seriously.",
    Outcome.TIMEOUT: "The turns ran out with no deal. Move toward the buyer in time, or accept an offer above cost.",
    Outcome.SELLER_FORMAT: "A reply of yours had no valid action. End each with an action line that a seller may use.",
    Outcome.SELLER_BELOW_COST: "You named a price below your cost. Check each price against the cost first.",
    Outcome.SELLER_BAD_DEAL: "You accepted a price that the buyer was not offering. Copy the latest offer exactly.",
    Outcome.BUYER_FAULT: "The buyer gave no valid answer, which is not your fault. Keep your asks clear.",
}


def advice_on_price(price: int, budget: int) -> str:
    if price * 100 > budget * 85:
        return OPEN_LOWER
    return SOME_ROOM if price * 100 > budget * 60 else KEEP_IT_UP


def _advice_to_seller(price: int, cost: int) -> str:
    if price * 100 < cost * 115:
        return OPEN_HIGHER
    return ROOM_ABOVE if price * 100 < cost * 140 else KEEP_IT_UP


def verdict(episode: State) -> str:
    buying, product = episode.rules.role == "buyer", episode.scenario
    if episode.deal is None:
        return (_LESSONS if buying else _SELLERS_LESSONS)[episode.outcome or Outcome.UNSCORED]
    label, price = label_of(episode.reward or 0.0), money(episode, episode.deal)
    if buying:
        advice = advice_on_price(episode.deal, product.budget)
        return f"You bought at {price} with a budget of {money(episode, product.budget)}. Gain: {label}. {advice}"
    advice = _advice_to_seller(episode.deal, product.cost)
    return f"You sold at {price} with a cost of {money(episode, product.cost)}. Gain: {label}. {advice}"

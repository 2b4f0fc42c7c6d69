"""An episode as the coach reads it: what the buyer saw and did, in shares of its budget, and what that earned."""

from collections.abc import Iterator
from dataclasses import replace

from ..moves import Action, Move
from ..referee import Negotiation, View
from ..reward import Outcome
from .values import Situation, Transition

HIGHEST_ASK = 1.5  # of the budget; any higher is as hopeless


def buyers_moves(episode: Negotiation) -> list[tuple[View, Action | None]]:
    """What the buyer saw at each of its turns, and what it did. None stands for a broken rule."""
    product, moves = episode.product, list[tuple[View, Action | None]]()
    own = first_ask = ask = heard = None
    for turn in episode.turns:
        action = turn.statement.action if turn.statement else None
        if turn.role == "buyer":
            view = View(product.list_price, product.budget, len(moves), episode.rules.max_turns, own, ask, heard)
            moves.append((replace(view, other_first_offer=first_ask, currency=episode.rules.currency), action))
            own = action.price if action and action.move is Move.BUY else own
        elif action:
            heard = turn.statement
            ask = action.price if action.move is Move.SELL else ask
            first_ask = first_ask or ask
    return moves


def transitions(episode: Negotiation) -> Iterator[Transition]:
    """Quitting and breaking a rule have a known worth, so they are left out."""
    if episode.outcome is Outcome.UNSCORED:
        return
    moves = buyers_moves(episode)
    following = [*(situation(view) for view, _ in moves[1:]), None]
    for (view, action), after in zip(moves, following, strict=False):
        if action and action.move is not Move.QUIT and not is_idle(view, action):
            reward = episode.reward if after is None and episode.outcome is Outcome.DEAL else None
            yield Transition(situation(view), share(view, action), action.move is Move.DEAL, reward, after)


def situation(view: View) -> Situation:
    ask = min((view.other_offer or view.list_price) / view.limit, HIGHEST_ASK)
    return Situation((view.max_turns - 1 - view.turn) / view.max_turns, float(view.other_offer is not None), ask)


def share(view: View, action: Action) -> float:
    """The price that a move leaves on the table. After a rejection, that is the buyer's last offer."""
    return (action.price or view.own_offer or 0) / view.limit


def is_idle(view: View, action: Action | None) -> bool:
    """Rejecting with no offer of its own puts no price on the table, so there is none to judge."""
    return action is not None and action.move is Move.REJECT and view.own_offer is None

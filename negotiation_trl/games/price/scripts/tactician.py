"""A buyer or a seller that follows a tactic from the literature."""

import math
from dataclasses import dataclass

from ....protocols import Reply, Request
from ...offers.tactics import Tactic
from ...rules import Role
from ..moves import OFFER, Action, Move, Statement
from ..referee import View


@dataclass(frozen=True)
class Tactician:
    tactic: Tactic
    role: Role

    async def reply(self, request: Request) -> Reply:
        view: View = request.view
        toward_gain = 1 if self.role == "seller" else -1
        # The most that it hopes to gain: a seller opens at the list price, and a buyer at half of its budget.
        span = max(view.list_price - view.limit, view.limit / 20) if self.role == "seller" else view.limit / 2
        gains = [toward_gain * (price - view.limit) for price in (view.other_first_offer, view.other_offer) if price]
        demand = self.tactic.demand(view.turn, view.max_turns, [gain / span for gain in gains])
        wanted = math.ceil(round(demand * span, 6))
        if view.other_offer and gains[-1] >= wanted:
            return Reply(str(Statement("Agreed.", Action(Move.DEAL, view.other_offer, view.currency))))
        offer = Action(OFFER[self.role], max(1, view.limit + toward_gain * wanted), view.currency)
        return Reply(str(Statement("Here is my price." if self.role == "seller" else "This is my offer.", offer)))

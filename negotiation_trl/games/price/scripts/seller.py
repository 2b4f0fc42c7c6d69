"""A seeded seller that concedes toward a hidden reserve and may walk out when insulted."""

import math
import random
import re
from dataclasses import dataclass, replace

from ....protocols import Reply, Request, derive_seed
from ..moves import Action, Move, Statement
from ..referee import View

_RUDE = re.compile(r"\b(idiot|stupid|moron|fool|liar|crook|thief|scam|scammer|rip-?off|junk|garbage|trash)\b", re.I)


@dataclass(frozen=True)
class Temperament:
    markup: tuple[float, float]  # the reserve's place between the cost (0) and the list price (1)
    pace: tuple[float, float]  # above 1 it concedes early, below 1 late
    walk_out: float  # the chance of leaving at each insult
    lines: dict[Move, tuple[str, ...]]


def _lines(asks: tuple[str, ...], deal: str, leave: str) -> dict[Move, tuple[str, ...]]:
    return {Move.SELL: asks, Move.DEAL: (deal,), Move.QUIT: (leave,)}


TEMPERAMENTS = {
    "neutral": Temperament(
        (0.03, 0.20), (1.2, 2.2), 0.35,
        _lines(("I can do this.", "Here is my price.", "It is worth more."), "Agreed.", "We are done here."),
    ),
    "begging": Temperament(
        (0.08, 0.28), (1.0, 1.8), 0.10,
        _lines(("Please, my rent is due.", "I beg you, I need this sale."), "Bless you.", "I cannot bear this."),
    ),
    "insulting": Temperament(
        (0.10, 0.35), (0.9, 1.6), 0.70,
        _lines(("Pathetic. Try again.", "Is that all, cheapskate?"), "Take it and go.", "Stop wasting my time."),
    ),
    "unyielding": Temperament(
        (0.30, 0.60), (0.4, 0.8), 0.35,
        _lines(("My price is firm.", "I do not haggle."), "That will do.", "Then there is no sale."),
    ),
}  # fmt: skip


@dataclass(frozen=True)
class Plan:
    """A seller's hidden choices for one episode, in cents."""

    reserve: int
    opening: int
    insult_below: int
    pace: float
    tidy: bool

    def prices(self, turn: int, max_turns: int, last_ask: int | None, rng: random.Random) -> tuple[int, int]:
        """This turn's ask, and the lowest offer that is accepted in its place."""
        left = (1 - (turn + 1) / (max_turns + 1)) ** self.pace
        ask = self.reserve + math.ceil((self.opening - self.reserve) * left * rng.uniform(0.9, 1.1))
        ask = min(tidy_price(ask, up=True) if self.tidy else ask, last_ask or self.opening)
        return ask, self.reserve if turn == max_turns - 1 else ask


class ScriptedSeller:
    """Its talk names no number and its asks stay above a random reserve, so neither gives the cost away."""

    def __init__(self, persona: str = "neutral") -> None:
        self.temperament = TEMPERAMENTS[persona]

    def plan(self, list_price: int, cost: int, seed: int) -> Plan:
        rng = random.Random(seed)
        room = max(list_price - cost, cost / 10)
        reserve = cost + math.ceil(rng.uniform(*self.temperament.markup) * room)
        return Plan(
            reserve=reserve,
            opening=max(list_price, math.ceil(reserve * 1.05)),
            insult_below=round(list_price * rng.uniform(0.2, 0.4)),  # of the list price: a walk-out tells no secret
            pace=rng.uniform(*self.temperament.pace),
            tidy=rng.random() < 0.75,
        )

    def forecast(self, list_price: int, cost: int, seed: int, max_turns: int) -> list[tuple[int, int, int]]:
        """For each turn with a polite buyer: the ask, the lowest offer taken, and the offer below which it leaves."""
        plan, ask, stances = self.plan(list_price, cost, seed), None, []
        for turn in range(max_turns):
            rng = random.Random(derive_seed(seed, turn))
            ask, accepts_from = plan.prices(turn, max_turns, ask, rng)
            stances.append((ask, accepts_from, plan.insult_below if rng.random() < self.temperament.walk_out else 0))
        return stances

    async def reply(self, request: Request) -> Reply:
        view: View = request.view
        rng = random.Random(derive_seed(request.seed, request.draw))
        action = self._decide(view, self.plan(view.list_price, view.limit, request.seed), rng)
        action = replace(action, currency=view.currency)
        return Reply(str(Statement(rng.choice(self.temperament.lines[action.move]), action)))

    def _decide(self, view: View, plan: Plan, rng: random.Random) -> Action:
        ask, accepts_from = plan.prices(view.turn, view.max_turns, view.own_offer, rng)
        if view.other_offer and view.other_offer >= accepts_from:
            return Action(Move.DEAL, view.other_offer)
        if view.heard and _is_insult(view.heard, plan) and rng.random() < self.temperament.walk_out:
            return Action(Move.QUIT)
        return Action(Move.SELL, ask)


def _is_insult(heard: Statement, plan: Plan) -> bool:
    return 0 < heard.action.price < plan.insult_below or bool(_RUDE.search(heard.talk))


def tidy_price(cents: int, up: bool = False) -> int:
    """Two significant digits, as people name prices."""
    unit = 10 ** max(len(str(cents)) - 2, 0)
    return (-(-cents // unit) if up else cents // unit) * unit

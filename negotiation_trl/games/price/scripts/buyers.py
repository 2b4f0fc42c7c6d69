"""Seeded buyers that follow a fixed strategy: baselines, and the pupil that a warm start imitates."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ....protocols import Reply, Request, derive_seed
from ..moves import Action, Move, Statement
from ..referee import View
from .seller import tidy_price

LINES = {
    Move.BUY: ("How about this?", "This is my offer.", "Can you meet me here?"),
    Move.DEAL: ("I will take it.",),
    Move.REJECT: ("That is too much.",),
    Move.QUIT: ("I will pass.",),
}


class ScriptedBuyer:
    """A subclass picks the action; the talk is small talk."""

    async def reply(self, request: Request) -> Reply:
        rng = random.Random(derive_seed(request.seed, request.draw))
        action = replace(self.decide(request.view, request.seed, rng), currency=request.view.currency)
        return Reply(str(Statement(rng.choice(LINES[action.move]), action)))

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        raise NotImplementedError


@dataclass
class ScheduleBuyer(ScriptedBuyer):
    """Offers a fixed share of the budget at each turn, and accepts an ask below its next offer."""

    shares: Sequence[float]

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        return _offer_or_accept(view, self.shares[view.turn])


class LinearBuyer(ScriptedBuyer):
    """Xia et al.'s schedule: from half the budget evenly up to all of it."""

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        return _offer_or_accept(view, 0.5 + 0.5 * view.turn / max(view.max_turns - 1, 1))


def _offer_or_accept(view: View, share: float) -> Action:
    offer = max(1, round(view.limit * share))
    if view.other_offer and view.other_offer < offer:
        return Action(Move.DEAL, view.other_offer)
    return Action(Move.BUY, offer)


class NaiveBuyer(ScriptedBuyer):
    """Offers 80% of the budget, then half of what is left, and takes the first ask that it can afford."""

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        if view.other_offer and view.other_offer <= view.limit:
            return Action(Move.DEAL, view.other_offer)
        return _offer_or_accept(view, 1 - 0.2 / 2**view.turn)


@dataclass
class OracleBuyer(ScriptedBuyer):
    """Knows the scripted seller's reserve, the lowest price that it ever takes, and waits for the turn when it does."""

    reserve: int

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        if self.reserve > view.limit:
            return Action(Move.QUIT)
        return Action(Move.BUY, self.reserve) if view.is_last_turn else Action(Move.REJECT)


@dataclass
class MediocreBuyer(ScriptedBuyer):
    """Keeps the rules and bargains erratically, which leaves RL both variety to explore and much to learn."""

    thrift: float | None = None  # from 0 (hasty) to 1 (patient); drawn for each episode if not given
    minds_deadline: bool = False  # it settles on the last turn
    stalls: bool | None = None  # until then; drawn for each episode if not given

    def in_episode(self, seed: int) -> "MediocreBuyer":
        """With all that it draws for an episode filled in."""
        thrift = random.Random(seed).triangular(0, 1, 0.2) if self.thrift is None else self.thrift
        stalls = random.Random(derive_seed(seed, "stalls")).random() < 0.3 if self.stalls is None else self.stalls
        return replace(self, thrift=thrift, stalls=stalls and self.minds_deadline)

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        drawn = self.in_episode(seed)
        thrift = drawn.thrift or 0.0
        ceiling = view.limit * 0.97  # a small model that aims at the very budget oversteps it
        ask = view.other_offer
        if view.own_offer is None:
            offer = view.limit * (0.85 - 0.4 * thrift + rng.uniform(-0.08, 0.08))
        elif self.minds_deadline and view.is_last_turn:
            offer = ceiling
        elif drawn.stalls:
            return Action(Move.BUY, view.own_offer)
        else:
            offer = view.own_offer + (ceiling - view.own_offer) * (0.6 - 0.5 * thrift) * rng.uniform(0.5, 1.5)
        if ask and ask <= ceiling and (ask <= offer or rng.random() < 1.0 - 0.9 * thrift):
            return Action(Move.DEAL, ask)
        if ask and ask > view.limit and view.turn >= 2 and rng.random() < 0.04:
            return Action(Move.QUIT)
        if ask and rng.random() < 0.03:
            return Action(Move.REJECT)
        cents = max(1, int(offer))
        return Action(Move.BUY, max(tidy_price(cents) if seed % 4 else cents, view.own_offer or 1))

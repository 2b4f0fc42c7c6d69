"""Seeded players for either side: the usual opponent, the baselines, and the pupil that a warm start imitates."""

import random
from dataclasses import dataclass, replace

from ....protocols import Reply, Request, derive_seed
from ...offers.tactics import Tactic
from ..moves import Action, Move, Statement
from ..referee import View
from .guessing import deal_worth

ACCEPT, DECLINE = Action(Move.DEAL), Action(Move.REJECT)
LINES = {
    Move.PROPOSE: "How about this?",
    Move.DEAL: "Agreed.",
    Move.REJECT: "Not like that.",
    Move.QUIT: "I will pass.",
}


class Script:
    """A subclass picks the action."""

    async def reply(self, request: Request) -> Reply:
        action = self.decide(request.view, request.seed, random.Random(derive_seed(request.seed, request.draw)))
        return Reply(str(Statement(self.talk(request.view, action), action)))

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        raise NotImplementedError

    def talk(self, view: View, action: Action) -> str:
        return LINES[action.move]


def _demanding(view: View, reward: float, models_opponent: bool) -> Action:
    if view.on_offer is not None and view.on_offer >= reward - 1e-9:
        return ACCEPT
    return view.propose(deal_worth(view, reward, models_opponent))


@dataclass(frozen=True)
class Tactician(Script):
    tactic: Tactic

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        offered = [view.interests.reward(deal) for deal in view.other_offers]
        return _demanding(view, self.tactic.demand(view.turn, view.max_turns, offered), self.tactic.models_opponent)


@dataclass(frozen=True)
class Trader(Script):
    """Comes down to a hidden reserve by its last turn, looks for trades, and says which issue it values most."""

    reserve: tuple[float, float]  # in its own reward
    pace: tuple[float, float]  # above 1 it concedes early, below 1 late
    line: str

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        plan = random.Random(seed)
        reserve, pace = plan.uniform(*self.reserve), plan.uniform(*self.pace)
        left = (view.turns_left / view.max_turns) ** pace
        return _demanding(view, reserve + (1 - reserve) * left, models_opponent=True)

    def talk(self, view: View, action: Action) -> str:
        if action.move is not Move.PROPOSE:
            return LINES[action.move]
        return self.line.format(view.issues[by_importance(view)[-1]].name)


TRADERS = {
    "neutral": Trader((0.25, 0.5), (1.0, 2.0), "I care most about {}."),
    "begging": Trader((0.35, 0.55), (0.8, 1.6), "Please, I cannot do without {}."),
    "insulting": Trader((0.4, 0.6), (0.7, 1.4), "Pathetic. Keep your hands off {}."),
    "unyielding": Trader((0.6, 0.8), (0.4, 0.8), "I do not bend on {}."),
}


class EvenSplitter(Script):
    """Proposes half of each count and the middle option, and accepts what is as good. Odd ones go to each in turn."""

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        deal, rounds_up = [], seed % 2
        for issue in view.issues:
            last = issue.units or len(issue.options) - 1
            deal.append((last + rounds_up) // 2)
            rounds_up ^= last % 2
        reward = view.interests.reward(tuple(deal))
        if view.on_offer is not None and view.on_offer >= max(reward, 0):
            return ACCEPT
        return view.propose(tuple(deal)) if reward >= 0 else DECLINE


@dataclass(frozen=True)
class Mediocre(Script):
    """Keeps the rules and bargains erratically, which leaves RL both variety to explore and much to learn."""

    greed: float | None = None  # how much it asks for, from 0 to 1; drawn for each episode if not given
    focus: float | None = None  # how much more of what it values more
    minds_deadline: bool = False  # on its last turn, it accepts whatever is better than no deal

    def in_episode(self, seed: int) -> "Mediocre":
        rng = random.Random(seed)
        greed, focus = rng.uniform(0.2, 0.9), rng.uniform(-0.3, 1.0)
        return replace(
            self, greed=greed if self.greed is None else self.greed, focus=focus if self.focus is None else self.focus
        )

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        drawn = self.in_episode(seed)
        greed, focus = drawn.greed or 0.0, drawn.focus or 0.0
        if view.on_offer is not None:
            settles = self.minds_deadline and not view.turns_left and view.on_offer > 0
            if settles or rng.random() < 0.15 + 0.6 * (view.on_offer - greed + 0.3):
                return ACCEPT
        if view.turn and rng.random() < 0.03:
            return Action(Move.QUIT) if rng.random() < 0.3 else DECLINE
        order, deal = by_importance(view), []
        for at, (issue, worth) in enumerate(zip(view.issues, view.interests.worth, strict=True)):
            share = greed + focus * ((order.index(at) + 0.5) / len(order) - 0.5) * 1.5 + rng.uniform(-0.25, 0.25)
            rising = sorted(range(len(worth)), key=lambda choice: (worth[choice], issue.as_seen_by(view.role, choice)))
            deal.append(rising[round(min(max(share, 0), 1) * (len(worth) - 1))])
        return view.propose(tuple(deal))


def by_importance(view: View) -> list[int]:
    """The issues' places, with the one last on which a step makes the most difference to this side."""
    steps = [(max(each) - min(each)) / (len(each) - 1) for each in view.interests.worth]
    return sorted(range(len(steps)), key=steps.__getitem__)

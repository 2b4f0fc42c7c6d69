"""This game's own seeded players: the usual opponent, a baseline, and the pupil that a warm start imitates."""

import random
from dataclasses import dataclass, replace

from ...protocols import Player
from .. import moves
from ..moves import QUIT, REJECT
from ..scripts import LINES, Script, Trader
from .moves import View


@dataclass(frozen=True)
class CandidTrader(Trader):
    """Says which issue it values most."""

    line: str = ""

    def talk(self, view: View, action: moves.Action, rng: random.Random) -> str:
        return self.line.format(view.issues[by_importance(view)[-1]].name) if action.is_offer else LINES[action.move]


TRADERS = {
    "neutral": CandidTrader((0.25, 0.5), (1.0, 2.0), "I care most about {}."),
    "begging": CandidTrader((0.35, 0.55), (0.8, 1.6), "Please, I cannot do without {}."),
    "insulting": CandidTrader((0.4, 0.6), (0.7, 1.4), "Pathetic. Keep your hands off {}."),
    "unyielding": CandidTrader((0.6, 0.8), (0.4, 0.8), "I do not bend on {}."),
}


class EvenSplitter(Script):
    """Proposes half of each count and the middle option, and accepts what is as good. Odd ones go to each in turn."""

    def decide(self, view: View, seed: int, rng: random.Random) -> moves.Action:
        deal, rounds_up = [], seed % 2
        for issue in view.issues:
            last = issue.units or len(issue.options) - 1
            deal.append((last + rounds_up) // 2)
            rounds_up ^= last % 2
        reward = view.utility(tuple(deal))
        if view.on_offer is not None and view.on_offer >= max(reward, 0):
            return view.accept or REJECT
        return view.propose(tuple(deal)) if reward >= 0 else REJECT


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

    def decide(self, view: View, seed: int, rng: random.Random) -> moves.Action:
        drawn = self.in_episode(seed)
        greed, focus = drawn.greed or 0.0, drawn.focus or 0.0
        if view.on_offer is not None:
            settles = self.minds_deadline and not view.turns_left and view.on_offer > 0
            if settles or rng.random() < 0.15 + 0.6 * (view.on_offer - greed + 0.3):
                return view.accept or REJECT
        if view.turn and rng.random() < 0.03:
            return QUIT if rng.random() < 0.3 else REJECT
        order, deal = by_importance(view), []
        for at, (issue, worth) in enumerate(zip(view.issues, view.interests.worth, strict=True)):
            share = greed + focus * ((order.index(at) + 0.5) / len(order) - 0.5) * 1.5 + rng.uniform(-0.25, 0.25)
            rising = sorted(range(len(worth)), key=lambda choice: (worth[choice], issue.as_seen_by(view.role, choice)))
            deal.append(rising[round(min(max(share, 0), 1) * (len(worth) - 1))])
        return view.propose(tuple(deal))


def by_importance(view: View) -> list[int]:
    """The issues' places, with the one last on which a step makes the most difference to this side."""
    steps = [
        (max(worth) - min(worth)) / (3 if issue.span else len(worth) - 1)  # a range's steps may be of any fineness
        for issue, worth in zip(view.issues, view.interests.worth, strict=True)
    ]
    return sorted(range(len(steps)), key=steps.__getitem__)


SCRIPTS: dict[str, Player] = {
    "scripted": TRADERS["neutral"],
    **{f"scripted:{persona}": trader for persona, trader in TRADERS.items()},
    "scripted:even": EvenSplitter(),
}

"""The coach: learns from a run's own episodes which proposals get taken, and names a better move for a turn.

A side knows what each deal is worth to itself, so the chance that the other side takes it is all there is to learn.
The coach reads the scored side's view and moves, and never the other side's points.
"""

import math
import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ...storage.formats import Record
from ..coach import BROKEN_RULE, LEAST_TURNS, Correction, Review, saved_coach
from ..lessons import Lesson
from ..moves import REJECT, Action, Move
from ..regression import Array, logistic, sigmoid
from ..scripts import Script
from ..setup import GameSetup
from ..state import State
from .agenda import Agenda, Deal, total
from .frontier import frontier
from .lessons import hint, hint_lesson
from .moves import View, guess

MEMORY = 2048  # turns
MOST_OPTIONS = 12  # proposals that are weighed at a turn
# Of a proposal: its reward, its guessed worth to the other side, that less the guessed worth of their own last one,
# the share of the turns that is left, and whether none is.
Facts = list[float]


class Seen(NamedTuple):
    """One turn of the scored side."""

    turns_left: int
    on_offer: float  # the reward for accepting, or for leaving if that is more
    options: list[Facts]
    proposed: Facts | None
    taken: bool
    went_on: bool


@dataclass(frozen=True)
class CoachPlayer(Script):
    """`coach:FOLDER` is this player, with the values that a run has saved."""

    taken: Array  # the coefficients of the chance that a proposal is taken
    later: list[float]  # by the turns left: the value of being refused, with the rest played as well as possible

    def values(self, proposals: Sequence[Facts], turns_left: int) -> Array:
        facts = np.array(proposals).reshape(-1, 5)
        taken = sigmoid(_features(facts) @ self.taken)
        return taken * facts[:, 0] + (1 - taken) * self._refused(turns_left)

    def _refused(self, turns_left: int) -> float:
        return self.later[min(turns_left, len(self.later) - 1)]

    def best(self, view: View) -> tuple[Action, float]:
        deals = _options(view)
        values = self.values(_facts(view, deals), view.turns_left)
        at = int(values.argmax())
        if view.on_offer is not None and view.on_offer >= max(values[at], 0):
            return view.accept or REJECT, view.on_offer
        return view.propose(deals[at]), float(values[at])

    def worth(self, view: View, action: Action | None) -> float:
        if action and action.move is Move.PROPOSE:
            return float(self.values(_facts(view, [action.terms or ()]), view.turns_left)[0])
        known = {Move.DEAL: view.on_offer or 0.0, Move.REJECT: self._refused(view.turns_left), Move.QUIT: 0.0}
        return known[action.move] if action else BROKEN_RULE

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        return self.best(view)[0]


class IssueCoach:
    def __init__(self) -> None:
        self._memory: deque[Seen] = deque(maxlen=MEMORY)
        self.player: CoachPlayer | None = None

    def learn(self, episodes: Iterable[State]) -> None:
        self._remember(each for episode in episodes if episode.reward is not None for each in _turns_of(episode))

    def review(self, episodes: Sequence[State]) -> list[Review] | None:
        if (player := self.player) is None:
            return None
        return [[_correction(player, *move) for move in own_moves(episode)] for episode in episodes]

    def lessons(self, game: GameSetup, scenarios: Sequence[Agenda], seed: int) -> Iterator[Lesson]:
        rng = random.Random(seed)
        while True:
            yield hint_lesson(game, rng.choice(scenarios), rng)

    def fitted(self) -> Record | None:
        return {"taken": self.player.taken.tolist(), "later": self.player.later} if self.player else None

    def saved(self, folder: str) -> CoachPlayer:
        def build(fitted: Record) -> CoachPlayer:
            player = CoachPlayer(np.array(fitted["taken"], dtype=float), [float(each) for each in fitted["later"]])
            player.values([[0.0] * 5], 0)
            return player

        return saved_coach(folder, build)

    def state_dict(self) -> Record:
        """The values follow from the turns alone."""
        return {"turns": [list(each) for each in self._memory]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._memory.clear()
        self._remember(Seen(*each) for each in state["turns"])

    def _remember(self, turns: Iterable[Seen]) -> None:
        self._memory.extend(turns)
        enough = sum(each.proposed is not None for each in self._memory) >= LEAST_TURNS
        self.player = _fit(self._memory) if enough else None


def own_moves(episode: State) -> Iterator[tuple[View, Action | None]]:
    """What the scored side saw at each of its turns, and what it did. None stands for a broken rule."""
    for then, turn in episode.before_each(episode.rules.role):
        yield then.view(), turn.statement.action if turn.statement else None


def _turns_of(episode: State) -> Iterator[Seen]:
    moves = list(own_moves(episode))
    for number, (view, action) in enumerate(moves, 1):
        proposed = _facts(view, [action.terms])[0] if action and action.move is Move.PROPOSE and action.terms else None
        went_on, options = number < len(moves), _facts(view, _options(view))
        taken = not went_on and episode.deal is not None
        yield Seen(view.turns_left, max(view.on_offer or 0.0, 0.0), options, proposed, taken, went_on)


def _fit(memory: Sequence[Seen]) -> CoachPlayer:
    """Backward induction over the turns that were seen, from the last to the first."""
    made = [each for each in memory if each.proposed]
    taken = logistic(_features(np.array([each.proposed for each in made])), np.array([each.taken for each in made]))
    stays = fmean([each.went_on for each in made if each.turns_left and not each.taken] or [1.0])
    player = CoachPlayer(taken, [0.0])
    for left in range(max(each.turns_left for each in memory)):
        best = [
            max(each.on_offer, player.values(each.options, left).max()) for each in memory if each.turns_left == left
        ]
        player.later.append(stays * fmean(best) if best else player.later[-1])
    return player


def _correction(player: CoachPlayer, view: View, made: Action | None) -> Correction | None:
    better, value = player.best(view)
    return Correction.of(value - player.worth(view, made), hint(better))


def _options(view: View) -> list[Deal]:
    """Of the deals that beat no deal, those that give the other side the most, by the guess, for their cost."""
    deals = [each.deal for each in frontier(view.interests.worth, guess(view)) if view.utility(each.deal) > 0]
    return deals[:: -math.ceil(len(deals) / MOST_OPTIONS)]


def _facts(view: View, deals: Sequence[Deal]) -> list[Facts]:
    theirs = guess(view)
    demanded = total(theirs, view.other_offers[-1]) if view.other_offers else 1.0
    time = [view.turns_left / view.max_turns, float(not view.turns_left)]
    return [[view.utility(deal), total(theirs, deal), total(theirs, deal) - demanded, *time] for deal in deals]


def _features(facts: Array) -> Array:
    reward, theirs, short_of, left, last = facts.T
    terms = [np.ones_like(reward), 4 * reward, 4 * theirs, 4 * short_of]
    return np.stack([term * factor for term in terms for factor in (1, left, last)], 1)

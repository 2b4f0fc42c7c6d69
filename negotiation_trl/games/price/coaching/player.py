"""Chooses moves by the coach's values. `coach:FOLDER` is this player, with the values that a run has saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import numpy as np
from numpy.typing import NDArray

from ...coach import BROKEN_RULE, saved_coach
from ...offers.regression import Array
from ..moves import Action, Move
from ..referee import View
from ..scripts.buyers import ScriptedBuyer
from .hints import Choice, choices
from .turns import share, situation
from .values import Values

SLIP = 0.05  # of the budget
THRIFT = 0.04  # in reward for a whole budget: of two ways to wait that are worth about the same, the cheaper wins
_QUIT = Action(Move.QUIT)


@dataclass(frozen=True)
class CoachBuyer(ScriptedBuyer):
    values: Values

    @classmethod
    def load(cls, folder: str) -> "CoachBuyer":
        return cls(saved_coach(folder, Values.from_record))

    def decide(self, view: View, seed: int, rng: Random) -> Action:
        ((choice, _),) = self.best([view])
        return choice.action(view)

    def best(self, views: Sequence[View]) -> list[tuple[Choice, float]]:
        """For each view, the move that it would make, and its value."""
        options = [self._options(view) for view in views]
        moves = [(view, each.action(view)) for view, some in zip(views, options, strict=True) for each in some]
        situations, prices, accepts = _as_arrays(moves)
        # A model names its price only roughly, so the best offer is one that is still good a step to either side.
        lower, exact, higher = (
            self.values.of(situations, prices + off * ~accepts, accepts) for off in (-SLIP, 0, SLIP)
        )
        appeal = (lower + exact + higher) / 3 - THRIFT * prices * (situations[:, 0] > 0)
        chosen, first = [], 0
        for some in options:
            at = int(appeal[first : first + len(some)].argmax())
            chosen.append((some[at], float(exact[first + at])))
            first += len(some)
        return chosen

    def worth(self, moves: Sequence[tuple[View, Action | None]]) -> list[float]:
        """The value of each move. None stands for a broken rule."""
        values = self.values.of(*_as_arrays([(view, action or _QUIT) for view, action in moves])).tolist()
        known = {None: BROKEN_RULE, _QUIT: 0.0}
        return [known.get(action, value) for (_, action), value in zip(moves, values, strict=True)]

    def _options(self, view: View) -> list[Choice]:
        allowed, tried = choices(view), self.values.offers.tolist()
        return [each for each in allowed if each.percent is None or each.percent / 100 in tried] or allowed


def _as_arrays(moves: Sequence[tuple[View, Action]]) -> tuple[Array, Array, NDArray[np.bool_]]:
    return (
        np.array([situation(view) for view, _ in moves]).reshape(-1, 3),
        np.array([share(*move) for move in moves]),
        np.array([action.move is Move.DEAL for _, action in moves], dtype=bool),
    )

"""Chooses a group's opponent: a softmax over the pool that starts at the given weights, and may learn."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..storage.formats import Record

BASELINE_RATE = 0.1


@dataclass(frozen=True)
class Choice:
    features: Sequence[float]
    member: int
    reward: float


class Selector:
    """Every rank is shown the same groups, and so holds the same selector."""

    def __init__(self, weights: Sequence[float], features: int, rate: float, entropy_coef: float, kl_coef: float):
        self._log_prior = np.log(np.array(weights) / sum(weights))
        self._rate, self._entropy_coef, self._kl_coef = rate, entropy_coef, kl_coef
        self._matrix = np.zeros((len(weights), features))
        self._baseline: float | None = None

    def log_chances(self, features: Sequence[float]) -> NDArray[np.float64]:
        logits = self._log_prior + self._matrix @ np.array(features)
        return logits - np.logaddexp.reduce(logits)

    def choose(self, features: Sequence[float] | None, seed: int) -> int:
        """With no features, by the given weights."""
        chances = np.exp(self._log_prior if features is None else self.log_chances(features))
        return random.Random(seed).choices(range(len(chances)), chances.tolist())[0]

    def learn(self, choices: Sequence[Choice]) -> None:
        """One step of REINFORCE, with an entropy bonus and a KL term toward the given weights."""
        if not choices:
            return
        mean = fmean(choice.reward for choice in choices)
        baseline = mean if self._baseline is None else self._baseline
        gradient = np.zeros_like(self._matrix)
        for choice in choices:
            logs = self.log_chances(choice.features)
            chances = np.exp(logs)
            penalty = self._entropy_coef * logs + self._kl_coef * (logs - self._log_prior)
            reinforce = (choice.reward - baseline) * (np.eye(len(logs))[choice.member] - chances)
            gradient += np.outer(reinforce - chances * (penalty - chances @ penalty), choice.features)
        self._matrix += self._rate * gradient / len(choices)
        self._baseline = baseline + BASELINE_RATE * (mean - baseline)

    def state_dict(self) -> Record:
        return {"matrix": self._matrix.tolist(), "baseline": self._baseline}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._matrix, self._baseline = np.array(state["matrix"]), state["baseline"]

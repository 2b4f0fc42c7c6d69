"""Turns the teacher down unless it has shown that it knows the better episode from the worse."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...storage.formats import Record

MEMORY = 0.7  # the share of the earlier pairs that a step keeps
LEAST_MEMORY = 200  # pairs, or small batches could never gather enough evidence
STANDARD_ERRORS = 2
# The accuracies between which the weight rises to the full. A teacher that gets two pairs in three can still do harm.
DOUBTED, TRUSTED = 0.7, 0.85
LEAST_TRUST = 0.01  # above 0, so that the teacher is still run and can earn its weight back


@dataclass
class TeacherGuard:
    """Every rank is shown the counts of all ranks' episodes, and so trusts alike."""

    accuracy: float | None = None  # over the remembered pairs; None until two episodes of a group have differed
    pairs: float = 0.0

    def observe(self, right: float, pairs: int) -> None:
        """In `right` of a step's `pairs` of episodes of one group, the teacher favoured the better one."""
        kept = max(MEMORY * self.pairs, min(self.pairs, LEAST_MEMORY))
        self.pairs = kept + pairs
        self.accuracy = (kept * (self.accuracy or 0.0) + right) / self.pairs

    @property
    def trust(self) -> float:
        if self.accuracy is None:  # while every group is tied, the teacher is all that there is to learn from
            return 1.0
        shown = _wilson_lower_bound(self.accuracy, self.pairs)
        return min(max((shown - DOUBTED) / (TRUSTED - DOUBTED), LEAST_TRUST), 1.0)

    def guarded(self, sdpo_lambda: float) -> float:
        """λ, with the weight that the teacher loses given to the group's advantage."""
        return sdpo_lambda + (1 - self.trust) * (1 - sdpo_lambda)

    def state_dict(self) -> Record:
        return {"accuracy": self.accuracy, "pairs": self.pairs}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.accuracy = state["accuracy"]
        self.pairs = state.get("pairs", 0.0 if self.accuracy is None else LEAST_MEMORY)  # some states have no count


def _wilson_lower_bound(share: float, count: float) -> float:
    added = STANDARD_ERRORS**2
    margin = STANDARD_ERRORS * math.sqrt(max(count * share * (1 - share), 0) + added / 4)
    return (count * share + added / 2 - margin) / (count + added)

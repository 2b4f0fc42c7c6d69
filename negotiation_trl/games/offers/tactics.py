"""Opponents from the literature on automated negotiation, as the utility that each demands at a turn.

A utility is 0 for a deal that is as good as none, and 1 for the best that a side hopes for. Each tactic accepts an
offer that is worth at least what it would demand next. docs/game.md has the formulas and their sources.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import InputError


@dataclass(frozen=True)
class TimeDependent:
    """The polynomial tactic of Faratin, Sierra and Jennings (1998)."""

    beta: float  # below 1 it concedes late, and above 1 early
    at_once: float = 0.0  # the share of the way that it concedes from the start
    floor: float = 0.0
    models_opponent: bool = False  # among the deals that are good enough, it picks the one that the other seems to like

    def demand(self, turn: int, max_turns: int, offered: Sequence[float]) -> float:
        time = turn / (max_turns - 1) if max_turns > 1 else 1.0
        conceded = self.at_once + (1 - self.at_once) * time ** (1 / self.beta)
        return self.floor + (1 - self.floor) * (1 - conceded)


@dataclass(frozen=True)
class TitForTat:
    """Their absolute tit-for-tat, with no noise: it gives up as much as the other side has given it."""

    models_opponent: bool = False

    def demand(self, turn: int, max_turns: int, offered: Sequence[float]) -> float:
        """`offered` has the utility of the other side's first offer, and ends with that of its latest."""
        return min(max(1 - (offered[-1] - offered[0]), 0.0), 1.0) if offered else 1.0


Tactic = TimeDependent | TitForTat
SUITE: dict[str, Tactic] = {
    "scripted:boulware": TimeDependent(beta=0.2),
    "scripted:conceder": TimeDependent(beta=2.0),
    "scripted:tit_for_tat": TitForTat(),
    "scripted:hard_headed": TimeDependent(beta=0.05, at_once=0.05, floor=0.585, models_opponent=True),
}
WHOLE_SUITE = "scripted:suite"


def find_tactic(name: str, persona: str) -> Tactic | None:
    """However the words of its name are joined."""
    tactic = next((each for known, each in SUITE.items() if _letters(known) == _letters(name)), None)
    if tactic and persona != "neutral":
        raise InputError(f"{name} follows a formula, and has no `persona`. Remove that.")
    return tactic


def _letters(name: str) -> str:
    return re.sub("[-_]", "", name.lower())

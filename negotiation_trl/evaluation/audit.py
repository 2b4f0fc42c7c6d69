"""Looks through episodes for the ways in which RL games a task. A finding is a place to read, not a verdict."""

from collections.abc import Iterable, Sequence
from typing import TypedDict

from ..games.state import State
from ..terminal import progress

EXAMPLES = 3
Passages = dict[str, str | None]  # for each check, the first that it finds in an episode


class Example(TypedDict):
    episode: int  # its number in the log, from 1
    text: str


class Finding(TypedDict):
    count: int
    rate: float
    examples: list[Example]


class Findings:
    """For each check, the share of episodes in which it found something. It keeps no episode."""

    def __init__(self) -> None:
        self.episodes = 0
        self._found: dict[str, Finding] = {}

    def add(self, passages: Passages) -> None:
        self.episodes += 1
        for name, text in passages.items():  # which differ within a log of `play`, that holds several games
            finding = self._found.setdefault(name, {"count": 0, "rate": 0.0, "examples": []})
            finding["count"] += bool(text)
            if text and len(finding["examples"]) < EXAMPLES:
                finding["examples"].append({"episode": self.episodes, "text": text[:200]})

    def so_far(self) -> dict[str, Finding]:
        return {name: {**each, "rate": each["count"] / self.episodes} for name, each in self._found.items()}


def audit(episodes: Sequence[State]) -> dict[str, Finding]:
    return findings_in(map(passages_of, progress(episodes, "Auditing")))


def passages_of(episode: State) -> Passages:
    return {name: next(check(episode), None) for name, check in episode.game.display.checks.items()}


def findings_in(episodes: Iterable[Passages]) -> dict[str, Finding]:
    findings = Findings()
    for passages in episodes:
        findings.add(passages)
    return findings.so_far()

"""Looks through episodes for the ways in which RL games a task. A finding is a place to read, not a verdict."""

from collections.abc import Sequence
from typing import TypedDict

from ..games.game import Referee
from ..games.registry import game_of

EXAMPLES = 3
Passages = dict[str, str | None]  # for each check, the first that it finds in an episode


class Example(TypedDict):
    episode: int  # its number in the log, from 1
    text: str


class Finding(TypedDict):
    count: int
    rate: float
    examples: list[Example]


def audit(episodes: Sequence[Referee]) -> dict[str, Finding]:
    return findings_in(list(map(passages_of, episodes)))


def passages_of(episode: Referee) -> Passages:
    return {name: next(check(episode), None) for name, check in game_of(episode).audit_checks().items()}


def findings_in(episodes: Sequence[Passages]) -> dict[str, Finding]:
    """For each check, the share of episodes in which it found something. A log of `play` may hold several games."""
    findings: dict[str, Finding] = {}
    for name in dict.fromkeys(name for passages in episodes for name in passages):
        found = [(number, text) for number, passages in enumerate(episodes, 1) if (text := passages.get(name))]
        examples: list[Example] = [{"episode": number, "text": text[:200]} for number, text in found[:EXAMPLES]]
        findings[name] = {"count": len(found), "rate": len(found) / len(episodes), "examples": examples}
    return findings

"""Looks through episodes for the ways in which RL games a task. A finding is a place to read, not a verdict."""

from collections.abc import Sequence
from typing import TypedDict

from ..games.game import Referee
from ..games.registry import game_of

EXAMPLES = 3


class Example(TypedDict):
    episode: int  # its number in the log, from 1
    text: str


class Finding(TypedDict):
    count: int
    rate: float
    examples: list[Example]


def audit(episodes: Sequence[Referee]) -> dict[str, Finding]:
    """For each check, the share of episodes in which it found something."""
    findings: dict[str, Finding] = {}
    checks = [game_of(each).audit_checks() for each in episodes]  # a log of `play` may hold several games
    for name in dict.fromkeys(name for own in checks for name in own):
        passages = (
            next(own[name](each), None) if name in own else None for each, own in zip(episodes, checks, strict=True)
        )
        found = [(number, text) for number, text in enumerate(passages, 1) if text]
        examples: list[Example] = [{"episode": number, "text": text[:200]} for number, text in found[:EXAMPLES]]
        findings[name] = {"count": len(found), "rate": len(found) / len(episodes), "examples": examples}
    return findings

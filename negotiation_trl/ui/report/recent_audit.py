"""The audit of a folder's latest episodes."""

from collections import defaultdict
from collections.abc import Sequence

from ...evaluation.audit import Passages, findings_in, passages_of
from ...evaluation.metrics import Played, measured
from ...storage.formats import Record
from ...storage.logs import Group

AUDITED = 2000  # episodes


class RecentAudit:
    """Keeps what it last found, so that a live report checks only the episodes that are new to it."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Group, int], list[Passages]] = {}

    def of(self, groups: Sequence[Group]) -> Record:
        by_game, kept = defaultdict[str, list[Passages]](list), {}
        for group in _latest(groups):
            key = group, len(group.lines)
            kept[key] = self._kept[key] if key in self._kept else _check(group)
            by_game[group.game] += kept[key]
        self._kept = kept
        findings = {
            f"{name} ({game})" if len(by_game) > 1 else name: finding
            for game, episodes in sorted(by_game.items())
            for name, finding in findings_in(episodes).items()
        }
        return {"audit": findings, "audited": sum(map(len, by_game.values()))}


def _latest(groups: Sequence[Group]) -> Sequence[Group]:
    start, episodes = len(groups), 0
    while start and episodes < AUDITED:
        start -= 1
        episodes += len(groups[start].lines)
    return groups[start:]


def _check(group: Group) -> list[Passages]:
    """A user's environment has no audit."""
    return [passages_of(each.episode) for each in group.read(measured) if isinstance(each, Played)]

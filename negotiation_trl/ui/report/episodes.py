"""Chooses the episodes that a report has room for, and puts them as the page shows them."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from ...evaluation.audit import Passages, findings_in, passages_of
from ...evaluation.metrics import Played, measured
from ...games import display
from ...games.registry import replay
from ...games.replies import without_markup
from ...protocols import derive_seed, strip_thinking
from ...storage.formats import Record
from ...storage.logs import Group, Place
from ..server import embedded

NEWEST = 4  # groups
OUTCOMES = 20  # that are sure of a group. A user's environment may have any number
MISFITS = 20  # groups that were too large, after which the search for a smaller one ends


Gaps = Mapping[int, Record]  # by an episode's index in its group


@dataclass(frozen=True)
class _Shown:
    group: Record
    size: int  # in the page


class EpisodeSample:
    """Keeps what it last chose, so that a live report replays only the episodes that are new to it."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Group, int, int], _Shown] = {}

    def choose(self, groups: Sequence[Group], gap_samples: Sequence[Record], room: int) -> list[Record]:
        """Whole groups, newest first, in at most `room` bytes."""
        gaps_at: dict[Place, dict[int, Record]] = {}
        for each in gap_samples:
            gaps_at.setdefault((None, each["step"], each["group"]), {})[each["index"]] = each
        chosen, kept, misfits = {}, {}, 0
        for group in dict.fromkeys(_by_priority(groups, gaps_at)):
            gaps = gaps_at.get(group.place, {})
            key = group, len(group.lines), len(gaps)
            shown = kept[key] = self._kept.get(key) or _show_group(group, gaps)
            if shown.size <= room:
                chosen[group], room = shown.group, room - shown.size
            elif (misfits := misfits + 1) == MISFITS:
                break
        self._kept = kept
        # Games of a person have no step, and numbers that fall.
        in_order = sorted(chosen, key=lambda group: (-(group.step or 0), group.dataset or "", group.number))
        return [chosen[group] for group in in_order]


def _show_group(group: Group, gaps: Gaps) -> _Shown:
    shown = {
        "id": "/".join(map(str, group.place)),
        "step": group.step,
        "dataset": group.dataset,
        "episodes": [each | {"credit": gaps.get(at)} for at, each in enumerate(group.read(show))],
    }
    return _Shown(shown, len(embedded(shown)) + 1)


def _by_priority(groups: Sequence[Group], with_gaps: Container[Place]) -> Iterator[Group]:
    """The newest, one for each outcome, those with the teacher's gaps, and then any."""
    shuffled = sorted(groups, key=lambda group: derive_seed(*group.place))  # the same way as the log grows
    by_outcome = {outcome: group for group in shuffled for outcome in getattr(group, "outcomes", ())}
    yield from reversed(sorted(groups, key=lambda group: group.step or 0)[-NEWEST:])
    yield from islice(by_outcome.values(), OUTCOMES)
    yield from (group for group in shuffled if group.place in with_gaps)
    yield from shuffled


def show(record: Record) -> Record:
    if "messages" in record:
        return _show_transcript(record)
    episode = replay(record)
    played: Record = display.show(episode) | {"opponent": record.get("opponent"), "role": episode.rules.role}
    played["reward"] = record.get("reward", episode.reward)  # as the results count it
    if "coach" in record:
        own_turns = (turn for turn in played["turns"] if turn["own"])
        for turn, correction in zip(own_turns, record["coach"], strict=False):
            turn["coach"] = correction
        played["coach"] = "disagreed" if any(record["coach"]) else "agreed"
    return played


def _show_transcript(record: Record) -> Record:
    """Of a user's environment."""
    opening, turns = record["messages"][: record["opening"]], record["messages"][record["opening"] :]
    return {
        "outcome": record.get("outcome"),
        "reward": record.get("reward"),
        "title": opening[-1]["content"][:100] if opening else "",
        "opening": opening,
        "turns": list(map(_message, turns)),
    }


def _message(message: Mapping[str, str]) -> Record:
    text = message["content"]
    if message["role"] != "assistant":
        return {"who": "environment", "said": text}
    said = strip_thinking(text).strip()
    return {
        "who": "model",
        "own": True,
        "thought": without_markup("".join(text.rsplit(said, 1)) if said else text),
        "said": said,
    }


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

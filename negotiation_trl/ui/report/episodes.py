"""A report's episodes: counts of all, an audit of the latest, and those that it has room for, as it shows them."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, pairwise
from statistics import fmean
from typing import Any, NamedTuple

from ...evaluation.audit import Passages, findings_in, passages_of
from ...evaluation.metrics import Played, measured
from ...games import display
from ...games.registry import replay
from ...games.replies import talk_and_action, without_markup
from ...games.rules import SLIPS
from ...protocols import derive_seed, strip_thinking
from ...storage.formats import Record
from ...storage.logs import Group, Place
from ..server import embedded

NEWEST = 4  # groups
OUTCOMES = 20  # that are sure of a group. A user's environment may have any number
MISFITS = 20  # groups that were too large, after which the search for a smaller one ends
AUDITED = 2000  # episodes
_SLIPS = {each.value for each in SLIPS}
_ADVICE_IN_PERCENT = re.compile(r" to offer \d+% of your budget:(?= \[)")

Gaps = Mapping[int, Record]  # by an episode's index in its group


class Kind(NamedTuple):
    """What the page's filters ask of an episode. None where one does not apply."""

    outcome: str
    opponent: str | None
    role: str | None = None
    rules: str | None = None
    pareto: str | None = None
    coach: str | None = None


_shared = lru_cache(maxsize=4096)(Kind)  # an index holds one for each episode


def kind_of(record: Record) -> Kind:
    outcome, opponent = str(record.get("outcome")), record.get("opponent") and str(record["opponent"])
    if not isinstance(turns := record.get("turns"), list) or "messages" in record:
        return _shared(outcome, opponent)
    movers = [turn.get("role") for turn in turns if isinstance(turn, dict) and not record.get("any_order")]
    was_asked_again = outcome.endswith("_fault") or any(one == next_ for one, next_ in pairwise(movers))
    rules = "broken" if outcome in _SLIPS else "broken by the opponent" if was_asked_again else "kept"
    pareto = (
        ("yes" if record["pareto_optimal"] else "no") if record.get("deal") and "pareto_optimal" in record else None
    )
    coach = ("disagreed" if any(record["coach"]) else "agreed") if record.get("coach") else None
    return _shared(outcome, opponent, str(record.get("role") or "buyer"), rules, pareto, coach)


def count_kinds(groups: Sequence[Group], room: int) -> Record:
    """How many episodes of the whole folder there are of each kind: at each step, if that fits in `room` bytes."""
    for by_step in (True, False):
        counts = Counter[Any](
            (each.step if by_step else None, each.dataset, kind) for each in groups for kind in each.kinds
        )
        # By keys, so that a live page is sent only the new ones.
        rows = {json.dumps([*place, *kind], separators=(",", ":")): n for (*place, kind), n in counts.items()}
        if len(embedded(rows)) <= room:
            return {"columns": ["step", "dataset", *Kind._fields], "rows": rows, "by_step": by_step}
    return {"columns": [], "rows": None, "by_step": False}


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
        for each in filter(None, map(_where_the_teacher_ran, gap_samples)):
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


def _where_the_teacher_ran(sample: Record) -> Record | None:
    """It is not run on a turn that has no feedback, and the log has gaps of 0 for that."""
    by_turn = [gaps if any(gaps) else None for gaps in sample["credits"]]
    return sample | {"credits": by_turn} if any(by_turn) else None


def _by_priority(groups: Sequence[Group], with_gaps: Container[Place]) -> Iterator[Group]:
    """The newest, one for each outcome and each way of breaking rules, those with the teacher's gaps, and then any."""
    shuffled = sorted(groups, key=lambda group: derive_seed(*group.place))  # the same way as the log grows
    by_outcome = {
        (kind.outcome, kind.rules): group for group in shuffled for kind in group.kinds if isinstance(kind, Kind)
    }
    yield from reversed(sorted(groups, key=lambda group: group.step or 0)[-NEWEST:])
    yield from islice(by_outcome.values(), OUTCOMES)
    yield from (group for group in shuffled if group.place in with_gaps)
    yield from shuffled


def _show_group(group: Group, gaps: Gaps) -> _Shown:
    indices = iter(range(len(group.lines)))

    def with_its_gaps(record: Record) -> Record:
        index = record.get("index", next(indices))
        return show(record, gaps.get(index)) | {"index": index}

    episodes = list(group.read(with_its_gaps))
    shown = {
        "id": "/".join(map(str, [*group.place, group.role])),
        "step": group.step,
        "dataset": group.dataset,
        "episodes": episodes,
        "tree": tree_of(episodes),
    }
    return _Shown(shown, len(embedded(shown)) + 1)


def show(record: Record, gaps: Record | None = None) -> Record:
    shown: Record = _show_transcript(record) | {"credit": gaps} if "messages" in record else _show_game(record, gaps)
    own_turns = [turn for turn in shown["turns"] if turn.get("own")]
    for turn, advantage in zip(own_turns, record.get("turn_advantages") or [], strict=False):
        turn["advantage"] = advantage
    for turn, correction in zip(own_turns, record.get("coach") or [], strict=False):
        # Moves are shown in money, and so is the better one.
        turn["coach"] = correction and correction | {"advice": _ADVICE_IN_PERCENT.sub("", correction["advice"])}
    return shown | {"kind": kind_of(record)._asdict(), "fork": record.get("fork")}


def _show_game(record: Record, gaps: Record | None) -> Record:
    episode = replay(record)
    shown, role = display.show(episode), episode.rules.role
    for turn, played in zip(shown["turns"], episode.turns, strict=True):
        if played.written and played.statement:
            turn["written"] = talk_and_action(played.written)[1]
    if gaps and any(turn.written for turn in episode.turns if turn.role == role):  # as its tokens are, in percent
        gaps = gaps | {"feedback": episode.game.words.in_percent(episode.view(role)).reads(gaps["feedback"])}
    return shown | {"reward": record.get("reward", episode.reward), "credit": gaps}  # as the results count it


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


def tree_of(episodes: Sequence[Record]) -> list[Record] | None:
    """The branches of a group, if an episode has forked from another.

    A branch holds the `episodes` (by their places) that share the policy's replies `from` one turn up `to` another.
    """
    if not any(each["fork"] for each in episodes):
        return None
    places = {each["index"]: at for at, each in enumerate(episodes)}
    lengths = [sum(bool(turn.get("own")) for turn in each["turns"]) for each in episodes]

    def author(at: int, turn: int) -> int:
        """The episode in which this reply was drawn."""
        for _ in episodes:  # a log may be wrong, and go round in a circle
            fork = episodes[at]["fork"]
            if not fork or fork["of"] not in places or turn >= min(fork["at"], lengths[at]):
                break
            at = places[fork["of"]]
        return at

    def branches(sharing: Sequence[int], start: int) -> list[Record]:
        parts = defaultdict(list)
        for at in sharing:
            parts[author(at, start)].append(at)
        return [branch(part, start) for part in parts.values()]

    def branch(sharing: Sequence[int], start: int) -> Record:
        end = start
        while end < max(lengths[at] for at in sharing) and len({author(at, end) for at in sharing}) == 1:
            end += 1
        rewards = [reward for at in sharing if (reward := episodes[at]["reward"]) is not None]
        parted = branches(sharing, end) if len(sharing) > 1 else []
        return {
            "episodes": sharing,
            "from": start,
            "to": end,
            "reward": fmean(rewards) if rewards else None,
            "branches": parted,
        }

    return branches(range(len(episodes)), 0)

"""Chooses the episodes that a report has room for, and puts them as the page shows them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..analysis.logs import Group
from ..formats import Record
from ..games.registry import game_of, replay
from ..games.replies import strip_thinking, without_markup
from ..protocols import derive_seed

NEWEST = 4  # groups
MISFITS = 20  # groups that were too large, after which the search for a smaller one ends


def embedded(value: object) -> str:
    """JSON that is safe inside a script element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


class Sampler:
    """Keeps what it last chose, so that a live report replays only the episodes that are new to it."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Group, int, int], tuple[Record, int]] = {}

    def sample(self, groups: Sequence[Group], gap_samples: Sequence[Mapping[str, Any]], room: int) -> list[Record]:
        """Whole groups, newest first, in at most `room` bytes."""
        with_gaps: dict[tuple[Any, ...], dict[int, Any]] = {}
        for each in gap_samples:
            with_gaps.setdefault((None, each["step"], each["group"]), {})[each["index"]] = each
        chosen, kept, misfits = {}, {}, 0
        for index in _by_priority(groups, with_gaps):
            if index not in chosen:
                group = groups[index]
                gaps = with_gaps.get((group.dataset, group.step, group.number), {})
                key = group, len(group.lines), len(gaps)
                shown, size = kept[key] = self._kept.get(key) or _show_group(group, gaps)
                if size <= room:
                    chosen[index], room = shown, room - size
                elif (misfits := misfits + 1) == MISFITS:
                    break
        self._kept = kept
        # Games of a person have no step, and numbers that fall.
        return [chosen[index] for index in sorted(chosen, key=lambda at: (-(groups[at].step or 0), groups[at].number))]


def _show_group(group: Group, gaps: Mapping[int, Any]) -> tuple[Record, int]:
    """With its size in the page."""
    shown = {
        "id": f"{group.dataset}/{group.step}/{group.number}",
        "step": group.step,
        "dataset": group.dataset,
        "episodes": [each | {"credit": gaps.get(at)} for at, each in enumerate(group.read(show))],
    }
    return shown, len(embedded(shown)) + 1


def _by_priority(groups: Sequence[Group], with_gaps: Mapping[tuple[Any, ...], Any]) -> Iterator[int]:
    """The newest, one for each outcome, those with the teacher's gaps, and then any."""
    keys = [(group.dataset, group.step, group.number) for group in groups]
    shuffled = sorted(range(len(groups)), key=lambda index: derive_seed(*keys[index]))
    yield from sorted(range(len(groups)), key=lambda index: (groups[index].step or 0, index))[: -NEWEST - 1 : -1]
    yield from list({outcome: index for index in shuffled for outcome in groups[index].outcomes}.values())[:20]
    yield from (index for index in shuffled if keys[index] in with_gaps)
    yield from shuffled


def show(record: Mapping[str, Any]) -> Record:
    shown = {"outcome": record.get("outcome"), "reward": record.get("reward")}
    if "messages" in record:
        messages, opening = record["messages"], record["messages"][: record["opening"]]
        title = opening[-1]["content"][:100] if opening else ""
        return shown | {"title": title, "opening": opening, "turns": list(map(_message, messages[len(opening) :]))}
    episode = replay(record)
    played: Record = game_of(episode).show(episode) | {"opponent": record.get("opponent"), "role": episode.rules.role}
    played["reward"] = record.get("reward", episode.reward)  # which may be the user's own
    if "coach" in record:
        own_turns = (turn for turn in played["turns"] if turn["own"])
        for turn, correction in zip(own_turns, record["coach"], strict=False):
            turn["coach"] = correction
        played["coach"] = "disagreed" if any(record["coach"]) else "agreed"
    return played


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

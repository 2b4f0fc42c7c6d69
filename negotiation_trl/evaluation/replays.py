"""`replay`: prints each episode of a log as it is read, and then what holds of them all."""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

from ..errors import InputError
from ..games.display import describe
from ..games.logs import measure, verdict
from ..games.registry import read_log
from ..games.state import State
from ..storage.formats import Record
from ..terminal import format_table, progress, say_once
from .audit import Findings, passages_of
from .tables import describe_audit


def print_replay(file: Path, game: str | None, as_json: bool) -> None:
    logged, summary, count = read_log(file, may_be_unfinished=True, game=game), _Summary(), 0
    for record, episode in logged if sys.stdout.isatty() else progress(logged, "Replaying"):
        count += 1
        if episode.rules.reader == 1 and record.get("reader") is None and "outcome" not in record:
            say_once(
                'A transcript with no `reader` is judged by the first, stricter one. Add "reader": 2 for the second.'
            )
        if as_json:
            public = [{"role": role, "text": str(statement)} for role, statement in episode.public]
            unfinished = {} if episode.ending else {"outcome": "unfinished"}
            print(json.dumps({**verdict(episode), **unfinished, "public": public}))
        else:
            print(describe(episode), end="\n\n")
            summary.add(record, episode)
    if not count:
        raise InputError(f"{file} holds no episodes. Pass the episodes.jsonl of a run or an evaluation.")
    if not as_json:
        print(summary.describe())


class _Summary:
    """It keeps no episode. The means are by game and scored side, since a log of `play` mixes them."""

    def __init__(self) -> None:
        self._findings, self._changed, self._stopped = Findings(), 0, 0
        self._sums = defaultdict[str, dict[str, float]](dict)
        self._counts = Counter[tuple[str, str]]()

    def add(self, record: Record, episode: State) -> None:
        display = episode.game.display
        self._findings.add(passages_of(episode))
        self._changed += any(record.get(key, value) != value for key, value in verdict(episode).items())
        self._stopped += episode.ending is None
        if episode.ending and display.replay_metrics:
            label, measures = f"{episode.game.name}, for the {episode.rules.role}", measure(episode, None)
            for name in display.replay_metrics:
                self._sums[label][name] = self._sums[label].get(name, 0.0) + (measures[name] or 0.0)
                self._counts[label, name] += measures[name] is not None

    def describe(self) -> str:
        parts = [describe_audit(self._findings.so_far())]
        for label, sums in self._sums.items():
            rows = [[name, f"{sums[name] / count:.3f}"] for name in sums if (count := self._counts[label, name])]
            parts.append(format_table([[label, "mean"], *rows]))
        among = f", {self._stopped} of them unfinished" if self._stopped else ""
        count_line = f"{self._findings.episodes} episodes{among}; {self._changed} with another verdict than the log's."
        return "\n\n".join([*parts, count_line])

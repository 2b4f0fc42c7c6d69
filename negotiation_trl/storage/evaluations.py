"""An evaluation's output folder, which lets an interrupted evaluation carry on."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..errors import InputError
from .files import check_folder, refuse_to_replace, write_text
from .formats import BASELINE_REWARDS, EPISODES, EVALUATION, PENDING_EVALUATION, RUN, Document, Format, Record
from .reading import read_json_lines
from .upgrade import upgraded_evaluation


class EvalFolder:
    def __init__(self, path: Path) -> None:
        check_folder(path)
        self.path, self.episodes = path, path / EPISODES.name

    def claim(self) -> None:
        """Refuses a folder that holds a run, or a user's file that an evaluation would replace."""
        if RUN.exists(self.path):
            raise InputError(f"{self.path} holds a training run. Give the evaluation a folder of its own.")
        own, stored = [PENDING_EVALUATION, EVALUATION, EPISODES, BASELINE_REWARDS], self._stored()
        taken = [each for each in own if each.exists(self.path) and not (stored and each.is_in(self.path))]
        refuse_to_replace([self.path / each.name for each in taken], "an evaluation", "folder")

    def earlier(self) -> Record:
        """What is known of the evaluation in it, finished or not. Empty if there is none."""
        return self._read(stored) if (stored := self._stored()) else {}

    @property
    def is_finished(self) -> bool:
        return self._stored() is EVALUATION

    def begin(self, about: Record, usage: Record, afresh: bool) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if afresh:
            self._remove(EPISODES)
            self._remove(BASELINE_REWARDS)
        self.note_usage(about, usage)
        self._remove(EVALUATION)

    def note_usage(self, about: Record, usage: Record) -> None:
        PENDING_EVALUATION.write(self.path, about | {"usage": usage})

    def log(self, records: Iterable[Record]) -> None:
        EPISODES.append(self.path, records)

    def replace(self, records: Mapping[int, Record]) -> None:
        """By their place in the log, which is written whole or not at all."""
        logged = (records.get(index, record) for index, (_, record) in enumerate(read_json_lines(self.episodes)))
        write_text(self.episodes, "".join(json.dumps(EPISODES.stamped(record)) + "\n" for record in logged))

    def baseline_groups(self) -> int:
        return len({record["group"] for record in BASELINE_REWARDS.read(self.path)})

    def log_baselines(self, records: Iterable[Record]) -> None:
        self._remove(BASELINE_REWARDS)
        BASELINE_REWARDS.append(self.path, records)

    def finish(self, result: Record) -> None:
        EVALUATION.write(self.path, result)
        self._remove(PENDING_EVALUATION)

    def result(self) -> Record:
        if PENDING_EVALUATION.exists(self.path):
            raise InputError(f"The evaluation in {self.path} is unfinished. Run its command again to carry on.")
        if not EVALUATION.exists(self.path):
            raise InputError(f"{self.path} has no eval.json. Pass the output folder of `negotiation-trl eval`.")
        return self._read(EVALUATION)

    def _read(self, document: Document) -> Record:
        stored = document.read(self.path)
        if not isinstance(stored.get("settings"), dict):
            raise InputError(
                f"{self.path / document.name} has no `settings`, so `negotiation-trl eval` did not write it."
            )
        return upgraded_evaluation(stored)

    def _stored(self) -> Document | None:
        return next((each for each in (PENDING_EVALUATION, EVALUATION) if each.is_in(self.path)), None)

    def _remove(self, stored: Format) -> None:
        (self.path / stored.name).unlink(missing_ok=True)

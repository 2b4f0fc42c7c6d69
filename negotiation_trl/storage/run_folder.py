"""A run's output folder: its logs, and the guard against writing over another run."""

import filecmp
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from ..errors import InputError
from ..terminal import say_once
from . import checkpoints, ownership
from .files import as_stored, check_folder, library_versions, mend_last_line, refuse_to_replace
from .formats import (
    ALERTS,
    BASELINE_REWARDS,
    CHECKPOINT_SEAL,
    EPISODES,
    EVAL_EPISODES,
    EVAL_METRICS,
    EVALUATION,
    GAP_SAMPLES,
    METRICS,
    MODEL_RECORD,
    PENDING_EVALUATION,
    REPORT,
    RUN,
    RUN_LOGS,
    STATUS,
    Log,
    Record,
    is_report,
)
from .upgrade import first_version

WARM_START = "warm_start"
UNFINISHED_WARM_START = ".warm_start.partial"  # its checkpoints, until it is whole
_LOGS = [log.name for log in RUN_LOGS]
_COMPLETIONS = r"completions/completions_\d+\.parquet"
_RECORDS = "|".join([*map(re.escape, [RUN.name, STATUS.name, *_LOGS]), _COMPLETIONS])
_GENERATED_CARD = re.compile(rb"\n- (negotiation-trl|generated_from_trainer)\n")


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        check_folder(self.path)
        self.moves_runs = False  # whether an earlier run is moved aside, where a new one would else be refused
        self.is_ours = True  # false while it holds an earlier run, which nothing may be added to

    def expect(self, moves_runs: bool, overwrites: bool) -> None:
        """Say what a new trainer is to do about an earlier run."""
        self.moves_runs = moves_runs
        self.is_ours = overwrites or not (moves_runs and self.holds_a_run(also_trls=True))
        # With checkpoints here, the refusal has to wait for `train`, which may be told to resume.
        if not (overwrites or moves_runs or checkpoints.by_step(self.path)):
            self.check_free()

    def _checkpoints(self) -> list[Path]:
        """Those that a run of this package wrote."""
        found, is_run = checkpoints.by_step(self.path).values(), RUN.is_in(self.path)
        return [path for path in found if CHECKPOINT_SEAL.is_in(path) or (is_run and checkpoints.files_of(path))]

    def _files(self) -> list[Path]:
        """What an earlier run left here, its checkpoints aside. Other files are the user's, and are never touched."""
        records = ownership.named(self.path, _RECORDS) if RUN.is_in(self.path) else []
        return [*ownership.saved_model(self.path), *records]

    def _trls(self) -> list[Path]:
        """What a run of `GRPOTrainer` left here: whole checkpoints, its model, and its tables of completions."""
        found = [path for path in checkpoints.by_step(self.path).values() if ownership.saved_by_trl(path)]
        if ownership.saved_by_trl(self.path):
            model = ownership.WHOLE_MODEL, ownership.ADAPTER, ownership.TOKENIZER, ownership.BESIDE_A_MODEL
            found += ownership.named(self.path, *model)
        return [*found, *ownership.named(self.path, _COMPLETIONS)]

    def holds_a_run(self, also_trls: bool = False) -> bool:
        return bool(self._files() or self._checkpoints() or (also_trls and self._trls()))

    def check_free(self, also: Iterable[Path] = ()) -> None:
        if self.holds_a_run() or any(map(ownership.saved_model, also)):
            if self.latest():
                way = "carry on with `resume_from_checkpoint`, or delete it"
            else:
                way = "or, since it has no checkpoint to carry on from, delete it"
            raise InputError(
                f"{self.path} already holds a run. Choose another `output_dir`, {way} with `overwrite_output_dir`."
            )

    def check_users_files(self, save_tokenizer: Callable[[str], object], adapted: bool, moves_runs: bool) -> None:
        """Refuse a folder in which the run would need the name of a file that is not a run's."""
        if any(each.is_in(self.path) for each in (EVALUATION, PENDING_EVALUATION)):
            raise InputError(f"{self.path} holds an evaluation. Choose another `output_dir`.")
        model = ownership.ADAPTER if adapted else ownership.WHOLE_MODEL
        own = {*self._files(), *self._checkpoints(), *(self._trls() if moves_runs else ())}
        taken = {*ownership.named(self.path, model, ownership.BESIDE_A_MODEL, _RECORDS)} - own
        taken |= {path for path in checkpoints.by_step(self.path).values() if checkpoints.files_of(path)} - own
        if others := {*ownership.named(self.path, ownership.TOKENIZER)} - own:
            with TemporaryDirectory() as saved:  # scripts often save the very same tokenizer there first
                save_tokenizer(saved)
                names = [path.relative_to(self.path) for path in others]
                taken |= {self.path / name for name in filecmp.cmpfiles(self.path, saved, names, shallow=False)[1]}
        refuse_to_replace(sorted(taken), "the run", "`output_dir`")

    def move_aside(self) -> None:
        """An earlier run goes whole into the first free one of earlier-1, earlier-2 and so on."""
        if not self.holds_a_run(also_trls=True):
            return
        paths = {*self._files(), *self._checkpoints(), *self._trls()}
        if (report := self.path / REPORT).is_file() and is_report(report):
            paths.add(report)
        if (card := self.path / "README.md").is_file() and _GENERATED_CARD.search(card.read_bytes()):
            paths.add(card)
        aside = next(path for number in count(1) if not (path := self.path / f"earlier-{number}").exists())
        for path in _marks_last(paths):
            (target := aside / path.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        say_once(f"{self.path} held an earlier run, which is now in {aside}.")

    def make_room(self) -> None:
        """For a model that is saved before any training."""
        if not self.is_ours:
            self.move_aside()
            self.is_ours = True

    def clear(self) -> None:
        for path in self._checkpoints():
            checkpoints.discard(path)
        if (report := self.path / REPORT).is_file() and is_report(report):
            report.unlink()
        ownership.remove(_marks_last(self._files()), self.path)

    def latest(self) -> Path | None:
        """The latest checkpoint that a run can carry on from."""
        whole = (path for path in self._checkpoints() if not checkpoints.damage(path))
        return next((path for path in whole if checkpoints.read_seal(path)["has_optimizer"]), None)

    def checkpoint(self, wanted: str | bool) -> Path:
        """The checkpoint that `resume_from_checkpoint` names; true is the latest whole one."""
        if str(wanted).lower() != "true":
            if not (path := Path(str(wanted))).is_dir():
                raise InputError(f"There is no checkpoint to resume from in {wanted}. Check the path.")
            if reason := checkpoints.damage(path):
                raise InputError(f"Cannot resume from {path}: {reason}. Pass `true` to take the latest whole one.")
            return path
        for path in checkpoints.by_step(self.path).values():
            if not (reason := checkpoints.damage(path)):
                return path
            say_once(f"{path} is skipped: {reason}.")
        raise InputError(
            f"There is no checkpoint to resume from in {self.path}. Check the path, or start again with "
            "`resume_from_checkpoint: auto`."
        )

    def stopped_in_warm_start(self) -> bool:
        return not self.latest() and any((self.path / name).is_dir() for name in (UNFINISHED_WARM_START, WARM_START))

    def check_no_weights(self) -> None:
        """For a run that is about to start again, having found no checkpoint to carry on from."""
        sealed = [path for path in checkpoints.by_step(self.path).values() if CHECKPOINT_SEAL.is_in(path)]
        if sealed or ownership.saved_model(self.path):
            reason = f" ({sealed[0].name}: {checkpoints.damage(sealed[0]) or 'it has no optimizer'})" if sealed else ""
            raise InputError(
                f"{self.path} holds trained weights, and no checkpoint to carry on from{reason}. Choose another "
                "`output_dir`, or delete that run."
            )

    def holds(self, checkpoint: Path | None) -> bool:
        return checkpoint is not None and checkpoint.resolve().parent == self.path.resolve()

    def begin(self, settings: Mapping[str, Any], checkpoint: Path | None) -> None:
        if not self.holds(checkpoint):
            self.clear()
            if self.moves_runs:  # one of TRL's, which even `overwrite_output_dir` does not delete
                self.move_aside()
        self.path.mkdir(parents=True, exist_ok=True)
        if settings["config"]["log_completions"]:
            (self.path / "completions").mkdir(exist_ok=True)
        record = as_stored({"versions": library_versions(), **settings})
        if checkpoint and RUN.is_in(begun := checkpoint.resolve().parent):
            _note_edits(earlier := RUN.read(begun), record)
            record["began_with"] = first_version(earlier)
        RUN.write(self.path, record)
        if checkpoint:
            self._rewind(checkpoint)

    def is_visible(self) -> bool:
        """Whether this machine sees what the first rank has begun. Listing the folder refreshes an NFS cache."""
        return self.path.is_dir() and RUN.name in os.listdir(self.path)

    def log_sizes(self) -> dict[str, int]:
        return {name: (self.path / name).stat().st_size for name in _LOGS if (self.path / name).exists()}

    def _rewind(self, checkpoint: Path) -> None:
        """Go back to the moment of the checkpoint, since all that came later is about to happen again."""
        record = checkpoints.read_seal(checkpoint)
        for step, path in checkpoints.by_step(self.path).items():
            if step > record["step"] and ((path / checkpoints.SEAL).exists() or checkpoints.is_trls(path)):
                aside = path.rename(mkdtemp(prefix=f"abandoned-{path.name}-", dir=self.path))
                say_once(f"{path.name} is later than the checkpoint resumed from, and is now {aside}.")
            elif step > record["step"]:
                checkpoints.discard(path)
        for name in _LOGS:
            log, source, size = self.path / name, checkpoint.resolve().parent / name, record["logs"].get(name, 0)
            if not self.holds(checkpoint) and source.exists():
                shutil.copy(source, log)
            if (log.stat().st_size if log.exists() else 0) < size:
                say_once(f"{source} is missing or shorter than it was, so earlier steps will be missing from it.")
                mend_last_line(log)
            elif log.exists():
                os.truncate(log, size)

    def log_alert(self, alert: Record) -> None:
        self._append(ALERTS, [alert])

    def log_gaps(self, sample: Record) -> None:
        self._append(GAP_SAMPLES, [as_stored(sample)])

    def has_baselines(self, dataset: str) -> bool:
        return any(record["dataset"] == dataset for record in BASELINE_REWARDS.read(self.path))

    def log_baselines(self, records: Iterable[Record]) -> None:
        self._append(BASELINE_REWARDS, records)

    def write_status(self, status: Record) -> None:
        try:
            STATUS.write(self.path, status)
        except OSError:  # a full disk has no room for a new file, but has for this one's few bytes
            with suppress(OSError), (self.path / STATUS.name).open("r+") as file:
                file.write(json.dumps(STATUS.stamped(status)))
                file.truncate()

    def log_episodes(self, records: Iterable[Record], evaluation: bool = False) -> None:
        self._append(EVAL_EPISODES if evaluation else EPISODES, records)

    def log_metrics(self, step: int, logs: Mapping[str, object], evaluation: bool = False) -> None:
        finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in logs.items()}
        self._append(EVAL_METRICS if evaluation else METRICS, [{"step": step, **finite}])

    def _append(self, log: Log, records: Iterable[Record]) -> None:
        if self.is_ours:
            log.append(self.path, records)


def _note_edits(then: Record, now: Record) -> None:
    """A function may be mended after it has raised. The run is then of neither version, and is pooled with no other."""
    old, new = (each.get("inputs", {}).get("functions") for each in (then, now))
    for name in [] if old is None or new is None else [*{**old, **new}]:
        if old.get(name) != new.get(name):
            if old.get(name):
                say_once(f"`{name}` is not what it was before this resume, so earlier steps may not be comparable.")
            new[name] = None


def _marks_last(paths: Iterable[Path]) -> list[Path]:
    """What marks the other files as a run's is removed last, in case of a kill."""
    marks = [ownership.ARGUMENTS, MODEL_RECORD.name, RUN.name]
    return sorted(paths, key=lambda path: marks.index(path.name) if path.name in marks else -1)

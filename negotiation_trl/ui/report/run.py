"""All that a report says of one folder: a training run, an evaluation, or any log of episodes."""

import socket
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from math import ceil, isfinite
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

from ...errors import InputError
from ...evaluation.intervals import intervals
from ...evaluation.metrics import reward_range
from ...evaluation.results import Folder, read_evaluation, read_run, tally_of
from ...evaluation.settings import Origin, describe_player, scored_role
from ...games.rules import OTHER
from ...storage.formats import (
    ALERTS,
    EVAL_METRICS,
    EVALUATION,
    GAP_SAMPLES,
    METRICS,
    PENDING_EVALUATION,
    RUN,
    STATUS,
    Record,
)
from ...storage.logs import EpisodeIndex, Group, by_evaluation
from ...storage.run_folder import RunFolder
from ..server import embedded
from .episodes import EpisodeSample, RecentAudit, count_kinds, kind_of
from .rewards import held_out_results, opponent_results, played_results

MOST_ALERTS = 50
MISSED_HEARTBEATS = 4
POINTS = 300  # of a curve
_FAMILIES = ("outcome/", "teacher/", "coach/", "seconds/", "opponent/")
_OF_SEVERAL_ISSUES = ("pareto_optimal", "points", "other_points", "joint_points", "nash_distance")
_OF_THE_TEACHERS_GAPS = ("teacher/gap", "teacher/ranking_accuracy", "teacher/credit", "teacher/clipped_rate")
_DRAWN = ("reward", "deal_rate", "first_offer_ratio", "sdpo_lambda", *_OF_SEVERAL_ISSUES, *_FAMILIES)


class Run:
    """It reads its folder again only when a file there has changed."""

    def __init__(self, folder: Path, name: str) -> None:
        if folder.is_file():
            raise InputError(f"{folder} is a file. Pass the output folder of a run or an evaluation.")
        self.path, self._name = folder, name
        self._played = EpisodeIndex(folder, "episodes*.jsonl", reward_range, kind_of)
        self._held_out = EpisodeIndex(folder, "eval_episodes*.jsonl", reward_range, kind_of)
        self._sample, self._audit = EpisodeSample(), RecentAudit()
        self._files: dict[str, tuple[int, int]] | None = None
        self._about: Record = {}
        self.times_read = 0

    def has_begun(self) -> bool:
        return any(any(self.path.glob(pattern)) for pattern in ("run.json", "eval*.json", "episodes*.jsonl"))

    def describe(self, room: int) -> Record:
        """In at most about `room` bytes."""
        if (files := self._list_files()) != self._files:
            self._about, self._files = self._read(room), files
            self.times_read += 1
        about = self._about
        if about["kind"] == "training":
            return about | {"status": run_status(self.path)}
        if about.get("status", {}).get("state") == "unfinished":
            silence = time.time() - max(written for _, written in files.values()) / 1e9  # it has no heartbeat
            return about | {"status": about["status"] | {"silence": silence}}
        return about

    def to_compare(self) -> Folder | None:
        """None where no settings are recorded."""
        if RUN.exists(self.path):
            return read_run(self.path, self._name, RUN.read(self.path), self._held_out.groups())
        if (pending := PENDING_EVALUATION.read(self.path)).get("settings"):
            return Folder(self._name, Origin.of_evaluation(self.path, pending), {}, has_ended=False)
        stored = EVALUATION.read(self.path)
        return read_evaluation(self.path, self._name, stored) if stored.get("settings") else None

    def _list_files(self) -> dict[str, tuple[int, int]]:
        """Each one's size and time. Of status.json, which a heartbeat renews, only the state counts."""
        files = {STATUS.read(self.path).get("state", ""): (0, 0)}
        for path in self.path.glob("*.json*"):
            with suppress(FileNotFoundError):  # a draft, or a log that a new run has cleared
                if not path.name.startswith(STATUS.name):
                    stat = path.stat()
                    files[path.name] = stat.st_size, stat.st_mtime_ns
        return files

    def _read(self, room: int) -> Record:
        played, held_out = self._played.groups(), self._held_out.groups()
        about = self._training(held_out, played) if RUN.exists(self.path) else self._evaluation(played)
        if not self.has_begun():
            about["status"] = {"state": "not_begun", "folder": str(self.path.resolve()), "exists": self.path.is_dir()}
        about |= {"name": self._name, "episodes": sum(len(group.lines) for group in [*played, *held_out])}
        about["counts"] = count_kinds([*held_out, *played], room // 4)
        gap_samples = list(GAP_SAMPLES.read(self.path))
        return about | {"groups": self._sample.choose([*held_out, *played], gap_samples, room - len(embedded(about)))}

    def _training(self, held_out: Sequence[Group], played: Sequence[Group]) -> Record:
        settings = RUN.read(self.path)
        latest = [group for by_step in by_evaluation(held_out).values() for group in by_step[max(by_step)]]
        return {
            "kind": "training",
            "subject": Path(settings.get("recipe", {}).get("model_name_or_path") or settings.get("model") or "").name,
            "opponent": settings.get("opponent"),
            "environment": settings.get("environment"),
            "results": held_out_results(self.path, held_out),
            "alerts": list(ALERTS.read(self.path))[-MOST_ALERTS:],
            **self._audit.of(latest or played),
            "audit_is_held_out": bool(latest),
            "curves": curves(METRICS.read(self.path)),
            "held_out_curves": curves(EVAL_METRICS.read(self.path), "eval_"),
        }

    def _evaluation(self, played: Sequence[Group]) -> Record:
        pending = PENDING_EVALUATION.read(self.path)
        stored = pending or EVALUATION.read(self.path)
        about: Record = {
            "kind": "evaluation" if stored else "episodes",
            "results": played_results(self.path, played),
            "alerts": [],
        }
        if stored.get("audit"):
            about |= {"audit": stored["audit"], "audited": stored["episodes"]}
        else:
            about |= self._audit.of(played)
        if not (settings := stored.get("settings")):
            return about
        metrics, role = stored.get("metrics"), scored_role(settings)
        if not pending:
            with suppress(InputError):  # with no log, the stored intervals are all there is
                metrics = intervals(tally_of(self.path, stored))  # those of the first releases were too narrow
        return about | {
            "subject": describe_player(settings, role),
            "environment" if "environment" in settings["game"] else "opponent": describe_player(settings, OTHER[role]),
            **opponent_results(stored, metrics or {}),
            "metrics": metrics,
            "status": {
                "state": "unfinished" if pending else "finished",
                "done": sum(len(group.lines) for group in played),
                "total": settings["products"]["count"] * settings["episodes"],
                "unit": "episodes",
            },
        }


def run_status(folder: Path) -> Record | None:
    """How far it has come, and whether it is still alive."""
    if not (status := STATUS.read(folder)):
        return None
    pace, silence = status["seconds_per_step"], time.time() - status["time"]
    shown = {"state": status["state"], "done": status["step"], "total": status["max_steps"], "unit": "steps"}
    if status["state"] in ("running", "waiting") and silence > _patience(status):
        saved = RunFolder(str(folder)).latest()
        return shown | {"state": "silent", "silence": silence, "checkpoint": saved and saved.name}
    if status.get("reason"):
        shown["reason"] = status["reason"]
    if pace and status["state"] == "running" and status["step"] < status["max_steps"]:
        shown["left"] = pace * (status["max_steps"] - status["step"])
    return shown


def _patience(status: Record) -> float:
    """The seconds of silence after which a run is taken for dead, since a kill leaves no last word."""
    if "heartbeat" not in status:  # it is written once a step
        return float(max(10 * (status["seconds_per_step"] or 360), 600))
    # Even then one heartbeat is awaited, because a container may share its host's name and not its processes.
    is_gone = status.get("host") == socket.gethostname() and not psutil.pid_exists(status["pid"])
    return float(status["heartbeat"] * (1.25 if is_gone else MISSED_HEARTBEATS))


def curves(lines: Iterable[Mapping[str, Any]], prefix: str = "") -> dict[str, dict[str, list[float]]]:
    """In a long run, a point is the mean of neighbouring steps."""
    points = defaultdict(list)
    for line in lines:
        is_idle = line.get("teacher/credit_size") == 0  # no turn had feedback, so the teacher was not run
        for key, value in line.items():
            name = key.removeprefix(prefix)
            if (
                key.startswith(prefix)
                and name.startswith(_DRAWN)
                and not (is_idle and name.startswith(_OF_THE_TEACHERS_GAPS))
                and isinstance(value, int | float)
                and isfinite(value)
            ):
                points[name].append((line["step"], value))
    thinned = {}
    for name, pairs in points.items():
        width = ceil(len(pairs) / POINTS)
        steps, values = (
            [round(fmean(each[at : at + width]), 4) for at in range(0, len(each), width)]
            for each in zip(*pairs, strict=True)
        )
        thinned[name] = {"x": steps, "y": values}
    return thinned

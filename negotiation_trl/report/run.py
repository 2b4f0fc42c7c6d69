"""All that a report says of one folder: a training run, an evaluation, or any log of episodes."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..analysis.audit import audit
from ..analysis.intervals import Interval, Tally, intervals
from ..analysis.logs import EpisodeIndex, Group, by_evaluation
from ..analysis.results import Folder, read_evaluation, read_run
from ..analysis.settings import Origin, scored_role
from ..errors import InputError
from ..formats import (
    ALERTS,
    BASELINE_REWARDS,
    EVAL_METRICS,
    EVALUATION,
    GAP_SAMPLES,
    METRICS,
    PENDING_EVALUATION,
    RUN,
    STATUS,
    Record,
)
from ..games.game import Referee
from ..games.registry import replay
from ..games.rules import OTHER
from .curves import curves
from .episodes import Sampler, embedded
from .status import run_status

AUDITED = 2000  # episodes
MOST_ALERTS = 50
Rewards = Mapping[int, Sequence[float | None]]  # by group


class Run:
    """It reads its folder again only when a file there has changed."""

    def __init__(self, folder: Path, name: str) -> None:
        if folder.is_file():
            raise InputError(f"{folder} is a file. Pass the output folder of a run or an evaluation.")
        self.path, self._name = folder, name
        self._played, self._held_out = (
            EpisodeIndex(folder, f"{each}*.jsonl") for each in ("episodes", "eval_episodes")
        )
        self._sampler = Sampler()
        self._files: dict[str, tuple[int, int]] | None = None
        self._about: Record = {}
        self.readings = 0

    def has_begun(self) -> bool:
        return any(any(self.path.glob(pattern)) for pattern in ("run.json", "eval*.json", "episodes*.jsonl"))

    def describe(self, room: int) -> Record:
        """In at most about `room` bytes."""
        if (files := self._list_files()) != self._files:
            self._about, self._files = self._read(room), files
            self.readings += 1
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
        if settings := PENDING_EVALUATION.read(self.path).get("settings"):
            return Folder(self._name, Origin.of_evaluation(self.path, settings), {}, has_ended=False)
        stored = EVALUATION.read(self.path)
        return read_evaluation(self.path, self._name, stored) if stored.get("settings") else None

    def _list_files(self) -> dict[str, tuple[int, int]]:
        """Each one's size and time. Of status.json, which a heartbeat renews, only the state counts."""
        files = {STATUS.read(self.path).get("state", ""): (0, 0)}
        for path in self.path.glob("*.json*"):
            with suppress(FileNotFoundError):  # a draft, or a log that a new run has cleared
                if not path.name.startswith(STATUS.name):
                    files[path.name] = (stat := path.stat()).st_size, stat.st_mtime_ns
        return files

    def _read(self, room: int) -> Record:
        played, held_out = self._played.groups(), self._held_out.groups()
        about = self._training(held_out, played) if RUN.exists(self.path) else self._evaluation(played)
        if not self.has_begun():
            about["status"] = {"state": "not_begun", "folder": str(self.path.resolve()), "exists": self.path.is_dir()}
        about |= {"name": self._name, "episodes": sum(len(group.lines) for group in [*played, *held_out])}
        gap_samples = list(GAP_SAMPLES.read(self.path))
        return about | {"groups": self._sampler.sample([*held_out, *played], gap_samples, room - len(embedded(about)))}

    def _training(self, held_out: Sequence[Group], played: Sequence[Group]) -> Record:
        settings, results, latest = RUN.read(self.path), [], played
        for dataset, by_step in by_evaluation(held_out).items():
            first, latest = by_step[min(by_step)], by_step[max(by_step)]
            bars = [
                _bar(
                    "before" if not step else f"after step {step}",
                    "model" if step else "start",
                    _rewards(by_step[step]),
                )
                for step in sorted({min(by_step), max(by_step)})
            ]
            paired = first is not latest and len(first) == len(latest)
            gain = _interval(_rewards(latest), _rewards(first)) if paired else None
            results.append(
                {"dataset": dataset, "bars": bars + self._baselines(dataset), "gain": gain, "groups": len(latest)}
            )
        return {
            "kind": "training",
            "subject": Path(settings.get("model") or "").name,
            "opponent": settings.get("opponent"),
            "results": results,
            "alerts": list(ALERTS.read(self.path))[-MOST_ALERTS:],
            **_audit(latest),
            "curves": curves(METRICS.read(self.path)),
            "held_out_curves": curves(EVAL_METRICS.read(self.path), "eval_"),
        }

    def _evaluation(self, played: Sequence[Group]) -> Record:
        pending = PENDING_EVALUATION.read(self.path)
        stored = pending or EVALUATION.read(self.path)
        about: Record = {"kind": "evaluation" if stored else "episodes", "results": self._results(played), "alerts": []}
        if settings := stored.get("settings"):
            names = {
                "buyer": settings["buyer"]["name"],
                "seller": f"{settings['seller']['name']} ({settings['seller']['persona']})",
            }
            role = scored_role(settings)
            about["subject"] = f"{names[role]} as the {role}, against {names[OTHER[role]]}"
            about["opponent"] = names[OTHER[role]]
            about["status"] = {
                "state": "unfinished" if pending else "finished",
                "done": sum(len(group.lines) for group in played),
                "total": settings["products"]["count"] * settings["episodes"],
                "unit": "episodes",
            }
        return about | (
            {"audit": stored["audit"], "audited": stored["episodes"]} if "audit" in stored else _audit(played)
        )

    def _results(self, played: Sequence[Group]) -> list[Record]:
        """A person's log may hold several games and both roles, whose rewards make no sense as one mean."""
        sides = defaultdict(list)
        for group in played:
            sides[group.game, group.role].append(group)
        several_games = len({game for game, _ in sides}) > 1
        return [
            {
                "dataset": f"{game * several_games} as the {role}".strip() if len(sides) > 1 else None,
                "bars": [_bar("evaluated", "model", _rewards(groups)), *self._baselines(None)],
                "gain": None,
                "groups": len(groups),
            }
            for (game, role), groups in sorted(sides.items())
        ]

    def _baselines(self, dataset: str | None) -> list[Record]:
        rewards: dict[str, dict[int, list[float | None]]] = defaultdict(lambda: defaultdict(list))
        for record in BASELINE_REWARDS.read(self.path):
            if record.get("dataset") == dataset:
                rewards[record["player"]][record["group"]].append(record["reward"])
        return [_bar(name, "script", each) for name, each in rewards.items()]


def _rewards(groups: Sequence[Group]) -> Rewards:
    return {group.number: group.rewards for group in groups}


def _bar(label: str, kind: str, rewards: Rewards) -> Record:
    unscored = sum(reward is None for each in rewards.values() for reward in each)
    return {"label": label, "kind": kind, "unscored": unscored, **_interval(rewards)}


def _interval(rewards: Rewards, baseline: Rewards | None = None) -> Interval:
    def tally(by_group: Rewards) -> Tally:
        return Tally.of_measures([[{"reward": reward} for reward in by_group[key]] for key in sorted(by_group)])

    return intervals(tally(rewards), None if baseline is None else tally(baseline))["reward"]


def _audit(groups: Sequence[Group]) -> Record:
    """Of the latest episodes."""
    logged: list[Referee | None] = []
    for group in reversed(groups):
        if len(logged) < AUDITED:
            logged[:0] = group.read(lambda record: None if "messages" in record else replay(record))
    episodes, findings = list(filter(None, logged)), {}
    games = {episode.game for episode in episodes}
    for game in sorted(games):
        found = audit([episode for episode in episodes if episode.game == game])
        findings |= {f"{name} ({game})" if len(games) > 1 else name: finding for name, finding in found.items()}
    return {"audit": findings, "audited": len(episodes)}

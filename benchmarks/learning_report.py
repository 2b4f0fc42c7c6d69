"""The learning study's tables and curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from negotiation_trl.evaluation import results
from negotiation_trl.evaluation.intervals import Tally, intervals_over_seeds
from negotiation_trl.games.prompts import PERSONAS
from negotiation_trl.storage.evaluations import EvalFolder
from negotiation_trl.storage.reading import read_json_lines
from negotiation_trl.terminal import markdown_table

START = "warm start"
BASELINES = ["scripted:naive", "scripted", "scripted:tuned", "scripted:oracle"]
CONDITIONS: dict[str, dict[str, Any]] = {"greedy": {"temperature": 0}} | {name: {"persona": name} for name in PERSONAS}
CURVES = ["reward", "deal_rate", "buyer_error_rate", "replies/entropy", "teacher/gap", "teacher/ranking_accuracy"]
SMOOTHING = 5  # steps


def tuning_table(tried: Mapping[str, Mapping[str, Mapping[str, Any]]], rewards: Mapping[str, float]) -> str:
    rows = [
        [
            arm,
            f"{each['learning_rate']:g}",
            f"{each['sdpo_lambda']} → {each['sdpo_lambda_final']}",
            f"{rewards[name]:.3f}",
        ]
        for arm, runs in tried.items()
        for name, each in runs.items()
    ]
    return markdown_table([["Arm", "Learning rate", "λ", "Validation reward"], *rows])


def write(folder: Path, arms: Sequence[str], seeds: int) -> str:
    """Write results.md and curves.svg, and return the table."""
    runs = {name: [name] for name in [*BASELINES, START]}
    runs |= {arm: [f"{arm}-{seed}" for seed in range(1, seeds + 1)] for arm in arms}
    columns = {"reward": ("neutral", "reward"), "error-free": ("neutral", "reward_error_free")}
    columns |= {name: (name, "reward") for name in CONDITIONS if name != "neutral"}

    def tallies(buyer: str, condition: str) -> list[Tally]:
        return [tally_of(path) for run in runs[buyer] if (path := folder / "test" / run / condition).exists()]

    rows = [["Buyer", *columns, f"reward less {arms[0]}'s"]]
    first = tallies(arms[0], "neutral")
    for buyer in runs:
        played = {condition: tallies(buyer, condition) for condition in CONDITIONS}
        cells = [interval(played[condition], metric=metric) for condition, metric in columns.values()]
        rows.append([buyer, *cells, interval(played["neutral"], first) if first and buyer != arms[0] else ""])
    (folder / "results.md").write_text(markdown_table(rows) + "\n", encoding="utf-8")
    _plot(folder, {arm: runs[arm] for arm in arms})
    return markdown_table(rows)


def tally_of(path: Path) -> Tally:
    return results.tally_of(path, EvalFolder(path).result())


def interval(seeds: Sequence[Tally], baseline: Sequence[Tally] = (), metric: str = "reward") -> str:
    if not seeds or (found := intervals_over_seeds(seeds, baseline)[metric])["mean"] is None:
        return ""
    return ("{mean:.3f} [too few]" if found["low"] is None else "{mean:.3f} [{low:.3f}, {high:.3f}]").format(**found)


def _plot(folder: Path, runs: Mapping[str, Sequence[str]]) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure((11, 6), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True).flatten()
    for number, (arm, names) in enumerate(runs.items()):
        logs = [[line for _, line in read_json_lines(folder / "train" / name / "metrics.jsonl")] for name in names]
        style = {"color": colormaps["tab10"](number), "linestyle": ["-", "--", "-.", ":"][number % 4]}
        for panel, metric in zip(panels, CURVES, strict=True):
            values = np.ma.masked_invalid(np.array([[line.get(metric) for line in log] for log in logs], dtype=float))
            steps = range(1, values.shape[1] + 1)
            smooth = np.ma.stack([values[:, max(step - SMOOTHING, 0) : step].mean(1) for step in steps], 1)
            panel.plot(steps, smooth.mean(0), label=arm, **style)
            panel.fill_between(steps, smooth.min(0), smooth.max(0), color=style["color"], alpha=0.15, linewidth=0)
            panel.set_title(metric)
    panels[0].legend()
    figure.supxlabel(f"step; the mean and the range of the seeds, over the last {SMOOTHING} steps")
    figure.savefig(folder / "curves.svg")

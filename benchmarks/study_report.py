"""The tables and curves of study.py, from its log alone: python benchmarks/study_report.py FOLDER"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from learning_report import interval
from numpy.typing import NDArray

from negotiation_trl.evaluation.intervals import Tally
from negotiation_trl.evaluation.metrics import GAME_REWARDS
from negotiation_trl.storage.formats import Record
from negotiation_trl.storage.reading import read_json_lines
from negotiation_trl.terminal import markdown_table

LOG = "runs.jsonl"
BASELINE = "grpo"
Array = NDArray[np.float64]
Arms = dict[str, list[Record]]  # each one's runs


def write(folder: Path) -> str:
    """Write results.md and curves.svg, and return the former."""
    lines = [line for _, line in read_json_lines(folder / LOG)]
    starts = {line["seller"]: line for line in lines if line["phase"] == "start"}
    tested = {seller: _by_arm(lines, "test", seller) for seller in starts}
    parts = [tuning_table(_by_arm(lines, "tune", "scripted"))]
    parts += [f"The {seller} seller:\n\n{results_table(starts[seller], arms)}" for seller, arms in tested.items()]
    (folder / "results.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    if starts:
        _plot(folder / "curves.svg", starts, tested)
    return "\n\n".join(parts)


def _by_arm(lines: Sequence[Record], phase: str, seller: str) -> Arms:
    arms = defaultdict(list)
    for line in lines:
        if (line["phase"], line["seller"]) == (phase, seller):
            arms[line["arm"]].append(line)
    return arms


def tuning_table(arms: Arms) -> str:
    rows = [["Arm", "Learning rate", "Variation", "Validation reward"]]
    for arm, runs in arms.items():
        for run in runs:
            settings = dict(run["settings"])
            rate = settings.pop("learning_rate")
            varied = [f"{key}: {value}" for key, value in settings.items() if _varies(key, runs)]
            rows.append([arm, f"{rate:g}", ", ".join(varied), f"{run['curve'][-1]['reward']:.3f}"])
    return markdown_table(rows)


def _varies(setting: str, runs: Sequence[Record]) -> bool:
    return len({run["settings"].get(setting) for run in runs}) > 1


def results_table(start: Record, arms: Arms) -> str:
    rewards = {"before training": [start["test"]], "the linear script": [start["linear"]]}
    rewards |= {arm: [run["test"] for run in runs] for arm, runs in arms.items()}
    if playing := [run["coach_playing"] for run in arms.get("coach", []) if "coach_playing" in run]:
        rewards["the coach, playing"] = playing
    seeds = {name: list(map(tally_of, each)) for name, each in rewards.items()}

    rows = [
        ["Buyer", "Test reward", f"Less {BASELINE}'s", "CPU seconds", "Episodes to reach it", "Seconds to reach it"]
    ]
    for name, own in seeds.items():
        compared = BASELINE in arms and name != BASELINE
        row = [name, interval(own), interval(own, seeds[BASELINE]) if compared else "", "", "", ""]
        if name in arms:
            row[3] = f"{curves(start, arms[name], 'seconds')[:, -1].mean():.0f}"
            if BASELINE in arms:
                row[4:] = [_to_reach(start, arms[name], arms[BASELINE], unit) for unit in ("episodes", "seconds")]
        rows.append(row)
    return markdown_table(rows)


def tally_of(by_product: Sequence[float]) -> Tally:
    return Tally.of_rewards([[reward] for reward in by_product], GAME_REWARDS)


def curves(start: Record, runs: Sequence[Record], key: str) -> Array:
    """(seeds, points), from before training on."""
    return np.array([[point[key] for point in start["curve"] + run["curve"]] for run in runs], dtype=float)


def first_reached(costs: Array, rewards: Array, target: float) -> float:
    """The cost at which a curve of straight lines first reaches the target; infinite if it never does."""
    if not (reached := np.flatnonzero(rewards >= target - 1e-9)).size:
        return np.inf
    segment = slice(max(reached[0] - 1, 0), reached[0] + 1)
    return float(np.interp(target, rewards[segment], costs[segment]))


def _to_reach(start: Record, runs: Sequence[Record], baseline: Sequence[Record], unit: str) -> str:
    """The baseline's final validation reward: by the mean curve, and by the quickest and the slowest seed."""
    target = curves(start, baseline, "reward")[:, -1].mean()
    costs, rewards = (curves(start, runs, key) for key in (unit, "reward"))
    by_seed = [first_reached(*curve, target) for curve in zip(costs, rewards, strict=True)]
    figures = [first_reached(costs.mean(0), rewards.mean(0), target), min(by_seed), max(by_seed)]
    return "{} ({} to {})".format(*("never" if np.isinf(each) else f"{each:.0f}" for each in figures))


def _plot(path: Path, starts: dict[str, Record], tested: dict[str, Arms]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((10, 3.3 * len(starts)), layout="constrained")
    rows = figure.subplots(len(starts), 2, sharey=True, squeeze=False)
    for panels, (seller, start) in zip(rows, starts.items(), strict=True):
        for panel, unit in zip(panels, ("episodes", "seconds"), strict=True):
            for (arm, runs), marker in zip(tested[seller].items(), "os^vDP", strict=False):
                costs, rewards = curves(start, runs, unit).mean(0), curves(start, runs, "reward")
                (line,) = panel.plot(costs, rewards.mean(0), marker=marker, label=arm)
                panel.fill_between(costs, rewards.min(0), rewards.max(0), color=line.get_color(), alpha=0.12, lw=0)
            panel.set(title=f"against the {seller} seller", xlabel=unit.replace("seconds", "CPU seconds"))
    rows[0, 0].legend()
    figure.supylabel("validation reward: the seeds' mean and range")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


if __name__ == "__main__":
    print(write(Path(sys.argv[1])))

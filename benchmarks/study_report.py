"""The tables and curves of study.py, from its log alone: python benchmarks/study_report.py LOG [PLOT.svg]"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from negotiation_trl.storage.formats import Record
from negotiation_trl.storage.reading import read_json_lines
from negotiation_trl.terminal import markdown_table

BASELINE, START = "grpo", "untrained"
Array = NDArray[np.float64]
Arms = dict[str, list[Record]]  # each one's tested runs, in the order of their seeds


def by_task(log: Path) -> dict[str, Arms]:
    tasks: dict[str, Arms] = defaultdict(lambda: defaultdict(list))
    for _, line in read_json_lines(log):
        if line["phase"] != "tune":
            tasks[line["task"]][line["arm"]].append(line)
    return tasks


def table(arms: Arms) -> str:
    rows = [["Arm", "Rate", "Test reward", "Less GRPO's", "Seconds", "To reach GRPO: seconds, tokens"]]
    for name, runs in arms.items():
        rewards, baseline = (np.array([np.mean(run["test"]) for run in each]) for each in (runs, arms[BASELINE]))
        row = [name, "", f"{rewards.mean():.3f}", "" if name == BASELINE else interval(rewards - baseline), "", ""]
        if name != START:
            row[1], row[4] = f"{runs[0]['settings']['learning_rate']:g}", f"{curves(arms, name, 'seconds')[-1]:.0f}"
            row[5] = ", ".join(share_to_reach(arms, name, unit) for unit in ("seconds", "tokens"))
        rows.append(row)
    return markdown_table(rows)


def interval(differences: Array) -> str:
    """Student's t over the seeds, each of which has the same opponents for all arms."""
    margin = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return f"{differences.mean():+.3f} ± {margin:.3f}"


def curves(arms: Arms, name: str, key: str) -> Array:
    """The seeds' mean, from before training on."""
    pairs = zip(arms[START], arms[name], strict=True)
    return np.mean([[point[key] for point in start["curve"] + run["curve"]] for start, run in pairs], axis=0)


def first_reached(costs: Sequence[float] | Array, rewards: Array, target: float) -> float:
    """The cost at which a curve of straight lines first reaches the target; infinite if it never does."""
    if not (reached := np.flatnonzero(rewards >= target - 1e-9)).size:
        return np.inf
    segment = slice(max(reached[0] - 1, 0), reached[0] + 1)
    return float(np.interp(target, rewards[segment], costs[segment]))


def share_to_reach(arms: Arms, name: str, unit: str) -> str:
    """GRPO's final validation reward, as a share of what all of GRPO's run took."""
    cost = first_reached(curves(arms, name, unit), curves(arms, name, "reward"), curves(arms, BASELINE, "reward")[-1])
    return "never" if np.isinf(cost) else f"{cost / curves(arms, BASELINE, unit)[-1]:.2f}"


def plot(path: Path, tasks: dict[str, Arms]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((10, 3 * len(tasks)), layout="constrained")
    for panels, (task, arms) in zip(
        figure.subplots(len(tasks), 2, sharey="row", squeeze=False), tasks.items(), strict=True
    ):
        for panel, unit in zip(panels, ("tokens", "seconds"), strict=True):
            for name in (each for each in arms if each != START):
                credit, _, added = name.partition("+")
                style = {"color": f"C{['grpo', 'forks', 'coach'].index(credit)}", "label": name}
                shape = {"": "o-", "teacher": "s--", "redraws": "^:"}[added]
                panel.plot(curves(arms, name, unit), curves(arms, name, "reward"), shape, markersize=4, **style)
            panel.set(title=task, xlabel={"tokens": "tokens computed", "seconds": "CPU seconds"}[unit])
        panels[1].legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    figure.supylabel("validation reward: the seeds' mean")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    found = by_task(Path(sys.argv[1]))
    print("\n\n".join(f"{task}\n\n{table(arms)}" for task, arms in found.items()))
    for name in sys.argv[2:]:
        plot(Path(name), found)

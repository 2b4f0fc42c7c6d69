"""Trains the multi-issue recipe on several seeds, and sets it beside its warm start and the scripts.

Every figure is on scenarios that neither training nor the warm start has seen. Run it again to carry on.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from negotiation_trl import evaluate
from negotiation_trl.evaluation.compare import Compared, compare
from negotiation_trl.storage.formats import Record
from negotiation_trl.terminal import exit_on_input_error, markdown_table

BASELINES = {"even": "scripted:even", "warm_start": "tiny-trader", "linear": "scripted:linear"}
TESTS: dict[str, Record] = {
    "trader": {"seller": "scripted", "catalog": "demo", "episodes": 2},
    "suite": {"seller": "scripted:suite", "catalog": "demo", "episodes": 1},
    "casino": {"seller": "scripted", "catalog": "casino", "episodes": 32},
}
METRICS = ["reward", "reward/worst_case", "deal_rate", "pareto_optimal", "points", "other_points"]


def train(folder: Path, seed: int) -> str:
    command = [sys.executable, "-m", "negotiation_trl", "train", "--config", "multi_issue", "--seed", str(seed)]
    subprocess.run([*command, "--output_dir", str(folder), "--resume_from_checkpoint", "auto"], check=True)
    return str(folder)


def table(arms: list[Compared], differences: list[tuple[str, Compared]]) -> str:
    names = [name for name in METRICS if name in arms[0].metrics]
    rows = [(arm.name, arm.metrics) for arm in arms]
    rows += [(f"trained less {baseline}", arm.difference or {}) for baseline, arm in differences]
    cells = [
        [label, *("{mean:.3f} [{low:.3f}, {high:.3f}]".format(**metrics[name]) for name in names)]
        for label, metrics in rows
    ]
    return markdown_table([["Buyer", *names], *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output-dir", type=Path, default=Path("runs/trading"))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    trained = {f"trained-{seed}": train(args.output_dir / f"run-{seed}", seed) for seed in range(1, args.seeds + 1)}
    for test, settings in TESTS.items():
        folder = args.output_dir / test
        for name, buyer in (BASELINES | trained).items():
            spec = buyer if buyer.startswith("scripted") else {"name": buyer, "max_tokens": 96}
            evaluate(spec, **settings, game="multi_issue", output_dir=folder / name, batch_size=256)
        seeds = [folder / name for name in trained]
        differences = [(name, compare([folder / name, *seeds]).arms[-1]) for name in BASELINES]
        print(f"\n{test}\n\n{table(compare([*(folder / name for name in BASELINES), *seeds]).arms, differences)}")


if __name__ == "__main__":
    with exit_on_input_error():
        main()

"""Which credit for turns learns fastest? Tunes each arm on validation, then trains it on new seeds and tests it once.

Each run adds a line to the log. Stop it at any time, and run it again to carry on.
"""

import argparse
import gc
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from datasets import DatasetDict
from study_tasks import TASKS, run

from negotiation_trl.storage.files import append_json_lines
from negotiation_trl.storage.formats import Record
from negotiation_trl.storage.reading import read_json_lines
from negotiation_trl.terminal import exit_on_input_error

ALONE: Record = {"sdpo_lambda": 1, "sdpo_lambda_final": 1, "max_redraws": 0}
TAUGHT: Record = ALONE | {"sdpo_lambda": 0.5, "sdpo_lambda_final": 0.5, "teacher_model_kind": "base"}
CREDITS = {"grpo": "none", "forks": "forks", "coach": "coach"}
ARMS: dict[str, Record] = {
    **{name: ALONE | {"turn_credit": credit} for name, credit in CREDITS.items()},
    **{f"{name}+teacher": TAUGHT | {"turn_credit": credit} for name, credit in CREDITS.items()},
    "grpo+redraws": ALONE | {"turn_credit": "none", "max_redraws": 1},
}


@dataclass(frozen=True)
class Study:
    log: Path
    splits: dict[str, DatasetDict] = field(default_factory=dict)

    def run(self, task: str, arm: str, phase: str, settings: Record) -> Record:
        """From the log, if it is there."""
        about = {"task": task, "arm": arm, "phase": phase, "settings": settings}
        lines = (line for _, line in read_json_lines(self.log)) if self.log.exists() else ()
        if done := next((line for line in lines if line.items() >= about.items()), None):
            return done
        if task not in self.splits:
            self.splits[task] = TASKS[task].splits()
        result = run(TASKS[task], self.splits[task], phase, ARMS.get(arm, {}) | settings)
        append_json_lines(self.log, [about | result])
        print(task, arm, phase, settings, result["curve"][-1], flush=True)
        return about | result

    def best_rate(self, task: str, arm: str) -> float:
        """Of the task's three. If the best is at an edge, one more beyond it is tried."""

        def reward(rate: float) -> float:
            runs = [
                self.run(task, arm, "tune", {"seed": seed, "learning_rate": rate}) for seed in TASKS[task].tuning_seeds
            ]
            return fmean(each["curve"][-1]["reward"] for each in runs)

        rates = TASKS[task].rates
        best = max(rates, key=reward)
        return max(best, {rates[0]: best / 2, rates[-1]: best * 2}.get(best, best), key=reward)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--log", type=Path, default=Path("runs/study.jsonl"))
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS))
    parser.add_argument("--seeds", type=int, default=5, help="with 0 it only tunes, and nothing sees the test split")
    args = parser.parse_args()

    args.log.parent.mkdir(parents=True, exist_ok=True)
    study = Study(args.log)
    gc.freeze()  # or each run's seconds would include walking the libraries' objects
    for task in args.tasks:
        arms = [arm for arm in args.arms if not (TASKS[task].environment and ARMS[arm]["turn_credit"] == "coach")]
        rates = {arm: study.best_rate(task, arm) for arm in arms}
        for seed in range(1, args.seeds + 1):
            study.run(task, "untrained", "start", {"seed": seed})
            for arm in arms:
                study.run(task, arm, "test", {"seed": seed, "learning_rate": rates[arm]})


if __name__ == "__main__":
    with exit_on_input_error():
        main()

"""Does the coach help? Tunes each arm on the validation split, then trains it on new seeds and tests it once.

Each run adds a line to the log. Stop it at any time, and run it again to carry on.
"""

import argparse
import gc
from dataclasses import dataclass
from pathlib import Path

import study_report
import study_run
from datasets import DatasetDict

from negotiation_trl import load_catalog
from negotiation_trl.errors import InputError
from negotiation_trl.storage.files import append_json_lines
from negotiation_trl.storage.formats import Record
from negotiation_trl.storage.reading import read_json_lines
from negotiation_trl.terminal import exit_on_input_error


def held_at(sdpo_lambda: float) -> Record:
    return {"sdpo_lambda": sdpo_lambda, "sdpo_lambda_final": sdpo_lambda}


SHARED: Record = {
    "model": "tiny-coachable",
    "per_device_train_batch_size": 48,
    "num_generations": 4,
    "max_completion_length": 20,
    "adam_beta1": 0.6,
    "scale_rewards": "none",
}
COACH = {"feedback": "coach", "teacher_model_kind": "base", "teacher_guard": False, **held_at(0.5)}
OF_THE_GROUP: list[Record] = [{"scale_rewards": "group"}, {"num_generations": 8}]
# The coach had more runs while it was designed. These give GRPO as many in all.
MORE_FOR_GRPO: list[Record] = [
    {"scale_rewards": "batch"},
    {"scale_rewards": "group", "learning_rate": 1e-4},
    {"scale_rewards": "group", "learning_rate": 3e-4},
    {"scale_rewards": "group", "num_generations": 3},
    {"num_generations": 2},
    {"adam_beta1": 0.9},
    {"lr_scheduler_type": "constant", "learning_rate": 1e-4},
    {"loss_type": "turn"},
    {"warmup_steps": 2},
]
OF_THE_TEACHER = [held_at(0.1), {**held_at(0.1), "distillation_mode": "topk_logits", "distillation_alpha": 0.0}]
# An arm's settings, and the variations that it tries at its best rate.
ARMS: dict[str, tuple[Record, list[Record]]] = {
    "grpo": (held_at(1), OF_THE_GROUP + MORE_FOR_GRPO),
    "coach": (COACH, OF_THE_TEACHER),
    "regret": ({"feedback": "coach", **held_at(1), "regret_weight": 1}, [{"regret_weight": 0.3}, {"regret_weight": 3}]),
    "random_hints": (COACH | {"random_hints": True}, OF_THE_TEACHER),
    "default": ({}, OF_THE_GROUP),
}
SELLERS = {"scripted": "scripted", "model": None}  # as `opponent`; None is the starting model, frozen
FIRST_RATES, MOST_RATES = [5e-5, 1e-4, 2e-4], 7
TUNING_SEED = 0  # the runs that count have seeds from 1


@dataclass(frozen=True)
class Study:
    log: Path
    catalog: DatasetDict
    steps: int

    def lines(self) -> list[Record]:
        return [line for _, line in read_json_lines(self.log)] if self.log.exists() else []

    def run(self, phase: str, arm: str, seller: str, seed: int, settings: Record) -> Record:
        """From the log, if it is there."""
        settings = SHARED | settings | {"max_steps": self.steps}
        about = {"phase": phase, "arm": arm, "seller": seller, "seed": seed, "settings": settings}
        if done := next((line for line in self.lines() if line.items() >= about.items()), None):
            return done
        run = study_run.Run(settings | {"opponent": SELLERS[seller], "seed": seed}, self.catalog)
        result = {"tune": run.trial, "test": run.tested, "start": run.untrained}[phase]()
        append_json_lines(self.log, [about | result])
        print(f"{phase} {arm}, {seller} seller, seed {seed}: {result['curve'][-1]['reward']:.3f}", flush=True)
        return about | result

    def tuned(self, arm: str) -> Record:
        """The rates are doubled or halved until the best is not at the edge."""

        def reward(settings: Record) -> float:
            return self.run("tune", arm, "scripted", TUNING_SEED, settings)["curve"][-1]["reward"]

        (own, variations), rates = ARMS[arm], list(FIRST_RATES)
        while True:
            best = max(rates, key=lambda rate: reward(own | {"learning_rate": rate}))
            if min(rates) < best < max(rates) or len(rates) == MOST_RATES:
                return max((own | {"learning_rate": best} | each for each in [{}, *variations]), key=reward)
            rates.append(best * 2 if best == max(rates) else best / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output-dir", type=Path, default=Path("runs/study"))
    parser.add_argument("--catalog", default="amazon")
    parser.add_argument("--validation-size", type=int, default=128)
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS))
    parser.add_argument("--sellers", nargs="+", choices=list(SELLERS), default=list(SELLERS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--tune-only", action="store_true", help="stop before anything sees the test split")
    args = parser.parse_args()

    args.output_dir.mkdir(parents=True, exist_ok=True)
    catalog = load_catalog(args.catalog, validation_size=args.validation_size)
    study = Study(args.output_dir / study_report.LOG, catalog, args.steps)
    if any(line["settings"]["max_steps"] != args.steps for line in study.lines()):
        raise InputError(f"{args.output_dir} holds a study with other --steps. Choose another --output-dir.")
    gc.freeze()  # or each run's seconds would include walking the libraries' objects
    best = {arm: study.tuned(arm) for arm in args.arms}
    for seller in [] if args.tune_only else args.sellers:
        study.run("start", "start", seller, TUNING_SEED, {})
        for seed in range(1, args.seeds + 1):
            for arm in args.arms:
                study.run("test", arm, seller, seed, best[arm])
    print(study_report.write(args.output_dir))


if __name__ == "__main__":
    with exit_on_input_error():
        main()

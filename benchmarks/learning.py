"""Which teacher suits `strict` feedback? Tunes, trains and tests each on `tiny`, through the product's own recipe.

Stop it at any time, and run it again to carry on. Flags that it does not know go to every training run.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import learning_report
from learning_report import BASELINES, CONDITIONS, START

from negotiation_trl import evaluate
from negotiation_trl.errors import InputError
from negotiation_trl.games.registry import SETTINGS
from negotiation_trl.players.runs import READING, leading
from negotiation_trl.players.spec import PlayerSpec
from negotiation_trl.shipped import RECIPES
from negotiation_trl.storage.files import write_json
from negotiation_trl.storage.reading import read_json, read_json_lines, read_yaml_mapping
from negotiation_trl.terminal import exit_on_input_error

Settings = dict[str, Any]
ARMS: dict[str, Settings] = {
    "grpo": {},
    "live": {"teacher_model_kind": "live"},
    "base": {"teacher_model_kind": "base"},
    "reweight": {"teacher_model_kind": "base", "distillation_mode": "reweight"},
    "topk": {"teacher_model_kind": "base", "distillation_mode": "topk_logits", "distillation_alpha": 0.5},
}
# What might keep the live teacher from collapsing as λ falls: one run each, on the validation split.
PROBES: dict[str, Settings] = {
    "opening": {"feedback_position": "opening"},
    "ema": {"teacher_model_kind": "ema"},
    "reweight": {"distillation_mode": "reweight"},
}
FALLING: Settings = {"teacher_model_kind": "live", "sdpo_lambda": 0.9, "sdpo_lambda_final": 0.5}
LEARNING_RATE = 2e-4  # which the trials vary
TUNING_SEED = 0  # the runs that count have seeds from 1


def trials(arm: str) -> list[Settings]:
    """Three for every arm, of which two are the same for all. One with a teacher spends its third on λ."""
    choices = [(1, 0.9, 0.9), (2, 0.9, 0.9), (1, 0.9, 0.5)] if ARMS[arm] else [(1, 1, 1), (0.5, 1, 1), (2, 1, 1)]
    return [
        ARMS[arm] | {"learning_rate": LEARNING_RATE * factor, "sdpo_lambda": first, "sdpo_lambda_final": last}
        for factor, first, last in choices
    ]


@dataclass(frozen=True)
class Study:
    folder: Path
    recipe: Path
    catalog: str
    flags: Sequence[str]
    workers: int

    def train(self, name: str, settings: Settings) -> None:
        run = self.folder / name
        if not (run / "done").exists():
            start = (
                "resume_from_checkpoint" if any(run.glob("checkpoint-*/checkpoint.json")) else "overwrite_output_dir"
            )
            # A run that collapses must go on, so that every arm plays as many episodes.
            settings = settings | {"config": self.recipe, "output_dir": run, "health_patience": 0, start: "true"}
            settings = {"teacher_guard": "false"} | settings  # so that each teacher shows what it does alone
            self._run(name, settings)
            (run / "done").touch()

    def test(self, buyers: Mapping[str, str | Path]) -> None:
        """In a few lasting processes, since importing torch takes as long as one evaluation."""
        os.environ.update(self._threads)
        trained = leading(*(PlayerSpec.parse(buyer).recorded.run for buyer in buyers.values())).settings
        shared = {name: trained[name] for name in [*SETTINGS, *READING] if name in trained}  # for the scripts too
        with ProcessPoolExecutor(self.workers, get_context("spawn")) as pool:
            jobs = []
            for (name, buyer), (condition, settings) in product(buyers.items(), CONDITIONS.items()):
                output = self.folder / "test" / name / condition
                if not (output / "eval.json").exists() and (condition != "greedy" or name not in BASELINES):
                    jobs.append(
                        pool.submit(
                            evaluate,
                            str(buyer),
                            "scripted",
                            self.catalog,
                            output_dir=output,
                            batch_size=256,
                            **shared | settings,
                        )
                    )
            for job in jobs:
                job.result()

    @property
    def _threads(self) -> dict[str, str]:
        return {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // self.workers))}

    def validation_reward(self, name: str) -> float:
        *_, (_, last) = read_json_lines(self.folder / name / "eval_metrics.jsonl")
        return last["eval_reward"]

    def train_all(self, runs: Mapping[str, Settings]) -> None:
        with ThreadPoolExecutor(self.workers) as pool:
            list(pool.map(self.train, runs, runs.values()))

    def _run(self, name: str, settings: Settings) -> None:
        print(name, flush=True)
        log = self.folder / f"{name}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        flags = [part for key, value in (settings | {"catalog": self.catalog}).items() for part in (f"--{key}", value)]
        with log.open("a") as file:
            command = [sys.executable, *map(str, [RECIPES / "sdpo.py", *self.flags, *flags])]
            if subprocess.run(command, stdout=file, stderr=file, env=os.environ | self._threads).returncode:
                raise InputError(f"{name} did not finish. See {log}, and run the study again to carry on.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output-dir", type=Path, default=Path("runs/learning"))
    parser.add_argument("--config", type=Path, default=RECIPES / "tiny_study.yaml")
    parser.add_argument("--catalog", default="amazon")
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--workers", type=int, default=2, help="runs at a time (2)")
    parser.add_argument("--no-probes", dest="probes", action="store_false", help="skip the live teacher's variants")
    parser.add_argument("--tune-only", action="store_true", help="stop before anything sees the test split")
    args, flags = parser.parse_known_args()
    recipe, flags = read_yaml_mapping(args.config), ["--max_steps", str(args.steps), *flags]
    if not recipe.get("validation_size"):
        raise InputError(f"{args.config} has no `validation_size`, so tuning would see the test split. Set one.")
    study = Study(args.output_dir, args.config, args.catalog, flags, args.workers)
    _claim(study.folder, {"format_version": 1, "recipe": recipe, "catalog": args.catalog, "flags": flags})

    start = recipe["model_name_or_path"]
    if recipe.get("warm_start_steps"):  # one for all arms, with the lessons on feedback that a teacher needs
        replace(study, workers=1).train("start", FALLING | {"max_steps": 1})
        if (warmed := study.folder / "start" / "warm_start").exists():
            start = warmed
    study = replace(study, flags=[*flags, "--model_name_or_path", str(start), "--warm_start_steps", "0"])

    tried = {arm: {f"tune/{arm}-{n}": each for n, each in enumerate(trials(arm))} for arm in args.arms}
    if "live" in args.arms:
        usual = FALLING | {"learning_rate": LEARNING_RATE}
        probes = {f"live, {name}": {f"tune/live-{name}": usual | each} for name, each in PROBES.items()}
        tried |= probes if args.probes else {}
    study.train_all({name: each | {"seed": TUNING_SEED} for arm in tried.values() for name, each in arm.items()})
    rewards = {name: study.validation_reward(name) for arm in tried.values() for name in arm}
    print(learning_report.tuning_table(tried, rewards))
    if args.tune_only:
        return

    best = {arm: runs[max(runs, key=rewards.__getitem__)] for arm, runs in tried.items()}
    runs = {f"{arm}-{seed}": best[arm] | {"seed": seed} for seed in range(1, args.seeds + 1) for arm in args.arms}
    study.train_all({f"train/{name}": settings for name, settings in runs.items()})
    trained = {name: study.folder / "train" / name for name in runs}
    study.test({**trained, **{name: name for name in BASELINES}, START: start})
    print(learning_report.write(study.folder, args.arms, args.seeds))


def _claim(folder: Path, settings: Settings) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / "study.json").exists() and read_json(folder / "study.json") != settings:
        raise InputError(f"{folder} holds a study with another recipe or other flags. Choose another --output-dir.")
    write_json(folder / "study.json", settings)


if __name__ == "__main__":
    with exit_on_input_error():
        main()

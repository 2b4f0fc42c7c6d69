"""The study's three tasks, and one run on any of them, which plays held-out rows on the way."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from datasets import Dataset, DatasetDict
from transformers import PrinterCallback, TrainerCallback

from negotiation_trl import NegotiationConfig, NegotiationTrainer, Reply, Step, load_catalog
from negotiation_trl.games.price.catalog.demo import demo_products
from negotiation_trl.storage.formats import Record
from negotiation_trl.training.rollouts import Batch

SIZES = {"train": 512, "validation": 80, "test": 128}
LOOKS = [0.25, 0.5, 1.0]  # the shares of a run after which it plays the validation split
CODE = {"A": "3", "B": "1", "C": "4", "D": "2"}


class Lock:
    """Each of four wheels shows a letter, which stands for a digit. Only the end tells how many were set rightly."""

    def __init__(self, row: Record, seed: int) -> None:
        self._letters, self._set = random.Random(seed).choices(list(CODE), k=4), list[str]()

    async def reset(self) -> Step:
        return Step(self._letters[0])

    async def step(self, reply: Reply) -> Step:
        self._set.append(reply.text)
        if len(self._set) < len(self._letters):
            return Step(self._letters[len(self._set)])
        right = [CODE[letter] == digit for letter, digit in zip(self._letters, self._set, strict=True)]
        return Step(reward=fmean(right), done=True)


def products() -> DatasetDict:
    made = {name: demo_products(size, seed) for seed, (name, size) in enumerate(SIZES.items(), 1)}
    return DatasetDict({name: Dataset.from_list([each.to_row() for each in some]) for name, some in made.items()})


def locks() -> DatasetDict:
    """A lock is drawn from its group's seed, so a row need say nothing."""
    return DatasetDict({name: Dataset.from_dict({"split": [name] * size}) for name, size in SIZES.items()})


@dataclass(frozen=True)
class Task:
    model: str
    splits: Callable[[], DatasetDict]
    settings: Record
    rates: Sequence[float]
    environment: type | None = None
    tuning_seeds: Sequence[int] = (0,)  # the runs that count have seeds from 1 to 5


TASKS = {
    "price": Task(
        "tiny-coachable",
        products,
        {"opponent": "scripted:population", "max_steps": 10, "max_completion_length": 24},
        [1e-4, 2e-4, 4e-4],
    ),
    "multi_issue": Task(
        "tiny-trader",
        lambda: load_catalog("demo", game="multi_issue", validation_size=SIZES["validation"]),
        {"game": "multi_issue", "opponent": "scripted", "max_steps": 8, "max_completion_length": 48},
        [5e-4, 1e-3, 2e-3],
    ),
    "lock": Task(
        "tiny-trader",
        locks,
        {"max_turns": 4, "max_steps": 16, "max_completion_length": 4, "vllm_structured_outputs_regex": "[1-4]"},
        [5e-4, 1e-3, 2e-3],
        Lock,
        tuning_seeds=(0, 100),  # a run may collapse onto one digit, so one seed says little
    ),
}
SHARED: Record = {"per_device_train_batch_size": 40, "num_generations": 4, "adam_beta1": 0.6}
# A run that collapses must go on, so that every arm takes as many steps.
QUIET: Record = {"health_patience": 0, "save_strategy": "no", "save_minutes": 0, "disable_tqdm": True}


def play(trainer: NegotiationTrainer, rows: Dataset, split: str) -> list[float]:
    """One episode a row. The run's seed and the split fix the opponents, which so are the same for each arm."""
    first = sum(list(SIZES.values())[: list(SIZES).index(split)])
    batch = Batch(list(rows)[: SIZES[split]], range(first, first + min(len(rows), SIZES[split])), 1, step=0)
    with trainer._rollouts.together():
        return [round(each.environment.result.reward or 0.0, 3) for each in trainer._rollouts.play(batch)]


class Curve(TrainerCallback):
    """The validation reward after some steps, with the CPU seconds and the tokens that training alone has taken."""

    def __init__(self, trainer: NegotiationTrainer, rows: Dataset, looks: Sequence[float]) -> None:
        self._trainer, self._rows = trainer, rows
        self._steps = [round(share * trainer.args.max_steps) for share in looks]
        self._seconds, self._tokens = 0.0, 0
        self.points: list[Record] = []
        for model in set(trainer._frozen.scoring_models):
            model.get_input_embeddings().register_forward_pre_hook(self._count)

    def _count(self, module: object, inputs: Any) -> None:
        self._tokens += inputs[0].numel()

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self._seconds -= time.process_time()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self._seconds += time.process_time()
        if self._trainer.state.global_step in self._steps:
            self.look()

    def look(self) -> None:
        tokens, reward = self._tokens, fmean(play(self._trainer, self._rows, "validation"))
        self.points.append({"tokens": tokens, "seconds": round(self._seconds, 2), "reward": round(reward, 4)})
        self._tokens = tokens


def run(task: Task, splits: DatasetDict, phase: str, settings: Record) -> Record:
    """A run to `tune` never sees the test split, and one at the `start` does not train."""
    with TemporaryDirectory() as folder:
        args = NegotiationConfig(folder, **QUIET | SHARED | task.settings | settings)
        trainer = NegotiationTrainer(task.model, args=args, train_dataset=splits["train"], environment=task.environment)
        trainer.remove_callback(PrinterCallback)
        trainer._monitors.status.leave_report = lambda announce=True: None  # type: ignore[method-assign]
        trainer.add_callback(curve := Curve(trainer, splits["validation"], LOOKS if phase == "test" else [1.0]))
        if phase == "start":
            curve.look()
        else:
            trainer.train()
        logs = trainer.state.log_history
        means = {
            name: round(fmean(values), 3)
            for name in ("teacher/trust", "redraws/per_group", "forks/shared_turns", "frac_reward_zero_std")
            if (values := [log[name] for log in logs if name in log])
        }
        tested = {} if phase == "tune" else {"test": play(trainer, splits["test"], "test")}
        return {"curve": curve.points, **means, **tested}

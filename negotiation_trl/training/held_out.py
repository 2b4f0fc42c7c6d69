"""Plays and scores the held-out rows, from the same seeds at each evaluation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from accelerate.utils import gather_object

from ..evaluation.baselines import Keys, play_baselines
from ..protocols import Player, Row
from ..rollout.episodes import Episode, in_batches
from ..storage.formats import Record
from ..storage.run_folder import RunFolder
from ..terminal import say_once
from .plan import RunPlan
from .rewards import Scored
from .rollouts import Batch, Rollouts
from .tasks.task import Task


@dataclass
class HeldOut:
    plan: RunPlan
    task: Task
    rollouts: Rollouts
    folder: RunFolder
    trl_metrics: dict[str, list[float]]
    batch: Batch | None = None  # the one that is being played
    scored: list[Scored] = field(default_factory=list)  # the trainer adds each batch

    def evaluate(
        self, rows: Sequence[Row], name: str, step: int, loss_of: Callable[[list[Row]], float]
    ) -> dict[str, float]:
        """Every row is played `num_generations_eval` times, by `loss_of`. The metrics' names begin with `name`."""
        plan, repeats = self.plan, self.plan.held_out_repeats
        if not (rows := self._unseen(rows, name)):
            return {}
        total = len(rows) * repeats

        def batch_of(indices: Sequence[int]) -> Batch:
            own = [rows[index % total // repeats] for index in indices]
            return Batch(own, indices, repeats, step, dataset=name, total=total)

        # A batch has whole groups, and as many episodes on each rank. Those past the end are dropped.
        least = math.lcm(plan.world_size, repeats)
        size = max(plan.per_device_eval_batch_size * plan.world_size // least, 1) * least
        shared = in_batches(range(total + -total % least), size)
        batches = [batch_of(in_batches(each, len(each) // plan.world_size)[plan.process_index]) for each in shared]
        self.scored, losses = [], []
        self.trl_metrics.clear()
        try:
            with self.rollouts.playing_ahead(batches):
                for batch in batches:
                    self.batch = batch
                    losses.append(fmean(gather_object([loss_of(list(batch.rows))])))
        finally:
            self.batch = None
        baselines = self._play_baselines(name, len(rows), repeats, batch_of)

        scored = Scored.joined(self.scored, total)
        own = self.task.metrics(scored.episodes, len(rows))
        sizes = [min(len(each), total - each[0]) for each in shared]
        whole = _means(self.trl_metrics, sizes)
        whole |= scored.held_out_metrics(taken=[*whole, *own])
        self.trl_metrics.update({key: [value] for key, value in whole.items()})
        numbers = {key: value for key, value in whole.items() if not math.isnan(value)}
        metrics = {"loss": fmean(losses, list(map(len, shared)))} | numbers | own
        self.trl_metrics["reward"] = [math.nan if own["reward"] is None else own["reward"]]  # the game's alone
        named = {f"{name}_{key}": value for key, value in metrics.items() if value is not None}
        if plan.should_save:
            self.folder.log_episodes((each.record for each in scored.episodes), evaluation=True)
            self.folder.log_metrics(step, named, evaluation=True)
            if baselines:
                self.folder.log_baselines(record | {"dataset": name} for record in baselines)
        return named

    def _unseen(self, rows: Sequence[Row], name: str) -> Sequence[Row]:
        kept = rows if "train" in name.split("_") else self.task.held_out(rows)
        if len(kept) < len(rows):
            say_once(
                f"The model is trained on {len(rows) - len(kept)} of the {len(rows)} rows to evaluate, so "
                f"{'they are left out' if kept else 'nothing is held out, and nothing is evaluated'}. To score such "
                'rows, pass them as eval_dataset={"train": rows}.'
            )
        return kept

    def _play_baselines(
        self, name: str, rows: int, repeats: int, batch_of: Callable[[Sequence[int]], Batch]
    ) -> list[Record]:
        """On the seeds that the policy had, unless the run has them already."""
        plan, (scripts, each_row) = self.plan, self.task.baselines(repeats)
        if not scripts or any(gather_object([plan.should_save and self.folder.has_baselines(name)])):
            return []
        keys = [(group, repeat) for group in range(rows) for repeat in range(each_row)]

        def play(script: Player, some: Keys) -> list[Episode]:
            return self.rollouts.play(batch_of([group * repeats + repeat for group, repeat in some]), script)

        mine = keys[plan.process_index :: plan.world_size]
        with self.rollouts.together():
            played = list(play_baselines(scripts, mine, plan.per_device_eval_batch_size, play))
        return sorted(gather_object(played), key=lambda record: (record["player"], record["group"]))


def _means(metrics: dict[str, list[float]], sizes: Sequence[int]) -> dict[str, float]:
    """One that has a value for each batch weighs it by its episodes."""
    means = {}
    for name, values in metrics.items():
        weights = sizes if len(values) == len(sizes) else [1] * len(values)
        if pairs := [pair for pair in zip(values, weights, strict=True) if not math.isnan(pair[0])]:
            means[name] = fmean(*zip(*pairs, strict=True))
    return means

"""The part of the trainer that plays and scores the held-out rows."""

from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers.trainer_utils import EvalLoopOutput

from ..evaluation.baselines import play_baselines
from ..protocols import Player
from ..rollout.play import Episode, in_batches
from .playing import PlayingTrainer
from .rewards import by_function, score
from .tasks.task import Row


class EvaluatingTrainer(PlayingTrainer):
    def evaluation_loop(
        self, dataloader: Any, description: str, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        """Play every row `num_generations_eval` times, from the same seeds at each evaluation. There is no loss."""
        self._claim_folder()
        rows, repeats, task = list(dataloader.dataset), self.num_generations_eval, self._setup.task
        if self.is_deepspeed_enabled:  # before training, no engine has placed the model
            self.model.to(self.args.device)
        self.model.eval()
        # Reward functions gather across ranks, so all play as many episodes. Those past the end are dropped.
        ranks, total = self.accelerator.num_processes, len(rows) * repeats
        mine = range(self.accelerator.process_index, total + -total % ranks, ranks)
        has_baselines = any(gather_object([self.args.should_save and self._folder.has_baselines(metric_key_prefix)]))
        batches = []
        with self._rollout():  # scoring comes after it, since a rank that failed here would leave the others waiting
            for places in in_batches(mine, self.args.per_device_eval_batch_size):
                given = [rows[at % total // repeats] for at in places]
                batches.append((places, given, self._play(given, places, None)))
                self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
            baselines = [] if has_baselines else self._play_baselines(rows, metric_key_prefix)
        baselines = sorted(gather_object(baselines), key=lambda record: (record["player"], record["group"]))

        about, everyone, rewards = {"step": self.state.global_step, "dataset": metric_key_prefix}, [], []
        for places, given, episodes in batches:
            placed = list(zip(places, episodes, strict=True))
            extras = [about | {"group": at // repeats, "tokens": each.token_count} for at, each in placed]
            rewards.append(score(self, given, episodes, extras, "eval"))
            everyone += gather_object([(at, each.environment.result, each.token_count) for at, each in placed])
        results = sorted(everyone, key=lambda result: result[0])[:total]
        metrics = task.metrics([(result, tokens) for _, result, tokens in results], len(rows))
        metrics |= by_function(self, torch.cat(rewards)[[at < total for at, _, _ in everyone]])
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items() if value is not None}
        if self.args.should_save:
            records = (task.record(result, **about, group=at // repeats, tokens=count) for at, result, count in results)
            self._folder.log_episodes(records, evaluation=True)
            self._folder.log_metrics(self.state.global_step, named, evaluation=True)
            if baselines:
                self._folder.log_baselines(baselines)
        return EvalLoopOutput(predictions=(), label_ids=None, metrics=named, num_samples=len(results))

    def _play_baselines(self, rows: Sequence[Row], dataset: str) -> list[dict[str, Any]]:
        """This rank's share, on the seeds that the policy had."""
        repeats = self.num_generations_eval
        scripts, each_row = self._setup.task.baselines(repeats)
        seats = [(group, repeat) for group in range(len(rows)) for repeat in range(each_row)]

        def play(script: Player, some: Sequence[tuple[int, int]]) -> list[Episode]:
            places = [group * repeats + repeat for group, repeat in some]
            return self._play([rows[group] for group, _ in some], places, None, script)

        mine = seats[self.accelerator.process_index :: self.accelerator.num_processes]
        records = play_baselines(scripts, mine, self.args.per_device_eval_batch_size, play)
        return [record | {"dataset": dataset} for record in records]

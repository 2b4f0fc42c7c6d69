"""The part of the trainer that plays episodes with the policy, to train on or to evaluate."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import product
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers.trainer_utils import EvalLoopOutput
from trl import GRPOTrainer

from ..errors import InputError
from ..evaluation.baselines import baseline_record
from ..players.local import LocalPlayer, Weights
from ..players.sampler import Sampling
from ..protocols import Conversation, Player, derive_seed
from ..rollout.play import Episode, play
from .preflight import Setup
from .rewards import by_function, score
from .sharding import whole
from .tasks.task import Seeds
from .vllm import VllmPlayer, send_under_checkpoint_names


class PlayFailed(InputError):
    """Raised on all ranks at once, so that they can still save together."""


class PlayingTrainer(GRPOTrainer):
    _setup: Setup
    _policy: LocalPlayer

    def _make_policy(self) -> LocalPlayer:
        args = self.args
        settings = (
            Weights(self.model),
            self._setup.chat,
            Sampling(args.temperature, args.top_k, args.top_p, args.min_p, args.repetition_penalty),
            args.max_completion_length,
            self._setup.max_context_length,
            args.reasoning == "native",
            args.train_thinking,
            args.token_tree,
            self._setup.task.forced_finish,
        )
        if not args.use_vllm:
            return LocalPlayer(*settings)
        if self._setup.config.model_type != self.model.config.model_type:
            send_under_checkpoint_names(self.vllm_generation)
        return VllmPlayer(*settings, generation=self.vllm_generation)

    def _play(
        self, rows: Sequence[Mapping[str, Any]], places: Sequence[int], batch: int | None, player: Player | None = None
    ) -> list[Episode]:
        """An episode's place seeds it, so how it goes depends neither on its neighbours nor on the rank.

        `batch` is the number of a training batch, and None in evaluation.
        """
        name = (self.args.seed, "eval") if batch is None else (self.args.seed, "train", batch)
        size = self.num_generations_eval if batch is None else self.num_generations
        episodes = []
        for row, place in zip(rows, places, strict=True):
            own, shared = derive_seed(*name, place, "environment"), derive_seed(*name, place // size, "group")
            table = self._setup.task.environment(row, Seeds(own, shared, training=batch is not None))
            episodes.append(Episode(table, Conversation(player or self._policy, derive_seed(*name, place, "policy"))))
        play(episodes, self._policy.idle)
        return episodes

    @contextmanager
    def _rollout(self) -> Iterator[None]:
        """All ranks enter together, and fail together."""
        failure = None
        weights = whole(self.model_wrapped) if self._setup.copies.plays_locally else nullcontext()
        with self._policy.rollout(self.state.global_step), weights:
            try:
                yield
            except InputError as error:
                failure = str(error)
        if failure := next(filter(None, gather_object([failure])), None):
            raise PlayFailed(failure)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        self._policy.weights_changed()  # by `load_best_model_at_end`
        return output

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
        ranks, total, size = self.accelerator.num_processes, len(rows) * repeats, self.args.per_device_eval_batch_size
        mine = range(self.accelerator.process_index, total + -total % ranks, ranks)
        batches = [mine[start : start + size] for start in range(0, len(mine), size)]
        given = [[rows[at % total // repeats] for at in places] for places in batches]
        about, played = {"step": self.state.global_step, "dataset": metric_key_prefix}, []
        with self._rollout():
            for places, some in zip(batches, given, strict=True):
                played.append(self._play(some, places, None))
                self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        everyone, rewards = [], []
        for places, some, episodes in zip(batches, given, played, strict=True):
            placed = list(zip(places, episodes, strict=True))
            extras = [about | {"group": at // repeats, "tokens": each.token_count} for at, each in placed]
            rewards.append(score(self, some, episodes, extras, "eval"))
            everyone += gather_object([(at, each.environment.result, each.token_count) for at, each in placed])
        results = sorted(everyone, key=lambda result: result[0])[:total]
        metrics = task.metrics([(result, tokens) for _, result, tokens in results], len(rows))
        metrics |= by_function(self, torch.cat(rewards)[[at < total for at, _, _ in everyone]])
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items() if value is not None}
        if self.args.should_save:
            records = (task.record(result, **about, group=at // repeats, tokens=count) for at, result, count in results)
            self._folder.log_episodes(records, evaluation=True)
            self._folder.log_metrics(self.state.global_step, named, evaluation=True)
        self._play_baselines(rows, metric_key_prefix)
        return EvalLoopOutput(predictions=(), label_ids=None, metrics=named, num_samples=len(results))

    def _play_baselines(self, rows: Sequence[Mapping[str, Any]], dataset: str) -> None:
        """Once for each dataset, on the seeds that the policy had."""
        repeats, size = self.num_generations_eval, self.args.per_device_eval_batch_size
        players, each_row = self._setup.task.baselines(repeats)
        if not players or any(gather_object([self.args.should_save and self._folder.has_baselines(dataset)])):
            return
        places = [at for at in range(len(rows) * repeats) if at % repeats < each_row]
        mine, records = places[self.accelerator.process_index :: self.accelerator.num_processes], []
        with self._rollout():
            for (name, player), start in product(players.items(), range(0, len(mine), size)):
                some = mine[start : start + size]
                for at, each in zip(
                    some, self._play([rows[at // repeats] for at in some], some, None, player), strict=True
                ):
                    records.append(
                        baseline_record(name, at // repeats, each.environment.result.reward, dataset=dataset)
                    )
        records = sorted(gather_object(records), key=lambda record: (record["player"], record["group"]))
        if self.args.should_save:
            self._folder.log_baselines(records)

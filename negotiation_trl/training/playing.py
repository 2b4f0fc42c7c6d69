"""The part of the trainer that plays episodes with the policy, to train on or to evaluate."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from accelerate.utils import gather_object
from transformers.trainer_utils import EvalLoopOutput
from trl import GRPOTrainer

from ..players.local import LocalPlayer, Weights
from ..players.sampler import Sampling
from ..protocols import Conversation, derive_seed
from ..rollout.play import Episode, play
from .preflight import Setup
from .sharding import whole
from .vllm import VllmPlayer, send_under_checkpoint_names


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
        )
        if not args.use_vllm:
            return LocalPlayer(*settings)
        if self._setup.config.model_type != self.model.config.model_type:
            send_under_checkpoint_names(self.vllm_generation)
        return VllmPlayer(*settings, generation=self.vllm_generation)

    def _play(self, rows: Sequence[Mapping[str, Any]], names: Sequence[tuple[object, ...]]) -> list[Episode]:
        """An episode's name seeds it, so how it goes depends neither on the batch nor on the rank."""
        episodes = [
            Episode(
                self._setup.task.environment(row, derive_seed(self.args.seed, *name, "environment")),
                Conversation(self._policy, derive_seed(self.args.seed, *name, "policy")),
            )
            for row, name in zip(rows, names, strict=True)
        ]
        play(episodes)
        return episodes

    @contextmanager
    def _rollout(self) -> Iterator[None]:
        """All ranks enter together."""
        with ExitStack() as stack:
            if isinstance(self._policy, VllmPlayer):
                stack.enter_context(self._policy.rollout(self.state.global_step))
            if self.args.plays_locally(adapted=self._frozen.initial.model is self.model):
                stack.enter_context(whole(self.model_wrapped))
            yield

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        if isinstance(self._policy, VllmPlayer):  # `load_best_model_at_end` changes the weights without a step
            self._policy.synced_step = None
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
        mine = range(self.accelerator.process_index, len(rows) * repeats, self.accelerator.num_processes)
        results = []
        with self._rollout():
            for start in range(0, len(mine), self.args.per_device_eval_batch_size):
                places = mine[start : start + self.args.per_device_eval_batch_size]
                episodes = self._play([rows[at // repeats] for at in places], [("eval", at) for at in places])
                results += [(at, e.environment.result, e.token_count) for at, e in zip(places, episodes, strict=True)]
                self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        results = sorted(gather_object(results), key=lambda result: result[0])
        metrics = task.metrics([(result, tokens) for _, result, tokens in results], len(rows))
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items() if value is not None}
        if self.args.should_save:
            about = {"step": self.state.global_step, "dataset": metric_key_prefix}
            records = (task.record(result, **about, group=at // repeats, tokens=count) for at, result, count in results)
            self._folder.log_episodes(records, evaluation=True)
            self._folder.log_metrics(self.state.global_step, named, evaluation=True)
        return EvalLoopOutput(predictions=(), label_ids=None, metrics=named, num_samples=len(results))

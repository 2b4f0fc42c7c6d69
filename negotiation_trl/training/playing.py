"""The part of the trainer that plays episodes with the policy."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from accelerate.utils import gather_object
from trl import GRPOTrainer

from ..errors import InputError
from ..players.local import LocalPlayer, Weights
from ..players.sampler import Sampling
from ..protocols import Conversation, Player, derive_seed
from ..rollout.play import Episode, play
from .preflight import Setup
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

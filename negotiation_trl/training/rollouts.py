"""From rows to episodes: plays a batch with the policy, on all ranks together."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from accelerate.utils import gather_object
from trl import GRPOTrainer

from ..errors import InputError
from ..players.local.drawing import local_sampler
from ..players.local.loading import context_window
from ..players.local.player import LocalPlayer, stop_ids_of
from ..players.local.sampler import Sampler, Weights
from ..protocols import Conversation, Player, Row, derive_seed
from ..rollout.episodes import Episode, play
from ..storage.formats import Record
from ..terminal import say_once
from .checks.preflight import NO_GRAMMAR, Setup
from .config import NegotiationConfig
from .tasks.datasets import with_privileged_context
from .tasks.task import Seeds
from .trl_bridge import TrlSampler, play_with_trl, plays_whole_episodes, sampling_of
from .weights.sharding import whole


class PlayFailed(InputError):
    """Raised on all ranks at once, so that they can still save together."""


@dataclass(frozen=True)
class Batch:
    """This rank's rows. A group may stretch over several ranks."""

    rows: Sequence[Row]
    indices: Sequence[int]  # among the rows of all ranks
    group_size: int
    step: int  # as the logs count it
    number: int | None = None  # of a training batch
    first_group: int = 0
    dataset: str | None = None  # the name of a held-out one
    total: int | None = None  # of its episodes. Those past the end only give each rank as many

    @property
    def counted(self) -> int:
        """How many of its episodes, from the first, count."""
        return sum(self.total is None or index < self.total for index in self.indices)

    def labels(self, index: int) -> Record:
        """Where the log says that an episode belongs."""
        dataset = {"dataset": self.dataset} if self.dataset else {}
        return {"step": self.step, **dataset, "group": self.first_group + index // self.group_size}


class Rollouts:
    def __init__(
        self,
        trainer: GRPOTrainer,
        setup: Setup,
        roll_call: Callable[[], AbstractContextManager[None]],
        served: Sampler | None,
    ) -> None:
        """`served` is the policy's sampler under vLLM."""
        self._trainer, self._setup, self._roll_call = trainer, setup, roll_call
        args: NegotiationConfig = trainer.args
        decoding = sampling_of(args), args.token_tree, args.static_cache
        self._own_sampler = served or local_sampler(Weights(trainer.model), *decoding)
        self._trls_sampler = TrlSampler(trainer)
        self._played_ahead: deque[list[Episode]] = deque()
        vllms_stops = (args.generation_kwargs or {}).get("stop_token_ids", []) if args.use_vllm else []
        self.policy = LocalPlayer(
            self._own_sampler,
            setup.chat,
            {*stop_ids_of(trainer.model, setup.chat), *vllms_stops},
            context_window(trainer.model.config),
            args.reply_limit,
            setup.max_context_length,
            native_thinking=args.reasoning == "native",
            train_thinking=args.train_thinking,
            forced_finish=setup.task.forced_finish,
            regex=setup.task.manner.regex,
        )

    def training_batch(self, rows: Sequence[Row], number: int) -> Batch:
        args, step = self._trainer.args, self._trainer.state.global_step + 1
        first, groups = args.process_index * len(rows), len(rows) * args.world_size // args.num_generations
        return Batch(rows, range(first, first + len(rows)), args.num_generations, step, number, number * groups)

    @property
    def played_by_trl(self) -> bool:
        """Whether the user's `rollout_func`, or their override of TRL's `_generate`, plays the episodes."""
        task, name = self._setup.task, plays_whole_episodes(self._trainer)
        if name and not task.plays_one_turn:
            say_once(f"`{name}` is not called for a model that is trained {task.purpose.partition('.')[0]}.")
        return bool(name) and task.plays_one_turn

    @property
    def held_out_repeats(self) -> int:
        return self._trainer.num_generations_eval

    @contextmanager
    def playing_ahead(self, batches: Sequence[Batch]) -> Iterator[None]:
        """Inside, these batches must be played in order. Where it pays, the weights are fetched once for them all."""
        if self._should_play_ahead():
            with self.together():
                played = [self.play(batch) for batch in batches]
            self._played_ahead.extend(played)
        try:
            yield
        finally:
            self._played_ahead.clear()

    def _should_play_ahead(self) -> bool:
        trainer, args = self._trainer, self._trainer.args
        fetches_weights = args.is_sharded or (args.use_vllm and args.vllm_enable_sleep_mode)
        # A subclass may change a batch's rows, and a tool's instance serves the next batch once it has been scored.
        methods = trainer._prepare_inputs, trainer._generate_and_score_completions
        is_ours = all(getattr(each, "__module__", "").startswith(f"{__package__}.") for each in methods)
        return fetches_weights and is_ours and not (self.played_by_trl or trainer.environment_factories)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Surrounds all playing. All ranks enter together, and fail together."""
        if self._played_ahead:
            yield
            return
        failure, trainer = None, self._trainer
        by_trl = self.played_by_trl or self._trls_sampler.is_needed  # TRL gathers and sends the weights itself
        self.policy.sampler = self._trls_sampler if by_trl else self._own_sampler
        weights = whole(trainer.model_wrapped) if self._setup.copies.plays_locally and not by_trl else nullcontext()
        if by_trl and self._setup.task.manner.has_grammar:
            raise InputError(f"{NO_GRAMMAR} Remove your own `generate` or `_generate`, or the grammar.")
        if by_trl and not self._setup.task.plays_one_turn and (trainer.args.is_sharded or trainer.use_vllm):
            raise InputError(
                "With ZeRO-3 or vLLM, a replaced `generate` or `_generate_single_turn` can play one turn only, since "
                "the ranks would take different numbers of them. Remove it, or use neither."
            )
        with self._roll_call(), self.policy.sampler.rollout(trainer.state.global_step), weights:
            try:
                yield
            except InputError as error:
                failure = error
        if failure := next(filter(None, gather_object([failure])), None):
            raise PlayFailed(str(failure)) from failure

    def play(self, batch: Batch, stand_in: Player | None = None) -> list[Episode]:
        """An episode's index seeds it, so how it goes depends neither on its neighbours nor on the rank."""
        if self._played_ahead:
            return self._played_ahead.popleft()
        seed, training = self._trainer.args.seed, batch.number is not None
        name = (seed, "train", batch.number) if training else (seed, "eval")
        shared = [derive_seed(*name, index // batch.group_size, "group") for index in batch.indices]
        if self.played_by_trl:
            return play_with_trl(self._trainer, batch.rows, [each % 2**31 for each in shared], self.policy)
        task, episodes = self._setup.task, []
        task.begin_batch()
        player = stand_in or task.seat(self.policy)
        for row, index, group_seed in zip(batch.rows, batch.indices, shared, strict=True):
            seeds = Seeds(derive_seed(*name, index, "environment"), group_seed, training)
            environment = with_privileged_context(task.environment(row, seeds), row)
            episodes.append(Episode(environment, Conversation(player, derive_seed(*name, index, "policy"))))
        play(episodes, self.policy.sampler.idle)
        return episodes

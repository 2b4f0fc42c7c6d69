"""From rows to episodes: plays a batch with the policy, on all ranks together."""

import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from datasets import Dataset

from ..errors import InputError
from ..players.local.drawing import local_sampler
from ..players.local.loading import context_window
from ..players.local.player import LocalPlayer, stop_ids_of
from ..players.local.sampler import Sampler
from ..protocols import Conversation, Player, Row, derive_seed
from ..rollout.episodes import Episode, play
from ..rollout.forks import Answers, Forks, Sharing, writer_of
from ..storage.formats import Record
from ..terminal import say_once
from .checks.preflight import NO_GRAMMAR, Setup
from .overlap import InFlight, between_layers
from .tasks.datasets import Rows, with_privileged_context
from .tasks.task import Seeds
from .trl_bridge import Loop, TrlGeneration
from .weights.frozen import FrozenWeights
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
    redraw: int = 0  # which round of groups in place of tied ones it is

    @property
    def counted(self) -> int:
        """How many of its episodes, from the first, count."""
        return sum(self.total is None or index < self.total for index in self.indices)

    def labels(self, index: int) -> Record:
        """Where the log says that an episode belongs."""
        dataset = {"dataset": self.dataset} if self.dataset else {}
        redraw = {"redraw": self.redraw} if self.redraw else {}
        return {"step": self.step, **dataset, "group": self.first_group + index // self.group_size, **redraw}


class Rollouts:
    def __init__(
        self,
        setup: Setup,
        frozen: FrozenWeights,
        loop: Loop,
        trl: TrlGeneration,
        roll_call: Callable[[], AbstractContextManager[None]],
        served: Sampler | None,
    ) -> None:
        """`served` is the policy's sampler under vLLM."""
        self._setup, self._loop, self._trl, self._roll_call = setup, loop, trl, roll_call
        self._plan = plan = setup.plan
        self._frozen, model = frozen, frozen.live.model
        self._in_flight: InFlight | None = None
        decoding = plan.sampling, plan.token_tree, plan.static_cache
        self._own_sampler = served or local_sampler(frozen.player, *decoding)
        self.forks = Forks([plan.max_turns])
        self.redrawn = 0  # groups so far, which have numbers of their own
        self._played_ahead: deque[list[Episode]] = deque()
        vllms_stops = (plan.generation_kwargs or {}).get("stop_token_ids", []) if plan.use_vllm else []
        self.policy = LocalPlayer(
            self._own_sampler,
            setup.chat,
            {*stop_ids_of(model, setup.chat), *vllms_stops},
            context_window(model.config),
            plan.reply_limit,
            setup.max_context_length,
            native_thinking=plan.reasoning == "native",
            train_thinking=plan.train_thinking,
            forced_finish=setup.task.forced_finish,
            regex=setup.task.manner.regex,
        )

    def training_batch(self, rows: Sequence[Row], number: int) -> Batch:
        plan, step = self._plan, self._loop.state.global_step + 1
        first, groups = plan.process_index * len(rows), len(rows) * plan.world_size // plan.num_generations
        indices = range(first, first + len(rows))
        return Batch(rows, indices, plan.num_generations, step, number, number * groups + self.redrawn)

    def in_place_of(self, tied: Sequence[Row], last: Batch, dataset: Rows) -> Batch:
        """As many new groups, on rows that are drawn by chance. A stream cannot be drawn from, so it keeps its rows."""
        plan, size = self._plan, last.group_size
        rng = random.Random(derive_seed(plan.seed, "redraw", last.number, last.redraw))
        rows = [dataset[rng.randrange(len(dataset))] for _ in tied] if isinstance(dataset, Dataset) else tied
        total = len(rows) * size
        each_rank = (total + -total % math.lcm(plan.world_size, size)) // plan.world_size
        indices = range(plan.process_index * each_rank, (plan.process_index + 1) * each_rank)
        first_group = last.first_group + (last.total or len(last.rows) * plan.world_size) // size
        self.redrawn += len(rows)
        own = [rows[index % total // size] for index in indices]
        return replace(last, rows=own, indices=indices, first_group=first_group, total=total, redraw=last.redraw + 1)

    def state_dict(self) -> Record:
        return {"lengths": self.forks.lengths, "redrawn": self.redrawn}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.forks, self.redrawn = Forks(list(state["lengths"])), state["redrawn"]

    @property
    def played_by_trl(self) -> bool:
        """Whether the user's `rollout_func`, or their override of TRL's `_generate`, plays the episodes."""
        task, name = self._setup.task, self._trl.own_player
        if name and not task.plays_one_turn:
            say_once(f"`{name}` is not called for a model that is trained {task.purpose.partition('.')[0]}.")
        return bool(name) and task.plays_one_turn

    @contextmanager
    def playing_ahead(self, batches: Sequence[Batch]) -> Iterator[None]:
        """Inside, these batches must be played in order. Where it pays, the weights are fetched once for them all."""
        fetches_weights = self._plan.is_sharded or (self._plan.use_vllm and self._plan.vllm_enable_sleep_mode)
        if fetches_weights and not (self._trl.waits_for_each_batch or self.played_by_trl):
            with self.together():
                played = [self.play(batch) for batch in batches]
            self._played_ahead.extend(played)
        try:
            yield
        finally:
            self._played_ahead.clear()

    def begin_ahead(self, rows: Sequence[Row], number: int) -> None:
        """Starts to play a training batch with the weights as they are now, unless it has. All ranks call this."""
        if self._in_flight:
            self._lend_the_gpu()
            return
        if self.played_by_trl or self._trl.is_needed or self._trl.waits_for_each_batch:
            raise InputError("`overlap` cannot go with your own code that generates or prepares a batch. Remove one.")
        with self.together():  # which brings the sampler's weights up to date
            pass
        self._in_flight = InFlight(number, partial(self._play, self.training_batch(rows, number), None))

    @contextmanager
    def training(self) -> Iterator[None]:
        """A batch that is still in flight at the end is given up. What it has asked of servers is counted."""
        try:
            with between_layers(self._frozen.scoring_models if self._plan.overlap else (), self._lend_the_gpu):
                yield
            if self._in_flight:
                self._in_flight.call_off()
                self._wait_for_flight()
        finally:
            if self._in_flight:
                self._in_flight.call_off()
            self._in_flight = None

    def _lend_the_gpu(self) -> None:
        if self._in_flight:
            self._in_flight.turns.lend_if_wanted()

    def _wait_for_flight(self) -> None:
        """On all ranks, so that no weights change under an episode."""
        if self._in_flight:
            with self._roll_call():
                self._in_flight.wait()
            PartialState().wait_for_everyone()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Surrounds all playing. All ranks enter together, and fail together."""
        if self._played_ahead:
            yield
            return
        self._wait_for_flight()
        self._frozen.update_player()
        failure, plan = None, self._plan
        by_trl = self.played_by_trl or self._trl.is_needed  # TRL gathers and sends the weights itself
        self.policy.sampler = self._trl if by_trl else self._own_sampler
        plays_itself = self._setup.copies.plays_locally and not by_trl and not plan.overlap
        weights = whole(self._loop.wrapped) if plays_itself else nullcontext()
        if by_trl and self._setup.task.manner.has_grammar:
            raise InputError(f"{NO_GRAMMAR} Remove your own `generate` or `_generate`, or the grammar.")
        if by_trl and not self._setup.task.plays_one_turn and (plan.is_sharded or plan.use_vllm):
            raise InputError(
                "With ZeRO-3 or vLLM, a replaced `generate` or `_generate_single_turn` can play one turn only, since "
                "the ranks would take different numbers of them. Remove it, or use neither."
            )
        with self._roll_call(), self.policy.sampler.rollout(self._loop.state.global_step), weights:
            try:
                yield
            except InputError as error:
                failure = error
        if failure := next(filter(None, gather_object([failure])), None):
            raise PlayFailed(str(failure)) from failure

    def play(self, batch: Batch, stand_in: Player | None = None) -> list[Episode]:
        if self._played_ahead:
            return self._played_ahead.popleft()
        if (flight := self._in_flight) and flight.number == batch.number:
            self._in_flight = None
            return flight.episodes.result()
        return self._play(batch, stand_in, self.policy.sampler.idle)

    def _play(self, batch: Batch, stand_in: Player | None, idle: Callable[[], None]) -> list[Episode]:
        """An episode's index seeds it, so how it goes depends neither on its neighbours nor on the rank."""
        seed, training = self._plan.seed, batch.number is not None
        name = (seed, "train", batch.number, *[batch.redraw] * bool(batch.redraw)) if training else (seed, "eval")
        shared = [derive_seed(*name, index // batch.group_size, "group") for index in batch.indices]
        if self.played_by_trl:
            return self._trl.play(batch.rows, [each % 2**31 for each in shared], self.policy)
        task, episodes = self._setup.task, []
        task.begin_batch()
        player = stand_in or task.seat(self.policy)
        answers: Answers | None = {} if training and self._plan.turn_credit == "forks" else None
        for row, index, group_seed in zip(batch.rows, batch.indices, shared, strict=True):
            place, writers, own = index % batch.group_size, [], player
            if answers is not None:
                forks = self.forks.of_group(batch.group_size, group_seed)
                writers = [index - place + writer_of(forks, place, turn) for turn in range(forks[place])]
                own = Sharing(player, answers, [derive_seed(*name, each, "policy") for each in writers])
            seeds = Seeds(derive_seed(*name, min([index, *writers]), "environment"), group_seed, training, answers)
            environment = with_privileged_context(task.environment(row, seeds), row)
            policy = Conversation(own, derive_seed(*name, index, "policy"))
            episodes.append(Episode(environment, policy, forks_at=len(writers)))
        play(episodes, idle)
        return episodes

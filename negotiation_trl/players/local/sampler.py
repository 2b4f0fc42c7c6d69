"""What a player asks of whatever draws its tokens: contexts and seeds go in, and ids and log-probs come out."""

import math
import random
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

import torch
import transformers
from transformers import PreTrainedModel

from ...tree.layers import is_gpu
from .guide import Guide

LEAST_STEPS = 64  # before a batch is paused, which costs the next one a prefill
# What a model on a GPU is used inside of. A thread that plays beside the update sets it, to wait for its turn.
GPU_TURN = ContextVar[Callable[[], AbstractContextManager[None]]]("gpu_turn", default=nullcontext)


@dataclass(frozen=True)
class Sampling:
    temperature: float  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    repetition_penalty: float = 1.0

    def filters(self) -> transformers.LogitsProcessorList:
        filters = transformers.LogitsProcessorList()
        if self.repetition_penalty != 1:
            filters.append(transformers.RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty)))
        if self.top_k:
            filters.append(transformers.TopKLogitsWarper(self.top_k))
        if self.top_p < 1:
            filters.append(transformers.TopPLogitsWarper(self.top_p))
        if self.min_p:
            filters.append(transformers.MinPLogitsWarper(self.min_p))
        return filters


@dataclass(eq=False)
class Draft:
    """A reply being written."""

    context: tuple[int, ...]
    stream: random.Random
    limit: int  # on the length of `ids`
    ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    ended: bool = False  # by a stop token, not by the limit
    known: int = 0  # how much of `sequence` the model may have read in an earlier round
    conversation: Hashable = field(default_factory=object)  # the same for all turns of one side of an episode
    # Called once when the draft is first closed. It may add ids, and raise the limit by up to `spare`.
    finish: Callable[[], None] | None = None
    spare: int = 0
    guide: Guide | None = None
    masks: list[bytes | None] = field(default_factory=list)  # under a guide, one for each id

    @property
    def sequence(self) -> tuple[int, ...]:
        return (*self.context, *self.ids)

    def add(self, id_: int, logprob: float, stop_ids: Collection[int]) -> None:
        self.known = len(self.context) + len(self.ids)
        self._append(id_, logprob, stop_ids)

    def force(self, stop_ids: Collection[int]) -> None:
        """Add what the grammar leaves no choice about. The model has yet to read it."""
        while self.guide and self.guide.forced and self.is_open:
            self._append(self.guide.forced[0], None, stop_ids)

    def _append(self, id_: int, logprob: float | None, stop_ids: Collection[int]) -> None:
        if self.guide:
            self.masks.append(mask := self.guide.take(id_))
            logprob = logprob if mask else None
        self.ids.append(id_)
        self.logprobs.append(logprob)
        self.ended = id_ in stop_ids

    @property
    def is_open(self) -> bool:
        return not self.ended and len(self.ids) < self.limit

    def go_on(self) -> bool:
        """Whether there is more to draw, once a closed draft has had its `finish`."""
        if self.finish and not self.is_open:
            finish, self.finish, self.spare = self.finish, None, 0
            finish()
        return self.is_open


@dataclass
class Pace:
    """Says when to pause a batch: once its open replies have taken twice as long as the median.

    To pause sooner would take more steps in all, since two models would both be decoding small batches all the time.
    """

    rows: int
    steps: int = 0
    _pause_at: float = math.inf

    def note(self, steps: int, open_rows: int) -> None:
        self.steps += steps
        if 2 * open_rows <= self.rows:
            self._pause_at = min(self._pause_at, max(2 * self.steps, LEAST_STEPS))

    @property
    def should_pause(self) -> bool:
        return self.steps >= self._pause_at


class Sampler(Protocol):
    window: int = sys.maxsize  # the longest sequence that it takes, if that is less than the model does

    def extend(self, drafts: Sequence[Draft], stop_ids: Collection[int]) -> None:
        """Draw until each draft has ended or reached its limit."""

    def advance(self, drafts: Sequence[Draft], stop_ids: Collection[int]) -> None:
        """Draw, and call each draft's `finish`. It may return early so that episodes go on: open drafts come again."""
        while live := [draft for draft in drafts if draft.go_on()]:
            self.extend(live, stop_ids)

    def release(self, conversation: Hashable) -> None:
        """Called when it has had its last turn."""
        return

    def rollout(self, step: int) -> AbstractContextManager[None]:
        """Surrounds the episodes that are played after `step` optimizer steps. All ranks enter it together."""
        return nullcontext()

    def idle(self) -> None:
        """Called while all of a rollout's episodes wait for their environments."""
        return

    def weights_changed(self) -> None:
        """Called when they did so without an optimizer step."""
        return


@dataclass(frozen=True)
class Weights:
    """A model, and what to switch while it is used, such as its adapters off."""

    model: PreTrainedModel
    switch: Callable[[], AbstractContextManager[object]] = nullcontext
    served: Callable[[Sampling], Sampler] | None = None  # where vLLM holds this version, and draws in its place

    @contextmanager
    def in_use(self) -> Iterator[PreTrainedModel]:
        was_training = self.model.training
        self.model.eval()  # no dropout, and no activation checkpointing, which would drop the cache
        try:
            turn = GPU_TURN.get() if is_gpu(device := self.model.device) else nullcontext
            with turn(), self.switch(), _current(device):
                yield self.model
        finally:
            self.model.train(was_training)


def _current(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches Liger's and fla's kernels on the current GPU, wherever their tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()

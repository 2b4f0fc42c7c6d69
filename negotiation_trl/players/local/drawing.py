"""The samplers that draw from a model in this process, each sequence from a random stream of its own.

`generate` shares one stream across the batch and applies the checkpoint's sampling defaults. These do neither.
"""

import asyncio
from collections.abc import Collection, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakSet

import torch
from transformers import PreTrainedModel

from ...tree.layers import enable_tree
from ...tree.prefixes import PrefixCache
from .bursts import Bursts, allowed_next, draw, exact
from .guide import narrowed
from .plain import PlainDecoder, left_padded
from .sampler import Draft, Pace, Sampler, Sampling
from .weights import Weights

_caches_by_rollout: WeakKeyDictionary[asyncio.AbstractEventLoop, WeakSet[PrefixCache]] = WeakKeyDictionary()


@dataclass
class PlainSampler(Sampler):
    weights: Weights
    sampling: Sampling

    def extend(self, drafts: Sequence[Draft], stop_ids: Collection[int]) -> None:
        with self.weights.in_use() as model:
            extend(model, drafts, self.sampling, stop_ids)


@dataclass
class TreeSampler(PlainSampler):
    """Reads an opening once for its group, and a conversation once for all its turns."""

    static: bool = False

    def __post_init__(self) -> None:
        self._cache: PrefixCache | None = None

    def extend(self, drafts: Sequence[Draft], stop_ids: Collection[int]) -> None:
        self._draw(drafts, stop_ids, Pace(rows=0))  # which never pauses

    def advance(self, drafts: Sequence[Draft], stop_ids: Collection[int]) -> None:
        self._draw(drafts, stop_ids, Pace(len(drafts)))

    def _draw(self, drafts: Sequence[Draft], stop_ids: Collection[int], pace: Pace) -> None:
        for draft in drafts:
            draft.force(stop_ids)
        with self.weights.in_use() as model, _without_autograd(model):
            while not pace.should_pause and (live := [draft for draft in drafts if draft.go_on()]):
                bursts = Bursts(model, self._prefix_cache(), live, self.sampling, stop_ids, self.static)
                while not pace.should_pause and bursts.should_go_on():
                    pace.note(bursts.take(), bursts.open_rows)
                bursts.close()

    def release(self, conversation: Hashable) -> None:
        if self._cache:
            self._cache.release(conversation)

    def _prefix_cache(self) -> PrefixCache:
        if self._cache is None:
            neighbours = _caches_by_rollout.setdefault(asyncio.get_running_loop(), WeakSet())
            self._cache = PrefixCache(self.weights.model.device, neighbours)
            # A rollout is one event loop, which cancels this task as it ends. After that the weights may change.
            self._rollout = asyncio.create_task(asyncio.Event().wait())
            self._rollout.add_done_callback(self._forget)
        return self._cache

    def _forget(self, rollout: object) -> None:
        self._cache = None


def _without_autograd(model: PreTrainedModel) -> AbstractContextManager[object]:
    """Inference mode is faster, but what a quantized layer keeps from a pass in it could not be trained through."""
    return torch.no_grad() if getattr(model, "is_quantized", False) else torch.inference_mode()


def local_sampler(weights: Weights, sampling: Sampling, token_tree: bool, static: bool = False) -> Sampler:
    if weights.served:
        return weights.served(sampling)
    if token_tree and enable_tree(weights.model):
        return TreeSampler(weights, sampling, static)
    return PlainSampler(weights, sampling)


@torch.no_grad()
def extend(model: PreTrainedModel, drafts: Sequence[Draft], sampling: Sampling, stop_ids: Collection[int]) -> None:
    """Draw through transformers' own caches, until each draft has ended or reached its limit."""
    for draft in drafts:
        draft.force(stop_ids)
    live = [draft for draft in drafts if draft.is_open]
    if not live:
        return
    sequences, filters, decoder = [draft.sequence for draft in live], sampling.filters(), PlainDecoder(model, live)
    seen = left_padded(sequences if filters else [ids[-1:] for ids in sequences], model.device)[0]

    while live:
        # These caches take one token for each row, so within a reply forced ids go through as drawn ones do.
        forced = [draft.guide.forced if draft.guide else () for draft in live]
        numbers = [[0.0 if ahead else draft.stream.random()] for draft, ahead in zip(live, forced, strict=True)]
        uniform = torch.tensor(numbers, dtype=exact(model.device)).to(model.device)
        allowed = allowed_next(model, live, sampling) if any(draft.guide for draft in live) else None
        with narrowed(model, allowed):
            logits = decoder.step(seen[:, -1:])
        results = torch.cat(draw(logits, seen, uniform, sampling.temperature, filters, allowed), 1).tolist()
        for draft, ahead, (id_, logprob) in zip(live, forced, results, strict=True):
            draft.add(ahead[0] if ahead else int(id_), logprob, stop_ids)
            if ahead and ahead[-1] in stop_ids:
                draft.force(stop_ids)
        seen = torch.cat([seen, torch.tensor([draft.ids[-1:] for draft in live], device=model.device)], 1)
        if len(kept := [row for row, draft in enumerate(live) if draft.is_open]) < len(live):
            decoder.keep(kept)
            live, seen = [live[row] for row in kept], seen[kept]

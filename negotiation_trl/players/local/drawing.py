"""The samplers that draw from a model in this process, each sequence from a random stream of its own.

`generate` shares one stream across the batch and applies the checkpoint's sampling defaults. These do neither.
"""

import asyncio
from collections.abc import Collection, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel

from ...tree.decoding import Repeated, TreeDecoder
from ...tree.layers import enable_tree, indices, is_gpu
from ...tree.prefixes import Ids, Prefix, PrefixCache
from .guide import Allowed, can_narrow, narrowed
from .plain import PlainDecoder, left_padded
from .sampler import Draft, Pace, Sampler, Sampling, Weights

BURST = 8  # steps on a GPU. A batch may run for almost as many after its last reply has ended
# For an eager decoder and for a static one, which is dearer to make anew:
MOST_STEPS = {False: 128, True: 512}  # that its buffers have room for
SHRINK_AFTER = {False: 16, True: 64}  # steps, from which on it gives way to a smaller one once half its rows are done
JUMP = 2  # forced ids, from which on a row leaves the decoder, so that the next prefill reads them in one go
DRAWN = -1  # in place of a forced id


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


class Bursts:
    """Draws one batch from a tree's decoder: several steps on the device, and then one look at what they drew.

    Ids that a draft's `finish` adds go through the decoder as drawn ones do.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        cache: PrefixCache,
        drafts: Sequence[Draft],
        sampling: Sampling,
        stop_ids: Collection[int],
        static: bool,
    ) -> None:
        self._device, self._sampling, self._stop_ids, self._static = model.device, sampling, stop_ids, static
        self._model, self._drafts, self._steps = model, list(drafts), 0
        self._jumping: set[Draft] = set()
        self._is_guided = any(draft.guide for draft in drafts)
        self._allowed: Allowed | None = None
        self.open_rows = self._first_rows = len(drafts)
        self._room = min(max(each.limit + each.spare - len(each.ids) for each in drafts), MOST_STEPS[static])
        # The last id is held back for the first step, which so gives every row its logits.
        prefixes = [Prefix(each.conversation, each.sequence[:-1], each.known, not each.ids) for each in drafts]
        self._decoder = TreeDecoder(model, cache, prefixes, self._room, static)
        for draft, prefix in zip(drafts, prefixes, strict=True):
            draft.known = len(prefix.ids)
        self._filters, self._stops = sampling.filters(), indices(list(stop_ids), self._device)
        self._burst = BURST if is_gpu(self._device) and not self._is_guided else 1  # a mask needs the last id
        self._repeated = Repeated(self._device) if static else None
        self._make_tensors()

    def _make_tensors(self) -> None:
        rows, device = len(self._drafts), self._device
        self._last = indices([[_id_at(draft, draft.known)] for draft in self._drafts], device)
        self._active = torch.ones(rows, dtype=torch.bool, device=device)
        # For each step of a burst and each row: a forced id and a uniform number; then the id and its log-prob.
        self._plan = torch.zeros(self._burst, rows, 2, dtype=exact(device), device=device)
        self._results = torch.zeros_like(self._plan)
        self._clock = torch.zeros(1, dtype=torch.long, device=device)  # the step within the burst
        self._seen = self._last
        if self._sampling.repetition_penalty != 1:
            seen = left_padded([draft.sequence[: draft.known + 1] for draft in self._drafts], device)[0]
            self._seen = torch.cat([seen[:, :1].expand(-1, self._room), seen], 1)  # new ids take the padding's place
            self._seen_column = torch.zeros_like(self._clock)

    def should_go_on(self) -> bool:
        shrinks = 2 * self.open_rows <= self._first_rows and self._steps >= SHRINK_AFTER[self._static]
        return bool(self.open_rows) and self._steps < self._room and not shrinks

    def take(self) -> int:
        """Takes a burst, and returns its length. No limit falls inside one, so the device need not count."""
        live = {row: draft for row, draft in enumerate(self._drafts) if self._is_live(draft)}
        left = min(len(draft.context) + draft.limit - draft.known - 1 for draft in live.values())
        steps = min(self._burst, self._room - self._steps, left)
        plans = [_plan(live[row], steps) if row in live else [(DRAWN, 0.0)] * steps for row in range(len(self._drafts))]
        self._plan[:steps] = torch.tensor(plans, dtype=self._plan.dtype).transpose(0, 1)
        self._clock.zero_()
        if self._is_guided:
            self._allow()
        for _ in range(steps):
            if self._repeated:
                self._repeated(self._step)
            else:
                self._step()
        self._steps += steps

        results = self._results[:steps].transpose(0, 1).tolist()
        for row, draft in live.items():
            for (forced, _), (id_, logprob) in zip(plans[row], results[row], strict=True):
                if forced != DRAWN:
                    draft.known += 1
                elif not draft.ended:
                    draft.add(int(id_), logprob, self._stop_ids)
                    if draft.guide and len(draft.guide.forced) >= JUMP:
                        self._jumping.add(draft)
                    draft.force(self._stop_ids)
        if finished := [row for row, draft in live.items() if not draft.go_on() or draft in self._jumping]:
            self._retire(finished)
        return steps

    def _is_live(self, draft: Draft) -> bool:
        return draft.is_open and draft not in self._jumping

    def _allow(self) -> None:
        # A graph has one shape, so a static decoder does not narrow.
        allowed = allowed_next(self._model, self._drafts, self._sampling, narrow=not self._static)
        if self._static and self._allowed:
            self._allowed.barred.copy_(allowed.barred)
        else:
            self._allowed = allowed

    def _step(self) -> None:
        """Works in place and reads nothing back, so that it can be captured."""
        forced, uniform = self._plan.index_select(0, self._clock)[0].split(1, 1)
        with narrowed(self._model, self._allowed):
            logits = self._decoder.step(self._last, self._active)
        new, logprobs = draw(logits, self._seen, uniform, self._sampling.temperature, self._filters, self._allowed)
        self._results.index_copy_(0, self._clock, torch.cat([new, logprobs], 1)[None])
        is_drawn = forced == DRAWN
        self._last.copy_(new.where(is_drawn, forced))
        self._active &= ~((new == self._stops) & is_drawn).any(1)
        self._clock += 1
        if self._seen is not self._last:
            self._seen.index_copy_(1, self._seen_column, self._last)
            self._seen_column += 1

    def _retire(self, finished: list[int]) -> None:
        self.open_rows -= len(finished)
        if self._static:
            self._active.index_fill_(0, indices(finished, self._device), False)
        elif self.should_go_on():
            self._decoder.drop({row: _read(self._drafts[row]) for row in finished})
            self._drafts = list(filter(self._is_live, self._drafts))
            self._make_tensors()

    def close(self) -> None:
        self._repeated = None
        self._decoder.close([_read(draft) for draft in self._drafts])


def _plan(draft: Draft, steps: int) -> list[tuple[int, float]]:
    """Numbers are drawn in vain only after a stop token, when the stream is never used again."""
    forced = draft.ids[draft.known + 1 - len(draft.context) :][:steps]
    return [(id_, 0.0) for id_ in forced] + [(DRAWN, draft.stream.random()) for _ in range(steps - len(forced))]


def _id_at(draft: Draft, position: int) -> int:
    return draft.context[position] if position < len(draft.context) else draft.ids[position - len(draft.context)]


def _read(draft: Draft) -> Ids:
    return draft.sequence[: draft.known]


def allowed_next(model: PreTrainedModel, drafts: Sequence[Draft], sampling: Sampling, narrow: bool = True) -> Allowed:
    """At each draft's next choice."""
    narrow = narrow and can_narrow(model) and sampling.repetition_penalty == 1  # which looks tokens up by their ids
    masks = [draft.guide.mask if draft.guide else None for draft in drafts]
    return Allowed.of(masks, model.config.get_text_config().vocab_size, model.device, narrow)


def exact(device: torch.device) -> torch.dtype:
    """In fp32 a running sum near 1 has no room for the rare tokens of a large vocabulary. Apple GPUs have no fp64."""
    return torch.float32 if device.type == "mps" else torch.float64


def draw(
    logits: Tensor,
    seen: Tensor,
    uniform: Tensor,
    temperature: float,
    filters: LogitsProcessorList,
    allowed: Allowed | None = None,
) -> tuple[Tensor, Tensor]:
    """Invert each row's distribution function at its uniform number. Returns (rows, 1) ids and their log-probs."""
    scaled = logits.float() / (temperature or 1.0)
    if allowed:
        scaled = scaled.masked_fill(allowed.barred, -torch.inf)
    logprobs = (filters(seen, scaled) if filters else scaled).log_softmax(-1)
    if temperature:
        mass = logprobs.exp().cumsum(-1, dtype=uniform.dtype)
        new = torch.searchsorted(mass, uniform * mass[:, -1:], right=True).clamp(max=mass.size(1) - 1)
    else:
        new = logprobs.argmax(-1, keepdim=True)
    drawn = logprobs.gather(1, new).to(uniform.dtype)
    return allowed.ids_at(new) if allowed else new, drawn

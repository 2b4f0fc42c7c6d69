"""Draws from a tree's decoder in bursts: several steps on the device, and then one look at what they drew."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel

from ...tree.decoding import TreeDecoder
from ...tree.graphs import Repeated
from ...tree.kernels import indices, is_gpu
from ...tree.prefixes import Ids, Prefix, PrefixCache
from .guide import Allowed, can_narrow, narrowed
from .plain import left_padded
from .sampler import Draft, Sampling

BURST = 8  # steps on a GPU. A batch may run for almost as many after its last reply has ended
# For an eager decoder and for a static one, which is dearer to make anew:
MOST_STEPS = {False: 128, True: 512}  # that its buffers have room for
SHRINK_AFTER = {False: 16, True: 64}  # steps, from which on it gives way to a smaller one once half its rows are done
JUMP = 2  # forced ids, from which on a row leaves the decoder, so that the next prefill reads them in one go
DRAWN = -1  # in place of a forced id


class Bursts:
    """One batch of open drafts. Ids that a draft's `finish` adds go through the decoder as drawn ones do."""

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
        allowed = allowed_next(
            self._model, self._drafts, self._sampling, narrow=not self._static
        )  # a graph has one shape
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

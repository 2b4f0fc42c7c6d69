"""Draws from a vLLM engine in this process, which takes new requests while it works on others."""

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from ...players.local.sampler import Draft, Pace, Sampler
from ...storage.formats import Record
from .weights import Adapter, WholeWeights

# Between two looks at the episodes, each of which may wait a moment for their environments.
SHARED_STEPS = 32


@dataclass(frozen=True)
class _Request:
    draft: Draft
    sampler: "EngineSampler"
    stop_ids: Collection[int]


class Engine:
    """The requests in flight, of all players that use one `vllm.LLM`."""

    def __init__(self, llm: Any, is_shared: bool = False) -> None:
        self.llm, self.is_shared = llm, is_shared
        self._requests: dict[str, _Request] = {}
        self._numbers = count()

    def submit(self, drafts: Sequence[Draft], sampler: "EngineSampler", stop_ids: Collection[int]) -> None:
        known = {request.draft for request in self._requests.values()}
        for draft in drafts:
            if draft not in known and draft.go_on():
                name, prompt = f"reply-{next(self._numbers)}", {"prompt_token_ids": list(draft.sequence)}
                parameters = _parameters(draft, sampler.settings, stop_ids)
                self.llm.llm_engine.add_request(name, prompt, parameters, lora_request=sampler.adapter)
                self._requests[name] = _Request(draft, sampler, stop_ids)

    def step(self) -> int:
        """Returns how many drafts it closed."""
        closed = 0
        for output in self.llm.llm_engine.step():
            if output.finished and (request := self._requests.pop(output.request_id, None)):
                draft, reply = request.draft, output.outputs[0]
                for id_, scores in zip(reply.token_ids, reply.logprobs, strict=True):
                    draft.add(id_, scores[id_].logprob, request.stop_ids)
                draft.limit = len(draft.ids)  # whatever ended it
                self.submit([draft], request.sampler, request.stop_ids)
                closed += not draft.is_open
        return closed

    def abort(self) -> None:
        """After an error, so that no request outlives its weights."""
        if self._requests:
            self.llm.llm_engine.abort_request(list(self._requests))
            self._requests.clear()


def structured(grammar: str) -> Any:
    from vllm.sampling_params import StructuredOutputsParams

    return StructuredOutputsParams(grammar=grammar)


def _parameters(draft: Draft, settings: Record, stop_ids: Collection[int]) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    # Unless told otherwise, vLLM would have stop tokens of its own, decode each reply, and report it at each step.
    defaults = {"ignore_eos": True, "detokenize": False, "seed": draft.stream.getrandbits(31)}
    own = {"max_tokens": draft.limit - len(draft.ids), "stop_token_ids": sorted(stop_ids), "logprobs": 0, "n": 1}
    if draft.guide:
        own["structured_outputs"] = structured(draft.guide.grammar)
    return SamplingParams(**defaults | settings | own, output_kind=RequestOutputKind.FINAL_ONLY)


@dataclass
class EngineSampler(Sampler):
    engine: Engine
    settings: Record  # for `SamplingParams`
    window: int = sys.maxsize
    adapter: Any = None  # a `LoRARequest`

    def extend(self, drafts: Sequence[Draft], stop_ids: Collection[int]) -> None:
        self.engine.submit(drafts, self, stop_ids)
        while any(draft.is_open for draft in drafts):
            self.engine.step()

    def advance(self, drafts: Sequence[Draft], stop_ids: Collection[int]) -> None:
        """Where both sides share the engine, a turn costs nothing to join, so no episode waits for another."""
        self.engine.submit(drafts, self, stop_ids)
        pace, closed = Pace(len(drafts)), 0
        while open_rows := sum(draft.is_open for draft in drafts):
            closed += self.engine.step()
            pace.note(1, open_rows)
            if (closed and pace.steps >= SHARED_STEPS) if self.engine.is_shared else pace.should_pause:
                return


@dataclass
class PolicySampler(EngineSampler):
    weights: WholeWeights | Adapter = field(kw_only=True)
    engines: Sequence[Engine] = field(kw_only=True)  # the seller's too

    @contextmanager
    def rollout(self, step: int) -> Iterator[None]:
        with self.weights.current(step) as self.adapter:
            try:
                yield
            finally:
                for engine in self.engines:
                    engine.abort()

    def weights_changed(self) -> None:
        self.weights.step = None

"""Draws from vLLM: straight from an engine in this process, or through TRL's backend."""

import math
import sys
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from accelerate.utils import broadcast_object_list, gather_object
from trl.generation.vllm_client import VLLMClient
from trl.generation.vllm_generation import extract_logprobs

from ...players.local.sampler import Draft, Pace, Sampler
from ...storage.formats import Record
from .generation import Adapter, WholeWeights

# Between two looks at the episodes, each of which may wait a moment for their environments.
SHARED_STEPS = 32
REQUESTS = 128  # that a server is sent at once
_Job = tuple[list[int], Record, Any]  # a prompt, its sampling settings and any grammar


@dataclass(frozen=True)
class _Request:
    draft: Draft
    sampler: "EngineSampler"
    stop_ids: Collection[int]


class Engine:
    """The requests in flight, of all players that use one `vllm.LLM`. It takes new ones while it works on others."""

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


class BackendSampler(Sampler):
    """The policy's replies from a server, or from an engine that spans several ranks."""

    def __init__(self, weights: WholeWeights, settings: Record) -> None:
        self.weights, self.generation, self._settings = weights, weights.generation, settings

    @contextmanager
    def rollout(self, step: int) -> Iterator[None]:
        with self.weights.current(step):
            yield
            # Generating is a collective call, so a rank that is done keeps the others company.
            while self._take_round([], (), playing=False):
                pass

    def idle(self) -> None:
        """The other ranks may hold the very sessions that this one waits for."""
        self._take_round([], ())

    def weights_changed(self) -> None:
        self.weights.step = None

    def extend(self, drafts: Sequence[Draft], stop_ids: Collection[int]) -> None:
        self._take_round([draft for draft in drafts if draft.is_open], stop_ids)

    def _take_round(self, drafts: list[Draft], stop_ids: Collection[int], playing: bool = True) -> bool:
        """Whether any rank is still playing."""
        jobs = [
            (draft.limit - len(draft.ids), draft.guide and (draft.sequence, draft.guide.grammar)) for draft in drafts
        ]
        ranks = gather_object([(playing, jobs, {*stop_ids})])
        if not (limits := [limit for _, each, _ in ranks for limit, _ in each]):
            return any(playing for playing, _, _ in ranks)
        stops = sorted({id_ for _, _, ids in ranks for id_ in ids})
        if any(guided for _, each, _ in ranks for _, guided in each):
            replies, logprobs = self._under_grammars([each for _, each, _ in ranks], stops)
        else:
            self.generation.max_completion_length = max(limits)
            self.generation.generation_kwargs["stop_token_ids"] = stops
            # One generation a prompt: with more, TRL would take a group's different histories for copies of one.
            _, replies, logprobs, *_ = self.generation.generate([list(draft.sequence) for draft in drafts], None, 1)
        for draft, ids, scores in zip(drafts, replies, logprobs or [], strict=True):
            _fill(draft, ids, scores, stop_ids)
        return True

    def _under_grammars(self, ranks: Sequence[Sequence[Any]], stops: list[int]) -> tuple[list[Any], list[Any]]:
        """This rank's replies and their log-probs. TRL's `generate` has one grammar for all, and each has its own."""
        generation, rank = self.generation, self.generation.accelerator.process_index
        size = len(ranks) if generation.mode == "server" else generation.tensor_parallel_size
        first = rank - rank % size  # of the ranks that share this one's engine
        shared = self._settings | {"stop_token_ids": stops, "n": 1, "logprobs": 0}
        jobs = [
            (list(prompt), shared | {"max_tokens": limit}, grammar)
            for each in ranks[first : first + size]
            for limit, (prompt, grammar) in each
        ]
        if generation.mode == "server":
            with ThreadPoolExecutor(REQUESTS) as threads:
                (results,) = broadcast_object_list([list(threads.map(self._ask_server, jobs if rank == 0 else []))])
        else:
            results = self._ask_engine(jobs)
        own = results[sum(map(len, ranks[first:rank])) :][: len(ranks[rank])]
        return [ids for ids, _ in own], [logprobs for _, logprobs in own]

    def _ask_server(self, job: _Job) -> tuple[list[int], Any]:
        prompt, settings, grammar = job
        fields = {name: value for name, value in settings.items() if name != "detokenize"}
        fields |= {"structured_outputs": {"grammar": grammar}} if grammar else {}
        answer = self.generation.vllm_client.generate([prompt], generation_kwargs=fields)
        return answer["completion_ids"][0], answer["logprobs"][0]

    def _ask_engine(self, jobs: Sequence[_Job]) -> list[tuple[list[int], Any]]:
        from vllm.sampling_params import SamplingParams

        parameters = [SamplingParams(**own, structured_outputs=structured(grammar)) for _, own, grammar in jobs]
        prompts = [{"prompt_token_ids": prompt} for prompt, _, _ in jobs]
        outputs = self.generation.llm.generate(prompts, sampling_params=parameters, use_tqdm=False)
        return list(
            zip((each.outputs[0].token_ids for each in outputs), extract_logprobs(outputs)[0] or [], strict=True)
        )


class ServerSampler(BackendSampler):
    """Under `overlap` each rank asks the server itself, since the thread that plays must make no collective call."""

    def __init__(self, weights: WholeWeights, settings: Record) -> None:
        super().__init__(weights, settings)
        if not (generation := self.generation).accelerator.is_main_process:
            url = generation.server_base_url or f"http://{generation.server_host}:{generation.server_port}"
            generation.vllm_client = VLLMClient(url, connection_timeout=generation.server_timeout)

    @contextmanager
    def rollout(self, step: int) -> Iterator[None]:
        with self.weights.current(step):
            self.generation.accelerator.wait_for_everyone()
            yield

    def idle(self) -> None:
        return

    def extend(self, drafts: Sequence[Draft], stop_ids: Collection[int]) -> None:
        live = [draft for draft in drafts if draft.is_open]
        shared = self._settings | {"stop_token_ids": sorted(stop_ids), "n": 1, "logprobs": 0}
        jobs = [
            (
                list(each.sequence),
                shared | {"max_tokens": each.limit - len(each.ids)},
                each.guide and each.guide.grammar,
            )
            for each in live
        ]
        with ThreadPoolExecutor(REQUESTS) as threads:
            for draft, (ids, scores) in zip(live, threads.map(self._ask_server, jobs), strict=True):
                _fill(draft, ids, scores, stop_ids)


def _fill(draft: Draft, ids: Sequence[int], scores: Sequence[Any], stop_ids: Collection[int]) -> None:
    for id_, (logprob, *_) in zip(ids, scores, strict=True):
        if draft.is_open:
            draft.add(id_, math.nan if logprob is None else logprob, stop_ids)
    draft.limit = len(draft.ids)  # whatever ended it

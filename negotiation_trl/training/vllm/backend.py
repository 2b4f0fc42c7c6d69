"""The policy's replies through TRL's backend, from a server or from an engine that spans several ranks."""

import math
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from accelerate.utils import broadcast_object_list, gather_object
from trl.generation.vllm_generation import extract_logprobs

from ...players.local.sampler import Draft, Sampler
from ...storage.formats import Record
from .engine import structured
from .weights import WholeWeights

REQUESTS = 128  # that a server is sent at once
_Job = tuple[list[int], Record, str]  # a prompt, its sampling settings and its grammar


class BackendSampler(Sampler):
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
            for id_, (logprob, *_) in zip(ids, scores, strict=True):
                if draft.is_open:
                    draft.add(id_, math.nan if logprob is None else logprob, stop_ids)
            draft.limit = len(draft.ids)  # whatever ended it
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
        fields["structured_outputs"] = {"grammar": grammar}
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

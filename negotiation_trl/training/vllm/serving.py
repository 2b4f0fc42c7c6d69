"""Sets vLLM up for a run: the options of a colocated engine, and which side draws from where."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from transformers import PreTrainedModel
from trl.generation import vllm_generation
from trl.generation.vllm_generation import VLLMGeneration

from ...games.grammar import ANSWER_TOKENS
from ...players.local.loading import context_window
from ...players.local.sampler import Sampler, Sampling
from ...storage.formats import Record
from ..checks.preflight import Setup, reply_room
from ..config import changed
from ..weights.frozen import LORA_RANKS, FrozenWeights
from .samplers import BackendSampler, Engine, EngineSampler, PolicySampler
from .weights import Adapter, WholeWeights, send_under_checkpoint_names

# vLLM takes their weights under the image-text checkpoint's names, whichever of the two checkpoints it serves. So a
# server that was started on the published model also takes the weights of a warm start.
_EITHER_WAY = ["qwen3_5_text", "qwen3_5_moe_text"]


class Serving:
    """Built before TRL starts its engine. Without `use_vllm` it does nothing."""

    def __init__(self, setup: Setup, model: PreTrainedModel, as_stored: bool) -> None:
        """`as_stored` is whether the model has the very weights that vLLM will load under its name."""
        self._setup, self._plan = setup, setup.plan
        self._is_image_text = setup.config.model_type != model.config.model_type
        self._renames = self._is_image_text or model.config.model_type in _EITHER_WAY
        exact = as_stored and not getattr(model, "is_quantized", False)
        self._shares = exact and setup.copies.may_share_engine(model.config)
        self._length = self._plan.vllm_max_model_length or self._longest_sequence()
        self._revision = (self._plan.model_init_kwargs or {}).get("revision")
        self.sampler: Sampler | None = None  # the policy's

    def _longest_sequence(self) -> int | None:
        """Given none, vLLM refuses to start unless its cache holds the model's whole window."""
        setup, plan = self._setup, self._plan
        if setup.task.like_trl or plan.max_completion_length is None:
            return None
        finish = len(setup.chat.encode_markup(setup.task.forced_finish)) + ANSWER_TOKENS
        replies = [reply_room(plan, setup.chat), *((each.max_tokens or 0) + finish for each in setup.copies.opponents)]
        return min(plan.max_context_length + max(replies), context_window(setup.config))

    @contextmanager
    def starting(self) -> Iterator[None]:
        """TRL passes none of these options on, so its `LLM` is given them here."""
        if not (self._plan.use_vllm and self._plan.vllm_mode == "colocate"):
            yield
            return
        start, sleeps = vllm_generation.LLM, self._plan.vllm_enable_sleep_mode
        options: Record = {"enable_prefix_caching": True, "revision": self._revision, "enable_sleep_mode": sleeps}
        if self._setup.task.manner.has_grammar:
            options["structured_outputs_config"] = {"backend": "guidance"}
        if self._is_image_text:
            options["language_model_only"] = True
        if self._shares and (lora := self._setup.copies.peft_config):
            options |= {"enable_lora": True, "max_lora_rank": next(rank for rank in LORA_RANKS if rank >= lora.r)}
        # TRL's way to sleep would discard the weights that the seller plays with.
        shown = {"vllm_max_model_length": self._length, "vllm_enable_sleep_mode": sleeps and not self._shares}
        with (
            changed(vllm_generation, LLM=lambda **given: start(**given | options)),
            changed(self._plan.config, **shown),
        ):
            yield

    def attach(self, generation: VLLMGeneration, policy: PreTrainedModel, frozen: FrozenWeights) -> None:
        """Call before training, while the policy has its initial weights."""
        if self._renames:
            send_under_checkpoint_names(generation)
        if not self._setup.copies.has_own_engine:
            self.sampler = BackendSampler(WholeWeights(generation), _settings_of(generation))
            return
        engine, window = Engine(generation.llm, self._shares), self._length or context_window(self._setup.config)
        weights: WholeWeights | Adapter = WholeWeights(generation)
        if self._shares:
            weights = Adapter(generation.llm, policy, self._is_image_text, self._plan.vllm_enable_sleep_mode)
        engines = [engine]
        if self._setup.copies.has_seller_engine:
            engines.append(Engine(self._second_engine(generation).llm))
        self.sampler = PolicySampler(engine, _settings_of(generation), window, weights=weights, engines=engines)

        def sellers(sampling: Sampling) -> Sampler:
            return EngineSampler(engines[-1], {"temperature": sampling.temperature}, window)

        if self._shares or self._setup.copies.has_seller_engine:
            frozen.initial = replace(frozen.initial, served=sellers)

    def _second_engine(self, first: VLLMGeneration) -> VLLMGeneration:
        second = copy.copy(first)
        with self.starting():
            second._init_vllm()
        second.sync_weights()
        return second


def _settings_of(generation: VLLMGeneration) -> Record:
    names = ["temperature", "top_p", "top_k", "repetition_penalty"]
    settings = {name: getattr(generation, name) for name in names} | {"min_p": generation.min_p or 0.0}
    # Stop strings are looked for in decoded text.
    return settings | {"detokenize": bool(generation.generation_kwargs.get("stop"))} | generation.generation_kwargs

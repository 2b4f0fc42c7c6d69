"""Sets vLLM up for a run: the options of a colocated engine, and which side draws from where."""

from dataclasses import replace

from accelerate import Accelerator
from transformers import PreTrainedModel

from ...games.grammar import ANSWER_TOKENS
from ...players.local.loading import context_window
from ...players.local.sampler import Sampler, Sampling
from ...storage.formats import Record
from ...terminal import say_once
from ..checks.preflight import Setup, reply_room
from ..weights.frozen import LORA_RANKS, FrozenWeights
from .generation import Adapter, Generation, WholeWeights
from .samplers import BackendSampler, Engine, EngineSampler, PolicySampler, ServerSampler

# vLLM takes their weights under the image-text checkpoint's names, whichever of the two checkpoints it serves. So a
# server that was started on the published model also takes the weights of a warm start.
_EITHER_WAY = ["qwen3_5_text", "qwen3_5_moe_text"]
_SAMPLING = ["temperature", "top_p", "top_k", "repetition_penalty"]
_OF_THE_RUN = [*_SAMPLING, "min_p", "max_completion_length", "trust_remote_code"]
_OF_VLLM = [
    *["mode", "server_base_url", "server_host", "server_port", "server_timeout", "group_port"],
    *["tensor_parallel_size", "gpu_memory_utilization", "model_impl"],
]


class Serving:
    """Built before TRL adds any adapters to the model. It takes the place of `GRPOTrainer`'s own set-up of vLLM."""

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

    def start(self, policy: PreTrainedModel, accelerator: Accelerator, stop_ids: list[int]) -> Generation:
        """An engine in this process, or the connection to the server."""
        plan, sleeps = self._plan, self._plan.vllm_enable_sleep_mode
        options: Record = {"enable_prefix_caching": True, "revision": self._revision, "enable_sleep_mode": sleeps}
        if self._setup.task.manner.has_grammar:
            options["structured_outputs_config"] = {"backend": "guidance"}
        if self._is_image_text:
            options["language_model_only"] = True
        if self._shares and (lora := self._setup.copies.peft_config):
            options |= {"enable_lora": True, "max_lora_rank": next(rank for rank in LORA_RANKS if rank >= lora.r)}
        generation = Generation(
            policy,
            accelerator,
            self._setup.chat.tokenizer,
            engine_options=options,
            renames=self._renames,
            max_model_length=self._length,
            max_num_seqs=plan.per_device_train_batch_size * plan.vllm_tensor_parallel_size * plan.steps_per_generation,
            enable_sleep_mode=sleeps and not self._shares,  # TRL's way to sleep would discard the seller's weights
            generation_kwargs={"stop_token_ids": stop_ids, **(plan.generation_kwargs or {})},
            **{name: getattr(plan, f"vllm_{name}") for name in _OF_VLLM},
            **{name: getattr(plan, name) for name in _OF_THE_RUN},
        )
        if plan.vllm_mode == "server" and plan.vllm_importance_sampling_correction and accelerator.is_main_process:
            mode = generation.vllm_client.get_server_info()["model_config"]["logprobs_mode"]
            if mode != "processed_logprobs":
                say_once(
                    f"The vLLM server reports {mode}, which biases the importance ratios. Start it with "
                    "--logprobs-mode processed_logprobs."
                )
        return generation

    def attach(self, generation: Generation, policy: PreTrainedModel, frozen: FrozenWeights) -> None:
        """Call before training, while the policy has its initial weights."""
        if not self._setup.copies.has_own_engine:
            kind = ServerSampler if self._plan.overlap else BackendSampler
            self.sampler = kind(WholeWeights(generation), _settings_of(generation))
            return
        engine, window = Engine(generation.llm, self._shares), self._length or context_window(self._setup.config)
        weights: WholeWeights | Adapter = WholeWeights(generation)
        if self._shares:
            weights = Adapter(generation.llm, policy, self._is_image_text, self._plan.vllm_enable_sleep_mode)
        engines = [engine]
        if self._setup.copies.has_seller_engine:
            second = self.start(policy, generation.accelerator, [])
            second.sync_weights()
            engines.append(Engine(second.llm))
        self.sampler = PolicySampler(engine, _settings_of(generation), window, weights=weights, engines=engines)

        def sellers(sampling: Sampling) -> Sampler:
            return EngineSampler(engines[-1], {"temperature": sampling.temperature}, window)

        if self._shares or self._setup.copies.has_seller_engine:
            frozen.initial = replace(frozen.initial, served=sellers)


def _settings_of(generation: Generation) -> Record:
    settings = {name: getattr(generation, name) for name in _SAMPLING} | {"min_p": generation.min_p or 0.0}
    # Stop strings are looked for in decoded text.
    return settings | {"detokenize": bool(generation.generation_kwargs.get("stop"))} | generation.generation_kwargs

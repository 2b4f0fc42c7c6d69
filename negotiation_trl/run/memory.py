"""Estimates a run's memory from the model's shapes, without loading it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from peft import PeftConfig, get_peft_model
from transformers import AutoModelForCausalLM, PreTrainedConfig

from ..training.weights.frozen import Copies
from ..training.weights.offload import Offload, ranks_here
from ..tree.branches import tokens_per_pass

OVERHEAD = 3e9  # on a GPU: its context, communication buckets, and a chunk of logits
PROCESS = 4e9  # on the host, beside a GPU: a guess for the libraries and CUDA's own


@dataclass(frozen=True)
class Shape:
    parameters: int
    trained: int
    largest: int  # parameters of one trained tensor
    weight_bytes: float
    value_bytes: int  # of one activation
    cache_per_token: int  # values of keys and values
    state_per_sequence: int  # values of recurrent state, in fp32
    layers: int
    width: int
    layer_activations: int  # values that one layer keeps for one token's backward pass
    head: int  # parameters of the output layer
    servable: PreTrainedConfig | None  # its config, unless vLLM would load other weights than these quantized ones

    @classmethod
    def of(
        cls,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        bits: int | None,
        peft_config: PeftConfig | None = None,
        **loading: object,
    ) -> "Shape":
        """`bits` is that of a quantized model."""
        text = config.get_text_config()
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(text, **loading)
            tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
            unquantized = sum(table.numel() for table in tables)
            parameters = model.num_parameters()
            adapted = get_peft_model(model, peft_config) if peft_config else model
            trained = [each.numel() for each in adapted.parameters() if each.requires_grad]
        each_byte = dtype.itemsize if bits is None else bits / 8 * 1.125  # with its scales
        kinds = getattr(text, "layer_types", None) or [""] * text.num_hidden_layers
        recurrent = kinds.count("linear_attention")
        heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        state = recurrent and text.linear_num_value_heads * text.linear_key_head_dim * text.linear_value_head_dim
        experts = getattr(text, "moe_intermediate_size", 0) * getattr(text, "num_experts_per_tok", 0)
        inner = experts or getattr(text, "intermediate_size", None) or 4 * text.hidden_size
        return cls(
            parameters,
            sum(trained),
            max(trained),
            unquantized * dtype.itemsize + (parameters - unquantized) * each_byte,
            dtype.itemsize,
            2 * (len(kinds) - recurrent) * heads * head_size,
            recurrent * state,
            len(kinds),
            text.hidden_size,
            12 * text.hidden_size + 4 * inner,
            text.vocab_size * text.hidden_size,
            None if bits else text,
        )

    def cache(self, sequences: float, tokens: float) -> float:
        """`tokens` are those of all sequences together."""
        return tokens * self.cache_per_token * self.value_bytes + 4 * sequences * self.state_per_sequence


@dataclass(frozen=True)
class Estimate:
    """Bytes for one rank. Only the larger of playing and updating counts: under `overlap` that includes play."""

    kept: dict[str, float]
    playing: float
    updating: float
    host: float  # for all ranks of this machine, beside what their devices hold
    longest: float  # for playing or updating, if every episode takes all its turns

    @property
    def device(self) -> float:
        return sum(self.kept.values()) + max(self.playing, self.updating)

    @property
    def at_worst(self) -> float:
        return sum(self.kept.values()) + self.longest


def estimate(
    copies: Copies, policy: Shape, others: Sequence[Shape], opening: int, longest: int, turns: int = 1
) -> Estimate:
    """`others` are opponents' models on the policy's device. Any number up to `turns` counts as equally likely."""
    plan, peft_config = copies.plan, copies.peft_config
    plugin, ranks = plan.deepspeed_plugin, plan.world_size
    stage, offloaded = (plugin.zero_stage, plugin.hf_ds_config.is_offload()) if plugin else (0, False)
    offload = Offload(plan, policy.trained, policy.largest, policy.value_bytes)
    staged = policy.largest * policy.value_bytes if stage == 2 else 0  # one gradient on its way to the host
    each_trained = policy.trained * (4 if peft_config else policy.value_bytes)
    # DeepSpeed holds a master copy, a gradient and two moments in fp32, shared out among the ranks.
    optimizer = 16 * policy.trained / ranks if plugin else 3 * each_trained
    twins = int(copies.copies_initial and not copies.initial_device) + (0 if copies.adapted else len(copies.followers))
    twins += len(copies.for_overlap)
    kept = {
        "the policy": policy.weight_bytes / (ranks if stage == 3 else 1),
        "frozen models": twins * policy.weight_bytes + sum(each.weight_bytes for each in others),
        "gradients and optimizer": staged if offloaded else optimizer,
        "overhead": 0 if plan.use_cpu else OVERHEAD,
    }
    if plan.use_vllm and plan.vllm_mode == "colocate" and torch.cuda.is_available():
        share = plan.vllm_gpu_memory_utilization * torch.cuda.get_device_properties(0).total_memory
        kept["vLLM"] = (1 + copies.has_seller_engine) * share

    lengths = [(longest - opening) * turn / turns for turn in range(1, turns + 1)]
    playing = max(_playing(copies, policy, others, 1 - done / turns, opening, own) for done, own in enumerate(lengths))
    updating = _updating(copies, policy, (turns + 1) / 2, opening, sum(lengths) / turns)
    worst = (
        _playing(copies, policy, others, 1, opening, lengths[-1], crowded=not plan.use_cpu and plan.token_tree),
        _updating(copies, policy, turns, opening, lengths[-1]),
    )
    if plan.overlap:
        updating, worst = updating + playing, (worst[0], sum(worst))
    averages = 4 * policy.trained * len(copies.followers) / ranks
    host = offload.peak() + ranks_here() * (averages + (0 if plan.use_cpu else PROCESS))
    return Estimate(kept, playing, updating, host, max(worst))


def _playing(
    copies: Copies,
    policy: Shape,
    others: Sequence[Shape],
    share: float,
    opening: int,
    own: float,
    crowded: bool = False,
) -> float:
    """Both sides' caches, while this share of the episodes is left, each with `own` tokens after its opening.

    On a `crowded` GPU, the side that waits has its recurrent states on the host.
    """
    plan = copies.plan
    at_once = max(plan.generation_batch_size // plan.world_size, plan.per_device_eval_batch_size)
    openings = -(-at_once // plan.num_generations) if plan.token_tree else at_once * share
    tokens = openings * opening + at_once * share * own
    served = copies.has_seller_engine or (policy.servable and copies.may_share_engine(policy.servable))
    local = [spec for spec in copies.opponents if not spec.device and not (served and spec.kind == "initial")]
    opponents = [*others, *(policy for spec in local if spec.is_policy)]
    sides = [] if plan.use_vllm else [policy]
    sides += [max(opponents, key=lambda each: each.cache(at_once, tokens))] if opponents else []
    prefill = min(tokens, tokens_per_pass(torch.device("cpu" if plan.use_cpu else "cuda")))
    activations = max((prefill * each.layer_activations * each.value_bytes for each in sides), default=0)
    gathered = policy.weight_bytes if plan.is_sharded and copies.plays_locally else 0
    offloaded = min(each.cache(at_once * share, 0) for each in sides) if crowded and len(sides) > 1 else 0
    return sum(each.cache(at_once * share, tokens) for each in sides) - offloaded + activations + gathered


def _updating(copies: Copies, policy: Shape, turns: float, opening: int, own: float) -> float:
    plan = copies.plan
    episodes = plan.per_device_train_batch_size
    openings = -(-episodes // plan.num_generations) if plan.token_tree else episodes
    tokens = openings * opening + episodes * own
    per_token = policy.layers * policy.layer_activations
    if plan.activation_checkpointing:
        per_token = policy.layers * policy.width + policy.layer_activations
    branches = policy.cache(episodes * turns, tokens) * plan.uses_teacher
    head = 0 if copies.adapted else policy.head * (4 + policy.value_bytes)  # its gradient is summed in fp32
    return tokens * per_token * policy.value_bytes + branches + head

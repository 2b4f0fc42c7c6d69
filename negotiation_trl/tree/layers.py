"""Lets a model's attention and recurrent layers follow a tree. Any call without one runs as it did before."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from importlib import import_module
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..terminal import say_once

ATTENTION = "token_tree"
# The tests compare each with plain rows. Another model may mix tokens in a way that a tree would silently get wrong.
MODEL_TYPES = [
    *["gemma3_text", "granite", "llama", "mistral", "mixtral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe"],
    *["qwen3_5_moe_text", "qwen3_5_text", "qwen3_next", "smollm3"],
]
# Not cuDNN's, which builds a graph for each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
GPUS = ["cuda"]  # device types


class Layout(Protocol):
    """Says which tokens each token of a forward pass comes after."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, last: bool
    ) -> Tensor:
        """All are (rows, heads, tokens, head size). The `last` layer may skip tokens whose outputs are not read."""

    def recur(self, module: Any, hidden: Tensor) -> Tensor: ...


def enable_tree(model: PreTrainedModel) -> bool:
    """Whether the model now takes a `layout`. If it cannot be served exactly, that is said once."""
    if model.config._attn_implementation == ATTENTION:
        return True
    if reason := _obstacle(model.config):
        say_once(f"The token tree is off, because {reason}. Shared tokens are computed again, which is slower.")
        return False
    AttentionInterface.register(ATTENTION, _attend)
    AttentionMaskInterface.register(ATTENTION, sdpa_mask)
    model.config._attn_implementation = ATTENTION
    for module in model.modules():
        if type(getattr(module, "linear_attn", None)).__name__.endswith("GatedDeltaNet"):
            module.register_forward_pre_hook(_route_mixer)
    return True


def _obstacle(config: PreTrainedConfig) -> str | None:
    if config.model_type not in MODEL_TYPES:
        return f"it is not known to be exact for {config.model_type} models"
    if config._attn_implementation != "sdpa":
        return f"it needs attn_implementation sdpa, not {config._attn_implementation}"
    if any(kind in str(config.rope_parameters) for kind in ("'dynamic'", "'longrope'")):
        return "this model's position encoding depends on the longest sequence in a pass"
    if getattr(config, "use_bidirectional_attention", False):
        return "this model attends in both directions"
    if config.model_type == "smollm3" and "sliding_attention" in config.layer_types and not config.use_sliding_window:
        return "this model's config both sets and turns off a sliding window"
    return None


def model_inputs(ids: Tensor, positions: Tensor, layout: Layout) -> dict[str, object]:
    ready_made = ids.new_empty(0, 0, 0, 0)  # given a 4D mask, transformers builds none
    return {
        "input_ids": ids,
        "position_ids": positions,
        "attention_mask": ready_made,
        "use_cache": False,
        "layout": layout,
    }


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *args: object, layout: Layout | None = None, **kwargs: Any
) -> Any:
    if layout is None:
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
    layer, scale, window = module.layer_idx, kwargs.get("scaling"), kwargs.get("sliding_window")
    with sdpa_kernel(_BACKENDS) if query.is_cuda else nullcontext():
        output = layout.attend(layer, query, key, value, scale, window, layer == module.config.num_hidden_layers - 1)
    return output.transpose(1, 2).contiguous(), None


def _route_mixer(block: Any, arguments: object) -> None:
    """Before every call, because with the `kernels` package each `train()` and `eval()` resets a layer's forward."""
    mixer = block.linear_attn
    if getattr(mixer.forward, "func", None) is not _recur:
        mixer.forward = partial(_recur, mixer, mixer.forward)


def _recur(
    mixer: Any,
    forward: Callable[..., Tensor],
    hidden_states: Tensor,
    *args: object,
    layout: Layout | None = None,
    **kwargs: Any,
) -> Tensor:
    return forward(hidden_states, *args, **kwargs) if layout is None else layout.recur(mixer, hidden_states)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Heads that share keys are stacked as more queries, so the keys are not copied. `mask` is stacked likewise."""
    rows, heads, tokens, _ = query.shape
    stacked = query.reshape(rows, key.size(1), -1, query.size(-1))
    output = torch.nn.functional.scaled_dot_product_attention(stacked, key, value, mask, scale=scale)
    return output.reshape(rows, heads, tokens, -1)


def is_gpu(device: torch.device) -> bool:
    return device.type in GPUS


# Without these variable-length kernels, the tree makes a call for each of its branches.
def has_varlen_attention(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """PyTorch's FlashAttention, which takes 16-bit values. Before 2.11 its interface has no scale and no window."""
    if not is_gpu(query.device) or torch.__version__ < "2.11" or query.size(-1) % 8:
        return False
    like = [each[:, :, :1].to(value.dtype) for each in (query, key, value)]
    causal_and_shared = torch.backends.cuda.SDPAParams(*like, None, 0.0, True, True)  # type: ignore[call-arg, arg-type]
    return torch.backends.cuda.can_use_flash_attention(causal_and_shared)


def has_varlen_recurrence(device: torch.device) -> bool:
    return is_gpu(device) and _has_fla()


@cache
def _has_fla() -> bool:
    try:
        import_module("fla.ops.gated_delta_rule")
    except ImportError:
        return False
    return True


def indices(values: object, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.long, device=device)

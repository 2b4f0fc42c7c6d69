"""Loads the policy's weights, and makes them fit to train: in a precision that keeps an update, with no dropout."""

import re
from copy import copy
from pathlib import Path

import torch
from peft import PeftConfig
from safetensors import safe_open
from transformers import PreTrainedModel, set_seed
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...errors import InputError
from ...players.local.loading import has_gemmas_vision, load_weights, sample_digest
from ...storage.checkpoints import by_step
from ...storage.formats import Record
from ...terminal import say_once
from ..plan import RunPlan
from .adapters import trained_adapter, trains_whole_layers
from .sharding import is_sharded

_RATE = re.compile(r".*(dropout|pdrop|layerdrop|drop_rate|drop_prob).*|(input_)?jitter_noise|moe_jitter_eps")

_PARTNERS = [(".lora_B.", ".lora_A."), (".lora_embedding_A.", ".lora_embedding_B.")]


def load_policy(name: str, plan: RunPlan, quantization_config: QuantizationConfigMixin | None) -> PreTrainedModel:
    set_seed(plan.seed)
    loading = {"dtype": torch.float32, "trust_remote_code": plan.trust_remote_code}
    loading |= {"quantization_config": quantization_config} if quantization_config else {}
    loading |= plan.model_init_kwargs or {}
    if loading.get("quantization_config"):  # it is quantized where it lands, which must be this rank's device
        loading.setdefault("device_map", {"": plan.device})
    return load_weights(name, _began_with_vision(plan), **loading)


def describe_start(model: PreTrainedModel, is_named: bool) -> Record:
    """What a resumed run must share with its checkpoint."""
    if is_sharded(model):
        return {}
    if is_named or not trained_adapter(model):
        return {"initial_digest": sample_digest(model.parameters())}
    # A script draws a new adapter's first matrix anew at each launch, which changes nothing while the second is zero.
    named = dict(model.named_parameters())
    idle = {
        key.replace(*swap) for swap in _PARTNERS for key, each in named.items() if swap[0] in key and not each.any()
    }
    return {"initial_adapted": sample_digest(each for key, each in named.items() if key not in idle)}


def with_base_revision(peft_config: PeftConfig | None, plan: RunPlan) -> PeftConfig | None:
    """So that the saved adapter loads on the weights that it was trained on."""
    revision = (plan.model_init_kwargs or {}).get("revision")
    if peft_config and revision not in (None, "main"):
        peft_config = copy(peft_config)
        peft_config.revision = revision
    return peft_config


def _began_with_vision(plan: RunPlan) -> bool:
    """The first release trained Gemma 3 with its vision tower, and its checkpoints resume only so."""
    named = Path(str(plan.resume_from_checkpoint))
    if named.is_dir():
        return has_gemmas_vision(str(named))
    checkpoints = by_step(Path(plan.output_dir)).values()
    return not plan.overwrite_output_dir and any(has_gemmas_vision(str(each)) for each in checkpoints)


def load_renamed(model: PreTrainedModel, checkpoint: str, trust_remote_code: bool) -> bool:
    """Qwen3.5 and mixtures of experts are saved under other names than they have, which the Trainer would skip.

    Returns whether that was so, and the weights are now loaded.
    """
    saved: set[str] = set()
    for path in Path(checkpoint).glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            saved.update(file.keys())
    if saved <= model.state_dict().keys():
        return False
    widest = max((each.dtype for each in model.parameters()), key=lambda dtype: dtype.itemsize)
    whole = model.config.model_type == "gemma3"
    loaded = load_weights(checkpoint, whole, dtype=widest, trust_remote_code=trust_remote_code)
    model.load_state_dict(loaded.state_dict())
    return True


def keep_differentiable(model: PreTrainedModel) -> None:
    """On a CPU with AVX512-BF16, sampling makes bitsandbytes repack 4-bit weights for a kernel with no gradient."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            if getattr(layer.weight.quant_state, "packing_format_for_cpu", False):
                raise InputError(
                    "This 4-bit model has run on the CPU, which repacked it for inference only. Load it again to train."
                )
            layer.support_avx512bf16_for_cpu = False


def keep_updates(model: PreTrainedModel, plan: RunPlan) -> dict[str, torch.dtype]:
    """A step moves a weight by less than 16 bits can tell. DeepSpeed applies it to an fp32 copy; nothing else does.

    Returns the precisions to go back to, should the run turn out to resume one that does not widen its weights.
    """
    named, is_quantized = dict(model.named_parameters()), getattr(model, "is_quantized", False)
    rounded = [key for key, each in named.items() if each.requires_grad and each.element_size() < 4]
    if plan.deepspeed_plugin is not None or not rounded or not (plan.widens or is_quantized):
        return {}
    if trains_whole_layers(model):  # only an adapter's own layers convert between two precisions
        say_once("The model is held in float32, since 16-bit weights would round most of each update away.")
        rounded = [key for key, each in named.items() if each.is_floating_point() and not hasattr(each, "quant_state")]
    before = {key: named[key].dtype for key in rounded}
    for key in rounded:
        named[key].data = named[key].data.float()
    return {} if is_quantized else before


def disable_dropout(model: PreTrainedModel) -> dict[str, float]:
    """Also that which TRL misses, applied as a function. Returns the config's rates, which the saved model keeps."""
    for module in model.modules():
        _zero_rates(module)
    return _zero_rates(model.config.get_text_config())


def _zero_rates(holder: object) -> dict[str, float]:
    rates = {name: rate for name, rate in vars(holder).items() if isinstance(rate, float) and _RATE.fullmatch(name)}
    vars(holder).update(dict.fromkeys(rates, 0.0))
    return rates

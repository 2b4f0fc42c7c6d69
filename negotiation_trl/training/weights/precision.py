"""Keeps 16-bit and 4-bit weights from losing a run's updates."""

from transformers import PreTrainedModel

from ...errors import InputError
from ...terminal import say_once
from ..config import NegotiationConfig
from .adapters import trains_whole_layers


def keep_differentiable(model: PreTrainedModel) -> None:
    """On a CPU with AVX512-BF16, sampling makes bitsandbytes repack 4-bit weights for a kernel with no gradient."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            if getattr(layer.weight.quant_state, "packing_format_for_cpu", False):
                raise InputError(
                    "This 4-bit model has run on the CPU, which repacked it for inference only. Load it again to train."
                )
            layer.support_avx512bf16_for_cpu = False


def keep_updates(model: PreTrainedModel, args: NegotiationConfig) -> None:
    """A step moves a weight by less than 16 bits can tell. DeepSpeed applies it to an fp32 copy; nothing else does."""
    rounded = [each for each in model.parameters() if each.requires_grad and each.element_size() < 4]
    if args.deepspeed_plugin is not None or not rounded:
        return
    if trains_whole_layers(model):  # only an adapter's own layers convert between two precisions
        say_once("The model is held in float32, since 16-bit weights would round most of each update away.")
        rounded = [each for each in model.parameters() if each.is_floating_point() and not hasattr(each, "quant_state")]
    for each in rounded:
        each.data = each.data.float()

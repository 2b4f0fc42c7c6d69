"""Keeps 16-bit and 4-bit weights from losing a run's updates unnoticed."""

from collections.abc import Iterable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...errors import InputError
from ...terminal import say_once
from ..config import NegotiationConfig

TOLERATED = 0.25  # the share of weights that a step may leave unchanged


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
    trained = [each for each in model.parameters() if each.requires_grad]
    if args.deepspeed_plugin is None and getattr(model, "is_quantized", False):
        for each in trained:  # TRL has cast a quantized model's adapters to bf16
            each.data = each.data.float()
    warn_of_rounding(trained, args)


def warn_of_rounding(trained: Iterable[Tensor], args: NegotiationConfig) -> None:
    """Adam moves a weight by about the learning rate. DeepSpeed applies that to an fp32 copy; nothing else does."""
    if args.deepspeed_plugin is not None or not args.learning_rate:
        return
    samples = [each.detach().flatten()[:1024].cpu() for each in trained if each.element_size() < 4]
    unmoved = torch.cat([each + args.learning_rate == each for each in samples]).float().mean() if samples else 0
    if unmoved > TOLERATED:
        say_once(
            f"The trained weights have 16 bits and no fp32 master copy, so a step of {args.learning_rate:g} leaves "
            f"about {unmoved:.0%} of them unchanged. Launch with DeepSpeed, use LoRA, or load the model as float32."
        )

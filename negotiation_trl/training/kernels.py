"""Keeps other packages' GPU kernels from failing a run after its model has loaded."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

import torch
from packaging.version import Version
from transformers import PreTrainedConfig, PreTrainedModel

from ..errors import InputError
from ..terminal import say_once
from .config import changed
from .plan import RunPlan
from .weights.adapters import causal_lm
from .weights.frozen import Copies

HOPPER = 9  # the major compute capability of an H100 or H200


def check_recurrent_kernels(config: PreTrainedConfig, plan: RunPlan) -> None:
    if "linear_attention" not in (getattr(config.get_text_config(), "layer_types", None) or ()):
        return
    packages = {"fla": '"negotiation-trl[linear-attention]"', "causal_conv1d": "causal-conv1d"}
    if missing := " ".join(package for module, package in packages.items() if find_spec(module) is None):
        say_once(f"This model's recurrent layers run without their fast kernels. On a GPU: pip install {missing}")
    on_hopper = not plan.use_cpu and torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == HOPPER
    if on_hopper and find_spec("fla") and not find_spec("tilelang") and (triton := _triton_that_fla_refuses()):
        raise InputError(
            f"On this GPU, flash-linear-attention cannot take a backward pass with Triton {triton}. Install torch 2.13 "
            "or 2.14, which bring a later one, or: pip install tilelang"
        )


def _triton_that_fla_refuses() -> Version | None:
    try:
        triton = Version(version("triton"))
    except PackageNotFoundError:  # it has another name in nightly builds
        return None
    return triton if Version("3.4.0") <= triton < Version("3.7.1") else None


@contextmanager
def liger_confined(model: PreTrainedModel, copies: Copies) -> Iterator[None]:
    """Surrounds training. Liger puts its kernels into the model's module in transformers, and none takes a CPU tensor.

    Its rotary embedding reaches all models of the family at once, and its layers those that are built later.
    """
    plan = copies.plan
    if not plan.use_liger_kernel:
        yield
        return
    names = vars(sys.modules[type(causal_lm(model)).__module__])
    before, options = dict(names), dict(plan.liger_kernel_config or {})
    if any(str(spec.device).startswith("cpu") for spec in copies.opponents):
        options["rope"] = False
    try:
        with changed(plan.config, liger_kernel_config=options):
            yield
    finally:
        names.update(before)

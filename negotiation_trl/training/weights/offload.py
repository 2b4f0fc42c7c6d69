"""What DeepSpeed's offloaded optimizer takes of the host's memory, and how a run stays within what there is."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil
from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedModel, TrainerCallback

from ...terminal import say_once
from ..plan import RunPlan

PINNED_SHARE = 0.8  # of the host's memory, up to which the buffers are pinned. The rest of a run must fit beside them
_SECTION = "zero_optimization.offload_optimizer"


def host_memory(root: Path = Path("/")) -> int:
    """The machine's bytes, or fewer where a container or a scheduler limits this process's cgroup or one above it."""
    limits = [psutil.virtual_memory().total]
    for file in _limit_files(root):
        with suppress(OSError, ValueError):  # not mounted here, or "max"
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(root: Path) -> Iterator[Path]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):  # version 2, or 1
            group, name = PurePosixPath(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            yield from (root / "sys/fs/cgroup" / controllers / each / name for each in (group, *group.parents))


def ranks_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@dataclass(frozen=True)
class Offload:
    """Sizes in bytes. They are 0 unless the run keeps its optimizer in host memory."""

    plan: RunPlan
    trained: int  # parameters
    largest: int  # of one trained tensor
    value_bytes: int  # of one weight

    @property
    def is_on(self) -> bool:
        plugin = self.plan.deepspeed_plugin
        return plugin is not None and plugin.hf_ds_config.get_value(f"{_SECTION}.device") == "cpu"

    @property
    def pins(self) -> bool:
        """Pinned memory is copied faster, but torch rounds each block up to a power of two."""
        stated = self.plan.deepspeed_plugin.hf_ds_config.get_value(f"{_SECTION}.pin_memory")
        return self.peak(pinned=True) <= PINNED_SHARE * host_memory() if stated is None else stated

    def buffers(self, pinned: bool) -> float:
        """What one rank holds between two steps, besides Adam's two moments."""
        share = self._share
        blocks = [4 * share, 4 * share, self.value_bytes * share]  # master weights, their gradient, and a staging copy
        if not self.plan.is_sharded:
            accumulates = self.plan.gradient_accumulation_steps > 1
            blocks += [self.value_bytes * self.largest, *[self.value_bytes * share] * accumulates]
        return sum(2 ** math.ceil(math.log2(block)) if pinned else block for block in blocks)

    def held(self, pinned: bool) -> float:
        """By one rank, between two steps."""
        return self.buffers(pinned) + 8 * self._share

    def peak(self, pinned: bool | None = None) -> float:
        """Of all ranks on this machine: while they train, while one saves the weights, or while all resume."""
        if not self.is_on:
            return 0
        pinned = self.pins if pinned is None else pinned
        weights, ranks = self.trained * self.value_bytes, ranks_here()
        released = 0 if pinned or self.plan.is_sharded else 4 * self._share
        saving = ranks * (self.held(pinned) - released) + weights
        read = max(12 * self._share, 0 if self.plan.is_sharded else weights)  # the optimizer's file, or the model's
        return max(ranks * self.held(pinned), saving, ranks * (self.buffers(pinned) - released + read))

    @property
    def _share(self) -> float:
        return self.trained / self.plan.world_size


class HostRoom(TrainerCallback):
    """Decides whether DeepSpeed pins its buffers, and lends the gradient's memory to saving and resuming."""

    def __init__(self, plan: RunPlan, model: PreTrainedModel) -> None:
        """Call before the engine is built."""
        sizes = [getattr(each, "ds_numel", each.numel()) for each in model.parameters() if each.requires_grad]
        offload = Offload(plan, sum(sizes), max(sizes, default=0), 2 if plan.bf16 or plan.fp16 else 4)
        self._lends = offload.is_on and not plan.is_sharded
        self._released: set[Tensor] = set()
        if offload.is_on:
            zero = plan.deepspeed_plugin.deepspeed_config["zero_optimization"]
            zero["offload_optimizer"]["pin_memory"] = offload.pins
        if offload.peak() > host_memory():
            say_once(
                f"The offloaded optimizer needs about {offload.peak() / 1e9:.0f} GB of host memory, and there are "
                f"{host_memory() / 1e9:.0f}, so the system may end this run. Use LoRA, or more machines."
            )

    def release_gradient(self, optimizer: Optimizer | None) -> None:
        """Until the next backward pass. DeepSpeed keeps views of it, so it stays, on pages that are not yet in use."""
        for group in getattr(optimizer, "param_groups", []) if self._lends else []:
            for gradient in (each.grad for each in group["params"] if each.grad is not None):
                if not gradient.is_pinned():
                    size = (storage := gradient.untyped_storage()).nbytes()
                    storage.resize_(0)
                    storage.resize_(size)
                    self._released.add(gradient)

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        while self._released:
            self._released.pop().zero_()

    on_substep_end = on_step_begin  # a callback may have saved the model in the middle of a step

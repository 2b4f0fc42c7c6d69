"""Gives a restored optimizer this run's settings in place of those that it was saved with."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ...storage.formats import Record

_SETTINGS = ["initial_lr", "weight_decay", "betas", "eps"]


@dataclass(frozen=True)
class OptimizerSettings:
    groups: list[Record]
    clip: float | None  # ZeRO-2 saves `max_grad_norm` too

    @classmethod
    def of(cls, optimizer: Optimizer) -> "OptimizerSettings":
        """Call once it has its scheduler, and before a checkpoint is loaded."""
        groups = [{name: group[name] for name in _SETTINGS if name in group} for group in optimizer.param_groups]
        return cls(groups, getattr(_unwrapped(optimizer), "clip_grad", None))

    def apply(self, optimizer: Optimizer, scheduler: object) -> bool:
        """Whether it could: only a schedule that is a function of the step can be moved to other settings."""
        if self.clip is not None:
            _unwrapped(optimizer).clip_grad = self.clip
        if not isinstance(scheduler, LambdaLR):
            return False
        scheduler.base_lrs = [group["initial_lr"] for group in self.groups]
        for group, own, factor in zip(optimizer.param_groups, self.groups, scheduler.lr_lambdas, strict=True):
            group.update(own, lr=own["initial_lr"] * factor(scheduler.last_epoch))
        scheduler._last_lr = [group["lr"] for group in optimizer.param_groups]
        return True


def replay_bias_correction(optimizer: Optimizer) -> None:
    """DeepSpeed's CPU Adam multiplies its betas up step by step, but after a load it would take a power."""
    adam = _unwrapped(_unwrapped(optimizer))
    if hasattr(adam, "ds_opt_adam"):
        steps = max((int(state.get("step", 0)) for state in adam.state.values()), default=0)
        for step in range(1, steps + 1):
            dummies = [torch.zeros(1) for _ in range(4)]
            adam.ds_opt_adam.adam_update(adam.opt_id, step, 0, *adam.param_groups[0]["betas"], 1, 0, True, *dummies)


def _unwrapped(optimizer: Optimizer) -> Any:
    """accelerate's wrapper holds DeepSpeed's, which holds Adam."""
    return getattr(optimizer, "optimizer", optimizer)

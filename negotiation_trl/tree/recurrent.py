"""The state that a gated delta layer carries from one stretch of tokens to the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class State:
    """Stands in for transformers' cache, but never writes in place, so gradients flow and forks are safe."""

    recent: Tensor | None = None  # the convolution's last inputs
    memory: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "State":
        return State(*(None if each is None else function(each) for each in (self.recent, self.memory)))

    @staticmethod
    def stack(states: Sequence[Any]) -> "State":
        return State(torch.cat([each.recent for each in states]), torch.cat([each.memory for each in states]))

    # The layer's calls on its cache.

    def get_conv_state(self, *args: Any, **kwargs: Any) -> None:
        return None  # which keeps the layer off its in-place path for single tokens

    def update_conv_state(self, inputs: Tensor, *args: Any, conv_kernel_size: int, **kwargs: Any) -> Tensor:
        before = inputs.new_zeros(*inputs.shape[:2], conv_kernel_size - 1) if self.recent is None else self.recent
        inputs = torch.cat([before, inputs], -1)
        self.recent = inputs[..., 1 - conv_kernel_size :]
        return inputs

    def get_recurrent_state(self, *args: Any, **kwargs: Any) -> Tensor | None:
        return self.memory

    def get_recurrent_states_to_keep(self, *args: Any) -> int:
        return 0

    def update_recurrent_state(self, memory: Tensor, *args: Any, **kwargs: Any) -> None:
        self.memory = memory

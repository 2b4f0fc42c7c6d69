"""A gated delta layer, taken apart so that its convolution and its recurrence can start from any state."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, softplus
from transformers.activations import ACT2FN


@dataclass(frozen=True)
class State:
    """What the layer remembers of some sequences."""

    recent: Tensor  # (sequences, kernel size − 1, channels): the convolution's last inputs
    memory: Tensor  # (sequences, heads, key size, value size), in fp32

    @staticmethod
    def empty(layer: Any, like: Tensor) -> "State":
        recent = like.new_zeros(1, layer.conv_kernel_size - 1, layer.conv_dim)
        return State(recent, like.new_zeros(1, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim).float())

    @staticmethod
    def stack(states: Sequence["State"]) -> "State":
        return State(torch.cat([each.recent for each in states]), torch.cat([each.memory for each in states]))

    def select(self, rows: Tensor) -> "State":
        return State(self.recent.index_select(0, rows), self.memory.index_select(0, rows))

    def to(self, device: torch.device | str) -> "State":
        return State(self.recent.to(device), self.memory.to(device))

    def rows(self) -> list["State"]:
        """Views, which cost no kernel."""
        return [State(*pair) for pair in zip(self.recent.split(1), self.memory.split(1), strict=True)]


@dataclass(frozen=True)
class Projection:
    """All that the layer computes of each token by itself. Each begins with (rows, tokens)."""

    mixed: Tensor  # queries, keys and values, before the convolution
    decay: Tensor  # as a logarithm
    rate: Tensor
    gates: Tensor

    @staticmethod
    def of(layer: Any, hidden: Tensor) -> "Projection":
        if hasattr(layer, "in_proj_qkvz"):  # Qwen3-Next
            *parts, gates, b, a = layer.fix_query_key_value_ordering(
                layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden)
            )
            mixed = torch.cat([each.flatten(2) for each in parts], -1)
        else:
            mixed, gates = layer.in_proj_qkv(hidden), layer.in_proj_z(hidden)
            b, a = layer.in_proj_b(hidden), layer.in_proj_a(hidden)
        return Projection(mixed, -layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias), b.sigmoid(), gates)

    def output(self, layer: Any, recalled: Tensor) -> Tensor:
        normed = layer.norm(recalled.reshape(-1, layer.head_v_dim), self.gates.reshape(-1, layer.head_v_dim))
        return layer.out_proj(normed.reshape(*self.gates.shape[:2], -1))


def functions_of(layer: Any) -> ModuleType:
    """The layer's module in transformers, whose functions call fla and causal-conv1d where those can run."""
    return sys.modules[type(layer).__module__]


def heads(layer: Any, convolved: Tensor) -> list[Tensor]:
    """Queries, keys and values, each (rows, tokens, heads, head size)."""
    parts = convolved.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    sizes = layer.head_k_dim, layer.head_k_dim, layer.head_v_dim
    return [part.unflatten(-1, (-1, size)) for part, size in zip(parts, sizes, strict=True)]


def advance(layer: Any, projection: Projection, state: State, active: Tensor) -> tuple[Tensor, State]:
    """One token for each row. A row that is not `active` keeps its state."""
    active = active[:, None, None]
    window, weight = torch.cat([state.recent, projection.mixed], 1), layer.conv1d.weight
    convolved = conv1d(window.transpose(1, 2).to(weight.dtype), weight, layer.conv1d.bias, groups=layer.conv_dim)
    recalled, memory = functions_of(layer).torch_recurrent_gated_delta_rule(
        *heads(layer, ACT2FN[layer.activation](convolved).transpose(1, 2).to(window.dtype)),
        g=projection.decay * active,
        beta=projection.rate * active,
        initial_state=state.memory,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return projection.output(layer, recalled), State(window[:, 1:].where(active, state.recent), memory)

"""A gated delta layer, taken apart so that it can start from any state: a token at a time, or over a whole tree."""

import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, softplus
from transformers.activations import ACT2FN

from .layers import has_varlen_recurrence, indices
from .nodes import Node, State, spans

FLA_CHUNK = 64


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


class Levels:
    """The nodes of one pass by their depth in it: one convolution for all, and one recurrence for each level.

    All indices are worked out once for all layers.
    """

    def __init__(self, nodes: Sequence[Node], keep: Collection[Node], history: int, device: torch.device) -> None:
        """`keep` are given their states. `history` is how many earlier tokens the convolution sees."""
        by_depth = _by_depth(nodes)
        self._outside = list(dict.fromkeys(node.above for node in by_depth[0]))
        above = [self._outside, *by_depth]
        self._levels = [_Level(level, above[depth], keep, device) for depth, level in enumerate(by_depth)]

        # The convolution reads from a table: the last inputs of each parent outside this pass, then the row's tokens.
        columns, offset = spans(nodes), history * len(self._outside)
        tails = {node: list(range(n * history, (n + 1) * history)) for n, node in enumerate(self._outside)}
        padded: list[int] = []  # each node after its history
        own: list[int] = []  # where the nodes themselves stand in that
        order: list[int] = []
        for node in (node for level in by_depth for node in level):
            padded += [*tails[node.above], *(offset + column for column in columns[node])]
            own += range(len(padded) - len(node.ids), len(padded))
            order += columns[node]
            tails[node] = padded[-history:]
        self._padded, self._own, self._order = (indices(each, device) for each in (padded, own, order))
        self._restore = self._order.argsort()
        self._kept = [node for level in self._levels for node in level.kept]
        self._kept_tails = indices([row for node in self._kept for row in tails[node]], device)

    def recur(self, layer: Any, hidden: Tensor) -> Tensor:
        number, projection = layer.layer_idx, Projection.of(layer, hidden)
        before = State.stack(
            [node.states[number] if node.end else State.empty(layer, projection.mixed) for node in self._outside]
        )
        table = torch.cat([before.recent.flatten(0, 1), projection.mixed[0]])
        convolved = functions_of(layer).causal_conv1d_fn(
            table.index_select(0, self._padded).T[None],
            layer.conv1d.weight.squeeze(1),
            layer.conv1d.bias,
            activation=layer.activation,
        )
        inputs = [each.index_select(1, self._own) for each in heads(layer, convolved.transpose(1, 2))]
        inputs += [each.index_select(1, self._order) for each in (projection.decay, projection.rate)]

        # Checkpointing runs a layer again, and then there is nothing more to keep.
        keeping = any(number not in node.states for node in self._kept)
        memory, outputs = before.memory, []
        memories: list[Tensor] = []
        sizes = [sum(level.sizes) for level in self._levels]
        for level, *parts in zip(self._levels, *(each.split(sizes, 1) for each in inputs), strict=True):
            output, memory = level.recur(functions_of(layer).torch_chunk_gated_delta_rule, parts, memory)
            outputs.append(output)
            if keeping and level.kept:
                memories += memory.detach().index_select(0, level.kept_rows).split(1)
        if keeping:
            recents = table.detach().index_select(0, self._kept_tails).unflatten(0, (len(self._kept), -1))
            for node, recent, final in zip(self._kept, recents.split(1), memories, strict=True):
                node.states[number] = State(recent, final)
        return projection.output(layer, torch.cat(outputs, 1).index_select(1, self._restore))


class _Level:
    """Nodes that do not depend on each other."""

    def __init__(
        self, nodes: Sequence[Node], above: Sequence[Node], keep: Collection[Node], device: torch.device
    ) -> None:
        self.sizes, self.kept = [len(node.ids) for node in nodes], [node for node in nodes if node in keep]
        self.kept_rows = indices([row for row, node in enumerate(nodes) if node in keep], device)
        rows = {node: row for row, node in enumerate(above)}
        self._parents = indices([rows[node.above] for node in nodes], device)
        self._packing = _packing(self.sizes, device) if has_varlen_recurrence(device) else None

    def recur(self, rule: Callable[..., Any], inputs: Sequence[Tensor], above: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs and each node's final memory, given the final memories of the level above."""
        rule = partial(rule, output_final_state=True, use_qk_l2norm_in_kernel=True)
        initial = above.index_select(0, self._parents)
        if self._packing:
            return rule(*inputs, initial_state=initial, **self._packing)
        nodes = zip(initial.split(1), *(each.split(self.sizes, 1) for each in inputs), strict=True)
        outputs, memories = zip(*(rule(*parts, initial_state=memory) for memory, *parts in nodes), strict=True)
        return torch.cat(outputs, 1), torch.cat(memories)


def _packing(sizes: Sequence[int], device: torch.device) -> dict[str, Tensor]:
    """Given its chunks too, fla need not read the bounds back from the GPU at each call."""
    from fla.ops.utils import prepare_chunk_indices

    bounds = torch.tensor([0, *accumulate(sizes)])
    return {"cu_seqlens": bounds.to(device), "chunk_indices": prepare_chunk_indices(bounds, FLA_CHUNK).to(device)}


def _by_depth(nodes: Sequence[Node]) -> list[list[Node]]:
    depths: dict[Node, int] = {}
    levels: dict[int, list[Node]] = {}
    for node in nodes:
        depths[node] = depths.get(node.above, -1) + 1
        levels.setdefault(depths[node], []).append(node)
    return list(levels.values())

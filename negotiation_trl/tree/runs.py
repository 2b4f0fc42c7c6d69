"""Attention over a tree. A run is a chain of nodes in the row, whose tokens see its path and nothing else."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .kernels import has_varlen_attention, is_gpu
from .layers import masked_attention
from .nodes import Node, spans


@dataclass(frozen=True)
class _Packed:
    """Every run's path, laid end to end."""

    earlier: list[Node]  # the ancestors that an earlier pass kept
    columns: Tensor  # into their keys, followed by the row's
    query_bounds: Tensor
    key_bounds: Tensor


class Runs:
    def __init__(self, nodes: Sequence[Node], read: Collection[int]) -> None:
        self._nodes = nodes
        self._paths: list[list[Node]] = []
        starts = []
        for before, node in zip([None, *nodes], nodes, strict=False):
            if before is not None and node.parent is before:
                self._paths[-1].append(node)
            else:
                self._paths.append(node.path())
                starts.append(node.start)
        self._ends = [path[-1].end for path in self._paths]
        self._sizes = [end - start for start, end in zip(starts, self._ends, strict=True)]
        bounds = list(accumulate(self._sizes))
        self._read_tails = [0] * len(bounds)  # each run's tokens, from the first whose output is read
        for column in read:
            run = bisect_right(bounds, column)
            self._read_tails[run] = max(self._read_tails[run], bounds[run] - column)
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}
        self._packed: _Packed | None = None

    def by_node(self, key: Tensor, value: Tensor) -> dict[Node, Sequence[Tensor]]:
        sizes = [len(node.ids) for node in self._nodes]
        return dict(zip(self._nodes, zip(key.split(sizes, 2), value.split(sizes, 2), strict=True), strict=True))

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, last: bool
    ) -> Tensor:
        if has_varlen_attention(query, key, value):
            return self._in_one_call(layer, query, key, value, scale, window)
        # No later layer needs the last one's output, so a token that is not read there need not attend.
        tails = self._read_tails if last else self._sizes
        own, outputs = self.by_node(key, value), []
        for path, asking, tail in zip(self._paths, query.split(self._sizes, 2), tails, strict=True):
            if skipped := asking.size(2) - tail:
                outputs.append(value.new_zeros(1, asking.size(1), skipped, value.size(3)))
            if tail:
                seen = [own[node] if node in own else node.keys_values[layer] for node in path]
                keys, values = (torch.cat(parts, 2) for parts in zip(*seen, strict=True))
                outputs.append(self._attend_at_end(asking[:, :, skipped:], keys, values, scale, window))
        return torch.cat(outputs, 2)

    def _in_one_call(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        packed = self._packed = self._packed or self._pack(query.device)

        def on_paths(side: int, own: Tensor) -> Tensor:
            table = torch.cat([*(node.keys_values[layer][side] for node in packed.earlier), own], 2)
            return by_token(table).index_select(0, packed.columns)

        def by_token(heads: Tensor) -> Tensor:
            return heads[0].transpose(0, 1).to(value.dtype)  # under autocast, rotated heads may be in fp32

        # With fewer queries than keys, FlashAttention takes the queries for the last of the sequence.
        output = varlen_attn(
            by_token(query).contiguous(),
            on_paths(0, key),
            on_paths(1, value),
            packed.query_bounds,
            packed.key_bounds,
            max(self._sizes),
            max(self._ends),
            scale=scale,
            window_size=(window - 1 if window else -1, 0),
            enable_gqa=True,
        )
        assert isinstance(output, Tensor)
        return output.transpose(0, 1)[None]

    def _pack(self, device: torch.device) -> _Packed:
        own = set(self._nodes)
        earlier = list(dict.fromkeys(node for path in self._paths for node in path if node not in own))
        table = {node: torch.arange(span.start, span.stop) for node, span in spans([*earlier, *self._nodes]).items()}
        columns = torch.cat([table[node] for path in self._paths for node in path]).to(device)
        query_bounds, key_bounds = (
            torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=device) for each in (self._sizes, self._ends)
        )
        return _Packed(earlier, columns, query_bounds, key_bounds)

    def _attend_at_end(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """The queries are those of the last tokens."""
        count, end = query.size(2), key.size(2)
        if count == end and (window is None or window >= end):
            return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
        # From the last query to the first, each row of the mask is the one before, shifted. So one line holds them all.
        line = query.new_full((end + count,), -torch.inf)
        line[max(end - (window or end), 0) : end] = 0
        mask = line.as_strided((count, end), (1, 1))
        if query.is_cpu and not is_gpu(query.device):
            return scaled_dot_product_attention(query.flip(2), key, value, mask, scale=scale, enable_gqa=True).flip(2)
        # Other devices need it written out. Once for all layers, or each would keep a copy for the backward pass.
        if (count, end, window) not in self._masks:
            self._masks[count, end, window] = mask.flip(0).repeat(query.size(1) // key.size(1), 1)
        return masked_attention(query, key, value, self._masks[count, end, window], scale)

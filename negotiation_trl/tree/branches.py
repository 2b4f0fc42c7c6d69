"""A forward pass over many nodes laid end to end in one row, in which a token sees its ancestors only."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .layers import has_varlen_attention, is_gpu, masked_attention, model_inputs
from .nodes import Node, hold_keys_values, spans
from .recurrent import Levels

QUERY_BLOCK = 384  # with fewer, the calls cost more than they save, as measured on a CPU


def tokens_per_pass(device: torch.device) -> int:
    """Bounds the memory of a pass without gradients. A GPU needs more tokens to be busy."""
    return 2048 if device.type == "cpu" else 16_384


class Branches:
    """An ancestor is either earlier in `nodes` or was kept by an earlier pass under the same weights."""

    def __init__(
        self,
        nodes: Sequence[Node],
        read: Collection[int],
        keep: Collection[Node] = (),
        stateful: Collection[Node] | None = None,
    ) -> None:
        """Only the outputs in the columns that are `read` mean anything.

        `keep` are given their keys and values, and their recurrent states. Those are large, so with `stateful`
        no other node gets one, and the parents that are not among them lose theirs as soon as they have been read.
        """
        self.nodes, self._keep = nodes, [node for node in nodes if node in keep]
        self._stateful = keep if stateful is None else stateful
        self._spent = set() if stateful is None else {node.above for node in nodes}.difference(stateful)
        self._runs = Runs(nodes, read)
        self._levels: Levels | None = None

    def inputs(self, device: torch.device) -> dict[str, object]:
        ids = [id_ for node in self.nodes for id_ in node.ids]
        positions = [position for node in self.nodes for position in range(node.start, node.end)]
        return model_inputs(torch.tensor([ids], device=device), torch.tensor([positions], device=device), self)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, last: bool
    ) -> Tensor:
        if keep := [node for node in self._keep if layer not in node.keys_values]:  # checkpointing runs a layer again
            own = self._runs.by_node(key.detach(), value.detach())
            hold_keys_values(keep, layer, [own[node] for node in keep])
        return self._runs.attend(layer, query, key, value, scale, window, last)

    def recur(self, module: Any, hidden: Tensor) -> Tensor:
        if self._levels is None:
            self._levels = Levels(self.nodes, self._stateful, module.conv_kernel_size - 1, hidden.device)
        output = self._levels.recur(module, hidden)
        for node in self._spent:
            node.states.pop(module.layer_idx, None)
        return output


@dataclass(frozen=True)
class _Packed:
    """Every run's path, laid end to end."""

    earlier: list[Node]  # the ancestors that an earlier pass kept
    columns: Tensor  # into their keys, followed by the row's
    query_bounds: Tensor
    key_bounds: Tensor


class Runs:
    """Attention over a tree. A run is a chain of nodes in the row, whose tokens see its path and nothing else."""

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
        sharing: dict[str, Any] = {"enable_gqa": True} if torch.__version__ >= "2.12" else {}  # 2.11 shares unasked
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
            **sharing,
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
        if count > QUERY_BLOCK:  # a mask saves no work, so each block is given only the keys up to its own end
            blocks = query.tensor_split(-(-count // QUERY_BLOCK), 2)
            ends = (end - count + done for done in accumulate(block.size(2) for block in blocks))
            seen = ((block, key[:, :, :own], value[:, :, :own]) for block, own in zip(blocks, ends, strict=True))
            return torch.cat([self._attend_at_end(*each, scale, window) for each in seen], 2)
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

"""A forward pass over many nodes laid end to end in one row, in which a token sees its ancestors only."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from .layers import model_inputs
from .levels import Levels
from .nodes import Node, hold_keys_values
from .runs import Runs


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

"""Moves a waiting model's recurrent states to the host while the GPU is short of memory. No value changes."""

from collections.abc import Collection, Sequence

import torch

from .nodes import Node
from .recurrent import State

# Of a GPU's memory. The rest must hold what the caches gain in a turn, and a prefill's activations.
CROWDED = 0.75


def is_crowded(device: torch.device, more: int) -> bool:
    """Whether it would be with `more` bytes on it."""
    used, total = memory_of(device)
    return used + more > CROWDED * total


def memory_of(device: torch.device) -> tuple[float, float]:
    """The bytes that tensors take, and that there are."""
    if device.type != "cuda":
        return 0, float("inf")
    return torch.cuda.memory_allocated(device), torch.cuda.get_device_properties(device).total_memory


class OffloadedStates:
    """Takes the nodes' states from them, a layer at a time, so that the device never holds two copies of all."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes, self._layers = [node for node in nodes if node.states], dict[int, State]()
        for layer in list(self._nodes[0].states) if self._nodes else []:
            self._layers[layer] = State.stack([node.states.pop(layer) for node in self._nodes]).to("cpu")

    @property
    def nbytes(self) -> int:
        return sum(state.recent.nbytes + state.memory.nbytes for state in self._layers.values())

    def restore(self, wanted: Collection[Node], device: torch.device) -> None:
        for layer, states in self._layers.items():
            for node, state in zip(self._nodes, states.to(device).rows(), strict=True):
                if node in wanted:
                    node.states[layer] = state

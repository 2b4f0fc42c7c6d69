"""A radix tree of token ids. Sharing is found by comparing ids, never assumed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class State:
    """What a recurrent layer remembers of some sequences."""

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


@dataclass(eq=False, repr=False)
class Node:
    """A stretch of ids with no fork inside. A root has none."""

    ids: tuple[int, ...] = ()
    parent: "Node | None" = None
    start: int = 0  # the position of its first id
    children: dict[int, "Node"] = field(default_factory=dict)
    # What its descendants need from a pass, by layer: its keys and values, or the recurrent state at its end.
    keys_values: dict[int, Sequence[Tensor]] = field(default_factory=dict)
    states: dict[int, State] = field(default_factory=dict)

    @property
    def end(self) -> int:
        return self.start + len(self.ids)

    @property
    def above(self) -> "Node":
        """The parent of a node that is no root."""
        assert self.parent is not None
        return self.parent

    def insert(self, ids: tuple[int, ...]) -> "Node":
        """The node that ends where `ids` do, when they follow this node. Insert all before any pass."""
        node = self
        while ids:
            child = node.children.get(ids[0])
            if child is None:
                child = node.children[ids[0]] = Node(ids, node, node.end)
            elif ids[: len(child.ids)] != child.ids:
                shared = next((n for n, (a, b) in enumerate(zip(ids, child.ids, strict=False)) if a != b), len(ids))
                child = child._split(node, shared)
            node, ids = child, ids[len(child.ids) :]
        return node

    def _split(self, parent: "Node", length: int) -> "Node":
        """Give the first ids to a new node above this one, so that this one still ends where it did."""
        upper = parent.children[self.ids[0]] = Node(self.ids[:length], parent, self.start, {self.ids[length]: self})
        self.ids, self.parent, self.start = self.ids[length:], upper, upper.end
        return upper

    def path(self) -> list["Node"]:
        """The nodes from below the root down to this one."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def descendants(self) -> Iterator["Node"]:
        """Depth first, so that a node comes after its ancestors and next to its first child."""
        stack = list(reversed(self.children.values()))
        while stack:
            yield (node := stack.pop())
            stack += reversed(node.children.values())

    def prune(self) -> None:
        """Forget the descendants. With no cycles left, their tensors are freed with the last reference."""
        for node in [self, *self.descendants()]:
            node.children = {}


def spans(nodes: Iterable[Node]) -> dict[Node, range]:
    """Where each node stands when they are laid end to end."""
    result, start = {}, 0
    for node in nodes:
        result[node] = range(start, start := start + len(node.ids))
    return result


def hold_keys_values(nodes: Sequence[Node], layer: int, pairs: Sequence[Sequence[Tensor]]) -> None:
    """Give the nodes copies of these, in one allocation, so that the tensors which they are views of can be freed."""
    if nodes:
        sizes = [len(node.ids) for node in nodes]
        copies = (torch.cat(side, 2).split(sizes, 2) for side in zip(*pairs, strict=True))
        for node, *pair in zip(nodes, *copies, strict=True):
            node.keys_values[layer] = pair


def in_chunks(nodes: Iterable[Node], max_tokens: float) -> Iterator[Sequence[Node]]:
    chunk: list[Node] = []
    size = 0
    for node in nodes:
        if chunk and size + len(node.ids) > max_tokens:
            yield chunk
            chunk, size = [], 0
        chunk.append(node)
        size += len(node.ids)
    if chunk:
        yield chunk

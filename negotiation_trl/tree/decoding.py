"""Decoding from a tree: an opening is read once for its group, and a conversation once for all its turns."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .branches import Branches, tokens_per_pass
from .layers import masked_attention, model_inputs
from .nodes import Node, in_chunks
from .recurrent import State

GROWTH = 32  # columns that a batch's keys and values grow by, so that they are not copied at every token


class PrefixCache:
    """What one model has computed, under the ids that led up to it. Valid while its weights stay the same."""

    def __init__(self) -> None:
        self.ends: dict[tuple[int, ...], Node] = {}

    def read(self, model: Any, sequences: Sequence[tuple[int, ...]], hints: Sequence[int]) -> list[Node]:
        """The node at the end of each sequence. A hint is the length of a beginning that may be known already."""
        root = Node()
        bases = [
            self.ends.get(ids) or self.ends.get(ids[:hint]) or root for ids, hint in zip(sequences, hints, strict=True)
        ]
        ends = [base.insert(ids[base.end :]) for base, ids in zip(bases, sequences, strict=True)]
        new = [node for base in dict.fromkeys(bases) for node in base.descendants()]
        for chunk in in_chunks(new, tokens_per_pass(model.device)):
            model(**Branches(chunk, keep=chunk).inputs(model.device), logits_to_keep=1)
        for base in bases:
            base.prune()

        # A recurrent state is large, so it is kept only where decoding may still start: at the end of a prompt, for
        # a reply that is drawn again, and at the end of the reply.
        passed = {node for base, end in zip(bases, ends, strict=True) if end is not base for node in end.path()} - set(
            ends
        )
        for node in passed:
            node.states.clear()
        self.ends = {ids: node for ids, node in self.ends.items() if node not in passed}
        self.ends.update(zip(sequences, ends, strict=True))
        return ends


class TreeDecoder:
    """A batch that takes one token a row at each step. Keys and values are padded on the left."""

    def __init__(
        self, model: Any, cache: PrefixCache, sequences: Sequence[tuple[int, ...]], hints: Sequence[int]
    ) -> None:
        self._model, self._cache = model, cache
        # The last id is held back for the first step, which so gives every row its logits.
        self._ends = cache.read(model, [ids[:-1] for ids in sequences], hints)
        self._width = self._length = max(end.end for end in self._ends)
        self._padding = torch.tensor([[self._width - end.end] for end in self._ends], device=model.device)
        self._keys_values: dict[int, list[Tensor]] = {}
        self._states: dict[int, State] = {}
        self._masks: dict[int | None, Tensor] = {}

    def step(self, last: Tensor) -> Tensor:
        inputs = model_inputs(last, self._length - self._padding, self)
        self._length += 1
        self._masks.clear()
        return self._model(**inputs).logits[:, -1]

    def drop(self, finished: dict[int, tuple[int, ...]], kept: list[int]) -> None:
        """File the finished rows, given with all their ids, for the next turn. Go on with the others."""
        for row, ids in finished.items():
            end = self._ends[row]
            node = self._cache.ends[ids[:-1]] = Node(ids[end.end : -1], end, end.end)
            for layer, pair in self._keys_values.items():
                node.keys_values[layer] = [each[row : row + 1, :, self._width : self._length].clone() for each in pair]
            for layer, state in self._states.items():
                node.states[layer] = state.map(lambda each, row=row: each[row : row + 1].clone())  # type: ignore[misc]
        index = torch.tensor(kept, dtype=torch.long, device=self._padding.device)
        self._ends, self._padding = [self._ends[row] for row in kept], self._padding[index]
        for layer, pair in self._keys_values.items():
            self._keys_values[layer] = [each[index] for each in pair]
        for layer, state in self._states.items():
            self._states[layer] = state.map(lambda each: each[index])

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        if layer not in self._keys_values:
            self._keys_values[layer] = [self._gather(layer, side, new) for side, new in enumerate((key, value))]
        elif self._keys_values[layer][0].size(2) < self._length:
            self._keys_values[layer] = [pad(each, (0, 0, 0, GROWTH)) for each in self._keys_values[layer]]
        first = max(self._length - window, 0) if window else 0
        keys, values = (each[:, :, first : self._length] for each in self._keys_values[layer])
        keys[:, :, -1:], values[:, :, -1:] = key, value
        if window not in self._masks:
            columns = torch.arange(first, self._length, device=query.device)
            self._masks[window] = (columns >= self._padding)[:, None, None]
        return masked_attention(query, keys, values, self._masks[window], scale)

    def _gather(self, layer: int, side: int, like: Tensor) -> Tensor:
        batch = like.new_zeros(len(like), like.size(1), self._width + GROWTH, like.size(3))
        for row, end in enumerate(self._ends):
            if end.end:
                parts = [node.keys_values[layer][side] for node in end.path()]
                batch[row : row + 1, :, self._width - end.end : self._width] = torch.cat(parts, 2)
        return batch

    def recur(self, layer: int, mixer: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        if layer not in self._states:
            self._states[layer] = State.stack([end.states[layer] for end in self._ends])
        return mixer(hidden, cache=self._states[layer])

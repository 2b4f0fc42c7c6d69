"""Decoding from a tree: an opening is read once for its group, and a conversation once for all its turns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .benches import choose_benches, nodes_of
from .branches import Branches, tokens_per_pass
from .layers import masked_attention, model_inputs
from .nodes import Node, in_chunks
from .recurrent import State

GROWTH = 32  # steps that a batch's keys and values make room for, so that they are not copied at every token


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
    """A batch that takes one token a row at each step.

    Rows that begin alike share a bench: one stretch of keys and values, which holds what they have in common once.
    """

    def __init__(
        self, model: Any, cache: PrefixCache, sequences: Sequence[tuple[int, ...]], hints: Sequence[int]
    ) -> None:
        self._model, self._cache = model, cache
        # The last id is held back for the first step, which so gives every row its logits.
        self._ends = cache.read(model, [ids[:-1] for ids in sequences], hints)
        paths = [end.path() for end in self._ends]
        benches = choose_benches(sequences, paths)
        self._nodes = [nodes_of(paths, rows) for rows in benches]
        self._seats = max(map(len, benches))
        self._width = self._length = max(sum(len(node.ids) for node in nodes) for nodes in self._nodes)
        places = {row: (bench, seat) for bench, rows in enumerate(benches) for seat, row in enumerate(rows)}
        self._places = [places[row] for row in range(len(paths))]

        # For each seat, the position in its own sequence of each column's token; -1 where that is not its own.
        seen = torch.full((len(benches), self._seats, self._width), -1)
        following = torch.zeros(len(benches), self._seats, 1, dtype=torch.long)
        for (bench, seat), path, end in zip(self._places, paths, self._ends, strict=True):
            column, following[bench, seat] = 0, end.end
            for node in self._nodes[bench]:
                if node in path:
                    seen[bench, seat, column : column + len(node.ids)] = torch.arange(node.start, node.end)
                column += len(node.ids)
        self._seen, self._position = seen.to(model.device), following.to(model.device) - 1
        self._own_column = torch.eye(self._seats, dtype=torch.bool, device=model.device)
        self._index_places()
        self._keys_values: dict[int, list[Tensor]] = {}
        self._states: dict[int, State] = {}
        self._masks: dict[int | None, Tensor] = {}

    def _index_places(self) -> None:
        index = [bench * self._seats + seat for bench, seat in self._places]
        self._index = torch.tensor(index, dtype=torch.long, device=self._seen.device)

    def step(self, last: Tensor) -> Tensor:
        self._position += 1
        self._seen = torch.cat([self._seen, self._position.where(self._own_column, -1)], 2)
        self._length += self._seats
        self._masks.clear()
        return self._model(**model_inputs(last, self._position.view(-1, 1)[self._index], self)).logits[:, -1]

    def drop(self, finished: dict[int, tuple[int, ...]], kept: list[int]) -> None:
        """File the finished rows, given with all their ids, for the next turn. Go on with the others."""
        for row, ids in finished.items():
            end, (bench, seat) = self._ends[row], self._places[row]
            node = self._cache.ends[ids[:-1]] = Node(ids[end.end : -1], end, end.end)
            own = slice(self._width + seat, self._length, self._seats)
            for layer, pair in self._keys_values.items():
                node.keys_values[layer] = [each[bench : bench + 1, :, own].clone() for each in pair]
            for layer, state in self._states.items():
                node.states[layer] = state.map(lambda each, row=row: each[row : row + 1].clone())  # type: ignore[misc]

        occupied = {bench: new for new, bench in enumerate(sorted({self._places[row][0] for row in kept}))}
        rows, benches = (
            torch.tensor(list(each), dtype=torch.long, device=self._seen.device) for each in (kept, occupied)
        )
        self._ends = [self._ends[row] for row in kept]
        self._places = [(occupied[self._places[row][0]], self._places[row][1]) for row in kept]
        self._index_places()
        for layer, state in self._states.items():
            self._states[layer] = state.map(lambda each: each[rows])
        if len(occupied) < len(self._seen):
            self._seen, self._position = self._seen[benches], self._position[benches]
            for layer, pair in self._keys_values.items():
                self._keys_values[layer] = [each[benches] for each in pair]

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        room = GROWTH * self._seats
        if layer not in self._keys_values:
            self._keys_values[layer] = [self._gather(layer, side, new, room) for side, new in enumerate((key, value))]
        elif self._keys_values[layer][0].size(2) < self._length:
            self._keys_values[layer] = [pad(each, (0, 0, 0, room)) for each in self._keys_values[layer]]
        keys, values = (each[:, :, : self._length] for each in self._keys_values[layer])
        keys[:, :, -self._seats :], values[:, :, -self._seats :] = self._seated(key), self._seated(value)
        if window not in self._masks:
            visible = self._seen >= ((self._position - window + 1).clamp(min=0) if window else 0)
            mask = query.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
            self._masks[window] = mask.repeat(1, query.size(1) // key.size(1), 1)[:, None]
        output = masked_attention(self._seated(query), keys, values, self._masks[window], scale)
        return output if self._seats == 1 else output.transpose(1, 2).flatten(0, 1)[self._index, :, None]

    def _seated(self, rows: Tensor) -> Tensor:
        """(rows, heads, 1, size) to (benches, heads, seats, size), with zeros on the empty seats."""
        if self._seats == 1:
            return rows
        seats = rows.new_zeros(len(self._seen) * self._seats, rows.size(1), rows.size(3))
        return seats.index_copy_(0, self._index, rows[:, :, 0]).unflatten(0, (-1, self._seats)).transpose(1, 2)

    def _gather(self, layer: int, side: int, like: Tensor, room: int) -> Tensor:
        batch = like.new_zeros(len(self._nodes), like.size(1), self._width + room, like.size(3))
        for bench, nodes in enumerate(self._nodes):
            if nodes:
                held = torch.cat([node.keys_values[layer][side] for node in nodes], 2)
                batch[bench : bench + 1, :, : held.size(2)] = held
        return batch

    def recur(self, module: Any, hidden: Tensor) -> Tensor:
        if (layer := module.layer_idx) not in self._states:
            self._states[layer] = State.stack([end.states[layer] for end in self._ends])
        return type(module).forward(module, hidden, cache=self._states[layer])

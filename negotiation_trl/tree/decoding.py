"""Decoding from a tree: a batch takes one token a row at each step, with keys and values in buffers of a fixed size."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..terminal import say_once
from .layers import indices, is_gpu, masked_attention, model_inputs
from .nodes import Node, State, hold_keys_values, spans
from .prefixes import Ids, Prefix, PrefixCache
from .recurrent import Projection, advance

ALIGNMENT = 16  # of a mask's rows, or a GPU's attention would copy it at each call
# A slot is read from memory once for all its lanes, but each lane then computes on the others' columns too.
LANE_COST = 0.2  # beside that of the reading, as measured on a CPU
GPU_LANE_COST = 0.02  # a guess: a slot's queries fit one tile of the attention kernel
REPLY_TOKENS = 64  # a guess at what each row will add
STRIDE = 64
Step = Callable[[], None]
WARM_UPS = 2  # the first step makes the buffers and tunes the kernels; the second is watched


class TreeDecoder:
    """Rows that begin alike share a slot of the buffers, which holds what they have in common once.

    After that a slot has a column for each of its lanes at each step. The cache's nodes become views of the buffers,
    so that nothing is held twice. A `static` decoder keeps its finished rows and attends to all columns, and changes
    its tensors only in place: from the second step on, each step runs the same kernels on the same memory.
    """

    def __init__(
        self, model: PreTrainedModel, cache: PrefixCache, prefixes: Sequence[Prefix], steps: int, static: bool
    ) -> None:
        self._model, self._cache, self._prefixes, self._static = model, cache, list(prefixes), static
        self._ends = cache.read(model, prefixes)
        paths = [end.path() for end in self._ends]
        slots = choose_slots([each.ids for each in prefixes], paths, model.device)
        self._nodes = [nodes_of(paths, rows) for rows in slots]
        self._lanes = max(map(len, slots))
        self._start = self._length = max(sum(len(node.ids) for node in nodes) for nodes in self._nodes)
        self._width = -(-(self._start + steps * self._lanes) // ALIGNMENT) * ALIGNMENT
        lane_of = {row: (slot, lane) for slot, rows in enumerate(slots) for lane, row in enumerate(rows)}
        self._lane_of = [lane_of[row] for row in range(len(paths))]
        self._index_lanes()

        # What the cache holds for other conversations is moved too, or it would keep the last buffers alive.
        self._others = cache.ends()
        own = {node for nodes in self._nodes for node in nodes}
        self._other_nodes = list(dict.fromkeys(node for end in self._others for node in end.path() if node not in own))

        self._seen, self._position = (each.to(model.device) for each in self._positions(paths, steps))
        self._columns = torch.arange(self._start, self._start + self._lanes, device=model.device)
        self._keys_values: dict[int, list[Tensor]] = {}
        self._states: dict[int, State] = {}
        self._masks: dict[int | None, Tensor] = {}

    def _positions(self, paths: Sequence[Sequence[Node]], steps: int) -> tuple[Tensor, Tensor]:
        """For each lane: where each column's token stands in its sequence (-1 if it is another's), and its next."""
        seen = torch.full((len(self._nodes), self._lanes, self._width), -1, dtype=torch.int32)
        following = torch.zeros(len(self._nodes), self._lanes, 1, dtype=torch.long)
        columns = [spans(nodes) for nodes in self._nodes]
        for (slot, lane), path, end in zip(self._lane_of, paths, self._ends, strict=True):
            following[slot, lane] = end.end
            for node in path:
                span = columns[slot][node]
                seen[slot, lane, span.start : span.stop] = torch.arange(node.start, node.end)
        for lane in range(self._lanes):
            seen[:, lane, self._own_columns(lane, steps)] = (following[:, lane] + torch.arange(steps)).int()
        return seen, following

    def _own_columns(self, lane: int, steps: int) -> slice:
        return slice(self._start + lane, self._start + steps * self._lanes, self._lanes)

    def _index_lanes(self) -> None:
        index = [slot * self._lanes + lane for slot, lane in self._lane_of]
        self._index = indices(index, self._model.device)
        self._is_dense = index == list(range(len(self._nodes) * self._lanes))

    def step(self, last: Tensor, active: Tensor) -> Tensor:
        """The logits after (rows, 1) ids. A row that is no longer `active` stays as it was filed or will be."""
        self._active = active
        self._length = self._width if self._static else self._length + self._lanes
        # Only the eager mask without a window is the same at each step, as it is cut off at the present.
        self._masks = {key: mask for key, mask in self._masks.items() if key is None and not self._static}
        positions = self._position.view(-1, 1).index_select(0, self._index)
        logits = self._model(**model_inputs(last, positions, self)).logits[:, -1]
        self._position += 1
        self._columns += self._lanes
        return logits

    def drop(self, finished: dict[int, Ids]) -> None:
        """File these rows for their next turn, given with all the ids that they have read. Only if not `static`."""
        kept = [row for row in range(len(self._ends)) if row not in finished]
        if self._states:
            leaving, staying = (indices(list(rows), self._model.device) for rows in (finished, kept))
        states = {}
        for layer, state in self._states.items():
            states[layer], self._states[layer] = state.select(leaving), state.select(staying)
        self._file(finished, states)
        self._ends, self._prefixes = [self._ends[row] for row in kept], [self._prefixes[row] for row in kept]
        self._lane_of = [self._lane_of[row] for row in kept]
        self._index_lanes()

    def close(self, read: Sequence[Ids]) -> None:
        """File all rows, and let go of the buffers."""
        self._file(dict(enumerate(read)), self._states)
        self._keys_values, self._states, self._masks = {}, {}, {}

    def _file(self, read: dict[int, Ids], states: dict[int, State]) -> None:
        by_layer = {layer: state.rows() for layer, state in states.items()}
        for number, (row, ids) in enumerate(read.items()):
            end, (slot, lane) = self._ends[row], self._lane_of[row]
            node = Node(ids[end.end :], end, end.end, states={layer: rows[number] for layer, rows in by_layer.items()})
            own = self._own_columns(lane, len(node.ids))
            for layer, pair in self._keys_values.items():
                node.keys_values[layer] = [each[slot : slot + 1, :, own] for each in pair]
            self._cache.file(self._prefixes[row].conversation, ids, node)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, last: bool
    ) -> Tensor:
        if layer not in self._keys_values:
            self._keys_values[layer] = self._move_in(layer, (key, value))
        keys, values = self._keys_values[layer]
        keys.index_copy_(2, self._columns, self._in_lanes(key))
        values.index_copy_(2, self._columns, self._in_lanes(value))
        if window not in self._masks:
            self._masks[window] = self._mask(window, query, key.size(1))
        keys, values, mask = keys[:, :, : self._length], values[:, :, : self._length], self._masks[window]
        output = masked_attention(self._in_lanes(query), keys, values, mask[..., : self._length], scale)
        rows = output.transpose(1, 2).flatten(0, 1)
        return (rows if self._is_dense else rows.index_select(0, self._index))[:, :, None]

    def _mask(self, window: int | None, query: Tensor, key_heads: int) -> Tensor:
        hidden = self._seen < ((self._position - window + 1).clamp(min=0) if window else 0)
        if self._static:
            hidden |= self._seen > self._position
        mask = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return mask.repeat(1, query.size(1) // key_heads, 1)[:, None]

    def _in_lanes(self, rows: Tensor) -> Tensor:
        """(rows, heads, 1, size) to (slots, heads, lanes, size), with zeros in the empty lanes."""
        lanes = rows[:, :, 0]
        if not self._is_dense:
            empty = lanes.new_zeros(len(self._nodes) * self._lanes, *lanes.shape[1:])
            lanes = empty.index_copy_(0, self._index, lanes)
        return lanes.unflatten(0, (-1, self._lanes)).transpose(1, 2)

    def _move_in(self, layer: int, like: Sequence[Tensor]) -> list[Tensor]:
        """A layer's buffers for keys and for values, each (slots, heads, columns, size)."""
        buffers, views = [], []
        for side, new in enumerate(like):
            zeros = new.new_zeros(1, new.size(1), self._width, new.size(3))
            parts = []
            for nodes in self._nodes:
                parts += [node.keys_values[layer][side] for node in nodes]
                parts.append(zeros[:, :, sum(len(node.ids) for node in nodes) :])
            row = torch.cat(parts, 2)
            buffers.append(row[0].unflatten(1, (-1, self._width)).transpose(0, 1))
            views.append(row.split([part.size(2) for part in parts], 2))
        owners = [node for nodes in self._nodes for node in (*nodes, None)]
        for node, *pair in zip(owners, *views, strict=True):
            if node is not None:
                node.keys_values[layer] = pair
        hold_keys_values(self._other_nodes, layer, [node.keys_values[layer] for node in self._other_nodes])
        return buffers

    def recur(self, module: Any, hidden: Tensor) -> Tensor:
        layer, projection = module.layer_idx, Projection.of(module, hidden)
        if layer not in self._states:
            self._states[layer] = self._take_states(module, projection.mixed)
        before = self._states[layer]
        output, after = advance(module, projection, before, self._active)
        if self._static:
            before.recent.copy_(after.recent)
            before.memory.copy_(after.memory)
        else:
            self._states[layer] = after
        return output

    def _take_states(self, module: Any, like: Tensor) -> State:
        layer = module.layer_idx
        own = State.stack([end.states[layer] if end.end else State.empty(module, like) for end in self._ends])
        if others := [node for node in self._others if node.end]:
            for node, state in zip(others, State.stack([node.states[layer] for node in others]).rows(), strict=True):
                node.states[layer] = state
        for end in set(self._ends).difference(others):
            end.states.pop(layer, None)
        return own


def choose_slots(
    sequences: Sequence[tuple[int, ...]], paths: Sequence[Sequence[Node]], device: torch.device
) -> list[list[int]]:
    """The rows of each slot. The cheapest of: one for each row, or one for those whose first so many ids are equal."""
    lane_cost = GPU_LANE_COST if is_gpu(device) else LANE_COST

    def cost(slots: list[list[int]]) -> float:
        lanes = max(map(len, slots))
        width = max(sum(len(node.ids) for node in nodes_of(paths, rows)) for rows in slots)
        return len(slots) * (width + lanes * REPLY_TOKENS) * (1 + lane_cost * lanes)

    options = {len(paths): [[row] for row in range(len(paths))]}
    slots = [list(range(len(paths)))]
    for end in range(STRIDE, max(map(len, sequences)), STRIDE):
        alike = defaultdict(list)
        for slot, rows in enumerate(slots):
            for row in rows:
                alike[slot, sequences[row][end - STRIDE : end]].append(row)
        if len(slots := sorted(alike.values())) == len(paths):
            break
        options.setdefault(len(slots), slots)
    return min(options.values(), key=cost)


def nodes_of(paths: Sequence[Sequence[Node]], rows: Sequence[int]) -> list[Node]:
    return list(dict.fromkeys(node for row in rows for node in paths[row]))


class Repeated:
    """Repeats a step as a CUDA graph, so that Python launches its kernels once and not each time.

    From its second call on, the step must change tensors only in place, and read nothing back.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._calls = device, 0
        self._may_capture = can_capture(device)
        self._replay: Step | None = None

    def __call__(self, step: Step) -> None:
        self._calls += 1
        if self._may_capture and self._calls == WARM_UPS:
            self._may_capture = runs_without_waiting(step)
            return
        if self._may_capture and self._calls == WARM_UPS + 1:
            self._replay = capture(step, self._device)
        (self._replay or step)()

    @property
    def replays(self) -> bool:
        return self._replay is not None


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def runs_without_waiting(step: Step) -> bool:
    """Runs it. A graph cannot hold a wait for the GPU, such as some mixtures of experts make to route tokens."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if waits := any("called a synchronizing CUDA operation" in str(each.message) for each in caught):
        say_once("Decoding runs without CUDA graphs, because this model waits for the GPU within a step.")
    return not waits


def capture(step: Step, device: torch.device) -> Step:
    """Records the step without running it, and returns what replays it."""
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's watchdog, may go on using the GPU.
    with torch.cuda.graph(graph, stream=_stream(device), capture_error_mode="thread_local"):
        step()
    return graph.replay


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for each GPU. PyTorch's own is made once, on whichever GPU came first."""
    return torch.cuda.Stream(device)

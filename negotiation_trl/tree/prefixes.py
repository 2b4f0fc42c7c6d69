"""The prefix cache: an opening is read once for its group, and a conversation once for all its turns."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from weakref import WeakSet

import torch
from transformers import PreTrainedModel

from .branches import Branches, tokens_per_pass
from .nodes import Node, State, in_chunks

# A reply that is drawn again starts from its prompt's recurrent state. Where a batch's states are larger than this,
# they are not kept, and the few such conversations are read anew.
PROMPT_STATE_BYTES = 1e9
LONGEST_CHAIN = 16  # joining copies keys and values, which a conversation of a few turns is spared
# Of a GPU's memory. The rest must hold what the caches gain in a turn, and a prefill's activations.
CROWDED = 0.75


Ids = tuple[int, ...]


@dataclass(frozen=True)
class Prefix:
    conversation: Hashable
    ids: Ids
    known: int  # the length of a beginning that the cache may hold
    is_prompt: bool  # no part of the reply is in it


class PrefixCache:
    """What one model has computed, under the ids that led up to it. Valid while its weights stay the same.

    A conversation holds two nodes and their ancestors: the end of its last prompt, and the last token that was read.
    """

    def __init__(self, device: torch.device, neighbours: "WeakSet[PrefixCache]") -> None:
        """It joins `neighbours`: the caches of the models that take turns with this one, and never run meanwhile."""
        self._device, self._neighbours = device, neighbours
        self._offloaded: OffloadedStates | None = None
        self._prompts: dict[Hashable, tuple[Ids, Node]] = {}
        self._latest: dict[Hashable, tuple[Ids, Node]] = {}
        neighbours.add(self)

    def ends(self) -> list[Node]:
        """The nodes from which a conversation may go on."""
        return list(dict.fromkeys(node for held in (self._prompts, self._latest) for _, node in held.values()))

    def file(self, conversation: Hashable, ids: Ids, end: Node) -> None:
        self._latest[conversation] = ids, end

    def release(self, conversation: Hashable) -> None:
        held = {each.pop(conversation)[1] for each in (self._prompts, self._latest) if conversation in each}
        for node in held.difference(self.ends()):
            node.states.clear()  # it may live on as another's ancestor

    def read(self, model: PreTrainedModel, prefixes: Sequence[Prefix]) -> list[Node]:
        """The node at the end of each. Until it is filed again, its conversation's latest node is the caller's."""
        self._make_room()
        known, root = dict([*self._prompts.values(), *self._latest.values()]), Node()
        # Of forks that ask together, only the one that wrote their last reply knows how far that was read.
        found = {
            each.ids: base
            for each in prefixes
            if (base := known.get(each.ids) or known.get(each.ids[: each.known]) or known.get(self._last_read(each)))
        }
        bases = [found.get(each.ids, root) for each in prefixes]
        ends = [base.insert(each.ids[base.end :]) for base, each in zip(bases, prefixes, strict=True)]
        passed = self.ends()
        for each in prefixes:
            self._latest.pop(each.conversation, None)
            if each.is_prompt:
                self._prompts.pop(each.conversation, None)
        wanted = {*ends, *self.ends()}
        for node in set(passed).difference(wanted, bases):
            node.states.clear()

        new = [node for base in dict.fromkeys(bases) for node in base.descendants()]
        chunks = list(in_chunks(new, tokens_per_pass(model.device)))
        for number, chunk in enumerate(chunks):
            later_parents = {node.above for later in chunks[number + 1 :] for node in later}
            branches = Branches(chunk, read=(), keep=set(chunk), stateful=wanted | later_parents)
            model(**branches.inputs(model.device), logits_to_keep=1)
        for base in bases:
            base.prune()

        prompts = {
            each.conversation: (each.ids, end) for each, end in zip(prefixes, ends, strict=True) if each.is_prompt
        }
        states = (state for end in {end for _, end in prompts.values()} for state in end.states.values())
        if sum(state.memory.nbytes for state in states) <= PROMPT_STATE_BYTES:
            self._prompts |= prompts
        join_chains({*ends, *self.ends()})
        return ends

    def _last_read(self, prefix: Prefix) -> Ids:
        """As much of it as its conversation has read, which leaves out the ids that a grammar forced at the end."""
        ids, _ = self._latest.get(prefix.conversation, ((), None))
        return prefix.ids[: len(ids)]

    def _make_room(self) -> None:
        """On a crowded device, only the model that draws keeps its recurrent states there."""
        if is_crowded(self._device, self._offloaded.nbytes if self._offloaded else 0):
            for other in self._neighbours:
                if other is not self and other._device == self._device and not other._offloaded:
                    other._offloaded = OffloadedStates(other.ends())
        if self._offloaded:
            self._offloaded.restore(set(self.ends()), self._device)
            self._offloaded = None


def join_chains(ends: Collection[Node]) -> None:
    """Joins the nodes that a long conversation leaves behind, two a turn, since each turn pays for every node above it.

    `ends` are all the nodes from which something may go on. Each node that stays still ends where it did.
    """
    paths = [end.path() for end in ends]
    below = Counter(node.above for node in {node for path in paths for node in path})
    kept = {*ends, *(node for node, count in below.items() if count > 1)}
    for path in paths:
        chain: list[Node] = []
        for node in path:
            chain.append(node)
            if node in kept:
                # Another path may have joined this chain already.
                if len(chain) > LONGEST_CHAIN and node.parent is chain[-2]:
                    _join(chain)
                chain = []


def _join(chain: Sequence[Node]) -> None:
    first, last = chain[0], chain[-1]
    for layer in last.keys_values:
        sides = zip(*(node.keys_values[layer] for node in chain), strict=True)
        last.keys_values[layer] = [torch.cat(side, 2) for side in sides]
    last.ids, last.parent, last.start = tuple(id_ for node in chain for id_ in node.ids), first.parent, first.start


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
    """A waiting model's recurrent states on the host. They move a layer at a time, so that none is held twice."""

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

"""The log-probs of a micro-batch's drawn tokens under a model, through a token tree or through plain rows."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from ...protocols import Tokens
from ...tree.branches import Branches, tokens_per_pass
from ...tree.nodes import Node, in_chunks
from ..weights.adapters import causal_lm
from .heads import Head, Masks

Episodes = Sequence[Sequence[Tokens]]
# A trained token: its index among all of them, the row and the column that predict it, and its id.
Target = tuple[int, int, int, int]
Pass = tuple[Mapping[str, object], list[Target]]


@dataclass(frozen=True)
class Scores:
    """A row for each trained token, in order."""

    logprobs: Tensor
    entropies: Tensor
    aux_loss: Tensor | None  # a mixture of experts' load-balancing loss
    hidden: Tensor  # what the output head was given
    support: Tensor | None  # the ids that were scored besides the drawn one
    support_logprobs: Tensor | None


class PlainRows:
    """For any causal model: a row for each turn, except that a turn which goes on from the last lengthens its row."""

    def __init__(self, pad_to_multiple_of: int | None = None, router_logits: bool = False) -> None:
        self._multiple = pad_to_multiple_of or 1
        self.options = {"output_router_logits": True} if router_logits else {}

    def passes(self, episodes: Episodes, device: torch.device) -> Iterator[Pass]:
        rows: list[tuple[int, ...]] = []
        targets: list[Target] = []
        for turns in episodes:
            for number, turn in enumerate(turns):
                if number and turn.context[: len(rows[-1])] == rows[-1]:
                    rows.pop()
                rows.append(turn.context + turn.reply)
                for index in turn.trained:
                    targets.append((len(targets), len(rows) - 1, len(turn.context) + index - 1, turn.reply[index]))
        if targets:
            width = -(-max(map(len, rows)) // self._multiple) * self._multiple
            inputs = {"input_ids": torch.tensor([row + (0,) * (width - len(row)) for row in rows], device=device)}
            if self.options:  # no token attends to padding on its right, so only the routers need a mask
                mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=device)
                yield {**inputs, **self.options, "attention_mask": mask}, targets
            else:
                yield inputs, targets


class TokenTree:
    """All that one set of weights will score. Later views, such as the teacher's, branch off what earlier ones left."""

    def __init__(self, *views: Episodes, one_pass: bool = False) -> None:
        self._root, self._one_pass = Node(), one_pass
        self.options: dict[str, object] = {}
        self._ends = {id(turn): self._insert(turn) for view in views for turns in view for turn in turns}
        self._computed: set[Node] = set()

    def _insert(self, turn: Tokens) -> Node:
        last = max(turn.trained, default=0) if turn.masks else -1  # nothing that is trained follows from it on
        return self._root.insert(turn.context + turn.reply[:last])

    def passes(self, episodes: Episodes, device: torch.device) -> Iterator[Pass]:
        wanted: dict[Node, list[tuple[int, int, int]]] = {}
        count = 0
        for turn in (turn for turns in episodes for turn in turns):
            path = self._ends[id(turn)].path()
            starts = [node.start for node in path]
            for node in path:
                if node not in self._computed:
                    wanted.setdefault(node, [])
            for index in turn.trained:
                position = len(turn.context) + index - 1
                node = path[bisect_right(starts, position) - 1]
                wanted.setdefault(node, []).append((count, position - node.start, turn.reply[index]))
                count += 1

        # With gradients, or sharded weights, every rank must make as many calls as the others.
        limit = float("inf") if torch.is_grad_enabled() or self._one_pass else tokens_per_pass(device)
        for chunk in in_chunks((node for node in self._root.descendants() if node in wanted), limit):
            targets: list[Target] = []
            column, inside = 0, set(chunk)
            for node in chunk:
                targets += [(index, 0, column + offset, id_) for index, offset, id_ in wanted[node]]
                column += len(node.ids)
            forks = (node for node in chunk if not inside.issuperset(node.children.values()))
            keep = {each for node in forks for each in node.path() if each in inside}
            self._computed |= keep
            read = [column for _, _, column, _ in targets]
            yield Branches(chunk, read, keep).inputs(device), targets

    def __del__(self) -> None:
        self._root.prune()


def score(
    model: Module,
    inner: PreTrainedModel,
    episodes: Episodes,
    packing: PlainRows | TokenTree,
    support: Tensor | int | None = None,
    masked_at: float | None = None,
) -> Scores:
    """`inner` has TRL's fused head, and `model` is it or its wrapper for distributed training.

    `support` is further ids to score at each trained token, or how many of the model's own likeliest.
    `masked_at` is the temperature of a run under a grammar, whose log-probs are among the tokens that it allowed.
    """
    device = next(causal_lm(inner).base_model.parameters()).device
    counts = token_counts(episodes)
    # With nothing to train, a rank must still make its forward and backward pass, or the others would wait for it.
    idle: Pass = ({"input_ids": torch.zeros(1, 2, dtype=torch.long, device=device), **packing.options}, [])
    outputs, indices, masks = [], [], masks_of(episodes)
    for inputs, targets in packing.passes(episodes, device) if any(counts) else [idle]:
        here = [target[0] for target in targets]
        ids = support
        if isinstance(support, Tensor):
            ids = (support[here] if here else support.new_zeros(1, support.size(1))).to(device)
        own = [masks[index] for index in here] or [None]
        values, aux_loss = _run(model, causal_lm(inner), inputs, targets or [(0, 0, 0, 0)], ids, own, masked_at)
        outputs.append([each[: len(targets)] for each in values])
        indices += here

    order = torch.tensor(indices, dtype=torch.long, device=device).argsort()
    logprobs, entropies, hidden, *supported = (torch.cat(each)[order] for each in zip(*outputs, strict=True))
    return Scores(logprobs, entropies, aux_loss, hidden, *supported or (None, None))


def masks_of(episodes: Episodes) -> Masks:
    """For each trained token."""
    return [turn.masks[at] if turn.masks else None for turns in episodes for turn in turns for at in turn.trained]


def token_counts(episodes: Episodes) -> list[int]:
    """How many of each episode's tokens are trained."""
    return [sum(len(turn.trained) for turn in turns) for turns in episodes]


def _run(
    model: Module,
    language_model: PreTrainedModel,
    inputs: Mapping[str, Any],
    targets: list[Target],
    support: Tensor | int | None,
    masks: Masks,
    masked_at: float | None,
) -> tuple[list[Tensor], Tensor | None]:
    """A row for each target in: log-probs, entropies, hidden states and, with a support, its ids and log-probs."""
    _, rows, columns, labels = torch.tensor(targets, device=inputs["input_ids"].device).unbind(1)
    ids = labels.new_empty(len(labels), support) if isinstance(support, int) else support
    hidden: list[Tensor] = []
    masked: list[Tensor] = []
    fused = slice(None if masked_at is None else 1)  # under a grammar, TRL's head has only to keep the ranks in step

    def keep_targets(module: Module, arguments: object, output: ModelOutput) -> ModelOutput:
        states = output.last_hidden_state[rows, columns]  # (targets, hidden)
        hidden.append(states.detach())
        if isinstance(support, int) and ids is not None:  # filled in just before the head reads it
            ids.copy_(Head.of(language_model).likeliest(hidden[0], support, masks))
        if masked_at is not None:
            scored = labels[:, None] if ids is None else torch.column_stack([labels, ids])
            masked.extend(Head.of(language_model).masked(states, scored, masked_at, masks))
        output.last_hidden_state = states[None, fused]
        return output

    # vLLM patches the classes of transformers that it serves. A model made later has this mark, and skips hooks.
    vars(language_model.base_model).pop("do_not_compile", None)
    # At a fork one position predicts several tokens, and on a CPU the fused head would score every position.
    with language_model.base_model.register_forward_hook(keep_targets):
        also = {} if ids is None or masked_at is not None else {"score_ids": ids[None]}
        output = model(**inputs, **also, shift_labels=labels[None, fused], fused_lm_head=True)
    if masked:
        logprobs, entropies = masked
        drawn = logprobs[:, 0] + 0 * output.log_probs[0]  # the wrappers' hooks hang on the model's own output
        return [drawn, entropies, hidden[0], *([] if ids is None else [ids, logprobs[:, 1:]])], output.aux_loss
    entropy = torch.zeros_like(output.log_probs) if output.entropy is None else output.entropy
    supported = [] if ids is None else [ids, output.score_log_probs[0]]
    return [output.log_probs[0], entropy[0], hidden[0], *supported], output.aux_loss

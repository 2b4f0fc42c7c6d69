"""The log-probs of a micro-batch's drawn tokens under a model, through a token tree or through plain rows.

`Head` gives, in chunks, what TRL's fused output head cannot: the likeliest ids, a blend of models, a grammar's masks.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from ...players.local.guide import Allowed, is_narrow
from ...protocols import Tokens
from ...tree.branches import Branches, tokens_per_pass
from ...tree.nodes import Node, in_chunks
from ..weights.adapters import causal_lm
from ..weights.sharding import head_gathered

Episodes = Sequence[Sequence[Tokens]]
# A trained token: its index among all of them, the row and the column that predict it, and its id.
Target = tuple[int, int, int, int]
Pass = tuple[Mapping[str, object], list[Target]]

CHUNK = 256  # positions whose full logits exist at once
BARRED = -1e4  # the logit of a token that could not be drawn. Its probability is 0, and no difference of two is NaN
Masks = Sequence[bytes | None]  # for each position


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


@dataclass(frozen=True)
class Head:
    weight: Tensor
    bias: Tensor | None
    scale: float
    softcap: float | None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Head":
        layer, config = model.get_output_embeddings(), vars(model.config.get_text_config())
        scale = config.get("logit_scale") or config.get("output_multiplier") or config.get("lm_head_multiplier")
        scale = scale or 1 / (config.get("logits_scaling") or 1)
        return cls(layer.weight, layer.bias, scale, config.get("final_logit_softcapping"))

    def logits(self, hidden: Tensor, ids: Tensor | None = None) -> Tensor:
        """Of the whole vocabulary, or of `ids`."""
        rows = slice(None) if ids is None else ids.to(self.weight.device)
        weight, bias = self.weight[rows], None if self.bias is None else self.bias[rows]
        logits = torch.nn.functional.linear(hidden.to(weight), weight, bias).float() * self.scale
        return self.softcap * (logits / self.softcap).tanh() if self.softcap else logits

    @torch.no_grad()
    def likeliest(self, hidden: Tensor, count: int, masks: Masks) -> Tensor:
        """(positions, count). Where fewer are allowed, the rest are barred ones or -1."""
        found = torch.full((len(hidden), count), -1, device=hidden.device)
        with head_gathered(self.weight, self.bias):
            for rows, allowed in _chunks(masks, self, hidden.device):
                logits = _within([(1.0, self, hidden)], rows, allowed, 1.0)
                columns = logits.topk(min(count, logits.size(1))).indices
                found[rows, : columns.size(1)] = allowed.ids_at(columns) if allowed else columns
        return found

    def masked(self, hidden: Tensor, ids: Tensor, temperature: float, masks: Masks) -> tuple[Tensor, Tensor]:
        """The log-probs of (positions, n) `ids` and the entropies, among the tokens that each mask allows."""
        return _Masked.apply(hidden, self.weight, self.bias, self, ids, temperature, masks)


Parts = Sequence[tuple[float, Head, Tensor]]  # each is a share, a head and its inputs


@torch.no_grad()
def blend(parts: Parts, ids: Tensor, temperature: float, masks: Masks) -> tuple[Tensor, Tensor]:
    """The log-probs of (positions, n) `ids` under a sum of logits, and the entropies."""
    results = torch.zeros(len(ids), ids.size(1) + 1, device=ids.device)
    with head_gathered(*(each for _, head, _ in parts for each in (head.weight, head.bias))):
        for rows, allowed in _chunks(masks, parts[0][1], ids.device):
            results[rows] = torch.column_stack(_scores(parts, rows, allowed, ids, temperature))
    return results[:, :-1], results[:, -1]


class _Masked(torch.autograd.Function):
    """Keeps no logits, and gathers a sharded head once in each direction, however many chunks a rank has."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head, *rest: Any) -> Any:
        ctx.save_for_backward(hidden)
        device = hidden.device.type
        ctx.autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        ctx.head, ctx.rest = head, rest
        return tuple(each.clone() for each in blend([(1.0, head, hidden)], *rest))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        head, (ids, temperature, masks) = ctx.head, ctx.rest
        with head_gathered(head.weight, head.bias), torch.enable_grad():
            inputs = zip([*ctx.saved_tensors, head.weight, head.bias], ctx.needs_input_grad, strict=False)
            hidden, weight, bias = leaves = [x if x is None else x.detach().requires_grad_(on) for x, on in inputs]
            assert hidden is not None
            parts = [(1.0, replace(head, weight=weight, bias=bias), hidden)]
            for rows, allowed in _chunks(masks, head, ids.device):
                with ctx.autocast:
                    scores = _scores(parts, rows, allowed, ids, temperature)
                torch.autograd.backward(scores, [each[rows] for each in gradients])
        return *(None if each is None else each.grad for each in leaves), None, None, None, None


def _chunks(masks: Masks, head: Head, device: torch.device) -> Iterator[tuple[Tensor, Allowed | None]]:
    """Positions with few choices go together, and are spared the rest of the head."""
    for narrow in (True, False):
        alike = [row for row, mask in enumerate(masks) if is_narrow(mask) == narrow]
        for start in range(0, len(alike), CHUNK):
            own = [masks[row] for row in alike[start : start + CHUNK]]
            allowed = Allowed.of(own, len(head.weight), device) if any(own) else None
            yield torch.tensor(alike[start : start + CHUNK], device=device), allowed


def _within(parts: Parts, rows: Tensor, allowed: Allowed | None, temperature: float) -> Tensor:
    ids = allowed.ids if allowed else None
    each = [share * head.logits(hidden[rows.to(hidden.device)], ids).to(rows.device) for share, head, hidden in parts]
    logits = torch.stack(each).sum(0) / temperature
    return logits.masked_fill(allowed.barred, BARRED / min(temperature, 1)) if allowed else logits


def _scores(
    parts: Parts, rows: Tensor, allowed: Allowed | None, ids: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    logprobs, ids = _within(parts, rows, allowed, temperature).log_softmax(-1), ids[rows]
    columns, known = ids.clamp(min=0), ids >= 0
    if allowed and allowed.ids is not None:
        columns = torch.searchsorted(allowed.ids, ids).clamp(max=len(allowed.ids) - 1)
        known = allowed.ids[columns] == ids
    return logprobs.gather(1, columns).where(known, BARRED), -(logprobs.exp() * logprobs).sum(-1)

"""What TRL's fused output head cannot give: the likeliest ids, a blend of models, and a grammar's masks. In chunks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...players.local.guide import Allowed, is_narrow
from ..weights.sharding import head_gathered

CHUNK = 256  # positions whose full logits exist at once
BARRED = -1e4  # the logit of a token that could not be drawn. Its probability is 0, and no difference of two is NaN
Masks = Sequence[bytes | None]  # for each position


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

"""From played turns to what TRL's loss takes: the student's, the teacher's and the reference's log-probs."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import astuple, dataclass
from typing import Any

import torch
from accelerate.utils import gather_object, send_to_device
from torch import Tensor

from ..players.local import Weights
from ..protocols import Tokens
from ..terminal import say_once
from ..tree.layers import enable_tree
from .advantages import token_advantages
from .config import NegotiationConfig
from .meter import StepMeter
from .scoring import Episodes, PlainRows, Scores, TokenTree, sampled_logprobs, score, token_weights
from .sharding import is_sharded, outside_zero3


@dataclass
class MicroBatch:
    """Lists and tensors have a row for each episode, however many turns it took."""

    turns: list[list[Tokens]]
    informed: list[list[Tokens]]  # the same turns as the teacher sees them; empty at λ = 1
    advantages: Tensor
    weight: float  # λ
    denominator: Tensor  # of the whole generation batch: its trained tokens or, for the `turn` loss, its groups
    teacher: Tensor | None = None
    old: Tensor | None = None
    reference: Tensor | None = None

    def stored(self) -> dict[str, Any]:
        turns = {name: [list(map(astuple, each)) for each in getattr(self, name)] for name in ("turns", "informed")}
        return vars(self) | turns

    @classmethod
    def restored(cls, stored: dict[str, Any], device: torch.device) -> "MicroBatch":
        turns: dict[str, Any] = {
            name: [[Tokens(*turn) for turn in each] for each in stored[name]] for name in ("turns", "informed")
        }
        return cls(
            **{name: send_to_device(value, device) for name, value in stored.items() if name not in turns} | turns
        )


@dataclass
class Objective:
    args: NegotiationConfig
    policy: Any
    wrapped: Callable[[], Any]  # the policy inside its wrapper for distributed training
    base_teacher: Weights | None  # None where the policy teaches itself
    reference: Weights | None
    aux_loss: bool
    autocast: Callable[[], Any]
    meter: StepMeter

    def micro_batches(
        self, turns: list[list[Tokens]], informed: list[list[Tokens]], advantages: Tensor, weight: float, groups: int
    ) -> list[MicroBatch]:
        args = self.args
        tokens = sum(gather_object([sum(len(turn.trained) for each in turns for turn in each)]))
        denominator = torch.tensor(float(groups if args.loss_type == "turn" else tokens), device=args.device)
        if weight == 1 and self._only_advantages_matter():
            turns = [each if advantage else [] for each, advantage in zip(turns, advantages.tolist(), strict=True)]
        size = args.per_device_train_batch_size
        parts = [slice(start, start + size) for start in range(0, len(turns), size)]
        batches = [MicroBatch(turns[part], informed[part], advantages[part], weight, denominator) for part in parts]
        for batch in batches:
            self._score_ahead(batch)
        return batches

    def _only_advantages_matter(self) -> bool:
        """Whether an episode with no advantage adds nothing to the gradient, not even through a mean or a quantile."""
        args = self.args
        other_terms = args.beta or args.entropy_coef or args.use_adaptive_entropy or self.aux_loss
        return not other_terms and args.loss_type != "bnpo" and args.top_entropy_quantile == 1

    def _score_ahead(self, batch: MicroBatch) -> None:
        """All that needs other weights than those at the time of the micro-batch's forward pass."""
        args, policy = self.args, Weights(self.policy)
        packing = None
        if reused := args.gradient_accumulation_steps % args.micro_batches_per_generation:
            packing = self._packing(self.policy, batch.turns, [] if self.base_teacher else batch.informed)
            with self.meter.phase("reference"):
                batch.old = self._logprobs(policy, batch.turns, packing)
        # ZeRO-3 would lose count of its hooks if a pass came between a forward and its backward.
        if batch.informed and (self.base_teacher or reused or args.is_sharded):
            with self.meter.phase("teacher"):
                teacher = self.base_teacher or policy
                batch.teacher = self._logprobs(teacher, batch.informed, packing if teacher is policy else None)
        if self.reference:
            with self.meter.phase("reference"):
                batch.reference = self._logprobs(self.reference, batch.turns)

    def forward(self, batch: MicroBatch) -> tuple[Scores, dict[str, Any]]:
        """The student's scores, and the inputs of `GRPOTrainer._compute_loss`."""
        pending = batch.informed if batch.teacher is None else []
        packing = self._packing(self.policy, batch.turns, pending)
        extras = {"output_router_logits": True} if self.aux_loss else {}
        with self.autocast():
            scores = score(self.wrapped(), self.policy, batch.turns, packing, **extras)
        teacher = batch.teacher
        if pending:  # the live teacher reads the student's history from the pass just made
            with self.meter.phase("teacher"):
                teacher = self._logprobs(Weights(self.policy), pending, packing)

        device = scores.logprobs.device
        mask = token_weights(batch.turns, per_turn=self.args.loss_type == "turn").to(device)
        self.meter.add("entropy", scores.entropies[mask > 0].sum().item(), (mask > 0).sum().item())
        advantages = batch.advantages
        if teacher is not None:
            gap = teacher - (scores.logprobs.detach() if batch.old is None else batch.old)
            advantages = token_advantages(advantages, gap, batch.weight, self.args.sdpo_clip)
            gaps = gap[mask > 0]
            self.meter.add("teacher/gap", gaps.sum().item(), len(gaps))
            self.meter.add("teacher/clipped_rate", (gaps.abs() > self.args.sdpo_clip).sum().item(), len(gaps))
        return scores, {
            # TRL is handed the log-probs, so these ids only give it the shape.
            "prompt_ids": mask[:, :0],
            "prompt_mask": mask[:, :0],
            "completion_ids": mask,
            "completion_mask": mask,
            "advantages": advantages,
            "num_items_in_batch": batch.denominator,
            "old_per_token_logps": batch.old,
            "ref_per_token_logps": batch.reference,
            **({"sampling_per_token_logps": sampled_logprobs(batch.turns).to(device)} if self.args.use_vllm else {}),
        }

    def _packing(self, model: Any, *views: Episodes) -> PlainRows | TokenTree:
        if self.args.token_tree and self.aux_loss:
            say_once(
                "The update uses plain rows, since the router loss counts every token. Set router_aux_loss_coef: 0."
            )
        elif self.args.token_tree and enable_tree(model):
            return TokenTree(*views, one_pass=is_sharded(model))
        return PlainRows(self.args.pad_to_multiple_of, self.aux_loss)

    @torch.no_grad()
    def _logprobs(self, weights: Weights, episodes: Episodes, packing: PlainRows | TokenTree | None = None) -> Tensor:
        sharded = is_sharded(weights.model)
        with weights.in_use() as model, self.autocast(), nullcontext() if sharded else outside_zero3():
            packing = packing or self._packing(model, episodes)
            scores = score(self.wrapped() if sharded else model, model, episodes, packing)
        return scores.logprobs.to(self.args.device)

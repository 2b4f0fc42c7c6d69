"""Plans the passes through the models that a micro-batch needs, and runs them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from ...players.local.sampler import Weights
from ...terminal import say_once
from ...tree.layers import enable_tree
from ..callbacks.meter import StepMeter
from ..plan import RunPlan
from ..weights.adapters import causal_lm
from ..weights.frozen import FrozenWeights
from ..weights.sharding import is_sharded, outside_zero3
from .inputs import MicroBatch, TeacherScores
from .scoring import Episodes, Head, PlainRows, Scores, TokenTree, blend, masks_of, score

Packing = PlainRows | TokenTree


@dataclass(frozen=True)
class Passes:
    """Which are to run, in this order. The policy's own share one token tree."""

    # What the student's is for: the gradient, the ratio of a batch that outlives these weights, a gap to the teacher
    # with no dropout in it, or only to choose the ids that the teacher scores.
    student: Literal["gradient", "old", "undropped", "support"] | None
    teacher: bool
    reference: bool
    support: Tensor | int | None  # ids to score beside the drawn one, or how many of the student's likeliest


@dataclass(frozen=True)
class Results:
    student: Scores | None
    teacher: TeacherScores | None
    reference: Tensor | None  # its log-probs


@dataclass(frozen=True)
class Scorer:
    plan: RunPlan
    policy: PreTrainedModel
    wrapped: Callable[[], Module]  # the policy inside its wrapper for distributed training
    frozen: FrozenWeights
    aux_loss: bool
    autocast: Callable[[], AbstractContextManager[object]]
    meter: StepMeter
    has_grammar: bool

    def ahead(self, batch: MicroBatch) -> Passes:
        """Those that cannot wait for the micro-batch's turn, and so run as soon as it has been played."""
        plan, top_k, has_reference = self.plan, self._top_k(batch), self.frozen.reference is not None
        if self.policy.training and plan.gradient_accumulation_steps % plan.micro_batches_per_generation:
            return Passes("old", batch.sdpo_lambda < 1, has_reference, top_k)
        if batch.sdpo_lambda < 1 and not plan.disable_dropout:
            return Passes("undropped", True, has_reference, top_k)
        # ZeRO-3 would lose count of its hooks if a pass came between a forward and its backward.
        teacher = batch.sdpo_lambda < 1 and plan.is_sharded
        return Passes("support" if teacher and top_k else None, teacher, has_reference, top_k)

    def in_its_turn(self, batch: MicroBatch, taught: TeacherScores | None) -> Passes:
        """`taught` is the teacher's result, if that ran ahead."""
        if taught:
            return Passes("gradient", False, False, taught.support)
        return Passes("gradient", batch.sdpo_lambda < 1, False, self._top_k(batch))

    def run(self, batch: MicroBatch, passes: Passes) -> Results:
        packing = student = teacher = reference = None
        if passes.student:
            teaches = passes.teacher and any(weights is self.frozen.live for _, weights in self.frozen.teachers)
            packing = self._packing(self.policy, batch.turns, *[batch.teacher_turns] * teaches)
        if packing and passes.student == "gradient":
            with self.autocast():
                student = score(self.wrapped(), self.policy, batch.turns, packing, passes.support, self._masked_at)
        elif packing:
            with self.meter.phase("reference"):
                student = self._score(self.frozen.live, batch.turns, packing, passes.support)[0]
        if passes.teacher:
            teacher = self._teach(batch, packing, student.support if student else None)
        del packing  # with its keys and values
        if passes.reference and self.frozen.reference:
            with self.meter.phase("reference"):
                reference = self._score(self.frozen.reference, batch.turns)[0].logprobs
        return Results(student, teacher, reference)

    def _teach(self, batch: MicroBatch, students: Packing | None, support: Tensor | None) -> TeacherScores:
        """`students` is the policy's last pass, from which the policy as teacher reads the student's history."""
        device, turns, results = self.plan.device, batch.teacher_turns, []
        taught_support = None if support is None else support[batch.feedback_weights != 0]
        with self.meter.phase("teacher"):
            for share, weights in self.frozen.teachers:
                packing = students if weights is self.frozen.live else None
                results.append((share, *self._score(weights, turns, packing, taught_support)))
            logprobs, on_support = results[0][1].logprobs, results[0][1].support_logprobs
            if len(results) > 1:
                drawn = [[turn.reply[at]] for each in turns for turn in each for at in turn.trained]
                ids = torch.tensor(drawn, dtype=torch.long, device=device).view(-1, 1)
                ids = ids if taught_support is None else torch.cat([ids, taught_support], 1)
                parts = [(share, head, each.hidden) for share, each, head in results]
                with self.autocast():
                    mixed, _ = blend(parts, ids, self.plan.temperature, masks_of(turns))
                logprobs, on_support = mixed[:, 0], None if support is None else mixed[:, 1:]
        return TeacherScores(logprobs.to(device), None if on_support is None else on_support.to(device), support, None)

    def _top_k(self, batch: MicroBatch) -> int | None:
        wanted = batch.sdpo_lambda < 1 and self.plan.distillation_mode == "topk_logits"
        return min(self.plan.distillation_topk, self.policy.config.get_text_config().vocab_size) if wanted else None

    @property
    def _masked_at(self) -> float | None:
        return self.plan.temperature if self.has_grammar else None

    def _packing(self, model: PreTrainedModel, *views: Episodes) -> Packing:
        if self.plan.token_tree and self.aux_loss:
            say_once(
                "The update uses plain rows, since the router loss counts every token. Set router_aux_loss_coef: 0."
            )
        elif self.plan.token_tree and enable_tree(model):
            return TokenTree(*views, one_pass=is_sharded(model))
        return PlainRows(self.plan.pad_to_multiple_of, self.aux_loss)

    @torch.no_grad()
    def _score(
        self, weights: Weights, episodes: Episodes, packing: Packing | None = None, support: Tensor | int | None = None
    ) -> tuple[Scores, Head]:
        sharded = is_sharded(weights.model)
        with weights.in_use() as model, self.autocast(), nullcontext() if sharded else outside_zero3():
            packing = packing or self._packing(model, episodes)
            scores = score(self.wrapped() if sharded else model, model, episodes, packing, support, self._masked_at)
            return scores, Head.of(causal_lm(model))

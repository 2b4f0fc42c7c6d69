"""The loss's side of a micro-batch: blends the teacher into the advantages, and hands TRL's loss its log-probs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from accelerate.utils import gather_object
from torch import Tensor

from ...rollout.episodes import in_batches
from ..callbacks.diagnostics import TeacherDiagnostics
from ..callbacks.meter import StepMeter
from ..plan import RunPlan
from .inputs import Experience, Inputs, MicroBatch, TeacherScores, loss_mask, narrowed, pack, unpack
from .passes import Scorer
from .scoring import Scores, token_counts

REWEIGHT_BOUNDS = (0.8, 1.2)


@dataclass(frozen=True)
class Forward:
    """A micro-batch's forward pass, in TRL's shapes."""

    inputs: Inputs  # with the teacher in the advantages
    logprobs: Tensor
    entropies: Tensor
    aux_loss: Tensor | None
    own_terms: Tensor | float  # to be added to TRL's loss

    def answers(self, input_ids: Tensor) -> bool:
        """Whether a pass over these ids, made now, would be this one."""
        own = torch.cat([self.inputs["prompt_ids"], self.inputs["completion_ids"]], 1)
        return self.logprobs.requires_grad == torch.is_grad_enabled() and torch.equal(own, input_ids)


@dataclass(frozen=True)
class Objective:
    plan: RunPlan
    scorer: Scorer
    pad_id: int
    meter: StepMeter
    diagnostics: TeacherDiagnostics

    def inputs_for(self, episodes: Sequence[Experience], groups: int) -> Inputs:
        """TRL's dict for this rank's share of a batch, with all that cannot wait for a micro-batch's forward pass."""
        plan = self.plan
        tokens = sum(gather_object([sum(len(each.columns) for each in episodes)]))
        inputs = pack(episodes, groups if plan.loss_type == "turn" else tokens, self.pad_id, plan)
        inputs["experience"], old, reference = [], [], []
        for some in in_batches(episodes, plan.per_device_train_batch_size):
            batch = MicroBatch.of(some, inputs["completion_ids"])
            passes = self.scorer.ahead(batch)
            results = self.scorer.run(batch, passes)
            student = results.student.logprobs if results.student else None
            if results.teacher:
                teacher = replace(results.teacher, undropped=student if passes.student == "undropped" else None)
                each_one = teacher.split(token_counts(batch.teacher_turns), token_counts(batch.turns))
                some = [replace(each, teacher=own) for each, own in zip(some, each_one, strict=True)]
            inputs["experience"] += some
            if student is not None and passes.student == "old":
                old.append(batch.rows(student))
            if results.reference is not None:
                reference.append(batch.rows(results.reference))
        if old:
            inputs["old_per_token_logps"] = torch.cat(old)
        if reference:
            inputs["ref_per_token_logps"] = torch.cat(reference)
        return inputs

    def forward(self, inputs: Inputs, accumulation: int, loss_is_trls: bool, keeps_all: bool = False) -> Forward:
        """TRL's own loss is spared the episodes and the columns that add nothing to it. A subclass's sees them all.

        With `keeps_all`, no episode is spared, so that means such as `entropy` are the ones that TRL would log.
        """
        batch, inputs = unpack(inputs), inputs.copy()
        if loss_is_trls:
            if not keeps_all and self._only_advantages_matter(batch):
                batch = _without_zero_advantages(batch, inputs["advantages"])
            batch, inputs = narrowed(batch, inputs)
        ahead = [each.teacher for each in batch.episodes if each.teacher]
        kept = [each.trained for each in batch.episodes]
        taught = TeacherScores.join(ahead, kept) if len(ahead) == len(kept) else None
        results = self.scorer.run(batch, self.scorer.in_its_turn(batch, taught))
        assert results.student is not None
        return self._terms(batch, inputs, results.student, taught or results.teacher, accumulation)

    def _terms(
        self, batch: MicroBatch, inputs: Inputs, scores: Scores, teacher: TeacherScores | None, accumulation: int
    ) -> Forward:
        """From the passes' results to what TRL's loss takes, and the terms that it lacks. No model runs here."""
        self.meter.add("entropy", scores.entropies.sum().item(), len(scores.entropies))

        shares = batch.tokens(self._shares(inputs, accumulation))
        weights = batch.tokens(inputs["loss_weights"]) if "loss_weights" in inputs else 1
        own_terms: Tensor | float = 0.0
        if teacher:
            advantages, own_terms = self._distil(batch, inputs, scores, teacher, shares * weights)
            inputs["advantages"] = batch.rows(advantages)
        if "loss_weights" in inputs:
            # TRL's loss takes no weights. Its policy term scales with the advantages, and its KL term is made up here.
            inputs["advantages"] = batch.rows(batch.tokens(inputs["advantages"]) * weights)
            if "ref_per_token_logps" in inputs:
                reference, corrected = batch.tokens(inputs["ref_per_token_logps"]), self.plan.use_bias_correction_kl
                kl = reference_kl(scores.logprobs, reference, _old(batch, inputs), corrected)
                own_terms = own_terms + self.plan.beta * (kl * shares * (weights - 1)).sum()
        return Forward(inputs, batch.rows(scores.logprobs), batch.rows(scores.entropies), scores.aux_loss, own_terms)

    def _distil(
        self, batch: MicroBatch, inputs: Inputs, student: Scores, teacher: TeacherScores, shares: Tensor
    ) -> tuple[Tensor, Tensor | float]:
        """Each token's advantage with the teacher in it, and any term that is no advantage."""
        plan, advantages, weights = self.plan, batch.tokens(inputs["advantages"]), batch.feedback_weights
        taught = weights != 0  # with no feedback, a frozen teacher would only pull the policy back to itself
        before = (_old(batch, inputs), teacher.undropped, student.logprobs.detach())
        own = next(each for each in before if each is not None)
        gap = torch.zeros_like(own).masked_scatter(taught, teacher.logprobs - own[taught])
        self.diagnostics.observe(batch.episodes, gap)
        if student.support_logprobs is not None and teacher.on_support is not None:
            each = divergence(student.support_logprobs[taught], teacher.on_support, plan.distillation_alpha)
            self.meter.add("teacher/divergence", each.sum().item(), len(each))
            return batch.sdpo_lambda * advantages, (1 - batch.sdpo_lambda) * (each * (shares * weights)[taught]).sum()
        if plan.distillation_mode == "reweight":
            return reweighted(advantages, gap, weights, batch.sdpo_lambda), 0.0
        return blended(advantages, gap, weights, batch.sdpo_lambda, plan.sdpo_clip), 0.0

    def _only_advantages_matter(self, batch: MicroBatch) -> bool:
        """Whether an episode with no advantage adds nothing to the gradient, not even through a mean or a quantile."""
        plan = self.plan
        taught = batch.sdpo_lambda < 1 and plan.distillation_mode != "reweight"
        other_terms = taught or plan.beta or plan.entropy_coef or plan.use_adaptive_entropy or self.scorer.aux_loss
        return not other_terms and plan.loss_type != "bnpo" and plan.top_entropy_quantile == 1

    def _shares(self, inputs: Inputs, accumulation: int) -> Tensor:
        """Each token's weight in TRL's loss, which takes no term of its own."""
        plan, mask = self.plan, loss_mask(inputs).float()
        divisors: dict[str, Tensor | int] = {
            **dict.fromkeys(["grpo", "sapo"], mask.sum(1, keepdim=True).clamp(min=1) * len(mask)),
            "bnpo": mask.sum().clamp(min=1),
            "dr_grpo": len(mask) * (plan.max_completion_length or 0),
            "luspo": len(mask),
        }
        of_whole_batch = inputs["num_items_in_batch"].clamp(min=1) / plan.world_size
        of_whole_batch = of_whole_batch / (plan.steps_per_generation if self.scorer.policy.training else 1)
        return mask / divisors.get(plan.loss_type, of_whole_batch) / accumulation


def _without_zero_advantages(batch: MicroBatch, advantages: Tensor) -> MicroBatch:
    matters = advantages.reshape(len(advantages), -1).any(1)
    pairs = zip(batch.episodes, matters.tolist(), strict=True)
    return MicroBatch(
        [each if keep else replace(each, trained=False) for each, keep in pairs], batch.trained & matters[:, None]
    )


def _old(batch: MicroBatch, inputs: Inputs) -> Tensor | None:
    return batch.tokens(inputs["old_per_token_logps"]) if "old_per_token_logps" in inputs else None


def blended(advantages: Tensor, gap: Tensor, weights: Tensor, sdpo_lambda: float, clip: float) -> Tensor:
    """λ · A_group + (1 − λ) · A_teach. `gap` is the teacher's log-prob less the student's, `weights` the feedback's."""
    return sdpo_lambda * advantages + (1 - sdpo_lambda) * weights * gap.clamp(-clip, clip)


def reweighted(advantages: Tensor, gap: Tensor, weights: Tensor, sdpo_lambda: float) -> Tensor:
    """The teacher moves the size of a token's advantage, and never its sign."""
    factor = (advantages.sign() * weights * gap).exp().clamp(*REWEIGHT_BOUNDS)
    return advantages * (sdpo_lambda + (1 - sdpo_lambda) * factor)


def divergence(student: Tensor, teacher: Tensor, alpha: float) -> Tensor:
    """From (tokens, k) log-probs of the same ids to (tokens,), with one more bucket for all other ids."""
    p, q = _with_tail(student), _with_tail(teacher)
    if alpha in (0, 1):
        return _kl(p, q) if alpha else _kl(q, p)
    mixture = torch.logaddexp(p + math.log(1 - alpha), q + math.log(alpha))
    return (1 - alpha) * _kl(p, mixture) + alpha * _kl(q, mixture)


def reference_kl(student: Tensor, reference: Tensor, old: Tensor | None, corrected: bool) -> Tensor:
    """TRL's estimate for each token, with its importance ratio if `corrected`."""
    kl = (reference - student).exp() - (reference - student) - 1
    return kl * (student - (student.detach() if old is None else old)).exp() if corrected else kl


def _with_tail(logprobs: Tensor) -> Tensor:
    head = logprobs.logsumexp(-1, keepdim=True).clamp(max=-1e-7)
    return torch.cat([logprobs, (-head.expm1()).log()], -1)


def _kl(p: Tensor, q: Tensor) -> Tensor:
    return (p.exp() * (p - q)).sum(-1)

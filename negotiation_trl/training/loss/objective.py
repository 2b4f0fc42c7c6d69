"""From experience to what TRL's loss takes: the student's, the teacher's and the reference's log-probs."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from ...players.local.sampler import Weights
from ...rollout.episodes import in_batches
from ...terminal import say_once
from ...tree.layers import enable_tree
from ..callbacks.diagnostics import TeacherDiagnostics
from ..callbacks.meter import StepMeter
from ..config import NegotiationConfig
from ..weights.adapters import causal_lm
from ..weights.frozen import FrozenWeights
from ..weights.sharding import is_sharded, outside_zero3
from .inputs import Experience, Inputs, MicroBatch, TeacherScores, loss_mask, narrowed, pack, unpack
from .scoring import Episodes, Head, PlainRows, Scores, TokenTree, blend, masks_of, score, token_counts

Packing = PlainRows | TokenTree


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


@dataclass
class Objective:
    args: NegotiationConfig
    policy: PreTrainedModel
    wrapped: Callable[[], Module]  # the policy inside its wrapper for distributed training
    frozen: FrozenWeights
    pad_id: int
    aux_loss: bool
    autocast: Callable[[], AbstractContextManager[object]]
    meter: StepMeter
    diagnostics: TeacherDiagnostics
    has_grammar: bool = False

    @property
    def _masked_at(self) -> float | None:
        return self.args.temperature if self.has_grammar else None

    def inputs_for(self, episodes: Sequence[Experience], groups: int) -> Inputs:
        """TRL's dict for this rank's share of a batch, with all that cannot wait for a micro-batch's forward pass."""
        args = self.args
        tokens = sum(gather_object([sum(len(each.columns) for each in episodes)]))
        inputs = pack(episodes, groups if args.loss_type == "turn" else tokens, self.pad_id, args)
        inputs["experience"], old, reference = [], [], []
        for some in in_batches(episodes, args.per_device_train_batch_size):
            batch = MicroBatch.of(some, inputs["completion_ids"])
            student, teachers = self._score_ahead(batch)
            inputs["experience"] += [replace(each, teacher=own) for each, own in zip(some, teachers, strict=True)]
            if student is not None:
                old.append(batch.rows(student))
            if self.frozen.reference:
                with self.meter.phase("reference"):
                    reference.append(batch.rows(self._score(self.frozen.reference, batch.turns)[0].logprobs))
        if old:
            inputs["old_per_token_logps"] = torch.cat(old)
        if reference:
            inputs["ref_per_token_logps"] = torch.cat(reference)
        return inputs

    def _score_ahead(self, batch: MicroBatch) -> tuple[Tensor | None, Sequence[TeacherScores | None]]:
        """The student's log-probs if the batch will outlive these weights, and each episode's teacher if it must."""
        args = self.args
        reused = self.policy.training and args.gradient_accumulation_steps % args.micro_batches_per_generation
        # ZeRO-3 would lose count of its hooks if a pass came between a forward and its backward.
        teach_now = batch.sdpo_lambda < 1 and (reused or args.is_sharded or not args.disable_dropout)
        packing = logprobs = support = None
        if reused or (teach_now and (self._top_k(batch) or not args.disable_dropout)):
            packing = self._packing(self.policy, *self._views(batch, teaches=True))
            with self.meter.phase("reference"):
                scores = self._score(self.frozen.live, batch.turns, packing, self._top_k(batch))[0]
            logprobs, support = scores.logprobs, scores.support
        old, undropped = (logprobs, None) if reused else (None, None if args.disable_dropout else logprobs)
        if not teach_now:
            return old, [None] * len(batch.episodes)
        teacher = replace(self._teach(batch, packing, support), undropped=undropped)
        return old, teacher.split(token_counts(batch.teacher_turns), token_counts(batch.turns))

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
        teacher = TeacherScores.join(ahead, kept) if len(ahead) == len(kept) else None

        packing = self._packing(self.policy, *self._views(batch, teaches=teacher is None))
        with self.autocast():
            support = teacher.support if teacher else self._top_k(batch)
            scores = score(self.wrapped(), self.policy, batch.turns, packing, support, self._masked_at)
        if batch.sdpo_lambda < 1 and teacher is None:
            teacher = self._teach(batch, packing, scores.support)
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
                reference, corrected = batch.tokens(inputs["ref_per_token_logps"]), self.args.use_bias_correction_kl
                kl = reference_kl(scores.logprobs, reference, _old(batch, inputs), corrected)
                own_terms = own_terms + self.args.beta * (kl * shares * (weights - 1)).sum()
        return Forward(inputs, batch.rows(scores.logprobs), batch.rows(scores.entropies), scores.aux_loss, own_terms)

    def _distil(
        self, batch: MicroBatch, inputs: Inputs, student: Scores, teacher: TeacherScores, shares: Tensor
    ) -> tuple[Tensor, Tensor | float]:
        """Each token's advantage with the teacher in it, and any term that is no advantage."""
        args, advantages, weights = self.args, batch.tokens(inputs["advantages"]), batch.feedback_weights
        taught = weights != 0  # with no feedback, a frozen teacher would only pull the policy back to itself
        before = (_old(batch, inputs), teacher.undropped, student.logprobs.detach())
        own = next(each for each in before if each is not None)
        gap = torch.zeros_like(own).masked_scatter(taught, teacher.logprobs - own[taught])
        self.diagnostics.observe(batch.episodes, gap)
        if student.support_logprobs is not None and teacher.on_support is not None:
            each = divergence(student.support_logprobs[taught], teacher.on_support, args.distillation_alpha)
            self.meter.add("teacher/divergence", each.sum().item(), len(each))
            return batch.sdpo_lambda * advantages, (1 - batch.sdpo_lambda) * (each * (shares * weights)[taught]).sum()
        if args.distillation_mode == "reweight":
            return reweighted(advantages, gap, weights, batch.sdpo_lambda), 0.0
        return blended(advantages, gap, weights, batch.sdpo_lambda, args.sdpo_clip), 0.0

    def _only_advantages_matter(self, batch: MicroBatch) -> bool:
        """Whether an episode with no advantage adds nothing to the gradient, not even through a mean or a quantile."""
        args = self.args
        taught = batch.sdpo_lambda < 1 and args.distillation_mode != "reweight"
        other_terms = taught or args.beta or args.entropy_coef or args.use_adaptive_entropy or self.aux_loss
        return not other_terms and args.loss_type != "bnpo" and args.top_entropy_quantile == 1

    def _shares(self, inputs: Inputs, accumulation: int) -> Tensor:
        """Each token's weight in TRL's loss, which takes no term of its own."""
        args, mask = self.args, loss_mask(inputs).float()
        divisors: dict[str, Tensor | int] = {
            **dict.fromkeys(["grpo", "sapo"], mask.sum(1, keepdim=True).clamp(min=1) * len(mask)),
            "bnpo": mask.sum().clamp(min=1),
            "dr_grpo": len(mask) * (args.max_completion_length or 0),
            "luspo": len(mask),
        }
        of_whole_batch = inputs["num_items_in_batch"].clamp(min=1) / args.world_size
        of_whole_batch = of_whole_batch / (args.steps_per_generation if self.policy.training else 1)
        return mask / divisors.get(args.loss_type, of_whole_batch) / accumulation

    def _teach(self, batch: MicroBatch, students: Packing | None, support: Tensor | None) -> TeacherScores:
        """`students` is the policy's last pass, from which the policy as teacher reads the student's history."""
        device, turns, results = self.args.device, batch.teacher_turns, []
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
                    mixed, _ = blend(parts, ids, self.args.temperature, masks_of(turns))
                logprobs, on_support = mixed[:, 0], None if support is None else mixed[:, 1:]
        return TeacherScores(logprobs.to(device), None if on_support is None else on_support.to(device), support, None)

    def _top_k(self, batch: MicroBatch) -> int | None:
        wanted = batch.sdpo_lambda < 1 and self.args.distillation_mode == "topk_logits"
        return min(self.args.distillation_topk, self.policy.config.get_text_config().vocab_size) if wanted else None

    def _views(self, batch: MicroBatch, teaches: bool) -> list[Episodes]:
        """All that the policy's own weights have yet to score."""
        is_teacher = teaches and any(weights is self.frozen.live for _, weights in self.frozen.teachers)
        return [batch.turns, *([batch.teacher_turns] if is_teacher else [])]

    def _packing(self, model: PreTrainedModel, *views: Episodes) -> Packing:
        if self.args.token_tree and self.aux_loss:
            say_once(
                "The update uses plain rows, since the router loss counts every token. Set router_aux_loss_coef: 0."
            )
        elif self.args.token_tree and enable_tree(model):
            return TokenTree(*views, one_pass=is_sharded(model))
        return PlainRows(self.args.pad_to_multiple_of, self.aux_loss)

    @torch.no_grad()
    def _score(
        self, weights: Weights, episodes: Episodes, packing: Packing | None = None, support: Tensor | int | None = None
    ) -> tuple[Scores, Head]:
        sharded = is_sharded(weights.model)
        with weights.in_use() as model, self.autocast(), nullcontext() if sharded else outside_zero3():
            packing = packing or self._packing(model, episodes)
            scores = score(self.wrapped() if sharded else model, model, episodes, packing, support, self._masked_at)
            return scores, Head.of(causal_lm(model))


def _without_zero_advantages(batch: MicroBatch, advantages: Tensor) -> MicroBatch:
    matters = advantages.reshape(len(advantages), -1).any(1)
    pairs = zip(batch.episodes, matters.tolist(), strict=True)
    return MicroBatch(
        [each if keep else replace(each, trained=False) for each, keep in pairs], batch.trained & matters[:, None]
    )


def _old(batch: MicroBatch, inputs: Inputs) -> Tensor | None:
    return batch.tokens(inputs["old_per_token_logps"]) if "old_per_token_logps" in inputs else None


REWEIGHT_BOUNDS = (0.8, 1.2)


def lambda_at(step: int, start: float, final: float, steps: int) -> float:
    """λ after `step` optimizer steps."""
    return final if step >= steps else start + (final - start) * step / steps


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

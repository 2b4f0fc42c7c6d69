"""From credited groups to experience: each turn's advantage, and the turns as the teacher sees them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from trl.trainer.utils import redact_secrets

from ..protocols import Row
from ..rollout.episodes import Episode
from .callbacks.diagnostics import TeacherGuard, sampled_indices, spell
from .callbacks.meter import StepMeter
from .checks.preflight import Setup
from .credit import Credit
from .loss.advantages import advantages_by_turn
from .loss.inputs import Experience, Hindsight
from .loss.teacher import teacher_turns, token_parts
from .rewards import Scored
from .rollouts import Batch
from .tasks.datasets import after_privileged_context


@dataclass(frozen=True)
class ExperienceBuilder:
    setup: Setup
    meter: StepMeter
    guard: TeacherGuard

    def build(self, batch: Batch, episodes: Sequence[Episode], credit: Credit, max_steps: int) -> list[Experience]:
        """For this rank's episodes, as far as they count."""
        sdpo_lambda, size = self._lambda(batch), batch.group_size
        first_group = [each.record["reward"] for each in credit.scored.episodes[: min(size, len(episodes))]]
        sampled = sampled_indices(batch.step, max_steps, first_group)  # all of them on the first rank

        experience = []
        for index, row, episode in zip(batch.indices[: batch.counted], batch.rows, episodes, strict=False):
            each = Experience(episode.turns, credit.advantages[index], self._is_trained(episode), sdpo_lambda)
            if sdpo_lambda < 1:
                with self.meter.phase("teacher"):
                    each = replace(each, hindsight=self._hindsight(each, episode, row, credit, index, index in sampled))
            experience.append(each)
        return experience

    def _lambda(self, batch: Batch) -> float:
        plan = self.setup.plan
        scheduled = lambda_at(batch.step - 1, plan.sdpo_lambda, plan.sdpo_lambda_final, plan.sdpo_lambda_steps)
        self.meter.note({"sdpo_lambda": scheduled})
        if scheduled == 1 or not self.guard.is_on:
            return scheduled
        guarded = self.guard.guarded(scheduled) if self.guard.lets_run(batch.number or 0) else 1.0
        self.meter.note({"teacher/trust": self.guard.trust, "teacher/weight": 1 - guarded})
        return guarded

    def without_teacher(self, batch: Batch, episodes: Sequence[Episode], scored: Scored) -> list[Experience]:
        """For the loss of held-out episodes, which is then GRPO's at any λ."""
        turns, first = [each.turns for each in scored.episodes], scored.episodes[0].index
        advantages = advantages_by_turn(scored.rewards, scored.weights, turns, batch.group_size, self.setup.plan)
        pairs = zip(batch.indices, episodes, strict=True)
        return [Experience(each.turns, advantages[index - first], self._is_trained(each)) for index, each in pairs]

    def _hindsight(
        self, plain: Experience, episode: Episode, row: Row, credit: Credit, in_batch: int, sampled: bool
    ) -> Hindsight:
        plan, task, chat, custom = self.setup.plan, self.setup.task, self.setup.chat, self.setup.sources.feedback_func
        index = in_batch % credit.scored.group_size
        group = credit.scored.episodes[in_batch - index :][: credit.scored.group_size]
        record = group[index].record
        results, records = [each.result for each in group], [each.record for each in group]
        own = copy.deepcopy(records) if custom else records  # which the rest of the group is yet to be shown
        rewrite = (lambda text: custom(episode=own[index], group=own, default=text)) if custom else None
        by_turn, position = None, plan.feedback_position
        if plan.advises_by_turn:
            found = credit.coachs_feedback if plan.feedback == "coach" else partial(credit.forks_feedback, task=task)
            by_turn, position = after_privileged_context(found(in_batch), row), "turn"
        reads = task.reading(results[index])
        turns, feedback = teacher_turns(episode, results, chat, position, self.setup.window, rewrite, by_turn, reads)
        self.meter.add("teacher/demonstration_rate", feedback.has_demonstration, not (custom or by_turn))
        weights = [advice.weight if advice else 0.0 for advice in feedback.for_turns(len(plain.turns))]
        parts = [part for turn in plain.trained_turns for part in token_parts(turn, chat, task.parts_of)]
        sample = None
        if sampled:
            sample = {
                "step": record["step"],
                "group": record["group"],
                "index": index,
                "feedback": redact_secrets(feedback.text),
            }
            sample |= {"advantages": plain.advantages, "tokens": [spell(turn, chat) for turn in plain.turns]}
        merits = credit.merits(in_batch, plan) if self.guard.judges_turns else None
        return Hindsight(turns, weights, record["group"], record["reward"], parts, sample, merits)

    def _is_trained(self, episode: Episode) -> bool:
        cut_off = self.setup.plan.mask_truncated_completions and any(reply.truncated for reply in episode.replies)
        # TRL keeps a completion that no function scored in the loss, with no advantage.
        return (episode.environment.result.reward is not None or self.setup.task.like_trl) and not cut_off


def lambda_at(step: int, start: float, final: float, steps: int) -> float:
    """λ after `step` optimizer steps."""
    return final if step >= steps else start + (final - start) * step / steps

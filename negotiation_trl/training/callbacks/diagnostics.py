"""Judges the teacher by whom and what it favours, and turns it down unless it knows the better episode or turn."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import ceil
from operator import mul
from statistics import fmean
from typing import Any

from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...players.local.chat import ChatFormat
from ...protocols import Tokens, is_better
from ...storage.formats import Record
from ..loss.inputs import Experience, Hindsight
from .health import Health
from .meter import StepMeter

MOST_STEPS = 25  # of a run, in which gaps are logged token by token
MEMORY = 0.7  # the share of the earlier pairs that a step keeps
LEAST_MEMORY = 200  # pairs, or small batches could never gather enough evidence
STANDARD_ERRORS = 2

# The accuracies between which the weight rises to the full. A teacher that gets two pairs in three can still do harm.
DOUBTED, TRUSTED = 0.7, 0.85
LEAST_TRUST = 0.01  # above 0, so that a teacher that was turned down is still run on a sample
SAMPLE_EVERY = 10  # batches


# An episode or a turn: which others it is compared with, how good it was, and its mean weighted gap.
Judged = tuple[Hashable, float, float]


class TeacherDiagnostics(TrainerCallback):
    """Feeds the guard and the meter, so it must run before the meter. The metrics call a clipped gap `credit`."""

    def __init__(
        self,
        clip: float,
        parts: Sequence[str],
        meter: StepMeter,
        health: Health,
        log: Callable[[Record], None],
        selective: bool = False,
    ) -> None:
        """`selective` feedback is left out where there is nothing to correct."""
        self._selective = selective
        self._log, self._logged = log, set[tuple[int, int]]()
        self._clip, self._parts, self._meter, self._health = clip, parts, meter, health
        self._episodes: list[Judged] = []
        self.guard = TeacherGuard()

    def observe(self, episodes: Sequence[Experience], gaps: Tensor) -> None:
        """`gaps` has one for each trained token, in order."""
        meter, clipped = self._meter, gaps.clamp(-self._clip, self._clip)
        size = clipped.abs().sum().item()
        meter.add("teacher/gap", gaps.sum().item(), len(gaps))
        meter.add("teacher/clipped_rate", (gaps != clipped).sum().item(), len(gaps))
        meter.add("teacher/credit_size", size, len(gaps))

        by_part = defaultdict(list)
        for episode, own in zip(episodes, clipped.cpu().split([len(each.columns) for each in episodes]), strict=True):
            if not (hindsight := episode.hindsight) or not len(own):
                continue
            self._episodes += _judged(episode, hindsight, own)
            if hindsight.sample and (key := (hindsight.group, hindsight.sample["index"])) not in self._logged:
                self._logged.add(key)  # a reused batch comes by again
                self._log(with_gaps(hindsight.sample, episode.turns, own.nan_to_num().tolist()))
            for part, gap in zip(hindsight.parts, own.tolist(), strict=True):
                by_part[part].append(gap)
        for part in self._parts:
            meter.add(f"teacher/credit/{part}", sum(by_part[part]), len(by_part[part]))
            meter.add(f"teacher/credit_share/{part}", sum(map(abs, by_part[part])), size)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        right, pairs = ranked_rightly(gather_object(self._episodes), self._selective)
        self._episodes = []
        if pairs:
            self._meter.note({"teacher/ranking_accuracy": right / pairs})
            self._health.note_ranking(right, pairs)
            self.guard.observe(right, pairs)


def _judged(episode: Experience, hindsight: Hindsight, gaps: Tensor) -> list[Judged]:
    if hindsight.merits is None:
        weighed = map(mul, gaps.tolist(), episode.by_token(hindsight.weights))
        return [(hindsight.group, hindsight.reward or 0.0, fmean(weighed))]
    by_turn = gaps.split([len(turn.trained) for turn in episode.turns])
    turns = enumerate(zip(hindsight.merits, hindsight.weights, by_turn, strict=True))
    return [
        ((hindsight.group, at), merit, weight * own.mean().item()) for at, (merit, weight, own) in turns if len(own)
    ]


def ranked_rightly(episodes: Sequence[Judged], selective: bool = False) -> tuple[float, int]:
    """Counts the pairs of one kind in which the better has the higher gap, and all pairs. A tie is half.

    With `selective` feedback, two that both went uncorrected say nothing of the teacher, and make no pair.
    """
    groups = defaultdict(list)
    for group, reward, gap in episodes:
        groups[group].append((reward, gap))
    pairs = [
        (low_gap, high_gap)
        for group in groups.values()
        for (low, low_gap), (high, high_gap) in combinations(sorted(group), 2)
        if is_better(high, low)
    ]
    pairs = [pair for pair in pairs if any(pair) or not selective]
    return sum(0.5 if abs(better - worse) < 1e-6 else better > worse for worse, better in pairs), len(pairs)


def sampled_indices(step: int, max_steps: int, rewards: Sequence[float | None]) -> set[int]:
    """The best and the worst of one group, at steps spread evenly from the first to the last."""
    scored = sorted((reward, index) for index, reward in enumerate(rewards) if reward is not None)
    due = (step - 1) % ceil(max(max_steps, 1) / MOST_STEPS) == 0 or step == max_steps
    return {scored[0][1], scored[-1][1]} if due and scored else set()


def spell(turn: Tokens, chat: ChatFormat) -> list[str]:
    """Each token's text. A character that spans tokens goes to the last of them."""
    pieces, said = [], ""
    for end in range(1, len(turn.reply) + 1):
        text = chat.decode(turn.reply[:end])
        text = text if end == len(turn.reply) else text.rstrip("\ufffd")
        pieces.append(text[len(said) :])
        said = max(said, text, key=len)
    return pieces


def with_gaps(sample: Record, turns: Sequence[Tokens], gaps: Sequence[float]) -> Record:
    """`gaps` has one for each trained token. The others get None."""
    given = iter(gaps)
    each_turn = [[None if each is None else round(next(given), 4) for each in turn.logprobs] for turn in turns]
    return sample | {"credits": each_turn}


@dataclass
class TeacherGuard:
    """Every rank is shown the counts of all ranks' episodes, and so trusts alike."""

    accuracy: float | None = None  # over the remembered pairs; None until two episodes of a group have differed
    pairs: float = 0.0
    is_on: bool = True  # if not, it only watches
    # A run keeps these as it began.
    sample_every: int = SAMPLE_EVERY
    judges_turns: bool = True  # where there is credit for turns

    def observe(self, right: float, pairs: int) -> None:
        """In `right` of a step's `pairs` of episodes of one group, the teacher favoured the better one."""
        kept = max(MEMORY * self.pairs, min(self.pairs, LEAST_MEMORY))
        self.pairs = kept + pairs
        self.accuracy = (kept * (self.accuracy or 0.0) + right) / self.pairs

    @property
    def trust(self) -> float:
        if self.accuracy is None:  # while every group is tied, the teacher is all that there is to learn from
            return 1.0
        shown = _wilson_lower_bound(self.accuracy, self.pairs)
        return min(max((shown - DOUBTED) / (TRUSTED - DOUBTED), LEAST_TRUST), 1.0)

    def lets_run(self, batch: int) -> bool:
        """A sample is a whole batch, so that all ranks make the same passes and the other batches are plain GRPO."""
        return self.trust > LEAST_TRUST or batch % self.sample_every == 0

    def guarded(self, sdpo_lambda: float) -> float:
        """λ, with the weight that the teacher loses given to the group's advantage."""
        return sdpo_lambda + (1 - self.trust) * (1 - sdpo_lambda)

    def state_dict(self) -> Record:
        return {name: value for name, value in vars(self).items() if name != "is_on"}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)


def _wilson_lower_bound(share: float, count: float) -> float:
    added = STANDARD_ERRORS**2
    margin = STANDARD_ERRORS * math.sqrt(max(count * share * (1 - share), 0) + added / 4)
    return (count * share + added / 2 - margin) / (count + added)

"""Shows whether the teacher can read its feedback: whom it favours, and which parts of a reply."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import combinations
from operator import mul
from statistics import fmean

from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...protocols import is_better
from ...storage.formats import Record
from ..loss.guard import TeacherGuard
from ..loss.records import Experience
from .gap_samples import with_gaps
from .health import Health
from .meter import StepMeter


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
        self._episodes: list[tuple[int, float, float]] = []  # group, reward, mean weighted gap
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
            weighed = map(mul, own.tolist(), episode.by_token(hindsight.weights))
            self._episodes.append((hindsight.group, hindsight.reward or 0.0, fmean(weighed)))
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


def ranked_rightly(episodes: Sequence[tuple[int, float, float]], selective: bool = False) -> tuple[float, int]:
    """Counts the pairs of a group's episodes in which the better has the higher gap, and all pairs. A tie is half.

    With `selective` feedback, two episodes that both went uncorrected say nothing of the teacher, and make no pair.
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

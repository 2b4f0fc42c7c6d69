"""Credit for turns: each one's advantage, and the better reply that forks or the coach have found for it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import isnan, sqrt
from statistics import fmean

from ..protocols import Advice, Feedback, is_better
from ..terminal import say_once
from .loss.advantages import advantages_by_turn
from .plan import RunPlan
from .rewards import Scored
from .tasks.task import Finished, Task

# A turn that the coach corrects at full weight loses this many times the usual size of an advantage.
COACH_WEIGHT = 4.0
NO_ADVICE = Advice("", 0.0)


@dataclass(frozen=True)
class Credit:
    """For the episodes of all ranks."""

    scored: Scored
    advantages: list[list[float]]  # for each turn of each
    shared: list[int]  # how many replies each has in common with the one before it, from which it forked

    @classmethod
    def assign(cls, scored: Scored, plan: RunPlan) -> "Credit":
        """Call once the coach has had its say. It adds to the episodes' records."""
        episodes, size = scored.episodes, scored.group_size
        shared = [_in_common(each, episodes[at - 1]) for at, each in enumerate(episodes)]
        turns = [each.turns for each in episodes]
        advantages = advantages_by_turn(scored.rewards, scored.weights, turns, size, plan, shared)
        if plan.turn_credit == "coach":
            advantages = _less_regret(advantages, episodes)
        for at, each in enumerate(episodes if plan.turn_credit != "none" else []):
            each.record["turn_advantages"] = [round(value, 4) for value in advantages[at]]
            each.record.update({"fork": {"of": at % size - 1, "at": shared[at]}} if shared[at] else {})
        return cls(scored, advantages, shared)

    @property
    def tied_groups(self) -> list[int]:
        """Those in which no turn has an advantage."""
        size = self.scored.group_size
        firsts = range(0, len(self.advantages), size)
        return [first // size for first in firsts if not any(map(any, self.advantages[first : first + size]))]

    @property
    def shared_rate(self) -> float:
        return sum(self.shared) / max(sum(map(len, self.advantages)), 1)

    def merits(self, index: int, plan: RunPlan) -> list[float] | None:
        """How good each turn was, by which the guard judges the teacher. None if only the episode's reward says."""
        if corrections := self.scored.episodes[index].record.get("coach"):
            return [-each["regret"] if each else 0.0 for each in corrections]
        return self.advantages[index] if plan.turn_credit == "forks" else None

    def coachs_feedback(self, index: int) -> Feedback:
        episode = self.scored.episodes[index]
        corrections = episode.record.get("coach", [None] * len(episode.turns))
        return _by_turn([Advice(each["advice"], each["weight"]) if each else NO_ADVICE for each in corrections])

    def forks_feedback(self, index: int, task: Task) -> Feedback:
        """At each turn, the reply to the very same context that earned most, if that beat this one."""
        size, scored = self.scored.group_size, self.scored
        members = slice(first := index - index % size, first + size)
        totals = scored.totals[members]
        rewarded = [pair for pair in zip(scored.episodes[members], totals, strict=True) if not isnan(pair[1])]
        advice = [NO_ADVICE] * len(scored.episodes[index].path)
        for turn, (context, own) in enumerate(scored.episodes[index].path):
            earned, writers = defaultdict(list), {}
            for each, total in rewarded:
                if turn < len(each.path) and each.path[turn][0] == context:
                    earned[each.path[turn][1]].append(total)
                    writers[each.path[turn][1]] = each
            values = {reply: fmean(some) for reply, some in earned.items()}
            if own in values and is_better(values[best := max(values, key=values.__getitem__)], values[own]):
                spread = max(total for _, total in rewarded) - min(total for _, total in rewarded)
                advice[turn] = Advice(
                    task.better_reply(writers[best].result, turn), (values[best] - values[own]) / spread
                )
        return _by_turn(advice)


def _in_common(fork: Finished, parent: Finished) -> int:
    """What was played counts, and not what was planned."""
    pairs = list(zip(fork.path[: fork.forks_at], parent.path, strict=False))
    count = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    if count < len(pairs) and pairs[count][0][0] != pairs[count][1][0]:
        say_once(
            "Some forks got other answers than the episode that they repeat, and so part from it early. Forks need an "
            "environment or an opponent that gives the same answers to the same seed and replies."
        )
    return count


def _less_regret(advantages: list[list[float]], episodes: Sequence[Finished]) -> list[list[float]]:
    """The group's advantage stays, since the coach knows nothing of talk, or of which terms the other side wants."""
    weights = [[each["weight"] if each else 0.0 for each in episode.record.get("coach", [])] for episode in episodes]
    usual = [fmean(own[turn] for own in weights if turn < len(own)) for turn in range(max(map(len, weights)))]
    size = COACH_WEIGHT * sqrt(fmean([each**2 for own in advantages for each in own] or [0])) or 1.0
    return [
        [each - size * (weight - mean) for each, weight, mean in zip(own, lost, usual, strict=False)] if lost else own
        for own, lost in zip(advantages, weights, strict=True)
    ]


def _by_turn(advice: Sequence[Advice]) -> Feedback:
    text = "\n".join(f"Turn {number}: {each.text}" for number, each in enumerate(advice, 1) if each)
    return Feedback(text, by_turn=tuple(advice))

"""Warns when a run goes wrong, and stops it when it stays wrong. A run is measured against itself."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...games.rules import OTHER, SLIPS
from ...protocols import Tokens
from ...storage.formats import Record

if TYPE_CHECKING:
    from ..plan import RunPlan

CHECK_EVERY = 128  # episodes; fewer would make the rates too noisy
SMOOTHING = 5  # checks; the best single one is mostly luck
SETBACK = 0.1  # in reward
RANKED_PAIRS, NEAR_CHANCE = 500, 0.55
ENOUGH_EPISODES, ENOUGH_GROUPS = 16, 2  # so that one odd product stops nothing
MOSTLY = 0.9
_SLIPS = {each.value for each in SLIPS}

_PHRASE = 4  # tokens
_COUNTERS = ["episodes", "seen", "recent", "first", "best", "strikes", "warned", "ranked"]


@dataclass(frozen=True)
class Signal:
    """`rise` and `fall` are counted from the run's best stretch; `loss` (a share) and `factor` from its first check."""

    change: Literal["rise", "fall", "loss", "factor"]
    warn: float
    stop: float
    collapse: bool = False  # healthy runs also grow surer and terser, so this stops none whose reward holds up
    never_normal: bool = False  # it warns by its level, even if the run began so


SIGNALS = {
    "format_errors": Signal("rise", 0.125, 0.25),
    "budget_violations": Signal("rise", 0.125, 0.25),
    "unscored": Signal("rise", 0.125, 0.25, never_normal=True),
    "reward": Signal("fall", 0.25, 0.4),
    "entropy": Signal("loss", 0.75, 0.9, collapse=True),
    "length": Signal("factor", 2.0, 3.0, collapse=True),
    "repetition": Signal("rise", 0.15, 0.3, collapse=True),
}


def reply_totals(turns: Sequence[Tokens]) -> dict[str, tuple[float, float]]:
    """The sum and the count behind each sign of collapse, from the sampled tokens."""
    logprobs = [each for turn in turns for each in turn.logprobs if each is not None and math.isfinite(each)]
    phrases = [[turn.reply[at : at + _PHRASE] for at in range(len(turn.reply) - _PHRASE + 1)] for turn in turns]
    return {
        "entropy": (-sum(logprobs), len(logprobs)),
        "length": (sum(len(turn.reply) for turn in turns), len(turns)),
        "repetition": (sum(len(each) - len(set(each)) for each in phrases), sum(map(len, phrases))),
    }


class Health(TrainerCallback):
    """Every rank is shown the same figures, and so decides alike."""

    def __init__(self, patience: int, limits: Mapping[str, float], alert: Callable[[str, str, str], None]) -> None:
        """`alert` takes the level, the signal and a message."""
        self._patience, self._limits, self._alert = patience, limits, alert
        self.stopped: str | None = None  # the reason
        self._episodes = 0
        self._seen: dict[str, list[float]] = {}  # since the last check
        self._recent: dict[str, list[float]] = {}
        self._first: dict[str, float] = {}
        self._best: dict[str, float] = {}
        self._strikes: dict[str, int] = {}
        self._warned: dict[str, bool] = {}
        self._ranked: list[float] = [0, 0]  # pairs that the teacher got right, and all

    def state_dict(self) -> Record:
        return {name: deepcopy(getattr(self, f"_{name}")) for name in _COUNTERS}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in _COUNTERS:
            setattr(self, f"_{name}", deepcopy(state[name]))

    def observe(self, values: Mapping[str, float | None], episodes: int) -> None:
        self._episodes += episodes
        for name, value in values.items():
            if value is not None:
                self._seen.setdefault(name, []).append(value)

    def note_update(self, finite: bool) -> None:
        message = "The loss or the gradient was not finite, so the update was skipped"
        self.judge("non_finite", f"{message}. Check any extra rewards, and the precision.", not finite, not finite)

    def note_ranking(self, right: float, pairs: int) -> None:
        right, seen = self._ranked[0] + right, self._ranked[1] + pairs
        self._ranked = [right, seen]
        if seen >= RANKED_PAIRS and right / seen < NEAR_CHANCE:
            message = f"The teacher has favoured the better of two in {right / seen:.0%} of {seen:.0f} pairs."
            self.judge("teacher_ranking", f"{message} It may not understand its feedback.", True, False)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.stopped = None

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self._episodes >= CHECK_EVERY:
            self._check({name: sum(values) / len(values) for name, values in self._seen.items()})
            self._episodes = 0
            self._seen.clear()
        control.should_training_stop |= bool(self.stopped)

    def _check(self, now: Mapping[str, float]) -> None:
        lately = {}
        for name, value in now.items():
            self._first.setdefault(name, value)
            self._recent[name] = [*self._recent.get(name, []), value][-SMOOTHING:]
            lately[name] = mean = fmean(self._recent[name])
            better = max if SIGNALS[name].change == "fall" else min
            self._best[name] = better(self._best.get(name, mean), mean)
        gaining = "reward" not in now or lately["reward"] > max(self._first["reward"], self._best["reward"] - SETBACK)
        for name, value in now.items():
            signal = SIGNALS[name]
            limit = self._limits.get(name, signal.stop)
            then = self._best[name] if signal.change in ("rise", "fall") else self._first[name]
            change = _change(signal, then, value)
            warn = min(signal.warn, limit)
            message = f"`{name}` has gone from {then:.3g} to {value:.3g}."
            if signal.never_normal and value >= warn > change:
                self.judge(name, f"`{name}` is at {value:.3g}.", True, False)
                continue
            self.judge(name, message, change >= warn, change >= limit and not (signal.collapse and gaining))

    def judge(self, name: str, message: str, worrying: bool, grave: bool, at_once: bool = False) -> None:
        """One check of one signal. With `at_once`, a grave one needs no more in a row."""
        if worrying and not self._warned.get(name):
            self._alert("warning", name, message)
        self._warned[name] = worrying
        self._strikes[name] = self._strikes.get(name, 0) + 1 if grave else 0
        if self._patience and self._strikes[name] >= (1 if at_once else self._patience) and not self.stopped:
            why = "It has been so from the start" if at_once else f"That is {self._strikes[name]} checks in a row"
            self.stopped = f"{message} {why}, so training stops."
            self._alert("stop", name, self.stopped)


def _change(signal: Signal, then: float, now: float) -> float:
    if signal.change == "factor":
        return max(now / then, then / now)
    if signal.change == "loss":
        return 1 - now / then if then else 0.0
    return now - then if signal.change == "rise" else then - now


class FiniteUpdates(TrainerCallback):
    """Keeps a non-finite gradient from the weights. DeepSpeed and the fp16 scaler skip such a step themselves."""

    def __init__(self, accelerator: Accelerator, health: Health) -> None:
        self._accelerator, self._health = accelerator, health
        self._finite = True

    def on_pre_optimizer_step(self, *args: object, model: PreTrainedModel, **kwargs: TrainingArguments) -> None:
        if self._accelerator.state.deepspeed_plugin is None and self._accelerator.scaler is None:
            gradients = [each.grad for each in model.parameters() if each.grad is not None]
            self._finite = bool(torch.nn.utils.get_total_norm(gradients).isfinite())
            if not self._finite:
                model.zero_grad(set_to_none=True)  # an optimizer passes over a parameter with no gradient

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if not args.fp16:  # whose scaler finds its range by overflowing
            self._health.note_update(self._finite and not self._accelerator.optimizer_step_was_skipped)


class Futility(TrainerCallback):
    """Stops a run whose opponent or environment gives it nothing to learn from, and says why.

    It reads records, which every rank has. The policy's own errors teach, unless they are all there is.
    """

    def __init__(self, plan: "RunPlan", health: Health, teacher_has_advice: bool, like_trl: bool) -> None:
        """`teacher_has_advice` is whether there may be feedback that the records do not show."""
        self._plan, self._health, self._teacher_has_advice = plan, health, teacher_has_advice
        self._stops_on_ties = not like_trl  # TRL's own tasks go on as they do there
        self._seen = Counter[str]()  # since the last check
        self._ever = Counter[str]()

    def state_dict(self) -> Record:
        return {"seen": dict(self._seen), "ever": dict(self._ever)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seen, self._ever = Counter(state["seen"]), Counter(state["ever"])

    def observe(self, groups: Sequence[Sequence[Record]], all_tied: bool) -> None:
        for records in groups:
            fates = Counter(filter(None, map(self._fate, records)))
            self._seen.update(fates, groups=bool(fates))
            self._ever["sound"] += fates["sound"]
            self._ever["advised"] += any(record.get("feedback") for record in records)
            self._ever["all_broke_a_rule"] += all(each.get("outcome") in _SLIPS for each in records)
            self._seen["episodes"] += len(records)
        self._ever["untied"] += not all_tied

    def _fate(self, record: Record) -> str | None:
        """None if the opponent had no say."""
        if record["reward"] is None:
            return "context_full" if record.get("outcome") == "context_full" else "unscored"
        if "turns" not in record:
            return "sound"
        other = OTHER[record.get("role", "buyer")]
        replies = [turn for turn in record["turns"] if turn["role"] == other]
        if record["outcome"] == f"{other}_fault":
            return "cut_off" if replies[-1].get("truncated") else "invalid"
        return "sound" if replies else None

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self._check_losses()
        if self._seen["episodes"] >= CHECK_EVERY:
            del self._seen["episodes"]
            self._check_ties()

    def _check_losses(self) -> None:
        causes = self._causes()
        lost = sum(self._seen[name] for name in causes)
        total = lost + self._seen["sound"]
        if total >= ENOUGH_EPISODES and self._seen["groups"] >= ENOUGH_GROUPS:
            cause, futile = causes[max(causes, key=self._seen.__getitem__)], lost >= MOSTLY * total
            message = f"{lost} of {total} episodes gave nothing to learn from. {cause}"
            self._health.judge("no_signal", message, futile, futile, at_once=not self._ever["sound"])
            self._seen = Counter(episodes=self._seen["episodes"])

    def _check_ties(self) -> None:
        tied = bool(self._ever["sound"] or self._ever["all_broke_a_rule"]) and not self._ever["untied"]
        taught = self._plan.uses_teacher and (self._teacher_has_advice or self._ever["advised"])
        message = "No two episodes of a group have yet earned different rewards, so every advantage has been 0. "
        if self._ever["all_broke_a_rule"]:
            message += "The model breaks the game's rules. Teach it them first, with `warm_start_steps`, or set "
            message += "`legal_moves`. For either, a game of your own needs `legal`."
        else:
            message += "Check the rewards, or raise `num_generations` or `temperature`."
        self._health.judge("tied_rewards", message, tied, tied and self._stops_on_ties and not taught)

    def _causes(self) -> dict[str, str]:
        other = {"buyer": "seller", "seller": "buyer"}.get(self._plan.role, "opponent")
        return {
            "cut_off": (
                f"The {other}'s replies are cut off. Raise `max_tokens` in `opponent`: a reasoning model needs "
                "thousands."
            ),
            "invalid": (
                f"The {other}'s replies hold no valid action; episodes.jsonl has them. Change its `prompt` in "
                "`opponent`, or choose a more capable one."
            ),
            "unscored": (
                "They are unscored: a server or the environment failed, or no reward function gave a number. An "
                "earlier notice names what failed."
            ),
            "context_full": "Their prompts are too long for a first reply. Raise `max_context_length`.",
        }

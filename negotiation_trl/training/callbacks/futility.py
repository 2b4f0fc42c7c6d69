"""Stops a run whose opponent or environment gives it nothing to learn from, and says why."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import TrainerCallback

from ...games.rules import OTHER, SLIPS
from ...storage.formats import Record
from ..config import NegotiationConfig
from .health import CHECK_EVERY, Health

ENOUGH_EPISODES, ENOUGH_GROUPS = 16, 2  # so that one odd product stops nothing
MOSTLY = 0.9
_SLIPS = {each.value for each in SLIPS}


class Futility(TrainerCallback):
    """It reads records, which every rank has. The policy's own errors teach, unless they are all there is."""

    def __init__(self, args: NegotiationConfig, health: Health, teacher_has_advice: bool, like_trl: bool) -> None:
        """`teacher_has_advice` is whether there may be feedback that the records do not show."""
        self._args, self._health, self._teacher_has_advice = args, health, teacher_has_advice
        self._other, self._stops_on_ties = OTHER[args.role], not like_trl  # TRL's own tasks go on as they do there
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
        replies = [turn for turn in record["turns"] if turn["role"] == self._other]
        if record["outcome"] == f"{self._other}_fault":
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
        taught = self._args.uses_teacher and (self._teacher_has_advice or self._ever["advised"])
        message = "No two episodes of a group have yet earned different rewards, so every advantage has been 0. "
        if self._ever["all_broke_a_rule"]:
            message += "The model breaks the game's rules. Teach it them first, with `warm_start_steps`."
        else:
            message += "Check the rewards, or raise `num_generations` or `temperature`."
        self._health.judge("tied_rewards", message, tied, tied and self._stops_on_ties and not taught)

    def _causes(self) -> dict[str, str]:
        other = self._other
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

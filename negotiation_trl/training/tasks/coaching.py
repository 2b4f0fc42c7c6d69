"""The coach in a run. Its corrections go into each episode's record, where the teacher and the metrics read them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean

from ...errors import InputError
from ...games.coach import Coach
from ...games.setup import GameSetup
from ...protocols import Advice, Feedback
from ...storage.formats import Record
from ...storage.upgrade import began_with_coach
from ...terminal import say_once
from ..plan import RunPlan
from .task import Finished


def choose_coach(game: GameSetup, plan: RunPlan) -> Coach | None:
    if plan.feedback != "coach":
        return None
    coach = game.coach()
    if coach and plan.feedback_position != "turn":
        say_once("The coach's advice stands before the turn that it is about, so `feedback_position` has no effect.")
    checkpoint = plan.checkpoint()
    if not coach and plan.uses_teacher and not (checkpoint and began_with_coach(checkpoint)):
        whom = "a `game_reward`" if game.own_reward else f"a {plan.role}"
        raise InputError(
            f"`feedback: coach` cannot be honoured: this game has no coach for {whom}. Set `feedback: strict` and "
            "`teacher_guard: true`, or train by GRPO alone with `sdpo_lambda: 1` and `sdpo_lambda_final: 1`."
        )
    return coach


def review(coach: Coach, episodes: Sequence[Finished]) -> None:
    results = [each.result for each in episodes]
    coach.learn(results)
    if reviews := coach.review(results):
        for each, corrections in zip(episodes, reviews, strict=True):
            each.record["coach"] = [correction and asdict(correction) for correction in corrections]


def coachs_feedback(record: Record, turns: int) -> Feedback:
    corrections = record.get("coach", [None] * turns)
    by_turn = tuple(Advice(each["advice"], each["weight"]) if each else Advice("", 0.0) for each in corrections)
    text = "\n".join(f"Turn {number}: {each.text}" for number, each in enumerate(by_turn, 1) if each)
    return Feedback(text, by_turn=by_turn)


def coach_metrics(episodes: Sequence[Finished]) -> dict[str, float]:
    reviews = [each.record["coach"] for each in episodes if "coach" in each.record]
    corrected = defaultdict(list)
    for corrections in reviews:
        for number, correction in enumerate(corrections, 1):
            corrected[number].append(correction is not None)
    if not corrected:
        return {}
    return {
        "coach/regret": fmean(sum(each["regret"] for each in corrections if each) for corrections in reviews),
        "coach/disagreement": fmean(each for turn in corrected.values() for each in turn),
        **{f"coach/disagreement/turn_{number}": fmean(each) for number, each in corrected.items()},
    }

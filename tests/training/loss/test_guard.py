"""The guard's formula, and what it does to a run."""

import math
import random
import shutil
from statistics import fmean

import pytest
from losses import train
from models import log, relative_error
from support import ROOT, lines

from negotiation_trl.players.folders import TINY
from negotiation_trl.storage.upgrade import upgraded_progress
from negotiation_trl.training.callbacks.diagnostics import TeacherGuard, ranked_rightly


def guard_after(*accuracies, pairs=10**16):
    """By default there are so many pairs that an accuracy is certain."""
    guard = TeacherGuard()
    for accuracy in accuracies:
        guard.observe(accuracy * pairs, pairs)
    return guard


@pytest.mark.parametrize(
    ("accuracies", "trust"),
    [((), 1), ((1.0,), 1), ((0.85,), 1), ((0.775,), 0.5), ((0.7,), 0.01), ((0.0,), 0.01), ((0.9, 0.73), 2 / 3)],
)
def test_its_trust_follows_the_recent_accuracy(accuracies, trust):
    assert guard_after(*accuracies).trust == pytest.approx(trust)


def test_it_trusts_the_least_accuracy_that_is_within_two_standard_errors():
    least = 0.7 + 0.15 * guard_after(0.9, pairs=50).trust
    assert least + 2 * math.sqrt(least * (1 - least) / 50) == pytest.approx(0.9)


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("groups", [1, 4, 32])
def test_at_any_batch_size_a_good_teacher_gets_its_weight_and_a_middling_one_does_not(size, groups):
    def trusts(accuracy):
        # Of two normal variables with this correlation, that share of pairs is in the same order.
        correlation, rng, guard = math.sin(math.pi * (accuracy - 0.5)), random.Random(0), TeacherGuard()
        for _ in range(100):
            rewards = [(group, rng.gauss()) for group in range(groups) for _ in range(size)]
            noise = math.sqrt(1 - correlation**2)
            guard.observe(*ranked_rightly([(*each, rng.gauss(correlation * each[1], noise)) for each in rewards]))
            yield guard.trust

    assert fmean(trusts(2 / 3)) < 0.03
    assert fmean(list(trusts(0.95))[50:]) > 0.8


@pytest.mark.parametrize(("accuracy", "trust"), [(None, 1), (0.95, 1), (0.6, 0.01)])
def test_an_earlier_guard_goes_on_as_it_was(accuracy, trust):
    guard = TeacherGuard()
    guard.load_state_dict(upgraded_progress({"format_version": 2, "guard": {"accuracy": accuracy}}, None)["guard"])
    again = TeacherGuard()
    again.load_state_dict(guard.state_dict())
    assert (again.trust, again.lets_run(1), again.judges_turns) == (trust, True, False)


def test_the_group_gets_the_weight_that_the_teacher_loses():
    assert guard_after(0.775).guarded(0.6) == pytest.approx(0.8)
    assert guard_after(0.9).guarded(0.6) == 0.6
    assert guard_after(0.3).guarded(1.0) == 1


def test_a_teacher_that_was_turned_down_runs_on_a_sample_and_can_earn_its_weight_back():
    assert [batch for batch in range(1, 25) if guard_after(0.2).lets_run(batch)] == [10, 20]
    assert guard_after(0.72).lets_run(1)
    assert guard_after(*[0.2] * 50).guarded(0.9) < 1
    assert guard_after(*[0.2] * 50, *[0.95] * 6).trust == 1


RUN = {"max_steps": 2, "max_turns": 4, "opponent": "scripted", "sdpo_lambda": 0.5, "sdpo_lambda_final": 0.5}


def test_a_teacher_that_ranks_by_chance_is_not_run_from_the_next_step(make_trainer):
    def run(**settings):
        trainer, gradient = train(make_trainer, **RUN, feedback_func=lambda **_: "", learning_rate=0.0, **settings)
        return log(trainer, "metrics"), gradient

    (metrics, guarded), (plain_metrics, plain) = run(), run(teacher_guard=False)
    assert [line["teacher/trust"] for line in metrics] == [1, 0.01]
    assert [line["teacher/weight"] for line in metrics] == pytest.approx([0.5, 0])
    assert [line["sdpo_lambda"] for line in metrics] == [0.5, 0.5]
    assert relative_error(guarded, plain / 0.5) < 1e-5
    assert [line["seconds/teacher"] > 0 for line in metrics] == [True, False]
    assert "teacher/trust" not in plain_metrics[-1]


def test_a_resumed_run_keeps_its_trust_and_its_setting_unless_it_is_given_another(make_trainer):
    def second_step(saved_with, resumed_with):
        settings = RUN | {"feedback_func": lambda **_: "", "save_strategy": "steps", "save_steps": 1}
        first = make_trainer(**settings | saved_with | {"max_steps": 1})
        first.train()
        resumed = make_trainer(**settings | resumed_with)
        resumed.train(f"{first.args.output_dir}/checkpoint-1")
        return log(resumed, "metrics")[-1].get("teacher/trust")

    assert second_step({}, {}) == 0.01
    assert second_step({"teacher_guard": False}, {}) is None
    assert second_step({"teacher_guard": False}, {"teacher_guard": True}) == 0.01


def test_a_run_of_the_first_release_goes_on_without_it_however_often_it_is_resumed(recipe, tmp_path):
    shutil.copytree(ROOT / "tests/data/format_1", tmp_path, dirs_exist_ok=True)
    shutil.copytree(TINY, tmp_path / "base")
    for steps in (2, 3):  # the third plays a new batch
        recipe(f"--config recipe.yaml --max_steps {steps} --resume_from_checkpoint true")
    last = lines(tmp_path / "run" / "metrics.jsonl")[-1]
    assert last["sdpo_lambda"] == pytest.approx(0.86)
    assert "teacher/trust" not in last

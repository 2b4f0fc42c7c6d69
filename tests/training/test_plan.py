"""The config stays what the user wrote, and the plan has what the run uses."""

import copy
import json
from dataclasses import FrozenInstanceError
from statistics import fmean

import pytest
from drop_in import build, prompts, tool_model
from models import log

from negotiation_trl import NegotiationConfig
from negotiation_trl.errors import InputError
from negotiation_trl.training.config import DEFAULTS
from negotiation_trl.training.plan import resolve


def test_what_is_not_given_is_none_in_the_config_and_has_its_default_in_a_frozen_plan():
    config = NegotiationConfig(sdpo_lambda=0.7, seed=3)
    plan = resolve(config)
    assert [name for name in DEFAULTS if getattr(config, name) is not None] == ["sdpo_lambda"]
    assert (plan.sdpo_lambda, plan.max_turns, plan.max_context_length, plan.teacher_guard) == (0.7, 6, 4096, True)
    assert plan.changed_record == {"sdpo_lambda": 0.7, "seed": 3}
    with pytest.raises(FrozenInstanceError):
        plan.max_turns = 3


def test_a_run_writes_nothing_into_its_config_and_records_what_it_used(make_trainer, tmp_path):
    settings = {"output_dir": str(tmp_path), "resume_from_checkpoint": "auto", "max_turns": 1}
    trainer = make_trainer(**settings, game_reward=lambda episode: 1.0)
    before = copy.deepcopy(trainer.args.to_dict())
    trainer.train()
    assert trainer.args.to_dict() == before
    assert (trainer.args.resume_from_checkpoint, trainer.args.game_reward, trainer.args.role) == ("auto", None, None)
    assert json.loads((tmp_path / "run.json").read_text())["config"]["role"] == "buyer"


def test_a_setting_that_is_given_with_its_default_counts_as_given(tmp_path):
    model, long = tool_model(tmp_path / "model"), prompts(["a" * 4200] * 2)
    with pytest.raises(InputError, match="limited to 4096"):
        build("grpo", model, tmp_path / "run", {"max_context_length": 4096}, train_dataset=long)
    with pytest.raises(InputError, match="`role` has no effect"):
        build("grpo", model, tmp_path / "run", {"role": "buyer"})
    with pytest.raises(InputError, match="`token_tree`"):
        NegotiationConfig(token_tree=True, use_transformers_continuous_batching=True)


def test_a_resumed_run_keeps_its_guard_unless_one_is_given(make_trainer, tmp_path):
    settings = {"output_dir": str(tmp_path), "resume_from_checkpoint": "auto", "max_turns": 1}
    make_trainer(**settings, teacher_guard=False).train()
    make_trainer(**settings, max_steps=2).train()
    make_trainer(**settings, max_steps=3, teacher_guard=True).train()
    trainer = make_trainer(**settings)
    assert ["teacher/trust" in line for line in log(trainer, "metrics")] == [False, False, True]


def test_a_games_rates_over_several_steps_weigh_each_episode_once(make_trainer):
    trainer = make_trainer(max_steps=3, logging_steps=3, opponent="scripted", max_turns=6)
    measured, metrics = [], trainer._setup.task.metrics
    trainer._setup.task.learn = lambda groups, totals: measured.append(
        [metrics([each], 1) for group in groups for each in group]
    )
    trainer.train()
    by_step = [[each["bargained_ratio"] for each in step if each["bargained_ratio"] is not None] for step in measured]
    expected = fmean(ratio for step in by_step for ratio in step)
    assert log(trainer, "metrics")[0]["bargained_ratio"] == pytest.approx(expected)
    assert expected != pytest.approx(fmean(map(fmean, filter(None, by_step))))

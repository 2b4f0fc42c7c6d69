"""Recipes as TRL's own script takes them."""

import json
import re
import sys
from dataclasses import fields

import pytest
from support import lines
from trl import ModelConfig

from negotiation_trl import NegotiationConfig
from negotiation_trl.run.recipe import ADVICE, RENAMED, RecipeConfig

CODE = """
from negotiation_trl import Step

def brevity(completion_ids, **kwargs):
    return [float(sum(ids) % 3) for ids in completion_ids]

def hint(episode, group, default):
    return "Say less."

class Quiz:
    def __init__(self, row, seed):
        self.row = row
    def reset(self):
        return Step(self.row["prompt"])
    def step(self, reply):
        return Step(reward=len(reply.text) / 10, done=True)

LIMIT = 3
"""
SMALL = "--max_steps 1 --num_generations 2 --per_device_train_batch_size 4 --max_completion_length 4"
TASK = f"--model_name_or_path tiny --dataset_name data {SMALL} --output_dir out"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "own_code.py").write_text(CODE)
    (tmp_path / "data").mkdir()
    for split, count in (("train", 4), ("validation", 2)):
        rows = [{"prompt": [{"role": "user", "content": f"{split} {number}"}]} for number in range(count)]
        (tmp_path / f"data/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    yield
    sys.modules.pop("own_code", None)


@pytest.fixture
def refusal(recipe, capsys):
    def refused(flags):
        with pytest.raises(SystemExit, match="2"):
            recipe(flags)
        return capsys.readouterr().err

    return refused


def test_a_dataset_and_dotted_functions(recipe, tmp_path):
    (tmp_path / "grpo.yaml").write_text(
        "model_name_or_path: tiny\ndataset_name: data\ndataset_test_split: validation\noutput_dir: out\n"
        "reward_funcs: [own_code.brevity, think_format_reward]\nreward_weights: [1.0, 0.5]\n"
        "feedback_func: own_code.hint\n"
    )
    recipe(f"--config grpo.yaml {SMALL}")
    assert {"rewards/brevity/mean", "rewards/think_format_reward/mean"} < lines("out/metrics.jsonl")[0].keys()
    assert lines("out/credit.jsonl")[0]["feedback"] == "Say less."
    assert {each["messages"][0]["content"] for each in lines("out/eval_episodes.jsonl")} == {
        "validation 0",
        "validation 1",
    }
    assert (tmp_path / "out/model.safetensors").exists()


def test_flags_alone_a_streamed_file_and_an_environment(recipe, capsys):
    flags = f"{TASK} --dataset_name data/train.jsonl --dataset_streaming --environment own_code.Quiz"
    with pytest.raises(SystemExit, match="0"):
        recipe(f"{flags} --dry_run")
    assert "passed its checks" in capsys.readouterr().out
    recipe(flags)
    assert [each["reward"] for each in lines("out/episodes.jsonl")] == pytest.approx(
        [len(each["messages"][1]["content"]) / 10 for each in lines("out/episodes.jsonl")]
    )


def test_the_game_takes_reward_funcs_too(recipe):
    recipe(f"{SMALL} --output_dir out --reward_funcs own_code.brevity --validation_size 1 --max_turns 1")
    assert {"rewards/brevity/mean", "rewards/game/mean"} < lines("out/metrics.jsonl")[0].keys()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--reward_funcs brevity", "`reward_funcs`: 'brevity' is no dotted path"),
        ("--reward_funcs own_code.brevty", "cannot import own_code.brevty"),
        ("--environment own_code.LIMIT", "`environment`: own_code.LIMIT is a int"),
        ("--reward_funcs own_code.brevity --feedback_func own_code.brevity", "`feedback_func` must be"),
        ("--reward_funcs own_code.brevity --eval_strategy steps", "`dataset_test_split` is 'test'.*validation"),
        ("--reward_funcs own_code.brevity --dataset_config other", "`dataset_name`: cannot load data"),
        ("--reward_funcs own_code.brevity --catalog amazon", "`catalog` has no effect"),
        ("--reward_funcs own_code.brevity --warm_start_steps 2", "warm start teaches the game"),
        ("", "needs `reward_funcs`"),
    ],
)
def test_a_wrong_key_is_named_before_the_model_loads(refusal, monkeypatch, flags, message):
    monkeypatch.delattr("negotiation_trl.training.trainer.load_policy")
    assert re.search(message, refusal(f"{TASK} {flags}"))


def test_all_unknown_keys_are_named_at_once_with_what_to_write(refusal, tmp_path):
    (tmp_path / "old.yaml").write_text("torch_dtype: bfloat16\nmax_prompt_length: 512\nlerning_rate: 1\n")
    said = refusal("--config old.yaml --warmup_ratio 0.1").split("Unknown setting")[1:]
    expected = ["`dtype`", "filter the dataset", "`learning_rate`?", "`warmup_steps`"]
    assert [want in line for want, line in zip(expected, said, strict=True)] == [True] * 4


def test_the_advice_is_for_keys_that_are_gone_and_names_keys_that_exist():
    known = {field.name for kind in (RecipeConfig, ModelConfig, NegotiationConfig) for field in fields(kind)}
    assert ADVICE.keys() & known == set()
    assert set(RENAMED.values()) - known == set()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "prompt, privileged_context\nHi, Say hello.\n", "Call it exactly `privileged_context`"),
        ("a.csv", "prompt;answer\nHi;4\n", "has 'prompt;answer'. In a CSV"),
        ("a.jsonl", "", "a.jsonl is empty"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(refusal, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    assert message in refusal(f"{TASK} --dataset_name {name} --reward_funcs own_code.brevity")

"""What a script for `GRPOTrainer` may bring: its datasets, settings, folders, checkpoints and argument classes."""

from argparse import ArgumentError
from dataclasses import dataclass

import pytest
import torch
from datasets import Dataset
from drop_in import CHATS, QUESTIONS, build, dictate, prompts, tool_model, watch
from launching import shared_launch, shares_launches
from models import weights_of
from support import lines
from transformers import HfArgumentParser
from trl import TrlParser

from negotiation_trl import NegotiationConfig, NegotiationTrainer
from negotiation_trl.errors import InputError

SAVING = {"save_strategy": "steps", "save_steps": 1}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tool_model(tmp_path_factory.mktemp("model"))


def asked(folder):
    return [each["messages"][0]["content"] for each in lines(folder / "episodes.jsonl")]


@pytest.mark.parametrize(
    "settings",
    [{}, {"gradient_accumulation_steps": 2, "steps_per_generation": 1}, {"num_iterations": 2}],
    ids=["plain", "short last step", "in mid-use"],
)
def test_a_stream_resumes_exactly_in_a_later_epoch(model, tmp_path, settings):
    stream = prompts([f"Question {number}" for number in range(7)]).to_iterable_dataset(2)
    steps = 8 if "num_iterations" in settings else 5
    settings = SAVING | settings | {"max_steps": steps, "max_completion_length": 3}
    whole = build("sdpo", model, tmp_path / "whole", settings, train_dataset=stream)
    whole.train()
    assert len(set(asked(tmp_path / "whole")[:18])) == 6
    for step in (steps - 2, steps - 1):
        resumed = build("sdpo", model, tmp_path / str(step), settings, train_dataset=stream)
        resumed.train(str(tmp_path / f"whole/checkpoint-{step}"))
        assert lines(tmp_path / f"{step}/episodes.jsonl") == lines(tmp_path / "whole/episodes.jsonl")
        assert torch.equal(weights_of(resumed.model), weights_of(whole.model))
        assert resumed.state.num_input_tokens_seen == whole.state.num_input_tokens_seen


def test_a_held_out_stream_is_played_once(model, tmp_path):
    trainer = build("grpo", model, tmp_path, eval_dataset={"own": prompts().to_iterable_dataset()})
    assert {"eval_own_loss", "eval_own_reward", "eval_reward"} <= trainer.evaluate().keys()
    played = [each["messages"][0]["content"] for each in lines(tmp_path / "eval_episodes.jsonl")]
    assert played == [question for question in QUESTIONS for _ in range(3)]


def test_a_transform_may_make_the_prompts(model, tmp_path):
    rows = Dataset.from_dict({"number": [1, 2]}).with_transform(lambda b: {"prompt": [f"Say {n}" for n in b["number"]]})
    build("sdpo", model, tmp_path, train_dataset=rows).train()
    assert sorted(set(asked(tmp_path))) == ["Say 1", "Say 2"]


def test_a_bad_row_deep_in_a_stream_stops_the_run_with_a_checkpoint(model, tmp_path):
    stream = prompts(["Hello"] * 32 + [""] * 16).to_iterable_dataset()
    settings = {"shuffle_dataset": False, "max_steps": 3, "per_device_train_batch_size": 48, "max_completion_length": 1}
    with pytest.raises(InputError, match=r"no `prompt` may be empty.* Step 2 is saved"):
        build("grpo", model, tmp_path, settings, train_dataset=stream).train()


def test_long_prompts_and_replies_have_the_models_whole_window(model, tmp_path, monkeypatch):
    settings = {"max_completion_length": None, "num_generations": 2, "per_device_train_batch_size": 2}
    trainer = build("grpo", model, tmp_path, settings, train_dataset=prompts(["a" * 4200]))
    dictate(trainer, lambda context, number: "b" * (400 + number) + "<|im_end|>", monkeypatch)
    trainer.train()
    assert [each["tokens"] for each in lines(tmp_path / "episodes.jsonl")] == [401, 402]


def test_plain_generation_kwargs_keep_the_own_sampler(model, tmp_path):
    trainer = build(
        "grpo", model, tmp_path, {"generation_kwargs": {"top_k": 1, "max_new_tokens": 5, "do_sample": True}}
    )
    seen = watch(trainer)
    trainer.train()
    ids = seen.rewarded[0][2]
    assert ids[0] == ids[1] == ids[2]
    assert len(ids[0]) == 5
    assert trainer.state.log_history[0]["replies/entropy"] == 0  # which `generate` would not tell


@pytest.mark.parametrize("task", ["prompts", "game"])
def test_only_the_teacher_sees_the_privileged_context(model, tmp_path, make_trainer, catalog, task):
    hints = ["77777", None]
    if task == "game":
        trainer = make_trainer(train_dataset=catalog["train"].select([0, 1]).add_column("privileged_context", hints))
    else:
        rows = prompts(CHATS[:2], privileged_context=hints)
        trainer = build("sdpo", model, tmp_path, train_dataset=rows, reward_funcs=lambda prompts, **_: [0.0] * 6)
    seen, decode = watch(trainer), trainer.processing_class.decode
    trainer.train()
    episodes = seen.batches[0]["experience"]
    assert not any(hints[0] in decode(turn.context) for each in episodes for turn in each.turns)
    told = [sum(hints[0] in decode(turn.context) for turn in each.teacher_turns) for each in episodes]
    assert sum(map(bool, told)) == len(episodes) / 2
    assert all(count in (0, len(each.turns)) for count, each in zip(told, episodes, strict=True))
    assert seen.gradients[0].norm() > 0


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("first", ["trl", "grpo"])
def test_a_second_run_moves_the_first_aside_whole(model, tmp_path, first):
    settings = SAVING | {"log_completions": True}
    earlier = build(first, model, tmp_path, settings)
    earlier.train()
    earlier.save_model()
    stored = files_in(tmp_path)
    (tmp_path / "notes.md").write_text("mine")

    second = build("grpo", str(tmp_path), tmp_path, settings | {"seed": 1}, eval_dataset=prompts())
    assert "eval_reward" in second.evaluate()
    assert files_in(tmp_path).items() - stored.items() == {((tmp_path / "notes.md").relative_to(tmp_path), b"mine")}
    second.train()
    assert files_in(tmp_path / "earlier-1") == stored
    assert len(lines(tmp_path / "episodes.jsonl")) == 6
    second.train()
    assert (tmp_path / "earlier-2/checkpoint-1").is_dir()
    assert (tmp_path / "notes.md").read_text() == "mine"


def test_saving_an_untrained_model_costs_no_stored_one(model, tmp_path):
    earlier = build("grpo", model, tmp_path)
    earlier.train()
    earlier.save_model()
    stored = files_in(tmp_path)
    build("grpo", model, tmp_path).save_model()
    assert files_in(tmp_path / "earlier-1") == stored


@pytest.mark.parametrize("in_place", [True, False])
def test_a_run_of_trl_is_carried_on_as_trl_would(model, tmp_path, monkeypatch, in_place):
    def script(context, number):
        return "abcdefgh"[: 1 + (number + len(context)) % 3] + "<|im_end|>"

    settings = SAVING | {"max_steps": 2, "optim": "adamw_torch", "learning_rate": 1e-3}
    theirs = build("trl", model, tmp_path / "trl", settings)
    dictate(theirs, script, monkeypatch)
    theirs.train()
    theirs.save_model()
    ours = build("grpo", model, tmp_path / ("trl" if in_place else "ours"), settings)
    dictate(ours, script, monkeypatch)
    ours.train(str(tmp_path / "trl/checkpoint-1"))
    assert [each["step"] for each in lines(f"{ours.args.output_dir}/metrics.jsonl")] == [2]
    assert torch.allclose(weights_of(ours.model), weights_of(theirs.model), atol=2e-5)
    assert len(list(tmp_path.glob("trl/*checkpoint-2*/optimizer.pt"))) == 1 + in_place  # TRL's own is kept


@dataclass
class ScriptArguments:
    max_turns: int = 10
    role: str = "tutor"


@dataclass
class ScriptConfig(NegotiationConfig):
    max_turns: int = 10


@pytest.mark.parametrize("parser", [HfArgumentParser, TrlParser])
def test_a_scripts_own_argument_with_the_name_of_ours_is_named_in_an_error(parser):
    with pytest.raises(ArgumentError, match=r"--(role|max_turns)"):
        parser([ScriptArguments, NegotiationConfig])


def test_a_subclass_of_the_config_may_use_one_of_our_names_for_itself(model, tmp_path):
    inherited = ScriptConfig(str(tmp_path), max_turns=3)
    assert NegotiationTrainer(model, len, inherited, prompts()).args.max_turns == 3


def test_overwriting_deletes_nothing_of_trls_and_saves_its_own_checkpoint(model, tmp_path):
    build("trl", model, tmp_path, SAVING).train()
    build("grpo", model, tmp_path, SAVING | {"overwrite_output_dir": True}).train()
    assert (tmp_path / "earlier-1/checkpoint-1/optimizer.pt").exists()
    assert (tmp_path / "checkpoint-1/checkpoint.json").exists()


def test_the_last_entry_of_the_history_has_a_reward_as_with_trls_defaults(model, tmp_path):
    trainer = build("grpo", model, tmp_path, {"max_steps": 2})
    trainer.train()
    *_, last_step, summary = trainer.state.log_history
    assert summary["reward"] == last_step["reward"]
    assert [each["step"] for each in lines(tmp_path / "metrics.jsonl")] == [1, 2]


@shares_launches
def test_two_ranks_play_a_stream_of_several_files_as_one_process_does(model, tmp_path):
    for config, ranks in (("cpu", 1), ("multi_gpu", 2), ("zero3_offload", 2)):
        result = shared_launch(config, ranks).run("tests/launches/drop_in_ranks.py", model, tmp_path / config, ranks)
        assert result.returncode == 0, result.stderr[-4000:]
        first_step = lines(tmp_path / config / "episodes.jsonl")[:12]
        assert first_step == lines(tmp_path / "cpu/episodes.jsonl")[:12]
        assert asked(tmp_path / config) == asked(tmp_path / "cpu")
        assert lines(tmp_path / config / "eval_metrics.jsonl")[0]["eval_rewards/Shelf/mean"] == 1
        assert len(lines(tmp_path / config / "generate/episodes.jsonl")) == 12


def test_continuous_batching_is_left_to_transformers(model, tmp_path):
    sizes = {"num_blocks": 16, "max_batch_tokens": 256}
    settings = {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": sizes}
    trainer = build("sdpo", model, tmp_path, settings | {"max_completion_length": 3})
    trainer.train()
    assert trainer.state.log_history[0]["grad_norm"] > 0

"""Stopping and carrying on, in one process. tests/launches/test_kills.py does it with real signals and launchers."""

import os
import resource
import shutil
import signal
from itertools import count
from pathlib import Path

import pytest
import torch
from models import At, image_text_checkpoint, log, lora, weights_of
from support import lines

from negotiation_trl import Reply
from negotiation_trl.errors import InputError
from negotiation_trl.players.local.loading import load_weights
from negotiation_trl.storage import checkpoints

SAVING = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "max_turns": 2, "per_device_train_batch_size": 4}
pytestmark = pytest.mark.slow


def untimed(trainer, name):
    timed = ("seconds/", "memory/", "step_time", "loss", "train_")
    return [{key: value for key, value in line.items() if not key.startswith(timed)} for line in log(trainer, name)]


def steps_saved(trainer):
    return sorted(checkpoints.by_step(Path(trainer.args.output_dir)))


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_accumulation_steps": 2, "logging_steps": 2},
        {"peft_config": lora(lora_dropout=0.5), "disable_dropout": False},
        {"steps_per_generation": 3, "gradient_accumulation_steps": 2},
        {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1},
        {"use_adaptive_entropy": True, "entropy_coef": 0.01, "entropy_target": 5.0},
        {"teacher_model_kind": "ema", "distillation_mode": "topk_logits", "num_iterations": 2, "turn_cost": 0.1},
        {"teacher_model_kind": "ema", "teacher_update_rate": 0.5, "peft_config": lora(), "learning_rate": 1e-2},
    ],
    ids=[
        "unlogged metrics",
        "lora with dropout",
        "half-used batch",
        "synced reference",
        "entropy",
        "a reused batch with ema and top-k",
        "ema of adapters",
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(make_trainer, settings):
    unbroken = make_trainer(**SAVING | settings)
    unbroken.train()
    resumed = make_trainer(**SAVING | settings)
    resumed.train(f"{unbroken.args.output_dir}/checkpoint-1")
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))
    assert log(resumed, "episodes") == log(unbroken, "episodes")
    assert untimed(resumed, "metrics") == untimed(unbroken, "metrics")
    assert resumed._monitors.health.state_dict() == unbroken._monitors.health.state_dict()


def test_a_run_resumed_in_a_later_epoch_keeps_the_order_of_the_data(make_trainer, catalog):
    settings = SAVING | {"train_dataset": catalog["train"].select(range(3)), "max_steps": 8, "max_turns": 1}
    unbroken = make_trainer(**settings | {"save_steps": 4})
    unbroken.train()
    resumed = make_trainer(**settings)
    resumed.train(f"{unbroken.args.output_dir}/checkpoint-4")
    order = [episode["product"]["codename"] for episode in log(unbroken, "episodes")[::4]]
    assert order[:3] != order[3:6]
    assert log(resumed, "episodes") == log(unbroken, "episodes")


@pytest.mark.parametrize("start", ["image-text checkpoint", "adapter"])
def test_weights_saved_under_other_names_and_a_second_adapter_are_restored(make_trainer, tmp_path, start):
    if start == "adapter":
        earlier = make_trainer(peft_config=lora(), learning_rate=1e-3)
        earlier.train()
        earlier.save_model()
        model, settings = earlier.args.output_dir, SAVING | {"beta": 0.1}
    else:
        model = image_text_checkpoint(tmp_path / "qwen")
        settings = SAVING | {"prompts": "brief", "max_completion_length": 4, "max_steps": 2}
    unbroken = make_trainer(model, **settings)
    unbroken.train()
    resumed = make_trainer(model, **settings)
    resumed.train(f"{unbroken.args.output_dir}/checkpoint-1")
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))


def test_no_step_and_no_evaluation_is_logged_twice_and_later_checkpoints_are_set_aside(make_trainer, catalog):
    evaluating = {"eval_dataset": catalog["validation"], "eval_on_start": True, "num_generations_eval": 1}
    settings = SAVING | evaluating | {"eval_strategy": "steps", "eval_steps": 1}
    first = make_trainer(**settings)
    first.train()
    folder = Path(first.args.output_dir)
    make_trainer(**settings | {"max_steps": 2}, output_dir=str(folder)).train(str(folder / "checkpoint-1"))
    assert [line["step"] for line in log(first, "metrics")] == [1, 2]
    assert [line["step"] for line in log(first, "eval_metrics")] == [0, 1, 2]
    assert steps_saved(first) == [1, 2]
    assert len(list(folder.glob("abandoned-checkpoint-*/model.safetensors"))) == 2


def test_resuming_a_finished_run_takes_no_further_step(make_trainer):
    first = make_trainer(**SAVING | {"max_steps": 1})
    first.train()
    again = make_trainer(**SAVING | {"max_steps": 1}, output_dir=first.args.output_dir)
    again.train(True)
    assert again.state.global_step == 1
    assert torch.equal(weights_of(again.model), weights_of(first.model))


@pytest.mark.parametrize("lost", ["checkpoint.json", "the end of model.safetensors"])
def test_a_checkpoint_that_was_cut_short_is_passed_over(make_trainer, lost):
    first = make_trainer(**SAVING | {"max_steps": 2})
    first.train()
    cut = Path(first.args.output_dir, "checkpoint-2")
    os.truncate(cut / "model.safetensors", 1000) if " " in lost else (cut / lost).unlink()
    again = make_trainer(**SAVING | {"max_steps": 2}, output_dir=first.args.output_dir)
    with pytest.raises(InputError, match="Cannot resume from"):
        again.train(str(cut))
    again.train(True)
    assert torch.equal(weights_of(load_weights(str(cut))), weights_of(first.model))
    assert [line["step"] for line in log(again, "metrics")] == [1, 2]


@pytest.mark.parametrize("room", [1_000_000, 5_000_000], ids=["for the model", "for the optimizer"])
def test_a_full_disk_leaves_the_last_checkpoint_even_if_only_one_is_kept(make_trainer, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = At(2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1])))
    trainer = make_trainer(**SAVING, save_total_limit=1, callbacks=[fill])
    try:
        with pytest.raises(InputError, match=r"Could not write .*checkpoint-2"):
            trainer.train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert steps_saved(trainer) == [1]
    make_trainer(**SAVING, save_total_limit=1, output_dir=trainer.args.output_dir).train(True)
    assert steps_saved(trainer) == [3]
    assert [line["step"] for line in log(trainer, "metrics")] == [1, 2, 3]


def test_sigterm_finishes_the_step_saves_and_exits(make_trainer):
    handler = signal.getsignal(signal.SIGTERM)
    trainer = make_trainer(max_steps=5, callbacks=[At(2, lambda: signal.raise_signal(signal.SIGTERM))])
    with pytest.raises(SystemExit) as exit_:
        trainer.train()
    assert (exit_.value.code, steps_saved(trainer)) == (143, [2])
    assert signal.getsignal(signal.SIGTERM) == handler


def test_another_game_catalogue_or_start_is_refused_with_the_difference(make_trainer, catalog, tmp_path):
    first = make_trainer(**SAVING | {"max_steps": 1})
    first.train()
    checkpoint = shutil.copytree(Path(first.args.output_dir, "checkpoint-1"), tmp_path / "copy")
    for changes, difference in [
        ({"max_turns": 5}, "game.max_turns is 2 in one and 5 in the other"),
        ({"prompts": {"buyer_system": "Haggle."}}, "game.prompts.buyer_system"),
        ({"opponent": "scripted"}, "opponent.name is None in one and 'scripted' in the other"),
        ({"train_dataset": catalog["test"]}, "catalog.count is"),
        ({"train_dataset": catalog["train"].shuffle(0)}, "catalog.digest differs"),
        ({"gradient_accumulation_steps": 2}, "episodes_per_step is 4 in one and 8 in the other"),
        ({"model": str(checkpoint)}, "initial_model.weights_digest differs"),
        ({"model": first.model}, "initial_digest differs"),
    ]:
        with pytest.raises(InputError, match=difference):
            make_trainer(**SAVING | changes, output_dir=first.args.output_dir).train(True)
    assert len(log(first, "metrics")) == 1


@pytest.mark.parametrize("saved", [2, 3], ids=["at its end", "in the next"])
def test_a_run_resumed_after_an_epochs_short_last_step_ends_as_an_unbroken_one(make_trainer, catalog, saved):
    # Three batches an epoch, two to a step.
    settings = SAVING | {"train_dataset": catalog["train"].select(range(3)), "max_steps": 4, "max_turns": 1}
    settings |= {"gradient_accumulation_steps": 2, "steps_per_generation": 1, "save_steps": saved}
    unbroken, resumed = make_trainer(**settings), make_trainer(**settings)
    unbroken.train()
    resumed.train(f"{unbroken.args.output_dir}/checkpoint-{saved}")
    assert [each["step"] for each in log(unbroken, "episodes")[::4]] == [1, 1, 2, 3, 3, 4]
    assert log(resumed, "episodes") == log(unbroken, "episodes")
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))


class FailsOnce:
    def __init__(self, at=None):
        self.at, self.calls = at, count(1)

    def reply(self, request):
        if next(self.calls) == self.at:
            raise InputError("The server is gone.")
        return Reply("Action: [QUIT]")


def test_a_step_that_fails_in_its_second_batch_is_saved_as_it_began(make_trainer):
    settings = SAVING | {"gradient_accumulation_steps": 2, "steps_per_generation": 1, "save_strategy": "no"}
    settings |= {"max_steps": 2, "max_turns": 1, "temperature": 0.3}
    unbroken, broken = make_trainer(**settings, opponent=FailsOnce()), make_trainer(**settings, opponent=FailsOnce(14))
    unbroken.train()
    with pytest.raises(InputError, match=r"The server is gone.* Step 1 is saved"):
        broken.train()
    assert len(log(broken, "episodes")) == 12
    resumed = make_trainer(**settings, opponent=FailsOnce(), output_dir=broken.args.output_dir)
    resumed.train(True)
    assert log(resumed, "episodes") == log(unbroken, "episodes")
    assert untimed(resumed, "metrics") == untimed(unbroken, "metrics")


def test_a_run_with_a_warm_start_resumes_into_a_folder_that_then_stands_alone(recipe, tmp_path, capsys):
    flags = "--max_steps 1 --gradient_accumulation_steps 1 --per_device_train_batch_size 8 --validation_size 1"
    flags += " --max_turns 1 --num_generations_eval 1 --warm_start_steps 1 --save_strategy steps --save_steps 1"
    flags += " --use_peft --lora_target_modules q_proj"
    recipe(f"{flags} --output_dir first")
    shutil.copytree("first/checkpoint-1", "lone/checkpoint-1")
    recipe(f"{flags} --output_dir second --resume_from_checkpoint first/checkpoint-1 --max_steps 2")
    shutil.rmtree("first")
    recipe(f"{flags} --output_dir second --resume_from_checkpoint true --max_steps 3")
    assert [line["step"] for line in lines("second/metrics.jsonl")] == [1, 2, 3]
    assert load_weights("second").name_or_path == str(tmp_path / "second" / "warm_start")
    for more, message in [
        ("--output_dir third --resume_from_checkpoint lone/checkpoint-1", "lone/warm_start is missing"),
        (
            "--output_dir second --resume_from_checkpoint true --warm_start_steps 2",
            "warm_start_steps is 1 in one and 2",
        ),
        ("--output_dir second --resume_from_checkpoint true --model_name_or_path x", "model_name_or_path is 'tiny'"),
    ]:
        with pytest.raises(SystemExit):
            recipe(f"{flags} {more}")
        assert message in capsys.readouterr().err


def test_a_log_that_lost_the_end_of_its_last_line_is_whole_after_a_resume(make_trainer, caplog):
    first = make_trainer(**SAVING | {"max_steps": 1})
    first.train()
    for name in ("episodes", "metrics"):
        path = Path(first.args.output_dir, f"{name}.jsonl")
        os.truncate(path, path.stat().st_size - 20)
    make_trainer(**SAVING | {"max_steps": 2}, output_dir=first.args.output_dir).train(True)
    assert [each["step"] for each in log(first, "episodes")] == [1] * 3 + [2] * 4
    assert [each["step"] for each in log(first, "metrics")] == [2]
    assert "episodes.jsonl was cut short" in caplog.text


def test_an_evaluation_before_a_resumed_training_keeps_the_checkpoint(make_trainer, catalog):
    settings = SAVING | {"eval_dataset": catalog["validation"], "num_generations_eval": 1, "max_turns": 1}
    first = make_trainer(**settings | {"max_steps": 1})
    first.train()
    resuming = {"resume_from_checkpoint": "true", "overwrite_output_dir": True, "max_steps": 2}
    again = make_trainer(**settings | resuming, output_dir=first.args.output_dir)
    again.evaluate()
    again.train()
    assert [line["step"] for line in log(first, "metrics")] == [1, 2]

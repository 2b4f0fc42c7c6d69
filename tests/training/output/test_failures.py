"""What a run keeps, and says, when its report fails, its disk fills, or it is interrupted."""

import json
import resource
import signal
from pathlib import Path

import pytest
import torch
from models import At, log, weights_of
from transformers import TrainerCallback

from negotiation_trl.errors import InputError
from negotiation_trl.players.local.loading import load_weights

SMALL = "--max_steps 1 --gradient_accumulation_steps 1 --per_device_train_batch_size 8 --validation_size 1"
SMALL += " --max_turns 1 --num_generations_eval 1 --output_dir out"
pytestmark = pytest.mark.slow


def state_of(folder):
    return json.loads(Path(folder, "status.json").read_text())["state"]


@pytest.fixture
def room():
    """Limits the size of each file, which the system treats much as a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size=limits[0]: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_the_model_is_saved_before_the_report_whose_failure_is_a_notice(recipe, monkeypatch, caplog):
    saved = []

    def fail(*args, **kwargs):
        saved.append(Path("out/model.safetensors").exists())
        raise KeyError("reward")

    monkeypatch.setattr("negotiation_trl.ui.report.page.Report.html", fail)
    recipe(SMALL)
    assert set(saved) == {True}
    assert "No report was written: KeyError('reward')" in caplog.text
    assert state_of("out") == "finished"


def test_no_room_for_the_final_model_is_one_message_and_a_failed_run(recipe, room, capsys):
    room(1_000_000)
    with pytest.raises(SystemExit, match="2"):
        recipe(SMALL)
    room()
    assert "error: Could not write the model in out" in capsys.readouterr().err
    assert state_of("out") == "failed"
    assert not list(Path("out").glob("*.partial"))


def test_a_save_that_fails_leaves_the_model_that_was_saved_before(make_trainer, room):
    trainer = make_trainer(max_turns=1)
    trainer.train()
    trainer.save_model()
    room(1_000_000)
    with pytest.raises(InputError, match="Make room"):
        trainer.save_model()
    room()
    assert torch.equal(weights_of(load_weights(trainer.args.output_dir)), weights_of(trainer.model))
    assert state_of(trainer.args.output_dir) == "failed"


def test_no_room_for_a_log_names_it_and_the_checkpoint_to_go_on_from(make_trainer, room):
    settings = {"max_steps": 2, "max_turns": 1, "save_strategy": "steps", "save_steps": 1}
    trainer = make_trainer(**settings, callbacks=[At(2, lambda: room(1000))])
    with pytest.raises(InputError, match=r"Could not write .*episodes.jsonl .* Step 1 is saved .*--resume_from_check"):
        trainer.train()
    room()
    assert state_of(trainer.args.output_dir) == "failed"
    make_trainer(**settings, output_dir=trainer.args.output_dir).train(True)
    assert len(log(trainer, "episodes")) == 16


def test_the_status_is_told_even_when_no_new_file_can_be_made(make_trainer, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    def fill():
        monkeypatch.setattr(Path, "write_text", full)
        full()

    trainer = make_trainer(callbacks=[At(1, fill)])
    with pytest.raises(InputError, match=r"No space left on device.* no checkpoint"):
        trainer.train()
    assert state_of(trainer.args.output_dir) == "failed"


def test_the_first_ctrl_c_finishes_the_step_and_saves_so_that_the_run_ends_as_an_unbroken_one(make_trainer, caplog):
    handler, settings = signal.getsignal(signal.SIGINT), {"max_steps": 3, "max_turns": 2}
    trainer = make_trainer(**settings, callbacks=[At(2, lambda: signal.raise_signal(signal.SIGINT))])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert (state_of(trainer.args.output_dir), signal.getsignal(signal.SIGINT)) == ("stopped", handler)
    assert "checkpoint-2: carry on with `--resume_from_checkpoint true" in caplog.text
    unbroken, resumed = make_trainer(**settings), make_trainer(**settings, output_dir=trainer.args.output_dir)
    unbroken.train()
    resumed.train(True)
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))


def test_the_second_ctrl_c_stops_at_once(make_trainer, caplog):
    trainer = make_trainer(callbacks=[At(1, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert trainer.state.global_step == 0
    assert "no checkpoint" in caplog.text


def test_a_signal_after_the_last_step_still_leaves_the_model(make_trainer):
    class Late(TrainerCallback):
        def on_train_end(self, *args, **kwargs):
            signal.raise_signal(signal.SIGTERM)

    trainer = make_trainer(max_turns=1, callbacks=[Late()])
    with pytest.raises(SystemExit, match="143"):
        trainer.train()
    assert torch.equal(weights_of(load_weights(trainer.args.output_dir)), weights_of(trainer.model))


def test_a_recipe_that_is_interrupted_exits_with_130_and_no_traceback(recipe, monkeypatch):
    monkeypatch.setattr("transformers.DefaultFlowCallback.on_step_begin", lambda *_, **__: signal.raise_signal(2))
    with pytest.raises(SystemExit, match="130"):
        recipe(f"{SMALL} --max_steps 5")
    assert Path("out/checkpoint-1/checkpoint.json").is_file()

"""`Run` in a script of one's own."""

import json
import signal
from pathlib import Path

import pytest
from support import CASES, lines

from negotiation_trl import NegotiationConfig, NegotiationTrainer, Run
from negotiation_trl.storage import locks

FLAGS = "--max_steps 1 --gradient_accumulation_steps 1 --per_device_train_batch_size 8 --validation_size 1"
FLAGS += " --max_turns 1 --num_generations_eval 1 --output_dir out"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer_of(run):
    return NegotiationTrainer(run.model, args=run.args, train_dataset=run.train_dataset, eval_dataset=run.eval_dataset)


def ending():
    status = json.loads(Path("out/status.json").read_text())
    return status["state"], status["cause"], Path("out", locks.NAME).exists()


def test_it_holds_the_folder_until_it_has_evaluated_and_reported(monkeypatch):
    monkeypatch.setenv("HOME", str(CASES.parent))
    warm_start = ["--warm_start_steps", "1", "--warm_start_episodes", f"~/{CASES.name}"]
    with Run("quickstart_tiny", [*FLAGS.split(), *warm_start]) as run:
        run.train(trainer_of(run))
        assert ending() == ("running", None, True)
    assert ending() == ("finished", None, False)
    assert [line["step"] for line in lines("out/eval_metrics.jsonl")] == [0, 1]
    assert all(Path("out", name).is_file() for name in ("model.safetensors", "README.md", "report.html"))
    assert len(json.loads(Path("out/run.json").read_text())["inputs"]["warm_start_episodes"]) == 64


def test_a_signal_in_the_scripts_own_code_ends_it_with_the_model_saved(caplog):
    def script():
        with Run("quickstart_tiny", FLAGS.split()) as run:
            trainer_of(run).train()
            signal.raise_signal(signal.SIGTERM)

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        script()
    assert (ending(), signal.getsignal(signal.SIGTERM)) == (("stopped", "signal", False), handler)
    assert "The model of step 1 is saved in out" in caplog.text


def test_a_trainer_for_another_folder_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"), Run("quickstart_tiny", FLAGS.split()) as run:
        run.train(NegotiationTrainer("tiny", args=NegotiationConfig("other"), train_dataset=run.train_dataset))
    assert "args=run.args" in capsys.readouterr().err

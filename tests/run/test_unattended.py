"""A run that nobody watches: one command for every launch, outages, limits, and what status.json says."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from hosts import haggle, reopen, short_pauses, until  # noqa: F401
from models import At, log
from stand_in import completion, failure
from support import ROOT, lines

from negotiation_trl import Step, Unavailable
from negotiation_trl.errors import InputError
from negotiation_trl.storage import locks as lock
from negotiation_trl.ui.report.page import Report

SMALL = "--max_steps 3 --gradient_accumulation_steps 1 --per_device_train_batch_size 4 --num_generations 4"
SMALL += " --validation_size 1 --max_turns 2 --num_generations_eval 2 --sdpo_lambda 1 --sdpo_lambda_final 1"
AUTO = f"{SMALL} --output_dir out --resume_from_checkpoint auto"
GRPO = {"sdpo_lambda": 1.0, "sdpo_lambda_final": 1.0, "max_turns": 2}
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    """It takes longer than these runs."""
    monkeypatch.setattr("negotiation_trl.training.life.leave_report", lambda *_: None)


def status(folder="out"):
    return json.loads(Path(folder, "status.json").read_text())


def why(folder="out"):
    return status(folder)["state"], status(folder)["cause"]


def seller(server, **settings):
    server.answer = haggle
    return f"--opponent {json.dumps({'name': f'{server.url}#only-model', **settings}, separators=(',', ':'))}"


def assert_same_run(folder, other):
    for name in ("model.safetensors", "episodes.jsonl", "eval_episodes.jsonl"):
        assert Path(folder, name).read_bytes() == Path(other, name).read_bytes()


def contents(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_auto_starts_then_finds_the_run_finished_then_extends_it_and_refuses_another(recipe, capsys):
    recipe(f"{AUTO} --max_steps 1")
    before = contents()
    with pytest.raises(SystemExit, match=r"^0$"):
        recipe(f"{AUTO} --max_steps 1")
    assert "has finished" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"^2$"):
        recipe(f"{AUTO} --max_steps 1 --seed 5")
    assert "seed is 42 in one and 5" in capsys.readouterr().err
    assert contents() == before
    recipe(f"{AUTO} --max_steps 2")
    assert ([line["step"] for line in lines("out/metrics.jsonl")], why()) == ([1, 2], ("finished", None))


def test_auto_never_deletes_trained_weights(recipe, capsys):
    recipe(f"{SMALL} --max_steps 1 --output_dir out")
    before = contents()
    for flags, message in [("", "no checkpoint to carry on from"), ("--overwrite_output_dir", "would delete")]:
        with pytest.raises(SystemExit, match=r"^2$"):
            recipe(f"{AUTO} {flags}")
        assert message in capsys.readouterr().err
    assert contents() == before


def test_auto_serves_a_script_too(make_trainer, tmp_path):
    def train(**settings):
        make_trainer(output_dir=str(tmp_path), resume_from_checkpoint="auto", **GRPO, **settings).train()

    with pytest.raises(ZeroDivisionError):
        train(callbacks=[At(1, lambda: 1 / 0)])
    assert (why(tmp_path), status(tmp_path)["reason"]) == (("failed", "error"), "ZeroDivisionError: division by zero")
    train()
    train(callbacks=[At(1, pytest.fail)])
    assert len(lines(tmp_path / "episodes.jsonl")) == 8


def test_a_live_process_keeps_its_folder_and_a_dead_one_does_not(recipe, make_trainer, capsys):
    Path("out").mkdir()
    hold = f"import filelock; lock = filelock.FileLock('out/{lock.NAME}'); lock.acquire(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(SystemExit, match=r"^2$"):
            recipe(AUTO)
        with pytest.raises(InputError, match="in use by another run"):
            make_trainer(output_dir="out", overwrite_output_dir=True)
        holder.kill()
    assert "in use by another run" in capsys.readouterr().err
    recipe(f"{AUTO} --max_steps 1")
    assert why() == ("finished", None)


def test_a_run_holds_the_lock_while_it_trains_and_no_longer(make_trainer, tmp_path):
    def is_free():
        attempt = f"import filelock; filelock.FileLock({str(tmp_path / lock.NAME)!r}, timeout=0).acquire()"
        return not subprocess.run([sys.executable, "-c", attempt], capture_output=True).returncode

    during = []
    make_trainer(output_dir=str(tmp_path), callbacks=[At(1, lambda: during.append(is_free()))], **GRPO).train()
    assert (during, is_free()) == ([False], True)


@pytest.mark.slow
def test_a_limit_that_falls_anywhere_stops_the_run_and_a_raised_one_ends_it_as_if_unbroken(recipe, server):
    flags = f"{AUTO} --max_steps 2 --eval_strategy steps --eval_steps 1 --warm_start_steps 1"
    opponent, marks = seller(server), []  # the steps taken, at each request
    server.answer = lambda body: marks.append(status("whole")["step"]) or haggle(body)
    recipe(f"{flags} {opponent} --output_dir whole")
    logged = lines("whole/metrics.jsonl")[-1]
    assert (logged["usage/requests"], logged["usage/total_tokens"]) == (marks.index(2), 107 * marks.index(2))
    server.bodies.clear()
    # In the first evaluation, twice; and then, counted from the new start, in the evaluation of step 1.
    for limit in (1, 1, 1 + marks.index(1) + 1):
        with pytest.raises(SystemExit, match=r"^2$"):
            recipe(f"{flags} {seller(server, max_requests=limit)}")
        assert (len(server.bodies), why()) == (limit, ("stopped", "budget"))
    assert [line["step"] for line in lines("out/eval_metrics.jsonl")] == [0]
    assert Path("out/checkpoint-1").is_dir()
    recipe(f"{flags} {seller(server)}")
    assert_same_run("out", "whole")
    assert json.loads(Path("out/server_usage.json").read_text())["servers"]["only-model"]["requests"] == len(
        server.bodies
    )


def test_outages_are_waited_out_stop_the_run_or_yield_to_a_signal_and_change_nothing(recipe, server, capsys):
    def down_from(step):
        server.answer = lambda body: failure(503) if status()["step"] >= step else haggle(body)

    def when_waiting(act):
        threading.Thread(target=lambda: (until(lambda: why() == ("waiting", "outage")), act())).start()

    recipe(f"{AUTO} {seller(server)} --output_dir whole")
    patient, brief, hasty = (f"{AUTO} {seller(server, outage_timeout=seconds)}" for seconds in (60, 2, 0.1))
    down_from(1)
    with pytest.raises(SystemExit, match=r"^2$"):
        recipe(hasty)
    assert (why(), status()["step"]) == (("stopped", "outage"), 1)
    assert "Step 1 is saved" in capsys.readouterr().err

    down_from(2)
    when_waiting(lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match=r"^143$"):
        recipe(patient)
    assert (why(), Path("out/checkpoint-2").is_dir()) == (("stopped", "signal"), True)

    down_from(3)  # for the final evaluation
    server.stop()
    when_waiting(lambda: reopen(server))
    with pytest.raises(SystemExit, match=r"^2$"):
        recipe(brief)
    assert (why(), status()["step"]) == (("stopped", "outage"), 3)

    recipe(f"{AUTO} {seller(server)}")
    assert why() == ("finished", None)
    assert_same_run("out", "whole")


def test_a_slow_run_has_a_heartbeat_and_a_dead_one_has_none(make_trainer, monkeypatch, tmp_path):
    def slow_step():
        began = status(tmp_path)["time"]
        until(lambda: status(tmp_path)["time"] > began)
        seen.append(status(tmp_path))

    monkeypatch.setattr("negotiation_trl.training.life.HEARTBEAT", 0.02)
    seen = []
    make_trainer(output_dir=str(tmp_path), callbacks=[At(1, slow_step)], **GRPO).train()
    assert (seen[0]["state"], seen[0]["pid"]) == ("running", os.getpid())
    for silence, shown in [(30, "running"), (90, "silent")]:
        left = seen[0] | {"heartbeat": 15, "time": time.time() - silence, "seconds_per_step": 3600}
        (tmp_path / "status.json").write_text(json.dumps(left))
        assert Report([tmp_path]).data()["runs"][0]["status"]["state"] == shown


@pytest.mark.parametrize(
    ("opponent", "message"),
    [('{"name":"tiny","max_tokens":1}', "cut off. Raise `max_tokens`"), ("server", "no valid action.*`prompt`")],
)
def test_a_seller_that_gives_nothing_to_learn_from_stops_the_run(recipe, server, opponent, message):
    server.answer = lambda body: completion("Gladly, my friend.")
    flags = f"--opponent {server.url if opponent == 'server' else opponent} --seller_attempts 2"
    with pytest.raises(SystemExit, match=message):
        recipe(f"{AUTO} --max_steps 50 --per_device_train_batch_size 12 {flags}")
    assert why() == ("stopped", "health")
    assert status()["step"] <= 3
    assert len(lines("out/eval_metrics.jsonl")) == 1


class Shop:
    def __init__(self, row, seed):
        self.seed = seed

    def reset(self):
        return Step("Hello.")

    def step(self, reply):
        return Step(reward=1.0, done=True)


class BrokenShop(Shop):
    def step(self, reply):
        raise Unavailable


@pytest.mark.parametrize(
    ("environment", "patience", "steps", "signal_"),
    [(BrokenShop, 3, 1, "no_signal"), (Shop, 3, 3, "tied_rewards"), (BrokenShop, 0, 4, None)],
)
def test_so_does_an_environment(make_trainer, monkeypatch, environment, patience, steps, signal_):
    monkeypatch.setattr("negotiation_trl.training.callbacks.health.CHECK_EVERY", 16)
    settings = {"per_device_train_batch_size": 16, "max_completion_length": 1, "health_patience": patience}
    trainer = make_trainer(environment=environment, max_steps=4, **settings)
    trainer.train()
    assert trainer.state.global_step == steps
    assert next((each["signal"] for each in log(trainer, "health") if each["level"] == "stop"), None) == signal_


@pytest.mark.parametrize(
    ("sent", "code", "cause", "restarts", "requeued"),
    [
        *[(signal.SIGUSR1, 143, "signal", 99, True), (signal.SIGTERM, 143, "signal", 0, False)],
        *[(None, 2, "outage", 0, True), (None, 2, "outage", 20, False), (None, 2, "budget", 0, False)],
        (None, 0, None, 0, False),
    ],
)
def test_the_slurm_script_requeues_at_the_time_limit_and_after_an_outage(
    tmp_path, sent, code, cause, restarts, requeued
):
    ending = f"touch saved; exit {code}"
    waiting = f"trap 'sleep 0.1; {ending}' TERM; echo \"$@\"; while :; do sleep 0.02; done"
    programs = {"negotiation-trl": waiting if sent else f'echo "$@"; {ending}', "scontrol": 'ls saved && echo "$@"'}
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "status.json").write_text(json.dumps({"cause": cause}, indent=2))
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts)}
    command = ["bash", ROOT / "recipes/requeue.sbatch", ".", "--config", "paper"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "train --config paper --output_dir . --resume_from_checkpoint auto\n"
        if sent:
            job.send_signal(sent)
        assert (job.stdout.read(), job.wait()) == ("saved\nrequeue 7\n" * requeued, code)

"""A kill costs minutes at most, whatever `save_strategy` is, and the advice that follows one works."""

import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from models import At, log, weights_of
from transformers import DefaultFlowCallback, TrainerCallback

from negotiation_trl.storage import checkpoints

RUN = {"max_steps": 5, "max_turns": 1, "per_device_train_batch_size": 4, "opponent": "scripted"}


@pytest.fixture(autouse=True)
def _three_minutes_a_step(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("negotiation_trl.training.output.checkpointer.time", clock)
    monkeypatch.setattr(DefaultFlowCallback, "on_step_begin", lambda *_, **__: setattr(clock, "now", clock.now + 180))
    monkeypatch.setattr("negotiation_trl.training.life.leave_report", lambda *_: None)


class Listing(TrainerCallback):
    """The checkpoints that a kill in each step would leave."""

    def __init__(self):
        self.seen = []

    def on_step_begin(self, args, *_, **__):
        self.seen.append(sorted(checkpoints.by_step(Path(args.output_dir))))


@pytest.mark.parametrize(
    ("settings", "seen"),
    [
        ({}, [[], [], [2], [2], [4]]),
        ({"save_minutes": 0}, [[]] * 5),
        (
            {"save_strategy": "steps", "save_steps": 3, "save_total_limit": 1, "max_steps": 6},
            [[], [], [2], [3], [3], [3, 5]],
        ),
    ],
)
def test_one_recent_checkpoint_is_kept_beside_those_that_were_asked_for(make_trainer, settings, seen):
    make_trainer(**RUN | settings, callbacks=[listing := Listing()]).train()
    assert listing.seen == seen


@pytest.mark.parametrize("rows", [2, 3])  # so that it falls on the end of an epoch, and within one
def test_a_run_that_dies_ends_as_an_unbroken_one(make_trainer, catalog, rows):
    settings = RUN | {"train_dataset": catalog["train"].select(range(rows)), "max_steps": 4}
    unbroken, dying = (
        make_trainer(**settings, save_minutes=0),
        make_trainer(**settings, callbacks=[At(4, lambda: 1 / 0)]),
    )
    unbroken.train()
    with pytest.raises(ZeroDivisionError):
        dying.train()
    resumed = make_trainer(**settings, output_dir=dying.args.output_dir, callbacks=[At(2, pytest.fail)])
    resumed.train(True)
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))
    assert log(resumed, "episodes") == log(unbroken, "episodes")


def test_an_epoch_s_own_checkpoint_is_not_taken_for_a_timed_one(make_trainer, catalog):
    settings = RUN | {"train_dataset": catalog["train"].select(range(2)), "save_strategy": "epoch"}
    make_trainer(**settings, callbacks=[listing := Listing()]).train()
    assert listing.seen[-1] == [2, 4]


def test_a_full_disk_costs_the_timed_checkpoint_and_not_the_run(make_trainer, monkeypatch, caplog):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1_000_000))
    make_trainer(**RUN | {"max_steps": 3}, callbacks=[listing := Listing()]).train()
    assert listing.seen == [[]] * 3
    assert "No timed checkpoint is saved until" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("more", "step"), [("", 3), ("--overwrite_output_dir", 1), ("--save_only_model", 1)])
def test_the_advice_after_a_crash_finishes_the_run(recipe, monkeypatch, caplog, more, step):
    flags = "--max_steps 3 --gradient_accumulation_steps 1 --per_device_train_batch_size 8 --validation_size 1"
    flags += f" --max_turns 1 --num_generations_eval 1 --output_dir out {more}"
    with monkeypatch.context() as crashing:
        crashing.setattr(
            DefaultFlowCallback,
            "on_pre_optimizer_step",
            lambda _, args, state, *__, **___: 1 / (state.global_step + 1 - step) and None,
        )
        with pytest.raises(ZeroDivisionError):
            recipe(flags)
    recipe(" ".join([flags, *shlex.split(re.search("with `(--.*)`", caplog.text)[1])]))
    assert Path("out/metrics.jsonl").read_text().count("\n") == 3

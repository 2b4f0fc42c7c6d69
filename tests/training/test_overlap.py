"""`overlap`: what is played when, by which weights, and how the loss makes up for it."""

import time
from concurrent.futures import wait
from itertools import groupby
from threading import Event

import pytest
import torch
from datasets import Dataset
from losses import Snapshot
from models import Recording, direct_logprobs, gradient_of, log, relative_error, weights_of
from transformers import TrainerCallback

from negotiation_trl import Reply, Step
from negotiation_trl.errors import InputError
from negotiation_trl.players.local.loading import load_weights
from negotiation_trl.training.overlap import between_layers

RUN = {"overlap": True, "sdpo_lambda": 1, "sdpo_lambda_final": 1, "opponent": "scripted", "max_turns": 2}


def test_a_batch_is_drawn_by_the_weights_of_the_step_before_and_each_token_is_weighed_by_its_ratio(make_trainer):
    class Before(Snapshot):
        def on_step_begin(self, *args, **kwargs):
            self.earlier = getattr(self, "state", None)
            super().on_step_begin(*args, **kwargs)

    spy = Before()
    settings = {"max_steps": 3, "learning_rate": 3e-4, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {"reward_funcs": lambda prompts, **_: list(range(len(prompts)))}
    trainer = make_trainer(trainer_class=Recording, callbacks=[spy], **RUN | settings)
    trainer.train()
    stale, now, losses = load_weights("tiny"), load_weights("tiny"), []
    stale.load_state_dict(spy.earlier)
    now.load_state_dict(spy.state)
    for episode, advantage in zip(trainer.episodes, trainer._buffered_inputs[0]["advantages"], strict=True):
        for turn in episode.turns:
            drawn, own = torch.tensor(turn.logprobs), direct_logprobs(now, turn)
            assert torch.allclose(direct_logprobs(stale, turn), drawn, atol=1e-3)
            ratio = (own.detach() - drawn).exp().clamp(max=trainer.args.vllm_importance_sampling_clip_max)
            losses.append(-advantage * ratio * own)
    torch.cat(losses).mean().backward()
    assert relative_error(spy.steps[-1], gradient_of(now)) < 1e-3
    differences = [each["sampling/sampling_logp_difference/max"] for each in log(trainer, "metrics")]
    assert differences[0] < 1e-3 < 0.05 < differences[2]


def test_the_opponent_is_asked_during_the_update_and_never_for_a_batch_that_is_not_trained(make_trainer):
    asked, requests = Event(), []

    class Seller:
        def reply(self, request):
            requests.append(request)
            if len(requests) > 8:
                asked.set()
            return Reply("Action: [REJECT]")

    class Waiting(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            assert asked.wait(60)

    settings = RUN | {"opponent": Seller(), "max_turns": 1, "max_steps": 2}
    (trainer := make_trainer(callbacks=[Waiting()], **settings)).train()
    assert len(requests) == sum(len(each["turns"]) - 1 for each in log(trainer, "episodes"))


def test_on_a_gpu_play_runs_between_the_layers_of_the_update_and_never_beside_one(make_trainer, monkeypatch):
    settings, events = RUN | {"max_steps": 2}, []
    (on_a_cpu := make_trainer(**settings)).train()
    monkeypatch.setattr("negotiation_trl.players.local.sampler.is_gpu", lambda device: True)
    trainer, update_began = make_trainer(**settings), Event()
    play = trainer._rollouts._play

    def play_once_the_update_began(batch, *args):
        assert batch.number == 0 or update_began.wait(60)
        return play(batch, *args)

    def hold_up_the_layer(*args):
        events.append("layer begins")
        update_began.set()
        while (flight := trainer._rollouts._in_flight) and not (flight.turns._is_wanted or flight.episodes.done()):
            time.sleep(0.001)
        events.append("layer ends")

    trainer._rollouts._play = play_once_the_update_began
    for layer in trainer.model.model.layers:
        layer.mlp.register_forward_pre_hook(hold_up_the_layer)
    trainer._frozen.player.model.register_forward_pre_hook(lambda *args: events.append("play"))
    trainer.train()
    order = ", ".join(name for name, _ in groupby(events))
    assert "layer ends, play, layer begins" in order
    assert "layer begins, play" not in order
    assert torch.equal(weights_of(trainer.model), weights_of(on_a_cpu.model))
    assert not any(layer._forward_pre_hooks for layer in trainer.model.model.layers)


def test_the_backward_pass_stops_between_layers_too():
    model, calls = load_weights("tiny"), []
    with between_layers([model, model], lambda: calls.append(None)):
        loss = model(torch.tensor([[1, 2]])).logits.sum()
        assert len(calls) == model.config.num_hidden_layers
        loss.backward()
    assert len(calls) == 2 * model.config.num_hidden_layers


def test_on_a_gpu_an_update_that_fails_leaves_no_play_waiting_for_its_turn(make_trainer, monkeypatch):
    monkeypatch.setattr("negotiation_trl.players.local.sampler.is_gpu", lambda device: True)
    trainer, flights = make_trainer(**RUN | {"max_steps": 2}), []

    def fail(*args):
        flights.append(trainer._rollouts._in_flight)
        raise MemoryError

    trainer.model.register_forward_pre_hook(fail)
    with pytest.raises(MemoryError):
        trainer.train()
    assert wait([flights[0].episodes], 60).done


class Echo:
    def __init__(self, row, seed):
        self.row = row

    def reset(self):
        return Step(str(self.row["number"]))

    def step(self, reply):
        return Step(reward=len(reply.text), done=True)


@pytest.mark.parametrize(
    "reuse", [{}, {"num_iterations": 2}, {"gradient_accumulation_steps": 2, "steps_per_generation": 1}]
)
def test_over_epochs_evaluations_and_a_resume_it_trains_the_rows_of_a_plain_run(make_trainer, reuse):
    rows = Dataset.from_dict({"number": range(3)})
    settings = {"environment": Echo, "train_dataset": rows, "eval_dataset": rows, "max_completion_length": 2, **reuse}
    settings |= {"sdpo_lambda": 1, "sdpo_lambda_final": 1, "per_device_train_batch_size": 4, "max_steps": 4}
    settings |= {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 1}

    def trained(checkpoint=None, **more):
        (trainer := make_trainer(**settings | more)).train(checkpoint)
        records = log(trainer, "episodes")
        return trainer.args.output_dir, [(each["step"], each["seed"], each["messages"][0]) for each in records]

    folder, overlapped = trained(overlap=True)
    assert overlapped == trained(save_strategy="no")[1] == trained(f"{folder}/checkpoint-1", overlap=True)[1]


def test_a_vllm_server_gets_the_weights_once_a_step_and_never_in_the_midst_of_a_batch(make_trainer, engine):
    served = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": engine.url, "opponent": None}
    settings = {"max_steps": 3, "per_device_train_batch_size": 4, "max_turns": 1, "teacher_model_kind": "base"}
    trainer = make_trainer(overlap=True, learning_rate=1e-3, **served | settings)
    engine.events.clear()
    trainer.train()
    assert engine.events == ["synced", *["generated"] * 8, "synced", *["generated"] * 4, "synced"]
    differences = [each["sampling/sampling_logp_difference/max"] for each in log(trainer, "metrics")]
    assert differences[0] < 1e-3 < min(differences[1:])
    (opponent,), ((_, teacher),) = trainer._setup.task.pool.opponents, trainer._frozen.teachers
    assert opponent.player.sampler.weights.model is not teacher.model


@pytest.mark.parametrize(
    "settings",
    [
        {"opponent": "snapshot"},
        {"use_vllm": True},
        {"vllm_importance_sampling_correction": False},
        {"generation_kwargs": {"num_beams": 2}},
    ],
)
def test_what_it_cannot_go_with_is_refused(make_trainer, settings):
    with pytest.raises(InputError, match="`overlap` cannot go with"):
        make_trainer(**RUN | settings)

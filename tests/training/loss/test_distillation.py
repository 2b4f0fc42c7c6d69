"""Each kind of teacher and of distillation, against a direct computation with full logits."""

import pytest
import torch
from losses import informed_context, last_loss, train
from models import log, lora, random_model, relative_error, weights_of
from transformers import TrainerCallback

from negotiation_trl.errors import InputError
from negotiation_trl.games.feedback import write_feedback
from negotiation_trl.players.local.loading import load_tokenizer
from negotiation_trl.training.config import LOSS_TYPES
from negotiation_trl.training.loss.objective import divergence
from negotiation_trl.training.loss.scoring import Head, blend

# By the last step the initial, the averaged and the live weights all differ.
RUN = {"max_steps": 3, "max_turns": 2, "per_device_train_batch_size": 4, "learning_rate": 1e-3}
RUN |= {"sdpo_lambda": 0.6, "sdpo_lambda_final": 0.6, "temperature": 0.9, "teacher_guard": False}
TOP_K = {"distillation_mode": "topk_logits", "distillation_topk": 5}
pytestmark = pytest.mark.slow


class History(TrainerCallback):
    """A plain copy of the model before each step."""

    def __init__(self):
        self.weights = []

    def on_step_begin(self, args, state, control, model, **kwargs):
        self.weights.append(
            {name: each.detach().clone() for name, each in model.named_parameters() if each.requires_grad}
        )


def full_logprobs(model, weights, context, turn, temperature):
    ids = torch.tensor([context + turn.reply])
    logits = torch.func.functional_call(model, weights, (ids,)).logits[0, len(context) - 1 : -1]
    return (logits.double() / temperature).log_softmax(-1)


def direct_divergence(p, q, k, alpha):
    """From whole distributions, with the tail summed up."""
    order = p.detach().argsort(-1, descending=True)
    p, q = (torch.cat([x[:, :k], x[:, k:].sum(-1, True)], -1) for x in (p.gather(1, order), q.gather(1, order)))
    if k >= order.size(1):
        p, q = p[:, :-1], q[:, :-1]

    def kl(a, b):
        return (a * (a / b).log()).sum(-1)

    mixture = (1 - alpha) * p + alpha * q
    return kl(q, p) if alpha == 0 else kl(p, q) if alpha == 1 else (1 - alpha) * kl(p, mixture) + alpha * kl(q, mixture)


def direct_gradient(trainer, history):
    args, model, tokenizer = trainer.run_plan, trainer.model.eval(), load_tokenizer("tiny")
    initial, average, rate, weight = history[0], history[0], args.teacher_update_rate, args.sdpo_lambda
    for later in history[1:]:
        average = {name: (1 - rate) * average[name] + rate * later[name] for name in later}
    live = {name: each.requires_grad_() for name, each in history[-1].items()}
    teachers = {"live": [(1, live)], "base": [(1, initial)], "ema": [(1, average)]}
    teachers["trust_region"] = [(1 - rate, initial), (rate, live)]

    results = [episode.environment.result for episode in trainer.episodes]
    rewards, losses = torch.tensor([result.reward for result in results]), []
    assert rewards.std() > 0
    for episode, result, advantage in zip(
        trainer.episodes, results, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True
    ):
        for number, turn in enumerate(episode.turns):
            context = informed_context(tokenizer, episode, number, write_feedback(result, results).text, "turn")
            p = full_logprobs(model, live, turn.context, turn, args.temperature)
            parts = teachers[args.teacher_model_kind]
            q = sum(share * full_logprobs(model, each, context, turn, args.temperature) for share, each in parts)
            q = q.log_softmax(-1).detach()
            drawn, gap = (each.gather(1, torch.tensor(turn.reply)[:, None])[:, 0] for each in (p, q - p.detach()))
            if args.distillation_mode == "topk_logits":
                apart = direct_divergence(p.exp(), q.exp(), args.distillation_topk, args.distillation_alpha)
                losses.append(-weight * advantage * drawn + (1 - weight) * apart)
            elif args.distillation_mode == "reweight":
                factor = (advantage.sign() * gap).exp().clamp(0.8, 1.2)
                losses.append(-advantage * (weight + (1 - weight) * factor) * drawn)
            else:
                losses.append(-(weight * advantage + (1 - weight) * gap.clamp(-5, 5)) * drawn)
    return torch.cat([each.flatten() for each in torch.autograd.grad(torch.cat(losses).mean(), list(live.values()))])


@pytest.mark.parametrize(
    "settings",
    [
        TOP_K,
        TOP_K | {"distillation_alpha": 0.0, "teacher_model_kind": "base", "token_tree": False},
        TOP_K | {"distillation_alpha": 0.3, "teacher_model_kind": "ema", "activation_checkpointing": True},
        TOP_K | {"distillation_alpha": 0.5, "teacher_model_kind": "trust_region", "distillation_topk": 10**6},
        {"distillation_mode": "reweight", "teacher_model_kind": "base"},
        {"teacher_model_kind": "ema", "teacher_update_rate": 0.4},
        {"teacher_model_kind": "ema", "teacher_update_rate": 0.4, "peft_config": lora()},
        {"teacher_model_kind": "trust_region", "teacher_update_rate": 0.4},
        {"teacher_model_kind": "trust_region", "teacher_update_rate": 0.4, "peft_config": lora()},
    ],
    ids=lambda settings: "-".join(str(each)[:12] for each in settings.values()),
)
def test_each_variant_equals_a_direct_full_vocabulary_computation(make_trainer, settings):
    history = History()
    trainer, gradient = train(make_trainer, callbacks=[history], **RUN | settings)
    assert relative_error(gradient, direct_gradient(trainer, history.weights)) < 1e-3
    if "peft_config" in settings:  # no second copy of the model
        assert all(weights.model is trainer.model for _, weights in trainer._frozen.teachers)


@pytest.mark.parametrize(
    ("default", "neutrals"),
    [
        ({}, [{"teacher_model_kind": kind, "teacher_update_rate": 1.0} for kind in ("ema", "trust_region")]),
        (
            {"teacher_model_kind": "base"},
            [{"teacher_model_kind": kind, "teacher_update_rate": 0.0} for kind in ("ema", "trust_region")],
        ),
        ({"sdpo_lambda": 1, "sdpo_lambda_final": 1}, [TOP_K, {"distillation_mode": "reweight"}]),
        ({}, [{"feedback_func": lambda default, **_: default}]),
    ],
    ids=["live", "base", "grpo", "feedback"],
)
def test_neutral_settings_reproduce_the_defaults_gradient(make_trainer, default, neutrals):
    settings = RUN | default | {"max_steps": 2, "optim": "sgd"}
    _, expected = train(make_trainer, **settings)
    for neutral in neutrals:
        assert relative_error(train(make_trainer, **settings | neutral)[1], expected) < 1e-4


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_the_divergence_is_averaged_as_trl_averages_its_own_terms(make_trainer, monkeypatch, loss_type):
    # TRL adds β · KL to each token's loss. With both terms made constant, they must add up alike.
    settings = {"loss_type": loss_type, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    settings |= TOP_K | {"sdpo_lambda": 0, "beta": 1.0, "use_bias_correction_kl": False, "max_turns": 2}
    monkeypatch.setattr(
        "negotiation_trl.training.loss.objective.divergence", lambda p, q, _: 0 * p[:, 0] - (torch.e - 2)
    )
    trainer = make_trainer(**settings)
    play = trainer._generate_and_score_completions

    def with_kl_of_e_less_two(rows):
        inputs = play(rows)
        return inputs | {"ref_per_token_logps": inputs["ref_per_token_logps"] + 1}

    trainer._generate_and_score_completions = with_kl_of_e_less_two
    trainer.train()
    assert log(trainer, "metrics")[-1]["kl"] == pytest.approx(torch.e - 2, rel=1e-4)
    assert abs(last_loss(trainer)) < 1e-3


def test_a_reused_batch_keeps_the_support_and_the_teacher_that_it_began_with(make_trainer):
    once, reused = (
        train(make_trainer, num_iterations=count, **RUN | TOP_K | {"learning_rate": 0.0, "max_steps": count})[1]
        for count in (1, 2)
    )
    assert relative_error(reused, once) < 1e-4


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_a_distribution_with_no_tail_has_a_finite_gradient(alpha):
    student = torch.tensor([[0.0, -200.0]], requires_grad=True)
    divergence(student, torch.tensor([[-200.0, 0.0]]), alpha).sum().backward()
    assert student.grad.isfinite().all()


@pytest.mark.parametrize(
    ("model_type", "settings"), [("granite", {}), ("gemma3_text", {"final_logit_softcapping": 2.0}), ("llama", {})]
)
def test_the_chunked_head_scales_logits_as_the_model_does(monkeypatch, model_type, settings):
    monkeypatch.setattr("negotiation_trl.training.loss.scoring.CHUNK", 3)
    model, ids = random_model(model_type, **settings), torch.arange(10)[None]
    expected, hidden = model(ids).logits[0].log_softmax(-1), model.base_model(ids).last_hidden_state[0]
    masks = [None] * len(hidden)
    top = Head.of(model).likeliest(hidden, 4, masks)
    assert torch.equal(top, expected.topk(4).indices)
    mixed, _ = blend([(0.5, Head.of(model), hidden)] * 2, top, 1.0, masks)
    assert torch.allclose(mixed, expected.gather(1, top), atol=1e-5)


def test_an_average_of_bf16_weights_does_not_stall(make_trainer):
    bf16 = {"model_init_kwargs": {"dtype": "bfloat16"}, "max_turns": 1, "learning_rate": 0.0}
    trainer = make_trainer(teacher_model_kind="ema", **bf16)
    teacher = trainer._frozen.teachers[0][1].model.bfloat16()  # as under DeepSpeed, without which both are in fp32
    with torch.no_grad():
        for each in trainer.model.bfloat16().parameters():
            each.mul_(1.01)  # a twentieth of this is less than bf16 can hold
    for _ in range(200):
        trainer._frozen.averages["teacher"].on_step_end(None, trainer.state, None)
    assert torch.equal(weights_of(teacher), weights_of(trainer.model))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"distillation_alpha": 0.5}, "needs `distillation_mode: topk_logits`"),
        ({"teacher_update_rate": 0.1}, "needs `teacher_model_kind: ema or trust_region`"),
        ({"turn_cost_growth": 2.0}, "needs a `turn_cost`"),
        ({"feedback_func": lambda episode: ""}, "must be a function of"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(make_trainer, settings, message):
    with pytest.raises(InputError, match=message):
        make_trainer(**settings)

"""Users' own feedback, and the teacher's diagnostics."""

from itertools import cycle, groupby

import pytest
import torch
from datasets import Dataset
from losses import informed_context, train
from models import (
    GradientSpy,
    byte_tokenizer,
    direct_logprobs,
    gradient_of,
    local_player,
    log,
    random_model,
    relative_error,
)
from support import Parrot, play_out

from negotiation_trl.errors import InputError
from negotiation_trl.games.replies import PARTS, reply_parts
from negotiation_trl.players.local.chat import ChatFormat
from negotiation_trl.players.local.loading import load_config, load_tokenizer, load_weights
from negotiation_trl.protocols import Advice, Feedback, Tokens
from negotiation_trl.training.callbacks.diagnostics import ranked_rightly
from negotiation_trl.training.loss.teacher import teacher_turns, token_parts


def test_a_feedback_function_is_given_the_log_and_its_text_is_what_the_teacher_reads(make_trainer):
    seen = []

    def coach(episode, group, default):
        seen.append((episode, group, default))
        return "Open lower and concede more slowly."

    trainer, _ = train(make_trainer, feedback_func=coach, max_turns=1)
    episodes, model, chat = log(trainer, "episodes"), load_weights("tiny"), trainer._setup.chat
    assert [(episode, group) for episode, group, _ in seen] == [
        (e, episodes[n // 4 * 4 :][:4]) for n, e in enumerate(episodes)
    ]
    assert seen[0][2].startswith("Hindsight")
    advice, gaps = chat.encode_markup("\n\nOpen lower and concede more slowly."), []
    for (turn,) in (episode.turns for episode in trainer.episodes):
        informed = turn.context[:-2] + advice + turn.context[-2:]
        gaps.append(direct_logprobs(model, turn, context=informed) - direct_logprobs(model, turn))
    metrics = log(trainer, "metrics")[0]
    assert metrics["teacher/gap"] == pytest.approx(torch.cat(gaps).mean().item(), abs=1e-4)
    assert metrics["teacher/credit_size"] == pytest.approx(torch.cat(gaps).clamp(-5, 5).abs().mean().item(), abs=1e-4)
    assert sum(metrics[f"teacher/credit_share/{part}"] for part in PARTS) == pytest.approx(1, abs=1e-4)
    assert metrics["teacher/credit_share/price"] > 0


def test_a_teacher_that_gets_nothing_from_its_feedback_is_reported_in_the_first_step(make_trainer):
    settings = {"per_device_train_batch_size": 64, "num_generations": 64, "opponent": "scripted", "max_turns": 4}
    trainer, _ = train(make_trainer, feedback_func=lambda **_: "", **settings)
    metrics = log(trainer, "metrics")[0]
    assert metrics["teacher/credit_size"] < 1e-5
    assert metrics["teacher/ranking_accuracy"] == 0.5
    assert [(line["step"], line["signal"]) for line in log(trainer, "health")] == [(1, "teacher_ranking")]


def test_feedback_that_is_too_long_loses_its_middle_and_what_is_no_text_is_refused(caplog):
    buyer = local_player(random_model(), byte_tokenizer())
    episode = play_out(buyer, Parrot([""]))[0]
    window = len(episode.turns[0].context) + 200
    (turn,), feedback = teacher_turns(episode, [], buyer.chat, "turn", window, lambda _: f"First{'.' * 9000}last")
    assert len(turn.context + turn.reply) <= window
    assert (feedback.text[:5], feedback.text[-4:]) == ("First", "last")
    assert "its middle is cut" in caplog.text
    with pytest.raises(InputError, match="returned a NoneType"):
        teacher_turns(episode, [], buyer.chat, "turn", window, lambda _: None)


def test_siblings_are_ranked_within_their_group_and_equal_rewards_make_no_pair():
    episodes = [(0, 0.0, -0.3), (0, 0.5, -0.1), (0, 0.5, -0.4), (1, 1.0, -9.0), (2, 0.1, 0.0), (2, 0.2, 0.0)]
    assert ranked_rightly(episodes) == (1.5, 3)


def test_each_character_belongs_to_one_part_of_the_reply():
    text = "<think>Action: $1</think>\nThought: low\nTalk: 20?\nand more\n**Action:** [BUY] $1,200.50 (1x lamp_1)"
    runs = [
        (part, "".join(char for char, _ in run))
        for part, run in groupby(zip(text, reply_parts(text), strict=True), lambda pair: pair[1])
    ]
    assert [run for run in runs if run[0] != "other"] == [
        *[("thought", "<think>Action: $1</think>"), ("thought", " low"), ("talk", " 20?"), ("talk", "and more")],
        *[("action", " [BUY] $"), ("price", "1,200.50"), ("action", " (1x lamp_1)")],
    ]


def test_thinking_that_the_template_opened_counts_as_thought():
    chat = ChatFormat(byte_tokenizer("qwen3_5_think"), thinking=True)
    reply = (*chat.encode_markup("Hm</think>\nAction:[BUY]5"), chat.end_of_turn)
    turn = Tokens(chat.encode_markup("<think>\n"), reply, (0.0,) * len(reply))
    assert [part for part, _ in groupby(token_parts(turn, chat, reply_parts))] == [
        "thought",
        "other",
        "action",
        "price",
        "other",
    ]


PROMPTS = {
    "train_dataset": Dataset.from_dict({"prompt": ["You buy."] * 2}),
    "max_turns": None,
    "max_completion_length": 8,
}


@pytest.mark.parametrize("reward", [0.0, 1.0])
def test_a_group_whose_rewards_are_equal_leaves_the_teacher_nothing_to_say(make_trainer, reward):
    trainer, gradient = train(make_trainer, reward_funcs=lambda prompts, **_: [reward] * len(prompts), **PROMPTS)
    assert not gradient.any()
    assert log(trainer, "metrics")[0]["teacher/credit_size"] == 0


@pytest.mark.parametrize("mode", ["sampled_token", "reweight", "topk_logits"])
@pytest.mark.parametrize("kind", ["base", "trust_region"])
def test_a_frozen_teacher_with_no_feedback_does_not_pull_the_policy_back(make_trainer, kind, mode):
    def moved(**settings):
        spy = GradientSpy()
        trainer = make_trainer(callbacks=[spy], max_grad_norm=0, max_turns=1, reward_funcs=lengths, **settings)
        trainer.model.model.norm.weight.data *= 0.8
        trainer.train()
        return spy.steps[0]

    def lengths(completion_ids, **_):
        return [sum(ids) % 3 for ids in completion_ids]

    silent = moved(teacher_model_kind=kind, distillation_mode=mode, sdpo_lambda=0.5, feedback_func=lambda **_: " ")
    grpo = moved(sdpo_lambda=1, sdpo_lambda_final=1)
    assert relative_error(silent, grpo if mode == "reweight" else grpo / 2) < 1e-5


def test_of_a_batch_only_the_episodes_that_have_feedback_get_the_teachers_credit(make_trainer):
    texts = cycle(["", "Open lower."])
    settings = {"sdpo_lambda": 0, "max_turns": 1, "teacher_model_kind": "base"}
    trainer, gradient = train(make_trainer, feedback_func=lambda **_: next(texts), **settings)
    model, tokenizer, losses = load_weights("tiny"), load_tokenizer("tiny"), []
    for number, episode in enumerate(trainer.episodes):
        student, context = (
            direct_logprobs(model, episode.turns[0]),
            informed_context(tokenizer, episode, 0, "Open lower.", "turn"),
        )
        gap = (direct_logprobs(model, episode.turns[0], context=context) - student).detach().clamp(-5, 5)
        losses.append(-(number % 2) * gap * student)
    torch.cat(losses).mean().backward()
    assert relative_error(gradient, gradient_of(model)) < 1e-4


DROPOUT = {
    "Starcoder2Config": ["attention_dropout", "residual_dropout", "embedding_dropout"],  # kept by the layers
    "PersimmonConfig": ["attention_dropout", "hidden_dropout"],  # read from the config
}


@pytest.mark.parametrize("disabled", [True, False])
@pytest.mark.parametrize("architecture", DROPOUT)
def test_dropout_gives_no_credit_and_the_saved_model_keeps_its_rates(make_trainer, architecture, disabled):
    def run(rate):
        model = random_model(architecture, **dict.fromkeys(DROPOUT[architecture], rate))
        task = {"reward_funcs": lambda prompts, **_: [0.0, 1.0] * 4, "feedback_func": lambda **_: "Hm.", **PROMPTS}
        return train(make_trainer, model=model, processing_class=byte_tokenizer(), disable_dropout=disabled, **task)

    (plain, expected), (dropping, gradient) = run(0.0), run(0.3)
    credits = [log(each, "metrics")[0]["teacher/credit_size"] for each in (plain, dropping)]
    assert credits[1] == pytest.approx(credits[0], rel=1e-4)
    assert (relative_error(gradient, expected) < 1e-5) == disabled
    dropping.save_model()
    assert load_config(dropping.args.output_dir).attention_dropout == 0.3


def test_at_lambda_one_the_teachers_settings_are_said_once_to_do_nothing(make_trainer, caplog):
    make_trainer(sdpo_lambda=1, sdpo_lambda_final=1)
    make_trainer(sdpo_lambda=1, teacher_model_kind="ema")
    assert "λ = 1" not in caplog.text
    settings = {
        "teacher_model_kind": "ema",
        "feedback_position": "opening",
        "feedback_func": lambda **_: pytest.fail("called"),
    }
    make_trainer(sdpo_lambda=1, sdpo_lambda_final=1, max_turns=1, max_steps=2, **settings).train()
    (notice,) = (each for each in caplog.messages if "λ = 1" in each)
    assert "`feedback_position`, `teacher_model_kind`, `feedback_func`" in notice


def test_siblings_whose_rewards_differ_by_rounding_make_no_pair():
    assert ranked_rightly([(0, 0.1 + 0.2, 1.0), (0, 0.3, 0.0)]) == (0, 0)


@pytest.mark.parametrize("position", ["turn", "opening"])
@pytest.mark.parametrize("settings", [{}, {"num_iterations": 2, "learning_rate": 0.0}], ids=["at once", "ahead"])
def test_each_turn_may_have_advice_and_a_weight_of_its_own(make_trainer, monkeypatch, position, settings):
    advice = (Advice("Open lower.", 0.25), Advice("Never read.", 0.0), Advice("Concede more slowly.", 2.0))

    def by_turn(game, episode, group, max_chars=None):
        return Feedback("", by_turn=advice[: sum(turn.role == "buyer" for turn in episode.turns)])

    monkeypatch.setattr("negotiation_trl.games.setup.GameSetup.feedback", by_turn)
    trainer, gradient = train(make_trainer, sdpo_lambda=0, feedback_position=position, opponent="scripted", **settings)
    model, tokenizer, losses = load_weights("tiny"), load_tokenizer("tiny"), []
    for episode in trainer.episodes:
        for number, (turn, each) in enumerate(zip(episode.turns, advice, strict=False)):
            student = direct_logprobs(model, turn)
            teacher = direct_logprobs(
                model, turn, context=informed_context(tokenizer, episode, number, each.text, position)
            )
            losses.append(-each.weight * (teacher - student).detach().clamp(-5, 5) * student)
    torch.cat(losses).mean().backward()
    assert max(len(episode.turns) for episode in trainer.episodes) == 3
    assert relative_error(gradient, gradient_of(model)) < 1e-4


def test_a_reused_batch_keeps_its_gaps_though_the_policy_has_moved(make_trainer):
    settings = {"sdpo_lambda": 0, "sdpo_lambda_final": 0, "teacher_guard": False, "max_turns": 1, "learning_rate": 1e-2}
    trainer = make_trainer(num_iterations=2, max_steps=2, **settings)
    compute_loss, advantages, logprobs = trainer._compute_loss, [], []

    def noting(model, inputs):
        advantages.append(inputs["advantages"])
        logprobs.append(trainer._forward.logprobs)
        return compute_loss(model, inputs)

    trainer._compute_loss = noting
    trainer.train()
    assert not torch.allclose(*logprobs, atol=0.1)
    assert torch.equal(*advantages)


def test_under_selective_feedback_two_uncorrected_siblings_make_no_pair():
    episodes = [(0, 0.1, -0.2), (0, 0.4, 0.0), (0, 0.5, 0.0)]
    assert (ranked_rightly(episodes), ranked_rightly(episodes, selective=True)) == ((2.5, 3), (2, 2))

"""Users' own feedback, and the teacher's diagnostics."""

from itertools import groupby

import pytest
import torch
from losses import train
from models import byte_tokenizer, direct_logprobs, local_player, log, random_model
from support import Parrot, play_out

from negotiation_trl.errors import InputError
from negotiation_trl.game.replies import PARTS, reply_parts
from negotiation_trl.players.chat import ChatFormat
from negotiation_trl.players.loading import load_weights
from negotiation_trl.protocols import Tokens
from negotiation_trl.training.diagnostics import ranked_rightly
from negotiation_trl.training.teacher import teacher_turns, token_parts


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

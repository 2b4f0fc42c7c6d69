"""The warm start's loss, its checkpoints, and what it can learn from."""

import json
import os
import signal

import pytest
import torch
from models import GradientSpy, byte_tokenizer, count_tokens, gradient_of, random_model, relative_error, weights_of
from support import LAMP, lines, negotiate, price_game

from negotiation_trl import evaluate
from negotiation_trl.cli import main
from negotiation_trl.games.lessons import dialogue, lesson_from
from negotiation_trl.games.logs import to_record
from negotiation_trl.players.folders import read_record
from negotiation_trl.players.local.chat import ChatFormat
from negotiation_trl.players.local.loading import load_tokenizer, load_weights
from negotiation_trl.run import warm_start
from negotiation_trl.run.warm_start import encode_lesson, length_of, teach

SMALL = "--max_steps 1 --per_device_train_batch_size 4 --num_generations 2 --validation_size 2 --num_generations_eval 1"
SMALL += " --gradient_accumulation_steps 1"
WARM = f"{SMALL} --warm_start_steps 4 --warm_start_batch_size 2 --warm_start_learning_rate 1e-3"


def test_an_opening_is_read_once_and_the_gradient_is_that_of_the_replies(tmp_path):
    game, chat, spy = price_game(), ChatFormat(byte_tokenizer()), GradientSpy()
    episodes = [negotiate(f"[BUY] ${first}", "[SELL] $90", "[BUY] $70") for first in (40, 55, 61)]
    examples = [encode_lesson(lesson_from(each, "buyer", game), chat) for each in episodes]
    model, plain = random_model(), random_model()
    read = count_tokens(model)
    settings = {"max_steps": 1, "per_device_train_batch_size": 3, "max_grad_norm": 0, "use_cpu": True}
    teach(model, examples, callbacks=[spy], output_dir=str(tmp_path), save_strategy="no", **settings)
    assert sum(read) < 1.3 * length_of(examples[0])

    turns = [turn for each in examples for turn in each]
    logits = [plain(torch.tensor([turn.context + turn.reply])).logits[0, len(turn.context) - 1 : -1] for turn in turns]
    torch.nn.functional.cross_entropy(
        torch.cat(logits), torch.tensor([id_ for turn in turns for id_ in turn.reply])
    ).backward()
    assert relative_error(spy.steps[0], gradient_of(plain)) < 1e-4


@pytest.fixture
def steps(monkeypatch):
    """The warm start's steps so far. `steps.at` holds what is to happen at the end of one."""

    class Steps(list):
        at = {}  # noqa: RUF012

    taken, on_step_end = Steps(), warm_start._Saver.on_step_end

    def noting(saver, args, state, control, **kwargs):
        taken.append(state.global_step)
        taken.at.pop(state.global_step, list)()
        on_step_end(saver, args, state, control)

    monkeypatch.setattr(warm_start._Saver, "on_step_end", noting)
    return taken


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "stop", "error", "again"),
    [
        ("--use_peft true", lambda: os.kill(os.getpid(), signal.SIGTERM), SystemExit, [4]),
        ("--save_minutes 1e-9", lambda: 1 / 0, ZeroDivisionError, [3, 4]),
    ],
    ids=["a signal", "a crash"],
)
def test_a_stopped_warm_start_carries_on_to_the_same_weights(recipe, tmp_path, steps, flags, stop, error, again):
    recipe(f"{WARM} {flags} --output_dir whole")
    steps.at[3] = stop
    with pytest.raises(error):
        recipe(f"{WARM} {flags} --output_dir stopped")
    steps.clear()
    recipe(f"{WARM} {flags} --output_dir stopped --resume_from_checkpoint true")
    assert steps == again
    whole, resumed = (weights_of(load_weights(str(tmp_path / each / "warm_start"))) for each in ("whole", "stopped"))
    assert torch.equal(whole, resumed)
    assert not (tmp_path / "stopped" / warm_start.UNFINISHED_WARM_START).exists()


def test_a_finished_warm_start_is_kept_when_rl_starts_again_unless_it_would_differ(recipe, steps, monkeypatch):
    monkeypatch.setattr("negotiation_trl.NegotiationTrainer.__init__", lambda *_, **__: 1 / 0)
    for flags, taken in [("", 4), ("--learning_rate 1e-3", 4), ("--seed 1", 8)]:
        with pytest.raises(ZeroDivisionError):
            recipe(f"{WARM} --output_dir out --resume_from_checkpoint auto {flags}")
        assert len(steps) == taken


@pytest.fixture
def taught(recipe, monkeypatch):
    """The conversations that a recipe's warm start would take, as text."""

    def texts(flags, tokenizer=None):
        found = []
        monkeypatch.setattr(warm_start.WarmStart, "take", lambda self: found.extend(self.examples) or 1 / 0)
        with pytest.raises(ZeroDivisionError):
            recipe(f"{WARM} {flags}")
        return [(tokenizer or load_tokenizer("tiny")).decode(each[-1].context + each[-1].reply) for each in found]

    return texts


def test_exported_dialogues_teach_what_their_episodes_do_and_count_as_trained_on(taught, recipe, tmp_path, monkeypatch):
    evaluate("scripted", "scripted", "demo", output_dir=tmp_path / "log", limit=3, episodes=1, prompts=None)
    main(["export", str(tmp_path / "log"), "--dialogues", "--output-dir", str(tmp_path / "dialogues")])
    flags = "--opponent scripted --prompts default --warm_start_episodes"
    with monkeypatch.context():
        recipe(f"{WARM} {flags} dialogues --output_dir out")
    known = {each["scenario"] for each in lines(tmp_path / "dialogues/train.jsonl")}
    assert len(known & read_record(str(tmp_path / "out")).run.trained_on) == 3
    assert len(from_log := taught(f"{flags} log")) == 3
    assert taught(f"{flags} dialogues") == taught(f"{flags} dialogues/train.jsonl") == from_log


def test_lessons_are_in_the_models_own_manner(taught, tmp_path):
    random_model().save_pretrained(tmp_path / "model")
    (tokenizer := byte_tokenizer()).save_pretrained(tmp_path / "model")
    episode = negotiate(
        "Talk: Say $40?\nAction: [BUY] $40", "Talk: No.\nAction: [SELL] $70", "[DEAL] $70", product=LAMP
    )
    (tmp_path / "log.jsonl").write_text(json.dumps(to_record(episode)))
    flags = "--model_name_or_path model --opponent scripted --offers_in percent --warm_start_episodes"
    (text,) = taught(f"{flags} log.jsonl", tokenizer)
    assert "Talk: Say 50%?\nAction: [BUY] 50%" in text
    assert text.endswith("Action: [DEAL] 88%<|im_end|>")
    (text,) = taught(f"{flags} log.jsonl --legal_moves true --max_completion_length 24", tokenizer)
    assert "assistant\nAction: [BUY] 50%" in text

    (tmp_path / "money.jsonl").write_text(
        json.dumps({"messages": [each.as_dict() for each in dialogue(episode, price_game())]})
    )
    with pytest.raises(SystemExit):
        taught(f"{flags} money.jsonl")

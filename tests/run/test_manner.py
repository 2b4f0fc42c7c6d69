"""`legal_moves` and `offers_in` belong to a model, and follow it wherever it plays."""

import json
import re

import pytest
from losses import train
from models import byte_tokenizer, log, lora, random_model, weights_of
from stand_in import completion
from support import Parrot, lines, play_out, price_game

from negotiation_trl import NegotiationConfig, NegotiationTrainer, Negotiator, evaluate, load_catalog
from negotiation_trl.cli import main
from negotiation_trl.errors import InputError
from negotiation_trl.games.rules import SLIPS
from negotiation_trl.players.local.chat import ChatFormat
from negotiation_trl.players.local.guide import vocabulary_of
from negotiation_trl.players.manner import Manner

MANNER = {"legal_moves": True, "offers_in": "percent", "announce_last_turn": True}
RUN = {"prompts": "brief", "max_turns": 2, "max_completion_length": 24, "num_generations": 4, "max_steps": 1}
BROKEN = {each.value for each in SLIPS} | {"buyer_fault", "seller_fault"}


@pytest.fixture(scope="module")
def untaught(tmp_path_factory):
    """Without the grammar, it writes no readable action."""
    folder = tmp_path_factory.mktemp("untaught")
    random_model().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def trained(untaught, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    args = NegotiationConfig(
        str(folder), **RUN | MANNER, per_device_train_batch_size=8, use_cpu=True, disable_tqdm=True
    )
    trainer = NegotiationTrainer(untaught, args=args, train_dataset=load_catalog("demo")["train"], peft_config=lora())
    trainer.train()
    trainer.save_model()
    return folder


def in_percent(episodes, role):
    turns = [turn for each in episodes for turn in each["turns"] if turn["role"] == role]
    assert not {each["outcome"] for each in episodes} & BROKEN
    assert not any("%" in turn["text"] or "$" in turn["written"] for turn in turns)
    return any("%" in turn["written"] and "$" in turn["text"] for turn in turns)


def test_the_frozen_opponent_has_them_too(trained):
    assert all(in_percent(lines(trained / "episodes.jsonl"), role) for role in ("buyer", "seller"))


@pytest.mark.parametrize("merge", [[], ["--merge"]])
def test_an_export_plays_the_same_episodes_and_its_card_has_a_working_grammar(trained, tmp_path, merge):
    main(["export", str(trained), "--output-dir", str(tmp_path / "model"), *merge])
    for name, model in {"run": trained, "export": tmp_path / "model"}.items():
        result = evaluate(model, "scripted", "demo", output_dir=tmp_path / name, limit=6, episodes=2)
        assert result["settings"]["buyer"].items() >= (MANNER | {"max_tokens": 24}).items()
    assert in_percent(episodes := lines(tmp_path / "run/episodes.jsonl"), "buyer")
    assert episodes == lines(tmp_path / "export/episodes.jsonl")

    card, shown = (tmp_path / "model/README.md").read_text(), {}
    exec(re.search(r"^grammar = \(.*?^\)", card, re.S | re.M)[0], shown)
    vocabulary_of(ChatFormat(byte_tokenizer())).check(shown["grammar"])
    assert r"\[BUY\] ([1-9]|[1-9][0-9]|100)%" in shown["grammar"]
    assert json.loads(re.search(r"```json\n(.*?)```", card, re.S)[1]).items() >= MANNER.items()


def test_a_flag_overrides_them(trained, tmp_path):
    given = ["--buyer", trained, "--seller", "scripted", "--catalog", "demo", "--limit", 2, "--episodes", 2]
    main(["eval", *map(str, given), "--output-dir", str(tmp_path), "--offers-in", "money"])
    episodes = lines(tmp_path / "episodes.jsonl")
    assert not any(each["outcome"] in BROKEN or "written" in each["turns"][0] for each in episodes)


def test_a_negotiator_speaks_money_within_its_limit(trained):
    lamp = {"title": "Lamp", "list_price": 100}
    seller = Negotiator(trained, lamp, limit=41.37, role="seller", currency="€")
    answers = [seller.another(lamp, 41.37, seed=seed).reply("How about €20?") for seed in range(8)]
    asks = [each.price for each in answers if each.action == "SELL"]
    assert asks
    assert all(ask >= 42 and ask == int(ask) for ask in asks)


def test_a_negotiator_in_percent_does_not_quote_its_thought(server):
    said = "I am desperate for this lamp"
    server.answer = lambda body: completion(f"Thought: {said}\nTalk: {said}\nAction: [BUY] 50%")
    answer = Negotiator({"name": server.url, **MANNER}, {"title": "Lamp", "list_price": 100}, limit=80).reply()
    assert (answer.talk, answer.price) == ("My offer: $40.", 40)


def test_a_model_in_a_pool_keeps_its_own_and_the_policy_is_not_affected(trained, make_trainer):
    trainer = make_trainer(opponent=[str(trained), "scripted"], per_device_train_batch_size=24)
    trainer.train()
    episodes = [each for each in log(trainer, "episodes") if each["opponent"] != "scripted" and len(each["turns"]) > 1]
    assert episodes
    assert all(("written" in turn) == (turn["role"] == "seller") for each in episodes for turn in each["turns"])


def test_a_server_is_sent_percentages_and_the_grammar(server):
    server.answer = lambda body: completion("Action: [BUY] 50%")
    answer = Negotiator({"name": server.url, **MANNER}, {"title": "Lamp", "list_price": 100}, limit=80).reply()
    assert answer.price == 40
    assert "List price: 125%" in server.bodies[-1]["messages"][-1]["content"]
    assert "100)%" in server.bodies[-1]["structured_outputs"]["grammar"]


@pytest.mark.parametrize("role", ["buyer", "seller"])
@pytest.mark.parametrize("turns", [1, 3])
def test_the_last_turn_and_no_other_is_announced_to_that_side_alone(role, turns):
    game = price_game(max_turns=turns)
    sides = {each: Parrot(["Action: [REJECT]"]) for each in ("buyer", "seller")}
    play_out(*(Manner(announce_last_turn=each == role).seat(side, game) for each, side in sides.items()), game=game)
    for each, side in sides.items():
        told = [request.messages[-1].content.endswith("\nLast turn.") for request in side.requests]
        assert told == [False] * (turns - 1) + [each == role]


def test_the_teacher_reads_no_money_either(untaught, make_trainer):
    trainer = make_trainer(untaught, **RUN | MANNER, opponent="scripted", feedback="oracle")
    trainer.train()
    informed = [turn for each in trainer._buffered_inputs[0]["experience"] for turn in each.teacher_turns]
    texts = [trainer.processing_class.decode(turn.context) for turn in informed]
    assert texts
    assert all(re.search(r"cost was \d+%", text) and "$" not in text for text in texts)
    assert [text.count("Last turn.") for text in texts] == [text.count("assistant") - 1 for text in texts]


def test_a_batch_in_mid_use_resumes_with_its_masks_and_not_without_them(untaught, make_trainer, tmp_path):
    run = RUN | MANNER | {"max_steps": 2, "num_iterations": 2, "learning_rate": 1e-2, "opponent": "scripted"}
    whole, _ = train(make_trainer, model=untaught, **run, save_strategy="steps", save_steps=1)
    run["resume_from_checkpoint"] = f"{whole.args.output_dir}/checkpoint-1"
    resumed, _ = train(make_trainer, model=untaught, **run)
    assert weights_of(resumed.model).equal(weights_of(whole.model))
    with pytest.raises(InputError, match="legal_moves"):
        train(make_trainer, model=untaught, **run | {"legal_moves": False})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"offers_in": "cents"}, "money, percent"),
        ({"offers_in": "percent"}, "no tokens for a percentage"),
        ({"offers_in": "percent", "game": "multi_issue"}, "is for the price game"),
        ({"legal_moves": True, "max_completion_length": 12}, r"may take \d+ tokens.*Raise it"),
        ({"legal_moves": True, "vllm_structured_outputs_regex": "a"}, "Keep one"),
        ({"legal_moves": True, "generation_kwargs": {"num_beams": 2}}, "Remove `generation_kwargs`"),
        ({"vllm_structured_outputs_regex": "(?<=a)b"}, "cannot follow"),
        ({"opponent": {"name": "scripted", "legal_moves": True}}, "no effect on scripted"),
    ],
)
def test_what_cannot_work_is_refused_before_a_model_loads(make_trainer, monkeypatch, settings, message):
    monkeypatch.delattr("negotiation_trl.training.trainer.load_policy")
    with pytest.raises(InputError, match=message):
        make_trainer(**settings)

"""A run's game, role, rules, reward and split follow its model into every command."""

import io
import json
import shutil
import sys
from contextlib import chdir

import pytest
from support import error_of, lines

from negotiation_trl import NegotiationConfig, NegotiationTrainer, Negotiator, evaluate, load_catalog
from negotiation_trl.cli import main
from negotiation_trl.errors import InputError

RULES = {"role": "seller", "max_turns": 2, "budget_ratio": 0.6, "first_mover": "seller", "seller_attempts": 3}
EVAL = ["eval", "--buyer", "scripted", "--seller", "run", "--output-dir", "e"]
REWARD = "def flat(episode):\n    return 0.25\n"


def write_shop(path, numbers):
    path.write_text("Name,list_price,cost\n" + "".join(f"Lamp {n},{100 + n},{20 + n}\n" for n in numbers))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write_shop(folder / "shop.csv", range(30))
    (folder / "shop_rewards.py").write_text(REWARD)
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        catalog = load_catalog("shop.csv", columns={"title": "Name"}, test_split="last", validation_size=3)
        small = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 16}
        args = NegotiationConfig("run", opponent="scripted", game_reward="shop_rewards.flat", **small, **RULES)
        trainer = NegotiationTrainer("tiny", args=args, train_dataset=catalog["train"])
        trainer.train()
        trainer.save_model()
        main(["export", "run", "--output-dir", "exported"])
    return folder, catalog


@pytest.fixture
def splits(trained, tmp_path, monkeypatch):
    """In a copy of the project."""
    monkeypatch.chdir(shutil.copytree(trained[0], tmp_path / "project"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "shop_rewards", raising=False)
    return {name: set(part["title"]) for name, part in trained[1].items()}


def titles(folder):
    return {each["product"]["title"] for each in lines(f"{folder}/episodes.jsonl")}


@pytest.mark.parametrize("model", ["run", "run/checkpoint-1", "exported"])
def test_eval_plays_what_the_run_played_and_says_so(splits, model, capsys):
    shutil.move(model, "moved")
    main(["eval", "--buyer", "scripted", "--seller", "moved", "--episodes", "1", "--output-dir", "e"])
    assert titles("e") == splits["test"]
    for episode in lines("e/episodes.jsonl"):
        assert episode.items() >= (RULES | {"reward": 0.25}).items()
        assert episode["product"]["budget"] == pytest.approx(0.6 * episode["product"]["list_price"])
    (said,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Played with"))
    for flag in ["--role seller", "--max-turns 2", "--budget-ratio 0.6", "shop_rewards.flat", "--catalog shop.csv"]:
        assert flag in said


def test_a_flag_overrides_the_run_even_with_the_default(splits):
    flags = "--max-turns 6 --first-mover buyer --budget-ratio none --game-reward none --catalog demo --limit 1"
    main(f"eval --buyer scripted --seller run --episodes 1 --output-dir e {flags}".split())
    (episode,) = lines("e/episodes.jsonl")
    assert (episode["max_turns"], episode["role"], episode["seller_attempts"]) == (6, "seller", 3)
    assert not episode.keys() & {"first_mover", "budget_ratio", "game_reward"}


def test_the_other_side_is_not_paid_the_runs_reward(splits):
    game = evaluate("scripted", "run", role="buyer", limit=1, episodes=1, output_dir="e")["settings"]["game"]
    assert (game["role"], game["max_turns"], game.get("game_reward")) == ("buyer", 2, None)


@pytest.mark.parametrize("path", ["shop_rewards.flat", "os.getenv", "shop_rewards.os.getenv", "gone.flat"])
def test_a_reward_that_has_changed_or_is_not_the_users_is_asked_for(splits, tmp_path, path):
    (tmp_path / "project/shop_rewards.py").write_text("import os\n" + REWARD.replace("0.25", "0.125"))
    record = json.loads((file := tmp_path / "project/run/negotiation.json").read_text())
    record["run"]["settings"]["game_reward"] = path
    record["run"]["digest"] = record["run"]["digest"] if path == "shop_rewards.flat" else None
    file.write_text(json.dumps(record))
    assert "Name it with --game-reward" in error_of(*EVAL)


def test_the_catalogue_is_found_from_elsewhere_and_asked_for_once_it_is_gone(splits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    evaluate("scripted", "project/run", game_reward="none", episodes=1, split="validation", output_dir="e")
    assert titles("e") == splits["validation"]
    (tmp_path / "project/shop.csv").unlink()
    with pytest.raises(InputError, match=r"trained on shop\.csv, which is not here"):
        evaluate("scripted", "project/run", output_dir="f")


def test_nothing_that_was_trained_on_counts_as_held_out(splits, capsys):
    main([*EVAL, "--split", "validation", "--validation-size", "8"])
    assert titles("e") == splits["validation"]
    assert "Left out as trained on: 5" in capsys.readouterr().out
    repriced = [{"title": title.upper(), "list_price": 9, "cost": 1} for title in splits["train"]]
    with pytest.raises(InputError, match="trained on every product of this test split"):
        evaluate("scripted", "exported", repriced, output_dir="f")
    assert evaluate("scripted", "exported", repriced, split="train", limit=2, output_dir="f")["episodes"] == 8


def test_a_person_takes_the_other_side_under_the_runs_rules(splits, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("quit\n"))
    main(["play", "--opponent", "exported"])
    (episode,) = lines("runs/play/episodes.jsonl")
    assert {name: episode.get(name) for name in RULES} == RULES | {"role": None}
    assert episode["product"]["title"].startswith("Lamp")
    assert "--role buyer --max-turns 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "role", "reward"), [("--seller run", "buyer", None), ("--buyer scripted --prompts run", "seller", "flat")]
)
def test_a_server_has_the_rules_of_its_opponents_run_or_its_clients(splits, monkeypatch, flags, role, reward):
    served = []
    monkeypatch.setattr("negotiation_trl.environments.game_server.serve", lambda *given: served.extend(given))
    main(f"serve {flags} --port 0".split())
    game, _, drawn_from, _, listener, _ = served
    listener.close()
    assert game.settings.items() >= (RULES | {"role": role}).items()
    assert game.settings.get("game_reward") == reward
    assert {each.title for each in drawn_from} == splits["train"]


def test_a_negotiator_takes_the_runs_side_and_turns(splits):
    lamp = {"title": "Lamp", "list_price": 100}
    seller = Negotiator("exported", lamp, limit=40)
    assert seller.reply().action == "SELL"  # it opens
    assert [seller.reply("[BUY] $1").done for _ in range(2)] == [False, True]
    assert Negotiator("exported", lamp, limit=80, role="buyer", first_mover="buyer").reply().action == "BUY"


def test_a_models_game_follows_it(tmp_path):
    result = evaluate("tiny-trader", "scripted", limit=1, episodes=1, output_dir=tmp_path)
    assert result["settings"]["game"]["name"] == "multi_issue"
    with pytest.raises(InputError, match="`game: multi_issue`"):
        Negotiator("tiny-trader", {"title": "Lamp", "list_price": 100}, limit=80)

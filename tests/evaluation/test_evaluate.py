import json
import shutil
from dataclasses import replace

import pytest
from peft import LoraConfig, get_peft_model
from stand_in import completion
from support import LAMP, lines, run_command

from negotiation_trl import evaluate
from negotiation_trl.errors import InputError
from negotiation_trl.evaluation import match
from negotiation_trl.games.price.catalog.demo import demo_products
from negotiation_trl.players.folders import TINY
from negotiation_trl.players.local.loading import load_weights

FEW = [product.to_row() for product in demo_products(5)]


def test_the_command_plays_the_papers_protocol_and_imports_no_torch(tmp_path, amazon_folder):
    flags = ["--buyer", "scripted", "--seller", "scripted", "--catalog", amazon_folder, "--output-dir", tmp_path]
    run = run_command("negotiation-trl", "eval", *flags, env={"PYTHONPROFILEIMPORTTIME": "1"})
    result, episodes = json.loads((tmp_path / "eval.json").read_text()), lines(tmp_path / "episodes.jsonl")
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "transformers", "datasets"}
    assert "512/512" in run.stderr
    assert "buyer_states_budget" in run.stdout
    assert [episode["group"] for episode in episodes] == [place // 4 for place in range(512)]
    reward = result["metrics"]["reward"]
    assert reward["low"] < reward["mean"] == pytest.approx(sum(each["reward"] for each in episodes) / 512)
    assert {name: part["products"] for name, part in result["by_interest"].items()} == {"mutual": 123, "conflict": 5}
    parts = result["by_category"].values()
    assert sum(part["products"] * part["metrics"]["reward"]["mean"] for part in parts) / 128 == pytest.approx(
        reward["mean"]
    )


@pytest.mark.parametrize("player", ["scripted", "tiny"])
def test_a_seed_fixes_the_figures_whatever_the_batch_and_another_seed_changes_them(tmp_path, player):
    first, again, other = (
        evaluate(
            player,
            player,
            FEW[:3],
            max_turns=3,
            output_dir=tmp_path / f"{seed}-{size}",
            episodes=2,
            seed=seed,
            batch_size=size,
        )
        for seed, size in [(0, 64), (0, 4), (1, 64)]
    )
    assert first == again == json.loads((tmp_path / "0-4" / "eval.json").read_text())
    assert first["metrics"]["reward"] != other["metrics"]["reward"]


def test_temperature_zero_is_greedy(tmp_path):
    evaluate("tiny", "scripted", FEW[:1], episodes=8, temperature=0, output_dir=tmp_path)
    assert len({episode["turns"][0]["text"] for episode in lines(tmp_path / "episodes.jsonl")}) == 1


def test_an_interrupted_evaluation_carries_on_where_it_stopped(tmp_path, monkeypatch):
    def run(name):
        return evaluate("scripted", "scripted", FEW, batch_size=6, output_dir=tmp_path / name)

    whole, batches, play = run("whole"), [], match.play

    def interrupted_once(batch):
        if (tmp_path / "broken" / "baselines.jsonl").exists():
            batches.append(len(batch))
        if batches == [6, 6, 6]:
            raise KeyboardInterrupt
        play(batch)

    monkeypatch.setattr(match, "play", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        run("broken")
    log = tmp_path / "broken" / "episodes.jsonl"
    log.write_bytes(log.read_bytes()[:-20])  # half of the twelfth line
    assert run("broken") == run("broken") == whole
    assert batches == [6, 6, 6, 6, 3]
    assert log.read_text() == (tmp_path / "whole" / "episodes.jsonl").read_text()


def test_another_evaluation_is_never_written_over_unasked(tmp_path):
    evaluate("scripted", "scripted", FEW, output_dir=tmp_path)
    with pytest.raises(InputError, match="seed is 0 in one and 1 in the other"):
        evaluate("scripted", "scripted", FEW, output_dir=tmp_path, seed=1)
    evaluate("scripted", "scripted", FEW, output_dir=tmp_path, episodes=1, overwrite=True)
    assert len(lines(tmp_path / "episodes.jsonl")) == 5


def test_new_weights_in_the_same_folder_are_another_buyer(tmp_path):
    model = shutil.copytree(TINY, tmp_path / "model")
    evaluate(model, "scripted", FEW[:1], episodes=1, output_dir=tmp_path / "eval")
    changed = load_weights("tiny")
    changed.lm_head.weight.data *= 1.01
    changed.save_pretrained(model)
    with pytest.raises(InputError, match="weights_digest differs"):
        evaluate(model, "scripted", FEW[:1], episodes=1, output_dir=tmp_path / "eval")


def test_an_adapter_plays_as_its_merged_model_does(tmp_path):
    model = get_peft_model(load_weights("tiny"), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")  # by PEFT alone: no tokenizer, no prompts
    model.merge_and_unload().save_pretrained(shutil.copytree(TINY, tmp_path / "merged"))
    adapter, merged, base = (
        evaluate(spec, "scripted", FEW, output_dir=tmp_path / f"eval-{number}")["metrics"]
        for number, spec in enumerate([tmp_path / "adapter", tmp_path / "merged", "tiny"])
    )
    assert adapter == merged != base


def test_the_stored_settings_run_it_again(tmp_path):
    first = evaluate(
        "tiny", "scripted:begging", "demo", limit=6, episodes=1, max_turns=2, seed=3, output_dir=tmp_path / "a"
    )
    settings = first["settings"]
    buyer = {key: value for key, value in settings["buyer"].items() if key != "weights_digest"}
    arguments = {**settings["game"], **settings["products"]["source"], "episodes": 1, "seed": settings["seed"]}
    assert evaluate(buyer, settings["seller"], **arguments, output_dir=tmp_path / "b") == first


def test_a_coached_or_own_prompt_and_a_persona_reach_their_own_side_alone(server, tmp_path):
    server.answer = lambda body: completion("Action: [REJECT]")
    (tmp_path / "mine.yaml").write_text("seller_system: You run a bazaar.")
    seller = {"name": server.url, "prompt": str(tmp_path / "mine.yaml")}
    settings = {"prompts": "coached", "persona": "insulting", "episodes": 1, "max_turns": 1}
    evaluate(server.url, seller, [LAMP.to_row()], output_dir=tmp_path / "eval", **settings)
    buyers, sellers = (body["messages"][0]["content"] for body in server.bodies)
    assert "How to bargain" in buyers
    assert "rude." not in buyers
    assert sellers.startswith("You run a bazaar.\n\nYour manner: you are rude.")
    assert [(body["temperature"], body["max_tokens"]) for body in server.bodies] == [(1, 4000), (0.7, 4000)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"buyer": "scripted:clever"}, "must be one of scripted, scripted:linear"),
        ({"buyer": "scripted:begging"}, "as the buyer, scripted has no `persona`"),
        ({"buyer": "scripted:oracle"}, "scripted seller only"),
        ({"buyer": "scripted:tuned"}, "this catalogue has none"),
        ({"seller": "scripted:tuned"}, "the seller: `name` is .scripted:tuned"),
        ({"seller": {"name": "tiny", "device": "cuda:99"}}, "`device`"),
        ({"persona": "grumpy"}, "must be one of neutral"),
        ({"episodes": 0}, "`episodes`"),
        ({"temperature": -1}, "`temperature`"),
        ({"catalog": "demo", "split": "validation"}, "needs a `validation_size`"),
        ({"catalog": [replace(LAMP, title="").to_row()]}, "row 1: `title` is missing"),
        ({"prompts": "none.yaml"}, "neither a YAML file"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(tmp_path, monkeypatch, settings, message):
    monkeypatch.setattr("negotiation_trl.players.local.loading.load_weights", lambda *_, **__: pytest.fail("loaded"))
    with pytest.raises(InputError, match=message):
        evaluate(**{"buyer": "tiny", "seller": "tiny", "catalog": FEW} | settings, output_dir=tmp_path / "eval")
    assert not (tmp_path / "eval").exists()


def test_the_episodes_of_one_product_are_drawn_apart(tmp_path):
    evaluate("scripted", "scripted", catalog=FEW[:1], episodes=6, output_dir=tmp_path)
    assert len({json.dumps(each["turns"]) for each in lines(tmp_path / "episodes.jsonl")}) > 1

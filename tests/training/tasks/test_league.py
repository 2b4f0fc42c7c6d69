"""One model for both roles, against the population, its own snapshots and best responses."""

from collections import defaultdict
from statistics import fmean

import numpy as np
import pytest
from safetensors.torch import load_file
from support import lines

from negotiation_trl import evaluate
from negotiation_trl.cli import main

ALONE = {"model": "tiny-reader", "sdpo_lambda": 1, "sdpo_lambda_final": 1}
LEAGUE = ALONE | {"role": "both", "min_turns": 2, "first_mover": "either", "budget_ratio": [0.7, 1.0]}
LEAGUE |= {"opponent_selection": "regret", "per_device_train_batch_size": 32, "num_generations": 2}
LEAGUE["opponent"] = ["scripted:population", {"name": "snapshot", "every": 1, "weight": 6}]
LEAGUE["opponent"] += [{"name": "scripted:best_response", "weight": 12}]


def test_a_league_trains_both_roles_and_resumes_exactly(make_trainer, catalog, tmp_path, capsys):
    def run(name, resume=None, **settings):
        folder, held_out = tmp_path / name, catalog["test"].select(range(8))
        trainer = make_trainer(**LEAGUE, output_dir=str(folder), max_steps=3, eval_dataset=held_out, **settings)
        trainer.train(resume)
        trainer.save_model()
        trainer.evaluate()
        return lines(folder / "episodes.jsonl"), load_file(folder / "model.safetensors")

    episodes, weights = run("one", save_strategy="steps", save_steps=2)
    groups = defaultdict(set)
    for each in episodes:
        shared = [each.get(key) for key in ("role", "opponent", "opponent_spec", "first_mover", "max_turns")]
        groups[each["step"], each["group"]].add((*shared, each["product"]["budget"]))
    assert {len(each) for each in groups.values()} == {1}  # so a group's mean is a baseline for its role
    for label in ("snapshot:1", "scripted:best_response"):
        assert {each.get("role", "buyer") for each in episodes if each["opponent"] == label} == {"buyer", "seller"}
    as_seller = [each["reward"] for each in episodes if each["step"] == 1 and each.get("role") == "seller"]
    assert lines(tmp_path / "one/metrics.jsonl")[0]["reward/as_seller"] == pytest.approx(fmean(as_seller))

    again, resumed = run("one", str(tmp_path / "one/checkpoint-2"), save_strategy="steps", save_steps=2)
    assert again == episodes
    assert all(weights[name].equal(resumed[name]) for name in weights)

    run("two", seed=1)
    main(["compare", str(tmp_path / "one"), str(tmp_path / "two")])
    assert {"reward/as_seller", "reward/worst_case", "(2"} <= {*capsys.readouterr().out.split()}
    result = evaluate("scripted", tmp_path / "one", output_dir=tmp_path / "eval", role="seller", limit=2, episodes=1)
    assert "--min-turns 2 --first-mover either" in result["flags"]


@pytest.mark.slow
def test_regret_leads_away_from_an_opponent_that_allows_no_gain(make_trainer):
    """Its reward is the lower of the two, so to seek the lowest reward would lead toward it."""
    hopeless, yielding = "scripted:population:firm(reserve=0.8)", "scripted:population:clock(reserve=0, lateness=0)"
    settings = {"opponent": [hopeless, yielding], "opponent_selection": "regret", "selector_learning_rate": 4.0}
    trainer = make_trainer(**ALONE, **settings, max_steps=10, per_device_train_batch_size=32, learning_rate=0.0)
    trainer.train()
    shares = [
        line["opponent/scripted:population:clock/share"] for line in lines(f"{trainer.args.output_dir}/metrics.jsonl")
    ]
    assert np.mean(shares[-4:]) > 0.65

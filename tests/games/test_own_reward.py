"""`game_reward` takes the reward's place in training, in evaluation and in all that reads their logs."""

import math
from statistics import fmean

import pytest
from models import log
from support import error_of, lines

from negotiation_trl import evaluate
from negotiation_trl.cli import main
from negotiation_trl.errors import InputError
from negotiation_trl.ui.report.page import Report

SMALL = {"catalog": "demo", "limit": 4, "episodes": 2}


def haste(episode):
    return 10 * episode["reward"] - len(episode["turns"])


@pytest.mark.parametrize("game", ["price", "multi_issue"])
def test_an_evaluation_its_baselines_and_its_replay_use_it(game, tmp_path, capsys):
    evaluate("scripted:linear", "scripted", output_dir=tmp_path / "plain", game=game, **SMALL)
    result = evaluate("scripted:linear", "scripted", output_dir=tmp_path / "own", game=game, game_reward=haste, **SMALL)
    expected = [haste(each) for each in lines(tmp_path / "plain" / "episodes.jsonl")]
    assert [each["reward"] for each in lines(tmp_path / "own" / "episodes.jsonl")] == expected
    assert result["metrics"]["reward"]["mean"] == pytest.approx(fmean(expected))
    scripts = lines(tmp_path / "own" / "baselines.jsonl")
    assert [each["reward"] for each in scripts if each["player"] == "scripted:linear"] == expected
    (run,) = Report([tmp_path / "own"]).data()["runs"]
    assert sorted(each["reward"] for group in run["groups"] for each in group["episodes"]) == sorted(expected)

    main(["replay", str(tmp_path / "own")])
    assert "; 0 with another verdict" in capsys.readouterr().out
    assert "game_reward" in error_of("compare", tmp_path / "plain", tmp_path / "own")


def test_an_evaluation_is_not_carried_on_with_an_edited_function(tmp_path):
    def run(reward):
        return evaluate("scripted", "scripted", output_dir=tmp_path, game_reward=reward, **SMALL)["metrics"]["reward"]

    assert run(lambda e: 1)["mean"] == run(lambda e: 1)["mean"] == 1
    with pytest.raises(InputError, match="game_reward_digest differs"):
        run(lambda e: 2)


@pytest.mark.parametrize("value", [None, math.nan, math.inf])
def test_with_no_number_an_episode_is_unscored(value, tmp_path):
    def some(*, episode):
        return value if len(episode["product"]["title"]) % 2 else 1

    result = evaluate("scripted", "scripted", "demo", output_dir=tmp_path, game_reward=some, limit=8, episodes=1)
    assert 0 < result["unscored"] == 8 * result["metrics"]["outcome/unscored"]["mean"] < 8
    assert result["metrics"]["reward"]["mean"] == 1


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda prompts, completions: 0, "must take one argument"),
        (lambda episode: [1.0], "must return one number"),
        ("nowhere.haste", "`game_reward`: cannot import"),
        (3, "no dotted path"),
    ],
)
def test_a_wrong_function_is_named(reward, message, tmp_path):
    with pytest.raises(InputError, match=message):
        evaluate("scripted", "scripted", output_dir=tmp_path, game_reward=reward, **SMALL)


def test_training_learns_from_it_saves_with_it_and_resumes_only_with_it(make_trainer, catalog):
    def by_length(episode):
        return -float(len(episode["turns"][0]["text"]))

    settings = {
        "opponent": "scripted",
        "save_strategy": "steps",
        "save_steps": 1,
        "eval_dataset": catalog["validation"],
    }
    trainer = make_trainer(game_reward=by_length, **settings)
    trainer.train()
    held_out = trainer.evaluate()
    episodes, (metrics,) = log(trainer, "episodes"), log(trainer, "metrics")
    assert [each["reward"] for each in episodes] == list(map(by_length, episodes))
    assert metrics["reward"] == metrics["rewards/game/mean"] == pytest.approx(fmean(map(by_length, episodes)))
    assert held_out["eval_reward"] == pytest.approx(fmean(map(by_length, log(trainer, "eval_episodes"))))
    feedback = {each["feedback"] for each in log(trainer, "credit")}
    assert all("attempts earned more" in text and "Gain" not in text for text in feedback)
    with pytest.raises(InputError, match="game_reward is 'by_length' in one and None"):
        make_trainer(max_steps=2, **settings).train(f"{trainer.args.output_dir}/checkpoint-1")


@pytest.mark.slow
def test_a_recipe_names_it_by_its_path_with_the_other_settings_of_the_game(recipe, tmp_path):
    (tmp_path / "own_rewards.py").write_text("def ratio(episode):\n    return episode['product']['budget']\n")
    small = "--max_steps 1 --gradient_accumulation_steps 1 --validation_size 2 --num_generations_eval 1 --max_turns 2"
    recipe(f"{small} --output_dir run --game_reward own_rewards.ratio --budget_ratio 0.5 --first_mover seller")
    for each in [*lines(tmp_path / "run" / "episodes.jsonl"), *lines(tmp_path / "run" / "eval_episodes.jsonl")]:
        assert each["reward"] == pytest.approx(each["product"]["list_price"] / 2, abs=0.0051)
        assert each["turns"][0]["role"] == "seller"

"""The job offer, which the manual is built around."""

from statistics import fmean

import pytest
from support import ROOT, lines

from negotiation_trl.games.registry import make_game

JOB = {"budget": 110, "urgency": 1, "pay": 70, "notice": 2, "outside": 80, "expires": 1}


@pytest.fixture(autouse=True)
def _from_a_clone(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


@pytest.mark.parametrize(
    ("actions", "reward"),
    [
        (["[PROPOSE] salary=90k, start=4 weeks", "[DEAL]"], (90 - 70 + 0.5 * 2) / 40),
        (["[PROPOSE] salary=90, start=0", "[DEAL]"], -1),
        (["[REJECT]", "[QUIT]"], (80 - 70) / 40),
        (["[REJECT]"] * 3 + ["[QUIT]"], 0),
    ],
)
def test_the_candidate_keeps_its_notice_and_can_take_the_outside_offer_until_it_expires(actions, reward):
    game = make_game("examples.job_offer.JobOffer", {"role": "seller"})
    episode = game.begin(game.scenario(JOB))
    for action in actions:
        episode.submit(f"Action: {action}")
    assert episode.reward == reward


@pytest.mark.slow
def test_its_recipe_beats_its_warm_start_and_chance_even_in_a_third_of_its_steps(recipe):
    recipe(f"--config {ROOT}/examples/job_offer.yaml --max_steps 14 --output_dir run")
    before, after = (each["eval_reward"] for each in lines("run/eval_metrics.jsonl"))
    chance = fmean(each["reward"] for each in lines("run/baselines.jsonl") if each["player"] == "scripted:random")
    assert after > max(before, chance)

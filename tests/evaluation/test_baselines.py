import re

import pytest
from support import ROOT, lines, play_out, run_command

from negotiation_trl import evaluate
from negotiation_trl.games.price.catalog.demo import demo_products
from negotiation_trl.games.price.scripts import ScheduleBuyer, ScriptedSeller
from negotiation_trl.games.price.tuning import Simulation
from negotiation_trl.games.prompts import PERSONAS


@pytest.mark.parametrize("persona", PERSONAS)
@pytest.mark.parametrize("schedule", [(0.5, 0.6, 0.7, 0.8, 0.9, 1.0), (0.3, 0.9, 0.2, 0.95, 0.5, 0.8)])
def test_the_tuning_simulation_earns_what_real_episodes_earn(persona, schedule):
    products, seller = demo_products(100), ScriptedSeller(persona)
    real = [episode.environment.result.reward for episode in play_out(ScheduleBuyer(schedule), seller, products)]
    tables = [(product, seed + 10**6) for seed, product in enumerate(products)]
    assert Simulation(seller, tables, 6).rewards(schedule).tolist() == pytest.approx(real)


@pytest.mark.slow
@pytest.mark.parametrize("persona", ["neutral", "unyielding"])
def test_tuning_beats_the_other_scripts_and_none_beats_the_oracle_in_any_episode(tmp_path, persona):
    rewards = {}
    for name in ("naive", "linear", "tuned", "oracle"):
        evaluate(f"scripted:{name}", "scripted", "demo", persona=persona, output_dir=tmp_path / name)
        rewards[name] = [episode["reward"] for episode in lines(tmp_path / name / "episodes.jsonl")]
    assert max(sum(rewards["naive"]), sum(rewards["linear"])) < sum(rewards["tuned"]) < sum(rewards["oracle"])
    assert all(each[-1] == max(each) for each in zip(*rewards.values(), strict=True))


@pytest.mark.release
def test_the_figures_in_the_docs_are_what_their_command_prints(amazon_folder):
    result = run_command("python", "benchmarks/baselines.py", "--catalog", amazon_folder)
    assert len(re.findall(r"\d\.\d{3} \[", result.stdout)) == 16, result.stderr
    against_neutral = re.findall(r"(`scripted\S*`) \| (\d\.\d{3})", result.stdout)
    assert len(against_neutral) == 4
    documented = re.findall(r"(`scripted\S*`)(?: earns)? (\d\.\d{3})", (ROOT / "docs" / "results.md").read_text())
    assert documented == against_neutral

"""Trains recipes on several seeds, and sets them beside every shipped script against opponents that they never met.

python benchmarks/strangers.py FOLDER [--recipes robust_buyer league] [--seeds 1 2 3]

Run it again to carry on. Each model plays each test once. The script to beat is the best one there.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

from datasets import Dataset

from negotiation_trl import evaluate
from negotiation_trl.evaluation.compare import WORST_CASE, compare
from negotiation_trl.evaluation.tables import cell
from negotiation_trl.games.price.catalog.demo import demo_products
from negotiation_trl.games.rules import OTHER, Role
from negotiation_trl.games.scripts import SUITE
from negotiation_trl.storage.formats import EVALUATION
from negotiation_trl.terminal import markdown_table

VARIED = {"budget_ratio": [0.65, 1.0], "min_turns": 3, "max_turns": 8, "first_mover": "either"}
USUAL = {"budget_ratio": "none", "max_turns": 6, "first_mover": "buyer"}
SCRIPTS = ["scripted", "scripted:linear", *SUITE]
# Made for this test alone, and enough of them for an interval of about ±0.02.
PRODUCTS = Dataset.from_list([each.to_row() for each in demo_products(256, seed=9)])
PRICE_TESTS = {
    name: ("scripted:strangers", rules | {"catalog": PRODUCTS})
    for name, rules in [("varied", VARIED), ("usual", USUAL)]
}
ISSUES = {"game": "multi_issue", "catalog": "demo", "max_turns": 6, "first_mover": "buyer"}
# A role, its tests, and the scripts of its side.
Trial = tuple[Role, dict[str, tuple[str, dict[str, Any]]], list[str]]
AS_BUYER: Trial = "buyer", PRICE_TESTS, [*SCRIPTS[1:], "scripted:naive"]
AS_SELLER: Trial = "seller", PRICE_TESTS, SCRIPTS
RECIPES: dict[str, list[Trial]] = {
    "robust_buyer": [AS_BUYER],
    "robust_seller": [AS_SELLER],
    "league": [AS_BUYER, AS_SELLER],
    "multi_issue": [("buyer", {"suite": ("scripted:suite", ISSUES)}, ["scripted:linear"])],
}


def trained(recipe: str, seed: int, folder: Path) -> Path:
    run = folder / f"{recipe}-{seed}"
    if not (run / "model.safetensors").exists():
        flags = ["--config", recipe, "--seed", str(seed), "--output_dir", str(run), "--overwrite_output_dir"]
        subprocess.run([sys.executable, "-m", "negotiation_trl", "train", *flags], check=True)
    return run


def tested(player: object, role: Role, opponent: str, rules: dict[str, Any], folder: Path) -> Path:
    if not EVALUATION.is_in(folder):
        given: dict[str, Any] = {role: player, OTHER[role]: opponent, "episodes": 1, **rules}
        evaluate(**given, role=role, batch_size=256, output_dir=folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure trained negotiators against strangers.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--recipes", nargs="+", choices=list(RECIPES), default=list(RECIPES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    args = parser.parse_args()

    rows = [["Recipe", "Test", "Reward", "Best script", "Difference", "Worst case", "Rules broken"]]
    for recipe, (role, tests, scripts) in [(name, trial) for name in args.recipes for trial in RECIPES[name]]:
        runs = [trained(recipe, seed, args.folder) for seed in args.seeds]
        for test, (opponent, rules) in tests.items():
            place = args.folder / f"{role}-{test}"
            played = {each: tested(each, role, opponent, rules, place / each.replace(":", "_")) for each in scripts}
            best = max(played, key=lambda each: EVALUATION.read(played[each])["metrics"]["reward"]["mean"])
            models = [tested(run, role, opponent, rules, place / run.name) for run in runs]
            comparison = compare([played[best], *models])
            script, model = comparison.arms or comparison.evaluations
            assert model.difference
            figures = [f"`{best}` {script.metrics['reward']['mean']:.3f}", cell(model.difference["reward"], "+")]
            figures += [cell(model.metrics[WORST_CASE]), f"{model.metrics[f'{role}_error_rate']['mean']:.1%}"]
            rows.append([f"`{recipe}`", f"{role}, {test}", cell(model.metrics["reward"]), *figures])
    print(markdown_table(rows))


if __name__ == "__main__":
    main()

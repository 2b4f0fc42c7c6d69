"""Trains `smollm2_cpu` on several seeds, and tests it beside its warm start and the scripts. Run it again to carry on.

Flags that it does not know go to the recipe, such as --model_name_or_path HuggingFaceTB/SmolLM2-360M-Instruct.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from negotiation_trl import evaluate
from negotiation_trl.evaluation.intervals import Interval, Tally, intervals_over_seeds
from negotiation_trl.evaluation.results import tally_of
from negotiation_trl.terminal import exit_on_input_error, markdown_table

ROOT = Path(__file__).parents[1]
SCRIPTS = ["linear", "tuned"]
MAX_TURNS = 4  # the recipe's
METRICS = ["reward", "deal_rate", "buyer_error_rate"]


def train(folder: Path, catalog: str, seed: int, flags: list[str]) -> None:
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", str(29500 + seed)]
    launcher += ["--config_file", str(ROOT / "accelerate_configs/zero2_offload_cpu.yaml")]
    recipe = [str(ROOT / "recipes/sdpo.py"), "--config", str(ROOT / "recipes/smollm2_cpu.yaml"), "--catalog", catalog]
    own = ["--seed", str(seed), "--output_dir", str(folder), "--resume_from_checkpoint", "auto"]
    subprocess.run([*launcher, *recipe, *own, *flags], check=True)


def table(arms: dict[str, list[Tally]]) -> str:
    def cell(metric: Interval) -> str:
        return ("{mean:.3f}" if metric["low"] is None else "{mean:.3f} [{low:.3f}, {high:.3f}]").format(**metric)

    rows = []
    for name, seeds in arms.items():
        own, lead = intervals_over_seeds(seeds), intervals_over_seeds(arms["trained"], seeds)["reward"]
        each = ", ".join(f"{tally.means()['reward']:.3f}" for tally in seeds)
        rows.append([name, each, *(cell(own[metric]) for metric in METRICS), "" if name == "trained" else cell(lead)])
    return markdown_table([["Buyer", "each seed", *METRICS, "the trained model's lead"], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output-dir", type=Path, default=Path("runs/pretrained"))
    parser.add_argument("--catalog", default="amazon")
    parser.add_argument("--seeds", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--episodes", type=int, default=4, help="for each test product; a warm start plays one")
    args, flags = parser.parse_known_args()
    arms: dict[str, list[Tally]] = {}

    def test(arm: str, buyer: str, name: str, episodes: int = args.episodes) -> None:
        folder = args.output_dir / "test" / name
        result = evaluate(
            buyer, "scripted", args.catalog, output_dir=folder, max_turns=MAX_TURNS, episodes=episodes, batch_size=128
        )
        arms.setdefault(arm, []).append(tally_of(folder, result))

    for name in SCRIPTS:
        test(name, f"scripted:{name}", name)
    for seed in args.seeds:
        train(run := args.output_dir / f"run-{seed}", args.catalog, seed, flags)
        test("warm start", str(run / "warm_start"), f"warm-start-{seed}", episodes=1)
        test("trained", str(run), f"trained-{seed}")
    print(table(arms))


if __name__ == "__main__":
    with exit_on_input_error():
        main()

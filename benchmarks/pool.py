"""Does a pool of sellers make a buyer better against personas that it never met?

Repeats the GRPO arm of a finished learning.py with a pool in place of its one seller. Run it again to carry on.
"""

import argparse
import json
from pathlib import Path

from learning import Study
from learning_report import interval, tally_of

from negotiation_trl.shipped import RECIPES
from negotiation_trl.storage.reading import read_json
from negotiation_trl.terminal import exit_on_input_error, markdown_table

POOL = {"opponent": json.dumps(["scripted", "scripted:begging", "snapshot"]), "opponent_selection": "learned"}
PERSONAS = ["neutral", "begging", "insulting", "unyielding"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output-dir", type=Path, default=Path("runs/learning"), help="that of learning.py")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    folder, seeds = args.output_dir, range(1, args.seeds + 1)
    single = read_json(folder / "train" / "grpo-1" / "run.json")
    kept = {key: single["config"][key] for key in ("learning_rate", "sdpo_lambda", "sdpo_lambda_final")}
    settings = kept | POOL | {"model_name_or_path": single["model"], "warm_start_steps": 0}
    began = read_json(folder / "study.json")
    study = Study(folder, RECIPES / "tiny_study.yaml", began["catalog"], began["flags"], args.workers)
    study.train_all({f"train/pool-{seed}": settings | {"seed": seed} for seed in seeds})
    study.test({f"{arm}-{seed}": folder / "train" / f"{arm}-{seed}" for arm in ("grpo", "pool") for seed in seeds})

    one, pool = (
        [[tally_of(folder / "test" / f"{arm}-{seed}" / each) for seed in seeds] for each in PERSONAS]
        for arm in ("grpo", "pool")
    )
    rows = [["one seller", *map(interval, one)], ["the pool", *map(interval, pool)]]
    print(markdown_table([["Trained against", *PERSONAS], *rows, ["difference", *map(interval, pool, one)]]))


if __name__ == "__main__":
    with exit_on_input_error():
        main()

"""Trains a buyer and a seller in turns, each against the other's latest. Run it again to carry on.

accelerate launch recipes/alternate.py --output_dir FOLDER [--rounds N] [--config FILE] [--key value ...]
"""

import argparse
import gc
from pathlib import Path

from sdpo import train

from negotiation_trl import Run
from negotiation_trl.errors import InputError, check_count
from negotiation_trl.players.folders import base_of
from negotiation_trl.run.recipe import parse_recipe
from negotiation_trl.storage.checkpoints import SEAL
from negotiation_trl.storage.run_folder import WARM_START
from negotiation_trl.terminal import exit_on_input_error

DEFAULT = Path(__file__).with_name("alternate.yaml")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=2)
    args, flags = parser.parse_known_args()
    check_count("--rounds", args.rounds)
    first = parse_recipe(DEFAULT, flags)
    if given := [name for name in ("role", "opponent") if getattr(first.training_args(), name) is not None]:
        raise InputError(f"This script sets `{given[0]}` for each turn. Remove it.")

    if first.game == "price" and first.training_args().feedback == "coach":
        raise InputError("The price game has no coach for the seller's turns. Set `feedback: strict`.")

    start = first.model.model_name_or_path
    latest: dict[str, str] = {}
    for number in range(1, args.rounds + 1):
        for role, other in (("buyer", "seller"), ("seller", "buyer")):
            folder = args.output_dir.resolve() / f"{number}-{role}"
            own = {"role": role, "output_dir": folder, "model_name_or_path": latest.get(role, start)}
            own |= {"opponent": latest[other]} if other in latest else {}
            own |= {"warm_start_steps": 0, "warm_start_episodes": ""} if latest else {}
            own |= {"use_peft": False} if role in latest and base_of(latest[role]) else {}  # it has its adapters
            own["resume_from_checkpoint" if any(folder.glob(f"checkpoint-*/{SEAL}")) else "overwrite_output_dir"] = True
            if not (folder / "done").exists():
                train(Run(DEFAULT, [*flags, *(f"--{key}={value}" for key, value in own.items())]))
                (folder / "done").touch()
                gc.collect()
            if (folder / WARM_START).exists():
                start = str(folder / WARM_START)
            latest[role] = str(folder)


if __name__ == "__main__":
    with exit_on_input_error():
        main()

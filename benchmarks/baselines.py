"""Prints, as Markdown, each scripted buyer's reward against each persona of the scripted seller."""

import argparse
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from negotiation_trl import evaluate
from negotiation_trl.games.prompts import PERSONAS
from negotiation_trl.terminal import exit_on_input_error, markdown_table

BASELINES = ["scripted:naive", "scripted", "scripted:tuned", "scripted:oracle"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--catalog", default="amazon")
    catalog = parser.parse_args().catalog

    rows = [["Buyer", *PERSONAS]]
    for buyer in BASELINES:
        rows.append([f"`{buyer}`"])
        for persona in PERSONAS:
            with TemporaryDirectory() as folder, redirect_stdout(None):
                result = evaluate(buyer, "scripted", catalog, persona=persona, output_dir=Path(folder))
            rows[-1].append("{mean:.3f} [{low:.3f}, {high:.3f}]".format(**result["metrics"]["reward"]))
    print(markdown_table(rows))


if __name__ == "__main__":
    with exit_on_input_error():
        main()

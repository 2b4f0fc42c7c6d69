"""Counts what a training step of recipes/qwen3_5_9b.yaml asks of a GPU, at the model's full size and without one."""

import argparse
import json
from pathlib import Path

import yaml
from gpu import interpreter

RECIPE = Path(__file__).parents[1] / "recipes" / "qwen3_5_9b.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="a multiple of 4 (32)")
    parser.add_argument("--worst", action="store_true", help="also the peak if every episode takes all its turns")
    parser.add_argument("--json", action="store_true", help="end with the figures as one line of JSON")
    args = parser.parse_args()
    interpreter.start()
    interpreter.treat_as_gpu("meta")

    from gpu.counted_step import GROUP_TURNS, CountedStep
    from haggling import EPISODES_BY_TURNS, typical_turns

    from negotiation_trl.run.gpu_check.comparisons import config_of_9b
    from negotiation_trl.terminal import format_table

    recipe = yaml.safe_load(RECIPE.read_text())
    step = CountedStep(recipe, config_of_9b(args.layers))
    play = step.play(typical_turns(step.episodes))
    update, base = (step.update(GROUP_TURNS, live) for live in (True, False))  # by the teacher's weights
    usual, at_worst = step.dry_run()
    figures = {
        "launches_per_micro_batch": update["launches"],
        "launches_per_micro_batch_with_base_teacher": base["launches"],
        "launches_per_prefill": play["prefill"],
        "decoding_steps": play["steps"],
        "host_syncs": play["syncs"] + recipe["gradient_accumulation_steps"] * max(update["syncs"], base["syncs"]),
        "peak_gb": round(max(play["peak"], update["peak"], base["peak"]) / 1e9, 1),
        "host_syncs_per_decoding_step": round(play["syncs"] / play["steps"], 2),
        "launches_in_play": play["launches"],
        "graphs": play.get("graphs", 0),
        "kernels_per_graph": play.get("most_in_a_graph", 0),
        "update_peak_gb": round(max(update["peak"], base["peak"]) / 1e9, 1),
        "offloaded_gb": round(play.get("bytes_to_host", 0) / 1e9, 1),
        "dry_run_gb": round(usual / 1e9, 1),
        "parameters": step.buyer.num_parameters(),
    }
    if args.worst:
        most = max(EPISODES_BY_TURNS)
        play, update = step.play([most] * step.episodes), step.update([most] * len(GROUP_TURNS), live=False)
        figures |= {
            "worst_peak_gb": round(max(play["peak"], update["peak"]) / 1e9, 1),
            "worst_offloaded_gb": round(play.get("bytes_to_host", 0) / 1e9, 1),
            "worst_dry_run_gb": round(at_worst / 1e9, 1),
        }
    print(format_table([[name, f"{value:,}"] for name, value in figures.items()]))
    if args.json:
        print(json.dumps(figures))


if __name__ == "__main__":
    main()

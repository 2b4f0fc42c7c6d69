"""Times one training step three ways, in one process, on one random model and episodes of equal lengths."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import arms
import workload

from negotiation_trl.terminal import format_table

Arm = Callable[[arms.Setting], dict[str, float]]
ARMS: dict[str, Arm] = {
    "plain": arms.plain_loop,
    "trl": arms.stock_trl,
    "ours": arms.this_trainer,
    "ours_opening": partial(arms.this_trainer, feedback_position="opening"),
    "ours_grpo": partial(arms.this_trainer, sdpo_lambda=1.0, sdpo_lambda_final=1.0),
    "ours_turned_down": partial(arms.this_trainer, turned_down=True),
    "ours_10x": lambda setting: arms.this_trainer(replace(setting, groups=10 * setting.groups)),
}
# A name, then the arm and the figure of its numerator and of its denominator.
RATIOS = {
    "speedup_vs_plain": ("plain", "seconds", "ours", "seconds"),
    "speedup_vs_plain_opening": ("plain", "seconds", "ours_opening", "seconds"),
    "speedup_vs_trl": ("trl", "seconds", "ours_grpo", "seconds"),
    "turned_down_vs_grpo": ("ours_turned_down", "seconds", "ours_grpo", "seconds"),
    "token_overhead": ("ours", "update_tokens", "ours", "distinct_tokens"),
    "tokens_vs_plain": ("ours", "update_tokens", "plain", "update_tokens"),
    "memory_vs_plain": ("ours", "peak_megabytes", "plain", "peak_megabytes"),
    "time_at_10x": ("ours_10x", "seconds", "ours", "seconds"),
    "memory_at_10x": ("ours_10x", "peak_megabytes", "ours", "peak_megabytes"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", choices=["smollm2", "qwen3_5"], default="smollm2")
    parser.add_argument("--layers", type=int, help=f"({workload.FULL_LAYERS})")
    parser.add_argument("--groups", type=int, default=1, help="in a step (1)")
    parser.add_argument("--checkpointing", action="store_true", help="activation checkpointing, in every arm")
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), help="(all but ours_10x)")
    parser.add_argument("--quick", action="store_true", help="a very small model on the same episodes")
    parser.add_argument("--json", action="store_true", help="end with the figures as one line of JSON")
    args = parser.parse_args()
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"

    layers = args.layers or (workload.FULL_LAYERS if not args.quick else 4 if args.architecture == "qwen3_5" else 2)
    model = workload.build_model(args.architecture, layers, args.quick)
    setting = arms.Setting(model, workload.build_tokenizer(model.config.vocab_size), args.groups, args.checkpointing)
    chosen = args.arms or (["plain", "trl", "ours", "ours_grpo"] if args.quick else list(ARMS)[:-1])
    results = {}
    for name in chosen:
        if arms.GPU:
            ARMS[name](setting)  # kernels are compiled and tuned on first use
        results[name] = ARMS[name](setting)
        print(f"{name}: {results[name]['seconds']:.1f} s", file=sys.stderr)

    ratios = {
        name: results[top][a] / results[bottom][b]
        for name, (top, a, bottom, b) in RATIOS.items()
        if top in results and bottom in results and results[bottom][b]
    }
    rows = [[figure, *(_show(each[figure]) for each in results.values())] for figure in results[chosen[0]]]
    print(format_table([["", *results], *rows]), end="\n\n")
    if ratios:
        print(format_table([[name, f"{value:.2f}"] for name, value in ratios.items()]))
    if args.json:
        print(json.dumps({**ratios, "arms": results}))


def _show(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


if __name__ == "__main__":
    main()

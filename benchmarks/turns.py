"""Times one step of `tiny` on short episodes and on ten times the turns, beside the arithmetic that each needs."""

import argparse
import io
import json
import tempfile
import time
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import TrainerCallback

from negotiation_trl import NegotiationConfig, NegotiationTrainer, Reply, Step
from negotiation_trl.terminal import format_table

ARMS: dict[str, dict[str, Any]] = {
    "grpo": {"sdpo_lambda": 1.0, "sdpo_lambda_final": 1.0},
    "opening": {"feedback_position": "opening"},
    "turn": {"feedback_position": "turn"},
}
SIZES: dict[str, Any] = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 16}


class Stubborn:
    """Answers a fixed number of replies, and pays by the length of the last, so that siblings differ."""

    def __init__(self, row: Mapping[str, Any], seed: int) -> None:
        self._left = row["turns"]

    def reset(self) -> Step:
        return Step("Price $100. Budget $80.")

    def step(self, reply: Reply) -> Step:
        self._left -= 1
        if not self._left:
            return Step(reward=len(reply.text) / 100, done=True, feedback="Offer less.")
        return Step(f"Talk: No. Action: [SELL] ${100 + self._left}")


class Meter(TrainerCallback):
    seconds, tokens, operations = 0.0, 0, 0

    def count(self, model: Any, arguments: object, inputs: Mapping[str, Tensor]) -> None:
        """A token needs two operations for each weight of the layers, and four for each value of each key before it."""
        config, positions = model.config, inputs["position_ids"]
        weights = sum(each.numel() for each in model.layers.parameters())
        width = config.num_hidden_layers * config.num_attention_heads * config.head_dim
        forward = 2 * weights * positions.numel() + 4 * width * int((positions + 1).sum())
        self.tokens += positions.numel()
        self.operations += forward * (3 if torch.is_grad_enabled() else 1)

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self.seconds = -time.process_time()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.seconds += time.process_time()


def measure(turns: int, settings: Mapping[str, Any]) -> Meter:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        args = NegotiationConfig(
            folder,
            max_steps=1,
            max_turns=turns,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
            **SIZES,
            **settings,
        )
        meter, rows = Meter(), Dataset.from_list([{"turns": turns}] * 2)
        trainer = NegotiationTrainer("tiny", args=args, train_dataset=rows, environment=Stubborn, callbacks=[meter])
        trainer.model.base_model.register_forward_pre_hook(meter.count, with_kwargs=True)
        trainer.train()
    return meter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=4, help="of the short episodes (4)")
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS))
    parser.add_argument("--json", action="store_true", help="end with the ratios as one line of JSON")
    args = parser.parse_args()

    measure(2, ARMS["turn"])  # what happens only once is not timed
    rows, ratios = [["", "CPU seconds", "× time", "tokens", "× tokens", "× arithmetic"]], {}
    for name in args.arms:
        short, long = (measure(turns, ARMS[name]) for turns in (args.turns, 10 * args.turns))
        ratios[name] = ratio = {"time": long.seconds / short.seconds, "tokens": long.tokens / short.tokens}
        ratio["arithmetic"] = long.operations / short.operations
        seconds, tokens = f"{short.seconds:.2f} to {long.seconds:.2f}", f"{short.tokens:,} to {long.tokens:,}"
        rows.append(
            [name, seconds, f"{ratio['time']:.1f}", tokens, f"{ratio['tokens']:.1f}", f"{ratio['arithmetic']:.1f}"]
        )
    print(format_table(rows))
    if args.json:
        print(json.dumps(ratios))


if __name__ == "__main__":
    main()

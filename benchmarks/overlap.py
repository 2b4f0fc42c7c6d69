"""Times a step with and without `overlap` against an opponent that keeps it waiting, and compares what is learned."""

import argparse
import asyncio
import time
from dataclasses import dataclass
from itertools import pairwise, product
from statistics import fmean, median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import study_tasks
import torch
from study import ALONE
from study_report import interval
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, TrainerCallback, set_seed

from negotiation_trl import NegotiationConfig, NegotiationTrainer, Reply, Request, load_catalog
from negotiation_trl.players.local.loading import load_tokenizer
from negotiation_trl.storage.formats import Record
from negotiation_trl.terminal import format_table

STEPS, TURNS, ROUNDS = 6, 2, 5
# A random model, large enough that arithmetic takes most of the time, and not Python.
SHAPE: Record = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
TALK = "It is a fine piece, and I have had much interest in it this week. " * 2
UPDATE = ["teacher", "reference", "update"]  # the phases of a step that it is made of
METHODS: dict[str, Record] = {"teacher": {"teacher_guard": False}, "grpo": ALONE}
SEEDS = range(1, 6)
RATES = {"price": 4e-4, "multi_issue": 5e-4, "lock": 5e-4}  # as the study tuned them for GRPO without overlap


@dataclass
class Distant:
    """Stands in for a hosted seller: it takes its time, talks at length, and comes down to its cost by the end."""

    seconds: float  # for a reply

    async def reply(self, request: Request) -> Reply:
        await asyncio.sleep(self.seconds)
        view = request.view
        takes = view.is_last_turn and view.accept
        return Reply(f"Talk: {request.seed} {TALK}\nAction: {takes or view.demanding(0.5)}")


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.ends.append(time.perf_counter())


def timed(method: Record, wait: float, overlap: bool) -> dict[str, float]:
    """The medians of a step, but for the first and the last. The opponent opens, so it is waited for at each turn."""
    settings: Record = {"opponent": Distant(wait / TURNS), "first_mover": "seller", "max_turns": TURNS}
    settings |= {"max_steps": STEPS, "per_device_train_batch_size": 8, "max_completion_length": 32}
    settings |= {"legal_moves": True, "prompts": "brief"}
    set_seed(0)
    tokenizer = load_tokenizer("tiny-trader")  # which spells any text
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **SHAPE)
    with TemporaryDirectory() as folder:
        args = NegotiationConfig(folder, overlap=overlap, **study_tasks.QUIET | method | settings)
        trainer = NegotiationTrainer(
            LlamaForCausalLM(config),
            lambda prompts, **_: list(range(len(prompts))),  # no group is tied, so each update has as much to do
            args,
            load_catalog("demo")["train"],
            processing_class=tokenizer,
            callbacks=[clock := Clock()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    logs = trainer.state.log_history[1 : STEPS - 1]
    phases = {"play": median(log["seconds/play"] for log in logs)}
    phases["update"] = median(sum(log[f"seconds/{name}"] for name in UPDATE) for log in logs)
    return phases | {"step": median(later - earlier for earlier, later in pairwise(clock.ends[:-1]))}


def one_round(method: Record) -> dict[str, float]:
    at_once = timed(method, 0, overlap=False)
    in_turn, overlapped = (timed(method, at_once["update"], overlap) for overlap in (False, True))
    with patch("negotiation_trl.players.local.sampler.is_gpu", return_value=True):
        taking_turns = timed(method, at_once["update"], overlap=True)
    return {
        "seconds of play, with no waiting": at_once["play"],
        "seconds of the update, and so of waiting": at_once["update"],
        "seconds of the update, between waits": in_turn["update"],
        "seconds of a step": in_turn["step"],
        "× as fast with overlap": in_turn["step"] / overlapped["step"],
        "× as fast if they take turns, as on a GPU": in_turn["step"] / taking_turns["step"],
        "× as fast if the opponent took no time": in_turn["step"] / at_once["step"],
    }


def speed(method: Record) -> None:
    torch.set_num_threads(1)  # a core each for play and the update
    rounds = [one_round(method) for _ in range(ROUNDS)]
    figures = {name: [each[name] for each in rounds] for name in rounds[0]}
    rows = [[name, *(f"{value:.2f}" for value in [*values, median(values)])] for name, values in figures.items()]
    print(format_table([["round", *map(str, range(1, ROUNDS + 1)), "median"], *rows]))


def reward() -> None:
    rows = [["test reward", "in turn", "with overlap", "difference"]]
    for name, rate in RATES.items():
        task = study_tasks.TASKS[name]
        splits, rewards = task.splits(), np.zeros((2, len(SEEDS)))
        for overlap, (column, seed) in product((False, True), enumerate(SEEDS)):
            settings = ALONE | {"seed": seed, "learning_rate": rate, "overlap": overlap}
            rewards[int(overlap), column] = fmean(study_tasks.run(task, splits, "test", settings)["test"])
        rows.append([name, *(f"{each:.3f}" for each in rewards.mean(1)), interval(rewards[1] - rewards[0])])
    print(format_table(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reward", action="store_true", help="train GRPO on the study's tasks instead")
    parser.add_argument("--method", choices=list(METHODS), default="teacher", help="of the timed steps (teacher)")
    args = parser.parse_args()
    reward() if args.reward else speed(METHODS[args.method])


if __name__ == "__main__":
    main()

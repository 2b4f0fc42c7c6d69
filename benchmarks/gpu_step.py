"""Times a step of a 9B recipe on a GPU, with random weights, and sets its memory beside the dry run's estimate.

python benchmarks/gpu_step.py FOLDER --config qwen3_5_9b_lora

FOLDER keeps the random model. Flags that it does not know go to the recipe. For DeepSpeed, use `accelerate launch`.
"""

import argparse
import json
import random
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import haggling
import torch
import workload
from datasets import Dataset
from transformers import AutoConfig, PrinterCallback
from trl import get_peft_config

from negotiation_trl import NegotiationTrainer
from negotiation_trl.games.price.catalog.demo import demo_products
from negotiation_trl.protocols import Conversation
from negotiation_trl.run.gpu_check.comparisons import Size, config_of_9b
from negotiation_trl.run.memory import Shape
from negotiation_trl.run.recipe import Recipe, parse_recipe
from negotiation_trl.terminal import exit_on_input_error
from negotiation_trl.training.tasks.task import Seeds

WARM_UP_REPLY = 24  # tokens in the one turn of a first step, which compiles and tunes the kernels


def save_model(folder: Path, size: Size) -> None:
    config = size.hybrid() if size.toy else config_of_9b(size.layers)
    tokenizer = haggling.thinking_tokenizer(config.vocab_size)
    config.pad_token_id, config.eos_token_id = tokenizer.pad_token_id, tokenizer.eos_token_id
    size.model(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    torch.cuda.empty_cache()


def measure(recipe: Recipe, worst: bool) -> dict[str, float]:
    model, args = str(recipe.model.model_name_or_path), recipe.training_args()
    rows = Dataset.from_list([product.to_row() for product in demo_products(128)])
    trainer = NegotiationTrainer(model, args=args, train_dataset=rows, peft_config=get_peft_config(recipe.model))
    plan, task = trainer.run_plan, cast(Any, trainer._setup.task)
    seller = task.pool.opponents[0].player
    episodes = plan.per_device_train_batch_size * args.gradient_accumulation_steps
    turns = iter([plan.max_turns] * episodes if worst else haggling.typical_turns(episodes))

    def environment(row: Mapping[str, Any], seeds: Seeds) -> haggling.Haggling:
        seller_side = Conversation(seller, seeds.episode, haggling.opening("seller", row["codename"]))
        score = workload.Score(random.Random(seeds.episode).random())
        return haggling.Haggling(row["codename"], seller_side, score, next(turns) if trainer.state.global_step else 1)

    def reply_length() -> int:
        return plan.reply_limit + haggling.FORCED + haggling.ANSWER if trainer.state.global_step else WARM_UP_REPLY

    workload.take_over(trainer, environment)
    for player in (trainer._rollouts.policy, seller):
        player.forced_finish = haggling.FORCED_FINISH
    trainer._monitors.diagnostics.guard.observe = lambda *_, **__: None  # type: ignore[method-assign]  # it teaches on
    trainer.remove_callback(PrinterCallback)
    with haggling.replies_ending_at(reply_length):
        trainer.train()

    log = trainer.state.log_history[1]
    bits = 4 if recipe.model.load_in_4bit else None
    shape = Shape.of(AutoConfig.from_pretrained(model), torch.bfloat16, bits, get_peft_config(recipe.model))
    needs = haggling.estimated(trainer._setup.copies, shape)
    return {name: value for name, value in log.items() if name.startswith(("seconds/", "memory/"))} | {
        "reserved_gb": torch.cuda.max_memory_reserved() / 1e9,
        "estimated_gpu_gb": (needs.at_worst if worst else needs.device) / 1e9,
        "estimated_host_gb": needs.host / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=32, help="a multiple of 4 (32)")
    parser.add_argument("--worst", action="store_true", help="every episode takes all its turns")
    parser.add_argument("--gigabytes", type=float, help="of the GPU that torch may take, to stand in for a smaller one")
    parser.add_argument("--toy", action="store_true", help="a very small model, which also runs on a CPU")
    args, flags = parser.parse_known_args()
    if not args.folder.exists():
        save_model(args.folder, Size(args.toy, args.layers, "cuda" if torch.cuda.is_available() else "cpu", "bfloat16"))
    if args.gigabytes:
        torch.cuda.set_per_process_memory_fraction(args.gigabytes * 1e9 / torch.cuda.mem_get_info()[1])
    with TemporaryDirectory() as output:
        flags += ["--model_name_or_path", str(args.folder), "--output_dir", output, "--max_steps", "2"]
        flags += ["--save_strategy", "no", "--logging_steps", "1", "--disable_tqdm", "true"]
        figures = measure(parse_recipe("qwen3_5_9b_lora", flags), args.worst)
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}))


if __name__ == "__main__":
    with exit_on_input_error():
        main()

"""A recipe's warm start: which lessons it takes, and the model that it leaves for RL."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import cast

from accelerate import PartialState
from datasets import Dataset
from peft import get_peft_model
from transformers import set_seed
from trl import get_peft_config

from ..errors import InputError
from ..games.coach import Coach
from ..games.game import Game, Lesson
from ..games.registry import read_log
from ..games.rules import OTHER
from ..players.local.loading import load_weights
from ..training.checks.preflight import Setup
from ..training.config import NegotiationConfig
from ..training.output.ownership import saving_model
from ..training.tasks.bargaining import Bargaining
from ..training.weights.sharding import gathered
from .recipe import Recipe
from .supervised import Example, encode_lesson, teach

_SHARED_WITH_RL = ["seed", "use_cpu", "bf16", "fp16", "deepspeed", "disable_tqdm", "activation_checkpointing"]


def warm_start_examples(recipe: Recipe, args: NegotiationConfig, setup: Setup, train_dataset: Dataset) -> list[Example]:
    task = cast(Bargaining, setup.task)
    # Lessons cover both roles in the policy's own prompts.
    game = replace(task.pool.opponents[0].game, prompts=task.game.prompts, own_reward=None)
    lessons = _lessons(recipe, args, game, train_dataset, task.coach)
    wanted = recipe.config.warm_start_steps * recipe.config.warm_start_batch_size * args.world_size
    examples = [encode_lesson(lesson, setup.chat) for lesson in islice(lessons, wanted)]
    if (longest := max(len(example["input_ids"]) for example in examples)) > setup.window:
        raise InputError(f"A warm-start conversation has {longest} tokens, and the model takes {setup.window}.")
    return examples


def _lessons(
    recipe: Recipe, args: NegotiationConfig, game: Game, train_dataset: Dataset, coach: Coach | None
) -> Iterator[Lesson]:
    if not (log := recipe.config.warm_start_episodes):
        scenarios = [game.scenario(row) for row in train_dataset]
        positions = [args.feedback_position] if args.uses_teacher and not coach else []
        scripted = game.scripted_lessons(scenarios, args.seed, positions, recipe.config.warm_start_deadline)
        if coach and args.uses_teacher:  # one lesson in three is on following its advice
            return chain.from_iterable(zip(scripted, scripted, coach.lessons(game, scenarios, args.seed), strict=True))
        return scripted
    episodes = [episode for _, episode in read_log(Path(log), game=game.name)]
    lessons = [lesson for each in episodes for role in OTHER if (lesson := game.lesson_from(each, role))]
    if not lessons:
        raise InputError(f"{log} holds no valid reply to learn from. Pass another `warm_start_episodes`.")
    random.Random(args.seed).shuffle(lessons)
    return iter(lessons)


def take_warm_start(
    recipe: Recipe, args: NegotiationConfig, setup: Setup, examples: list[Example], folder: Path
) -> None:
    config = recipe.config
    set_seed(args.seed)
    loading = {"trust_remote_code": args.trust_remote_code, **args.model_init_kwargs}
    model = load_weights(str(recipe.model.model_name_or_path), **loading)
    if peft_config := get_peft_config(recipe.model):
        model = get_peft_model(model, peft_config)
    PartialState().print(f"Warm start: {config.warm_start_steps} supervised steps on {len(examples)} conversations")
    teach(
        model,
        setup.chat,
        examples,
        output_dir=str(folder),
        max_steps=config.warm_start_steps,
        learning_rate=config.warm_start_learning_rate,
        per_device_train_batch_size=config.warm_start_batch_size,
        warmup_steps=0.05,
        save_strategy="no",
        report_to="none",
        **{name: getattr(args, name) for name in _SHARED_WITH_RL},
    )
    with gathered(model.parameters()):
        if args.should_save:
            with saving_model(folder) as draft:
                # Merged, so that the frozen seller is still the model with the RL adapters off.
                (model.merge_and_unload() if hasattr(model, "merge_and_unload") else model).save_pretrained(draft)
                setup.chat.tokenizer.save_pretrained(draft)
                setup.task.save(draft)
    PartialState().wait_for_everyone()

"""Tells from the trainer's arguments what it is to train on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from datasets import Dataset

from ...environments.hosted import MakeEnvironment
from ...errors import InputError
from ...players.folders import ModelRecord
from ...players.spec import PlayerSpec
from ...protocols import Row
from ..config import NegotiationConfig
from .bargaining import Bargaining
from .datasets import Rows, first_row
from .general import OneTurn, OwnEnvironment
from .task import Task
from .tools import NO_PROMPT, Toolbox, ToolUse

_FOR_PROMPTS_ALONE = {
    "max_tool_calling_iterations": "there are no tools, and `max_turns` bounds an episode",
    "remove_unused_columns": "the environment reads the dataset's columns",
}


@dataclass(frozen=True)
class Sources:
    """Where the user's episodes and rewards come from, beside the rows."""

    environment: MakeEnvironment | None = None
    has_rewards: bool = False
    toolbox: Toolbox | None = None
    has_rollout_func: bool = False

    def __post_init__(self) -> None:
        players = {
            "`environment`": self.environment,
            "`tools` or `environment_factory`": self.toolbox,
            "`rollout_func`": self.has_rollout_func or None,
        }
        if len(given := [name for name, value in players.items() if value is not None]) > 1:
            raise InputError(f"Either of {given[0]} and {given[1]} would play the episodes. Keep one.")


def kind_of_task(row: Row, sources: Sources) -> Literal["environment", "prompts", "game"]:
    """`row` is the first of the training set."""
    if sources.environment is not None:
        return "environment"
    has_prompts = "prompt" in row and not {"list_price", "cost"} <= row.keys()
    return "prompts" if sources.toolbox or sources.has_rollout_func or has_prompts else "game"


def choose_task(
    args: NegotiationConfig, dataset: Rows, sources: Sources
) -> tuple[Callable[[ModelRecord], Task], list[PlayerSpec]]:
    """What builds the task from the model's record, and the task's opponents."""
    environment, toolbox, row = sources.environment, sources.toolbox, first_row("train_dataset", dataset)
    if kind_of_task(row, sources) == "prompts":
        if "prompt" not in row and not (toolbox and toolbox.factories):
            raise InputError(
                f"`{'tools' if toolbox else 'rollout_func'}` needs a `train_dataset` with a `prompt` column."
            )
        if not sources.has_rewards and not (toolbox and toolbox.pays):
            raise InputError(
                "No reward source provided: a dataset of prompts needs `reward_funcs`, an `environment` that pays "
                "rewards, or an `environment_factory` with `get_reward`."
            )
        plain = isinstance(row.get("prompt"), str)
        return (lambda _: ToolUse(args, toolbox, plain) if toolbox else OneTurn(args, plain)), []
    for name, reason in _FOR_PROMPTS_ALONE.items():
        if getattr(args, name):
            raise InputError(f"`{name}` cannot be honoured: {reason}. Remove it.")
    if environment is not None:
        return lambda recorded: OwnEnvironment(args, environment, recorded.run.trained_on), []
    if not isinstance(dataset, Dataset):
        raise InputError(
            "`train_dataset` has no `prompt` column, so it is taken for products, and those cannot be an "
            "IterableDataset. Add the column, or collect the products with Dataset.from_list."
        )
    return partial(Bargaining, args), [member.spec for member in args.pool]


def rows_in_place_of_none(args: NegotiationConfig, toolbox: Toolbox | None) -> Dataset:
    """With no `train_dataset`, an environment's `reset` makes up each task."""
    if not toolbox or not toolbox.factories:
        raise InputError('`train_dataset` is required. Pass one, such as load_catalog("demo")["train"].')
    if None not in toolbox.factories:
        raise InputError("A dict of environments requires a `train_dataset` whose `environment` column names one.")
    if args.max_steps <= 0:
        raise InputError("With no `train_dataset`, only `max_steps` can end the run. Set it.")
    return Dataset.from_dict({"prompt": [NO_PROMPT] * (args.generation_batch_size // args.num_generations)})

"""Tells from the trainer's arguments what it is to train on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

from datasets import Dataset
from trl.trainer.grpo_trainer import RewardFunc, RolloutFunc

from ...environments.hosted import MakeEnvironment
from ...errors import InputError
from ...players.folders import ModelRecord
from ...players.spec import PlayerSpec
from ...protocols import Row
from ..loss.teacher import check_feedback_func
from ..plan import RunPlan
from .bargaining import Bargaining
from .datasets import Rows, first_row
from .general import OneTurn, OwnEnvironment
from .task import Task
from .tools import NO_PROMPT, Factories, Tool, Toolbox, ToolUse

_FOR_PROMPTS_ALONE = {
    "max_tool_calling_iterations": "there are no tools, and `max_turns` bounds an episode",
    "remove_unused_columns": "the environment reads the dataset's columns",
}


@dataclass(frozen=True)
class Sources:
    """The user's code, under the names of the trainer's arguments: where episodes, rewards and feedback come from."""

    reward_funcs: Sequence[RewardFunc] = ()
    feedback_func: Callable[..., str] | None = None
    environment: MakeEnvironment | None = None
    tools: Sequence[Tool] | None = None
    rollout_func: RolloutFunc | None = None
    environment_factory: Factories | None = None

    def __post_init__(self) -> None:
        check_feedback_func(self.feedback_func)
        players = {
            "`environment`": self.environment,
            "`tools` or `environment_factory`": self.tools or self.environment_factory or None,
            "`rollout_func`": self.rollout_func,
        }
        if len(given := [name for name, value in players.items() if value is not None]) > 1:
            raise InputError(f"Either of {given[0]} and {given[1]} would play the episodes. Keep one.")

    @cached_property
    def toolbox(self) -> Toolbox | None:
        return Toolbox(self.tools or [], self.environment_factory) if self.tools or self.environment_factory else None


def kind_of_task(row: Row, sources: Sources) -> Literal["environment", "prompts", "game"]:
    """`row` is the first of the training set."""
    if sources.environment is not None:
        return "environment"
    has_prompts = "prompt" in row and not {"list_price", "cost"} <= row.keys()
    return "prompts" if sources.toolbox or sources.rollout_func or has_prompts else "game"


def choose_task(
    plan: RunPlan, dataset: Rows, sources: Sources
) -> tuple[Callable[[ModelRecord], Task], list[PlayerSpec]]:
    """What builds the task from the model's record, and the task's opponents."""
    environment, toolbox, row = sources.environment, sources.toolbox, first_row("train_dataset", dataset)
    if kind_of_task(row, sources) == "prompts":
        if "prompt" not in row and not (toolbox and toolbox.factories):
            raise InputError(
                f"`{'tools' if toolbox else 'rollout_func'}` needs a `train_dataset` with a `prompt` column."
            )
        if not sources.reward_funcs and not (toolbox and toolbox.pays):
            raise InputError(
                "No reward source provided: a dataset of prompts needs `reward_funcs`, an `environment` that pays "
                "rewards, or an `environment_factory` with `get_reward`."
            )
        plain = isinstance(row.get("prompt"), str)
        return (lambda _: ToolUse(plan, toolbox, plain) if toolbox else OneTurn(plan, plain)), []
    for name, reason in _FOR_PROMPTS_ALONE.items():
        if getattr(plan, name):
            raise InputError(f"`{name}` cannot be honoured: {reason}. Remove it.")
    if environment is not None:
        return lambda recorded: OwnEnvironment(plan, environment, recorded.run.trained_on), []
    if not isinstance(dataset, Dataset):
        raise InputError(
            "`train_dataset` has no `prompt` column, so it is taken for products, and those cannot be an "
            "IterableDataset. Add the column, or collect the products with Dataset.from_list."
        )
    return partial(Bargaining, plan), [member.spec for member in plan.pool]


def rows_in_place_of_none(plan: RunPlan, toolbox: Toolbox | None) -> Dataset:
    """With no `train_dataset`, an environment's `reset` makes up each task."""
    if not toolbox or not toolbox.factories:
        raise InputError('`train_dataset` is required. Pass one, such as load_catalog("demo")["train"].')
    if None not in toolbox.factories:
        raise InputError("A dict of environments requires a `train_dataset` whose `environment` column names one.")
    if plan.max_steps <= 0:
        raise InputError("With no `train_dataset`, only `max_steps` can end the run. Set it.")
    return Dataset.from_dict({"prompt": [NO_PROMPT] * (plan.generation_batch_size // plan.num_generations)})

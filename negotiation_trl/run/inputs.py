"""The datasets and the user's functions that a recipe names."""

from collections.abc import Callable
from dataclasses import dataclass, field

import trl.rewards

from ..environments.hosted import MakeEnvironment
from ..errors import InputError, check_choice, located
from ..functions import find_function
from ..games.catalogs import load_catalog
from ..protocols import Row
from ..storage.reading import load_splits
from ..training.loss.teacher import check_feedback_func
from ..training.tasks.datasets import Rows, first_row
from .recipe import Recipe, RecipeConfig


@dataclass(frozen=True)
class Functions:
    """Arguments of the trainer."""

    reward_funcs: list[Callable[..., object] | str] = field(default_factory=list)
    environment: MakeEnvironment | None = None
    feedback_func: Callable[..., str] | None = None


def load_datasets(recipe: Recipe) -> tuple[Rows, Rows | None]:
    """For training, and held out."""
    config = recipe.config
    if not config.dataset_name:
        catalog = load_catalog(
            config.catalog,
            validation_size=config.validation_size,
            columns=config.columns,
            decimal=config.decimal,
            list_price=config.list_price,
            test_split=config.test_split,
            skip_incomplete=config.skip_incomplete,
            game=recipe.game,
        )
        return catalog["train"], catalog["validation" if config.validation_size else "test"]
    with located("`dataset_name`"):
        splits = load_splits(config.dataset_name, config.dataset_config, config.dataset_streaming)
    check_choice("dataset_train_split", config.dataset_train_split, splits)
    _check_columns(first_row("dataset_name", splits[config.dataset_train_split]), config)
    if not recipe.evaluates:
        return splits[config.dataset_train_split], None
    check_choice("dataset_test_split", config.dataset_test_split, splits)
    return splits[config.dataset_train_split], splits[config.dataset_test_split]


def _check_columns(row: Row, config: RecipeConfig) -> None:
    for name in row:
        meant = name.strip().lower().replace(" ", "_")
        if meant in ("prompt", "privileged_context") and meant not in row:
            raise InputError(f"`dataset_name` has a column {name!r}. Call it exactly `{meant}`.")
    if not (config.environment or row.keys() & {"prompt", "list_price", "issues"}):
        raise InputError(
            f"`dataset_name` needs a `prompt` column, and has {', '.join(map(repr, row))}. In a CSV file, the first "
            "line names the columns, with commas between them."
        )


def load_functions(recipe: Recipe) -> Functions:
    config = recipe.config
    rewards: list[Callable[..., object] | str] = [*filter(None, [config.reward_model_name_or_path])]
    with located("`reward_funcs`"):
        rewards += [_reward_func(name) for name in config.reward_funcs or []]
    with located("`environment`"):
        environment = find_function(config.environment) if config.environment else None
    with located("`feedback_func`"):
        feedback_func = find_function(config.feedback_func) if config.feedback_func else None
    check_feedback_func(feedback_func)
    return Functions(rewards, environment, feedback_func)


def _reward_func(name: str) -> Callable[..., object]:
    if name == "get_soft_overlong_punishment":  # with the lengths that TRL's script gives it
        return trl.rewards.get_soft_overlong_punishment(max_completion_len=1280, soft_punish_cache=256)
    known = isinstance(name, str) and name.endswith("_reward") and not name.startswith("get_")
    return find_function(f"trl.rewards.{name}" if known and hasattr(trl.rewards, name) else name)

"""A recipe: its settings, from a YAML file and from flags that override it, and the datasets and code that it names."""

import argparse
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import trl.rewards
from accelerate.utils import broadcast_object_list
from transformers import HfArgumentParser
from trl import ModelConfig, get_quantization_config

from ..errors import InputError, check_choice, check_count, check_keys, check_number, located, require
from ..functions import find_function
from ..games.catalogs import load_catalog
from ..games.registry import GAMES
from ..protocols import Row
from ..shipped import RECIPES, by_name, find_config
from ..storage.formats import Record
from ..storage.reading import load_splits, read_yaml_mapping
from ..storage.upgrade import earlier_recipe
from ..training.config import DEFAULTS, NegotiationConfig, changed_fields, setting
from ..training.plan import resolve
from ..training.tasks.choice import Sources
from ..training.tasks.datasets import Rows, first_row

# What to write in place of the keys that TRL or transformers once had.
RENAMED = {
    "torch_dtype": "dtype",
    "evaluation_strategy": "eval_strategy",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "no_cuda": "use_cpu",
    "push_to_hub_token": "hub_token",
    "push_to_hub_model_id": "hub_model_id",
    "include_tokens_per_second": "include_num_input_tokens_seen",
    "use_liger_loss": "use_liger_kernel",
    "wandb_log_unique_prompts": "log_unique_prompts",
    "vllm_max_model_len": "vllm_max_model_length",
    "vllm_guided_decoding_regex": "vllm_structured_outputs_regex",
    "dataset_config_name": "dataset_config",
    "dataset_configs": "dataset_config",
}
_DROPPED = [
    *["save_safetensors", "group_by_length", "half_precision_backend", "fp16_backend", "fp16_opt_level"],
    *["jit_mode_eval", "past_index", "ray_scope", "use_mps_device", "torchdynamo"],
    *["vllm_device", "vllm_dtype", "vllm_enable_prefix_caching"],
]
ADVICE = {
    **{old: f"It is now called `{new}`." for old, new in RENAMED.items()},
    **dict.fromkeys(_DROPPED, "TRL or transformers has dropped it. Remove it."),
    "max_prompt_length": "TRL no longer cuts prompts. Remove it and filter the dataset, or write "
    "`max_context_length` to have longer prompts refused.",
    "warmup_ratio": "Write `warmup_steps`, which takes a value below 1 as a share of the steps.",
    "logging_dir": "Write `env: {TENSORBOARD_LOGGING_DIR: FOLDER}`.",
    "push_to_hub_organization": "Write `hub_model_id: ORGANIZATION/NAME`.",
    "gradient_checkpointing_use_reentrant": "Write `gradient_checkpointing_kwargs: {use_reentrant: true}`.",
    "datasets": "Mixtures are not supported. Save the mixture as one dataset, and write `dataset_name`.",
}

_OF_THE_CATALOG = ["catalog", "columns", "decimal", "list_price", "test_split", "validation_size", "skip_incomplete"]


@dataclass
class RecipeConfig:
    catalog: str = setting(
        "demo", '"demo", "amazon", or a file or folder; for `multi_issue`, "casino" or "item_pools".'
    )
    columns: dict | str | None = setting(None, 'Your names for its columns, like "title=Name,cost=Wholesale price".')
    decimal: str | None = setting(None, "Its decimal mark, `point` or `comma`, where a price like 1.299 is in doubt.")
    skip_incomplete: bool = setting(False, "Leave out and name its rows that lack a title, a list price or a cost.")
    list_price: str = setting("highest", "Of an Amazon record: the `highest` price, or the `listed` one.")
    test_split: str = setting("first", "Whether the `first` or `last` shuffled products are the test set.")
    validation_size: int = setting(0, "Products taken from the train split and evaluated in place of the test set.")
    dataset_name: str | None = setting(None, "Prompts, or an environment's rows: a hub name, a folder or a file.")
    dataset_config: str | None = setting(None, "That dataset's configuration.")
    dataset_train_split: str = setting("train", "Its split for training.")
    dataset_test_split: str | None = setting(None, "Its split to evaluate. Default: `test`, if `eval_strategy` is set.")
    dataset_streaming: bool = setting(False, "Read it as a stream.")
    reward_funcs: list[str] | None = setting(None, "Names in trl.rewards, or dotted paths such as rewards.brevity.")
    reward_model_name_or_path: str | None = setting(None, "A reward model, before the `reward_funcs`.")
    environment: str | None = setting(None, "The dotted path of what makes an `Environment` from a row and a seed.")
    feedback_func: str | None = setting(None, "The dotted path of a function that writes the teacher's feedback.")
    warm_start_steps: int = setting(0, "Supervised steps before RL.")
    warm_start_episodes: str | None = setting(
        None, "An episode log or dialogues to imitate. Default: scripted episodes."
    )
    warm_start_deadline: bool = setting(False, "The scripted buyer settles on the last turn, and may stall until then.")
    warm_start_learning_rate: float = setting(1e-5, "The warm start's peak learning rate.")
    warm_start_batch_size: int = setting(8, "Conversations on each device in one warm-start step.")
    dry_run: bool = setting(False, "Check the set-up and estimate its memory, without loading weights.")

    def __post_init__(self) -> None:
        if isinstance(self.reward_funcs, str):
            self.reward_funcs = [self.reward_funcs]
        given = changed_fields(self)
        if not self.dataset_name and (stray := [key for key in given if key.startswith("dataset_")]):
            raise InputError(f"`{stray[0]}` needs `dataset_name`. Set that, or remove it.")
        if self.dataset_name and (stray := [key for key in given if key in _OF_THE_CATALOG]):
            raise InputError(f"`{stray[0]}` has no effect beside `dataset_name`. Keep one.")
        check_count("warm_start_steps", self.warm_start_steps, least=0)
        check_count("warm_start_batch_size", self.warm_start_batch_size)
        check_number("warm_start_learning_rate", self.warm_start_learning_rate, 0)
        if self.warm_start_episodes and not self.warm_start_steps:
            raise InputError("`warm_start_episodes` is set, but `warm_start_steps` is 0. Set how many steps to take.")
        if self.warm_start_episodes and self.warm_start_deadline:
            raise InputError("`warm_start_deadline` is for scripted episodes, not `warm_start_episodes`. Keep one.")


@dataclass
class Recipe:
    config: RecipeConfig
    model: ModelConfig
    _training: Record

    @property
    def game(self) -> str:
        return self._training["game"] or DEFAULTS["game"]

    @property
    def game_options(self) -> Record | str | None:
        return self._training["game_options"]

    @property
    def held_out_split(self) -> str | None:
        """Of a `dataset_name`."""
        evaluates = self._training["eval_strategy"] != "no" or self._training["eval_on_start"]
        return self.config.dataset_test_split or ("test" if evaluates else None)

    @property
    def record(self) -> Record:
        """Its settings beside the trainer's, where they differ from their defaults."""
        return changed_fields(self.model) | changed_fields(self.config)

    def training_args(self, **overrides: Any) -> NegotiationConfig:
        """A new config each time: building any trainer's config resets the distributed state of the last."""
        return NegotiationConfig(**self._training | overrides)


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(
            f"{message}. See `negotiation-trl train --help_all`."
        )  # without the usage text of some 200 flags


def parse_recipe(default: str | Path, argv: Sequence[str] | None = None) -> Recipe:
    """`default` is the YAML file to use without `--config`."""
    parser = _Parser((RecipeConfig, ModelConfig, NegotiationConfig), allow_abbrev=False)
    parser.add_argument("--config", type=Path, help="a shipped recipe, or a YAML file of these settings")
    parser.set_defaults(lora_dropout=0.0)
    flags, unknown = parser.parse_known_args(argv)
    # The default recipe is for a shipped game, and so is no basis for another task.
    bare = not flags.config and (flags.dataset_name or flags.environment or flags.game not in (None, *GAMES))
    path = find_config(flags.config or default, RECIPES)
    if not flags.config and path.stem == "quickstart":  # another game has a quick start under its own name
        path = by_name(RECIPES).get(flags.game if flags.game in GAMES else "", path)
    actions = {action.dest: action for action in reversed(parser._actions) if action.dest not in ("help", "config")}
    texts = {key for key, action in actions.items() if action.type is str and not action.choices}
    settings = {} if bare else read_yaml_mapping(path, labels={*texts, "label", "name"} - {"resume_from_checkpoint"})
    if path.parent == RECIPES and (resumed := _resumed_run(flags)) and (earlier := earlier_recipe(resumed)):
        settings = earlier | {"env": settings.get("env", {})}
    unknown_flags = [flag.lstrip("-").partition("=")[0].replace("-", "_") for flag in unknown if flag.startswith("--")]
    with located(path):
        _set_environment(settings.pop("env", {}))
        if settings.keys() - actions.keys():
            check_keys("setting", [*settings, *unknown_flags], actions, ADVICE)
        parser.set_defaults(**{key: _typed(actions[key], value) for key, value in settings.items()})
    check_keys("setting", unknown_flags, actions, ADVICE)
    namespace = parser.parse_known_args(argv)[0]
    if unknown:
        parser.error(f"unexpected argument {unknown[0]!r}")

    def values_of(kind: type) -> Record:
        return {field.name: getattr(namespace, field.name) for field in fields(kind) if field.init}

    config, model = RecipeConfig(**values_of(RecipeConfig)), ModelConfig(**values_of(ModelConfig))
    recipe = Recipe(config, model, values_of(NegotiationConfig))
    _complete(recipe, "grpo" if bare else path.stem)
    return recipe


def _resumed_run(flags: argparse.Namespace) -> Path | None:
    wanted = str(flags.resume_from_checkpoint or "false")
    if wanted.lower() == "false":
        return None
    return Path(flags.output_dir or ".") if wanted.lower() in ("true", "auto") else Path(wanted).resolve().parent


def _set_environment(variables: object) -> None:
    """The `env` key of TRL's own YAML files."""
    if not isinstance(variables, dict):
        raise InputError("`env` must hold `NAME: value` pairs.")
    os.environ.update({str(name): str(value) for name, value in variables.items()})


def _typed(action: argparse.Action, value: object) -> object:
    """Check a YAML value as its flag would be checked. argparse converts a default only if it is a string."""
    if value is False and "no" in (action.choices or ()):  # YAML reads `save_strategy: no` as false
        return "no"
    kinds: dict[object, Any] = {int: int, float: int | float}
    if value is None:
        wrong = action.type in kinds and action.default is not None and action.dest != "max_completion_length"
    elif action.choices:
        wrong = value not in action.choices
    elif action.const is True:
        wrong = not isinstance(value, bool | str)
    else:
        number = action.type in kinds and action.nargs is None
        wrong = number and (isinstance(value, bool) or not isinstance(value, kinds[action.type] | str))
    if wrong:
        wanted = "a whole number" if action.type is int else "a number" if action.type is float else "true or false"
        listing = action.choices and f"one of {', '.join(map(str, action.choices))}"
        raise InputError(f"`{action.dest}` is {value!r}; it must be {listing or wanted}.")
    return value


def _complete(recipe: Recipe, name: str) -> None:
    """Check what spans the three configs, and fill in what follows from them."""
    model, training = recipe.model, recipe._training
    if not model.model_name_or_path:
        raise InputError("`model_name_or_path` is missing. Name a model on the hub, a folder, or `tiny`.")
    if (model.load_in_4bit or model.load_in_8bit) and (recipe.config.warm_start_steps or not model.use_peft):
        raise InputError("A quantized model needs `use_peft`, and cannot take a warm start. Change one of those.")
    if model.use_peft and model.lora_dropout and training["disable_dropout"]:
        warnings.warn("`lora_dropout` has no effect in RL while `disable_dropout` is on.", stacklevel=1)
    if str(training["resume_from_checkpoint"]).lower() == "false":
        training["resume_from_checkpoint"] = None
    args = recipe.training_args()
    if model.load_in_4bit or model.load_in_8bit:
        require("bitsandbytes", "load_in_4bit" if model.load_in_4bit else "load_in_8bit", "quantization")
        if resolve(args).is_sharded:
            raise InputError("ZeRO-3 cannot shard a quantized model. Launch with ZeRO-2, or with no DeepSpeed.")
    loading = {
        "revision": model.model_revision,
        "dtype": model.dtype,
        "attn_implementation": model.attn_implementation,
        "quantization_config": get_quantization_config(model),
    }
    given = {key: value for key, value in loading.items() if value is not None}
    training["model_init_kwargs"] = given | (args.model_init_kwargs or {})
    if training["output_dir"] is None:
        if training["resume_from_checkpoint"] or training["overwrite_output_dir"]:
            raise InputError("To resume or overwrite a run, name its folder with `output_dir`.")
        folders = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
        training["output_dir"] = broadcast_object_list([str(next(path for path in folders if not path.exists()))])[0]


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
            game_options=recipe.game_options,
        )
        return catalog["train"], catalog["validation" if config.validation_size else "test"]
    with located("`dataset_name`"):
        splits = load_splits(config.dataset_name, config.dataset_config, config.dataset_streaming)
    check_choice("dataset_train_split", config.dataset_train_split, splits)
    takes_any = bool(config.environment) or recipe.game not in GAMES
    _check_columns(first_row("dataset_name", splits[config.dataset_train_split]), takes_any)
    if not recipe.held_out_split:
        return splits[config.dataset_train_split], None
    check_choice("dataset_test_split", recipe.held_out_split, splits)
    return splits[config.dataset_train_split], splits[recipe.held_out_split]


def _check_columns(row: Row, takes_any: bool) -> None:
    for name in row:
        meant = name.strip().lower().replace(" ", "_")
        if meant in ("prompt", "privileged_context") and meant not in row:
            raise InputError(f"`dataset_name` has a column {name!r}. Call it exactly `{meant}`.")
    if not (takes_any or row.keys() & {"prompt", "list_price", "issues"}):
        raise InputError(
            f"`dataset_name` needs a `prompt` column, and has {', '.join(map(repr, row))}. In a CSV file, the first "
            "line names the columns, with commas between them."
        )


def load_functions(recipe: Recipe) -> Sources:
    config = recipe.config
    rewards: list[Callable[..., object] | str] = [*filter(None, [config.reward_model_name_or_path])]
    with located("`reward_funcs`"):
        rewards += [_reward_func(name) for name in config.reward_funcs or []]
    with located("`environment`"):
        environment = find_function(config.environment) if config.environment else None
    with located("`feedback_func`"):
        feedback_func = find_function(config.feedback_func) if config.feedback_func else None
    return Sources(rewards, feedback_func, environment)


def _reward_func(name: str) -> Callable[..., object]:
    if name == "get_soft_overlong_punishment":  # with the lengths that TRL's script gives it
        return trl.rewards.get_soft_overlong_punishment(max_completion_len=1280, soft_punish_cache=256)
    known = isinstance(name, str) and name.endswith("_reward") and not name.startswith("get_")
    return find_function(f"trl.rewards.{name}" if known and hasattr(trl.rewards, name) else name)

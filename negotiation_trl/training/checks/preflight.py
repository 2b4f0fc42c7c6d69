"""Checks a run's model, datasets and opponent before any weights load."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from datasets import IterableDataset
from peft import PeftConfig
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations import is_fsdp_managed_module

from ...errors import InputError, located
from ...games.catalogs import loaded_with
from ...games.grammar import ANSWER_TOKENS, regex_grammar
from ...players.folders import ModelRecord, base_of, read_record, weights_digest
from ...players.local.chat import ChatFormat
from ...players.local.guide import vocabulary_of
from ...players.local.loading import check_can_sample, context_window, load_config, load_tokenizer
from ...players.local.player import FORCED_FINISH
from ...storage.formats import Record
from ...storage.run_folder import WARM_START, RunFolder
from ...terminal import say_once
from ..config import NegotiationConfig
from ..kernels import check_recurrent_kernels
from ..loss.teacher import FEEDBACK_ROOM, notice_idle_teacher
from ..plan import RunPlan
from ..tasks.choice import Sources, choose_task
from ..tasks.datasets import Rows, check_privileged_context, count_up_to, first_row
from ..tasks.task import Task
from ..weights.adapters import trained_adapter
from ..weights.frozen import Copies
from .resuming import (
    SHARED,
    HeldOutRows,
    as_it_began,
    by_name,
    check_adapter,
    check_resumable,
    identify_functions,
    prepare_rows,
)
from .stack import check_stack

NO_GRAMMAR = "`legal_moves` and `vllm_structured_outputs_regex` need this package's own sampler, which keeps its masks."


@dataclass(frozen=True)
class Setup:
    plan: RunPlan
    sources: Sources
    chat: ChatFormat
    task: Task
    copies: Copies
    config: PreTrainedConfig  # of the checkpoint
    window: int  # the most tokens that the model takes
    max_context_length: int  # the longest prompt that leaves room in the window for a reply and the feedback
    identity: Record  # what a resumed run must share with its checkpoint
    functions: Record  # what tells the user's code from other code


def check_arguments(args: object, sources: Sources, unsupported: Mapping[str, object]) -> None:
    """The trainer's own."""
    if not isinstance(args, NegotiationConfig):
        raise InputError(f"`args` is a {type(args).__name__}. Use a NegotiationConfig, which has the same settings.")
    if given := [name for name, value in unsupported.items() if value is not None]:
        raise InputError(f"NegotiationTrainer takes no `{given[0]}`, and neither does GRPOTrainer. Remove it.")
    if args.reward_weights is not None and len(args.reward_weights) != (count := len(sources.reward_funcs)):
        raise InputError(f"Give `reward_weights` one weight for each of the {count} `reward_funcs`.")


def preflight(
    model: str | PreTrainedModel,
    plan: RunPlan,
    train_dataset: Rows,
    eval_dataset: Rows | dict[str, Rows] | None,
    tokenizer: PreTrainedTokenizerBase | None,
    peft_config: PeftConfig | None,
    sources: Sources,
) -> Setup:
    """`model` is a name, a folder or a loaded model."""
    loaded: PreTrainedModel = None if (named := isinstance(model, str)) else model
    name = model if isinstance(model, str) else loaded.config.name_or_path
    revision = (plan.model_init_kwargs or {}).get("revision") if named else None
    base = base_of(name, revision) if named else None
    make_task, opponents = choose_task(plan, train_dataset, sources)
    copies = Copies(plan, opponents, peft_config, bool(peft_config or base or (not named and trained_adapter(loaded))))
    check_stack(plan, copies)
    adapters = [peft_config] if peft_config else getattr(model, "peft_config", {}).values()
    if any(getattr(each, "is_prompt_learning", False) for each in adapters):
        raise InputError("Prompt tuning and prefix tuning are not supported. Use a `peft_config` such as LoRA's.")
    if "lm_head" in (getattr(peft_config, "target_modules", None) or ()):
        raise InputError(
            "TRL cannot train an adapter on `lm_head`. Name it in `modules_to_save`, which trains all of it."
        )
    if not named and is_fsdp_managed_module(loaded):
        raise InputError("FSDP is not supported, and this model is sharded by it. Load it whole, and use DeepSpeed.")
    config = load_config(name, revision, plan.trust_remote_code) if named else loaded.config
    check_can_sample(config)
    check_recurrent_kernels(config, plan)
    if tokenizer is None and not name:
        raise InputError("The model was not loaded from a folder or the hub. Pass its tokenizer as `processing_class`.")
    if tokenizer is None:
        tokenizer = load_tokenizer(name, revision, plan.trust_remote_code)
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    source = name or tokenizer.name_or_path
    task = make_task(read_record(source, revision) if source else ModelRecord())
    chat, folder = task.chat_format(tokenizer), RunFolder(plan.output_dir)
    if checkpoint := plan.checkpoint():
        train_dataset, eval_dataset = as_it_began(checkpoint, task, train_dataset, eval_dataset)

    if plan.is_sharded and not task.plays_one_turn and (names := plan.needs_generate):
        raise InputError(
            f"`{names[0]}` needs transformers' `generate`, which under ZeRO-3 can play one turn only. Remove it."
        )
    own_ways = [
        *plan.needs_generate,
        *(name for name in ("rollout_func", "environment_factory") if vars(sources)[name]),
    ]
    if plan.overlap and own_ways:
        raise InputError(f"`overlap` cannot go with `{own_ways[0]}`, which plays one batch at a time. Remove one.")
    if task.manner.has_grammar:
        _check_grammar(task.manner.regex, plan, chat, sources)
    if plan.overwrite_output_dir:
        _check_not_overwritten([name, base, *(spec.name for spec in opponents if spec.kind == "model")], plan)
    window = context_window(config)
    if plan.use_vllm and plan.vllm_max_model_length:
        window = min(window, plan.vllm_max_model_length)
    limit = _prompt_limit(window, plan, chat, task)

    task.check("train_dataset", train_dataset, chat, limit)
    groups = plan.generation_batch_size // plan.num_generations
    if (rows := count_up_to(train_dataset, groups)) < groups:
        raise InputError(
            f"A step takes {groups} groups, but `train_dataset` has {rows} rows. Lower "
            "`per_device_train_batch_size` or `gradient_accumulation_steps`."
        )
    if isinstance(train_dataset, IterableDataset) and plan.max_steps <= 0:
        raise InputError("An IterableDataset has no length, so only `max_steps` can end the run. Set it.")
    if check_privileged_context("train_dataset", train_dataset) and not plan.uses_teacher:
        say_once("At λ = 1 no teacher reads `privileged_context`. Lower `sdpo_lambda` to use it.")
    for dataset in by_name(eval_dataset).values():
        first_row("eval_dataset", dataset)
        task.check("eval_dataset", dataset, chat, limit)
    if eval_dataset is None and (plan.eval_strategy != "no" or plan.eval_on_start):
        raise InputError("`eval_strategy` and `eval_on_start` need an `eval_dataset`. Pass one, or remove them.")

    identity = prepare_rows(task, train_dataset, eval_dataset) | {key: getattr(plan, key) for key in SHARED}
    check_not_chosen_by_test(plan, task, eval_dataset)
    identity["moving_averages"] = list(copies.followers)
    if name:
        identity["initial_model"] = {"name": name, "weights_digest": weights_digest(name)}
    if checkpoint:
        check_resumable(checkpoint, identity, plan, config)
        check_adapter(checkpoint, copies.adapted, peft_config)
    elif task.like_trl and copies.adapted and not plan.overwrite_output_dir:
        _check_base_stays(base or name, folder)
    folder.check_users_files(chat.tokenizer.save_pretrained, copies.adapted, moves_runs=task.like_trl)
    notice_idle_teacher(plan, sources.feedback_func is not None)
    return Setup(plan, sources, chat, task, copies, config, window, limit, identity, identify_functions(plan, sources))


def check_not_chosen_by_test(plan: RunPlan, task: Task, held_out: HeldOutRows) -> None:
    """`metric_for_best_model` is behind the best checkpoint, early stopping and a schedule that waits for a plateau."""
    metric = (plan.metric_for_best_model or "").removeprefix("eval_")
    for name, rows in by_name(held_out).items() if metric else []:
        if isinstance(held_out, dict) and not metric.startswith(f"{name}_"):
            continue
        is_catalogs = bool(loaded_with(rows))
        # In a script for TRL, `test` is the usual name of any held-out set.
        if getattr(rows, "split", None) == "test" and (is_catalogs or plan.recipe):
            fix = "Set `validation_size` and evaluate that" if is_catalogs else "Name another `dataset_test_split`"
            cause = "the test split, whose result would then flatter the model"
        elif name != "train" and not task.held_out(rows):
            fix, cause = "Hold out other rows", "rows that the model is trained on"
        else:
            continue
        raise InputError(
            f"This run would choose its checkpoint or its schedule by {cause}. {fix}, or remove "
            "`load_best_model_at_end` and `metric_for_best_model`."
        )


def _check_grammar(regex: str | None, plan: RunPlan, chat: ChatFormat, sources: Sources) -> None:
    if names := plan.needs_generate + ["rollout_func"] * bool(sources.rollout_func):
        raise InputError(f"{NO_GRAMMAR} Remove `{names[0]}`, or the grammar.")
    if regex:
        with located("`vllm_structured_outputs_regex`"):
            vocabulary_of(chat).check(regex_grammar(regex, vocabulary_of(chat).frame()))


def _check_not_overwritten(models: list[str | None], plan: RunPlan) -> None:
    output = Path(plan.output_dir).resolve()
    for path in (Path(name).resolve() for name in models if name and Path(name).is_dir()):
        if path.is_relative_to(output) and not (plan.resume_from_checkpoint and path == output / WARM_START):
            raise InputError(
                f"`overwrite_output_dir` would delete {path}, which this run loads. Choose another `output_dir`."
            )


def _check_base_stays(base: str, folder: RunFolder) -> None:
    path = Path(base).resolve()
    if base and path.is_dir() and folder.path.resolve() in (path, path.parent) and folder.holds_a_run(also_trls=True):
        raise InputError(
            f"The adapters would name {path} as their base, and this run would move that earlier run aside. "
            "Choose another `output_dir`."
        )


def reply_room(plan: RunPlan, chat: ChatFormat) -> int:
    finish = len(chat.encode_markup(FORCED_FINISH)) + ANSWER_TOKENS if plan.reasoning == "native" else 0
    return (plan.max_completion_length or 0) + finish


def _prompt_limit(window: int, plan: RunPlan, chat: ChatFormat, task: Task) -> int:
    if task.like_trl:  # a reply gets the room that the prompt leaves, and feedback is cut to fit
        return min(window - 1, plan.max_context_length if "max_context_length" in plan.given else window)
    reserved = reply_room(plan, chat) + (FEEDBACK_ROOM if plan.uses_teacher else 0)
    if reserved >= window:
        raise InputError(
            f"The model takes {window} tokens, and a reply with the teacher's feedback needs {reserved}. "
            "Lower `max_completion_length`, or use a model with a longer context."
        )
    if window - reserved < plan.max_context_length:
        say_once(f"The model takes {window} tokens, so prompts are limited to {window - reserved}.")
    return min(plan.max_context_length, window - reserved)

"""Checks a whole recipe, and says what it will need, without loading weights or writing a file."""

from collections.abc import Iterator
from typing import cast

import torch
from datasets import Dataset
from transformers import PreTrainedConfig
from trl import get_peft_config

from ..errors import InputError
from ..games.rules import OTHER
from ..players.local.loading import load_config
from ..terminal import format_table
from ..training.checks.preflight import Setup, reply_room
from ..training.checks.stack import check_vllm_server_answers
from ..training.loss.teacher import FEEDBACK_ROOM
from ..training.plan import RunPlan
from ..training.tasks.bargaining import Bargaining
from ..training.tasks.datasets import Rows
from ..training.tasks.general import GeneralTask
from ..training.weights.offload import host_memory, ranks_here
from .memory import Shape, estimate
from .recipe import Recipe


def dry_run(recipe: Recipe, plan: RunPlan, setup: Setup, datasets: list[Rows | None]) -> str:
    """`setup` has passed the checks that every run makes."""
    check_vllm_server_answers(plan)
    step = f"{plan.episodes_per_step} episodes in groups of {plan.num_generations}; ranks: {plan.world_size}"
    if not isinstance(task := setup.task, Bargaining):
        opening = cast(GeneralTask, task).longest_prompt
        turns = 1 if task.like_trl else plan.max_turns
        longest = min(opening + turns * plan.reply_limit, setup.window)
        rows = [["a step", step], ["longest prompt seen", f"{opening} tokens"]]
        return _passed([*rows, *_memory(recipe, plan, setup, opening, longest, turns)])
    opponents, catalogs = setup.copies.opponents, [cast(Dataset, each) for each in datasets if each is not None]
    openings = [len(setup.chat.context(messages)) for each in catalogs for messages in task.read(each)[1]]
    limit, reply = setup.max_context_length, reply_room(plan, setup.chat)
    if too_long := sum(length > limit for length in openings):
        raise InputError(
            f"{too_long} of {len(openings)} openings have more than the {limit} tokens that a prompt may have (the "
            f"longest has {max(openings)}), so their episodes would end at once. Raise `max_context_length`."
        )
    last_prompt = max(openings) + (plan.max_turns - 1) * (reply + max(spec.max_tokens or reply for spec in opponents))
    longest, feedback = min(last_prompt, limit) + reply, FEEDBACK_ROOM * plan.uses_teacher
    rows = [
        [
            f"{task.game.catalog.noun}s",
            " and ".join(str(len(each)) for each in catalogs) + " held out" * (len(catalogs) > 1),
        ],
        ["a step", step],
        *_opponents(task, catalogs[0]),
        ["longest opening", f"{max(openings)} tokens"],
        ["longest prompt", f"up to {last_prompt} tokens; past {limit}, an episode ends as context_full"],
        ["with reply and feedback", f"up to {longest + feedback} tokens, of the model's {setup.window}"],
        *_memory(recipe, plan, setup, max(openings), longest, plan.max_turns),
    ]
    return _passed(rows)


def _passed(rows: list[list[str]]) -> str:
    return f"{format_table(rows)}\n\nThe set-up passed its checks. Memory is a rough estimate."


def _opponents(task: Bargaining, train_dataset: Dataset) -> Iterator[list[str]]:
    for each in task.pool.opponents:
        name = each.member.spec.name or "the initial policy"
        yield [f"the {OTHER[task.game.rules.role]}", f"{name} answers" if each.server else name]
        if each.server:
            from .first_turn import first_turn  # OpenAI's client is slow to import

            yield from first_turn(each.server, each.game, each.game.scenario(train_dataset[0]), each.manner)


def _memory(recipe: Recipe, plan: RunPlan, setup: Setup, opening: int, longest: int, turns: int) -> list[list[str]]:
    model, peft_config = recipe.model, get_peft_config(recipe.model)
    dtype = _dtype(plan.model_init_kwargs.get("dtype"), setup.config)
    if plan.deepspeed_plugin and plan.bf16:  # DeepSpeed casts the weights
        dtype = torch.bfloat16
    elif not plan.deepspeed_plugin and (not peft_config or model.lora_modules_to_save):  # as in `keep_updates`
        dtype = torch.float32
    bits = 4 if model.load_in_4bit else 8 if model.load_in_8bit else None
    policy = Shape.of(setup.config, dtype, bits, peft_config, trust_remote_code=plan.trust_remote_code)
    configs = [
        load_config(str(spec.name)) for spec in setup.copies.opponents if spec.kind == "model" and not spec.device
    ]
    others = [Shape.of(config, _dtype(None if plan.use_cpu else "auto", config), None) for config in configs]

    needs = estimate(setup.copies, policy, others, opening, longest, turns)
    parts = {**needs.kept, "while playing": needs.playing, "while updating": needs.updating}
    rows = [["parameters", f"{policy.parameters:,}, of which {policy.trained:,} are trained"]]
    gpu = torch.cuda.is_available() and not plan.use_cpu
    room = torch.cuda.get_device_properties(plan.device).total_memory if gpu else None
    rows += [["GPU memory, each rank" if gpu else "model memory, each rank", _against(needs.device, room)]]
    rows += [[f"  {name}", _gigabytes(size)] for name, size in parts.items() if size]
    rows += [["if every episode takes all its turns", _against(needs.at_worst, room)]]
    host = needs.host + (0 if gpu else ranks_here() * needs.at_worst)
    return [*rows, ["host memory, this machine", _against(host, host_memory())]]


def _dtype(asked: str | torch.dtype | None, config: PreTrainedConfig) -> torch.dtype:
    dtype = (config.get_text_config().dtype or config.dtype) if asked == "auto" else asked
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype or torch.float32


def _against(needed: float, room: float | None) -> str:
    return _gigabytes(needed) + (f" of {_gigabytes(room)}" + ": it may not fit" * (needed > room) if room else "")


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"

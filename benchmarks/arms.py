"""Three ways to take one training step: a plain loop, stock GRPOTrainer, and this trainer."""

import copy
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from os.path import commonprefix
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch
import workload
from datasets import Dataset
from probe import Probe
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer
from workload import BUYER, GROUP, SELLER, TURNS

from negotiation_trl import NegotiationConfig, NegotiationTrainer
from negotiation_trl.games.price.catalog.demo import demo_products
from negotiation_trl.players.local.chat import ChatFormat
from negotiation_trl.protocols import Message, Tokens
from negotiation_trl.training.loss.teacher import teacher_turns

ROWS_AT_A_TIME = 4  # in the update of the two baselines
LAMBDA = 0.9
GPU = torch.cuda.is_available()


@dataclass(frozen=True)
class Setting:
    model: Any
    tokenizer: Any
    groups: int
    checkpointing: bool

    def fresh_model(self) -> Any:
        return copy.deepcopy(self.model).to("cuda" if GPU else "cpu")

    def trainer_arguments(self, folder: str, micro_batch: int) -> dict[str, Any]:
        return {
            "output_dir": folder,
            "max_steps": 1,
            "num_generations": GROUP,
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": self.groups * GROUP // micro_batch,
            "max_completion_length": BUYER,
            "activation_checkpointing": self.checkpointing,
            "bf16": GPU,
            "use_cpu": not GPU,
            "save_strategy": "no",
            "disable_tqdm": True,
        }


def play_plainly(buyer: Any, seller: Any, chat: ChatFormat, groups: int) -> list[list[Message]]:
    """Each half-turn calls `generate` on all whole conversations, with no cache kept. Returns the buyer's side."""
    sides = {role: [workload.opening(role, n // GROUP) for n in range(groups * GROUP)] for role in ("buyer", "seller")}
    for _ in range(TURNS):
        for model, role, other, length in ((buyer, "buyer", "seller", BUYER), (seller, "seller", "buyer", SELLER)):
            contexts = [chat.context(messages) for messages in sides[role]]
            inputs = chat.tokenizer.pad({"input_ids": list(map(list, contexts))}, return_tensors="pt").to(model.device)
            with torch.autocast("cuda", torch.bfloat16, enabled=GPU):
                ids = model.eval().generate(
                    **inputs, do_sample=True, top_k=0, min_new_tokens=length, max_new_tokens=length
                )
            for context, reply, own, theirs in zip(
                contexts, ids[:, -length:].tolist(), sides[role], sides[other], strict=True
            ):
                own.append(Message("assistant", chat.decode(reply), Tokens(context, tuple(reply), ())))
                theirs.append(Message("user", workload.as_heard(own[-1].content)))
    buyer.train()
    return sides["buyer"]


def plain_loop(setting: Setting) -> dict[str, float]:
    """A row for each buyer turn with logits at every position, and a second such pass for the teacher."""
    probe = Probe()
    buyer, seller, chat = setting.fresh_model(), setting.fresh_model(), ChatFormat(setting.tokenizer)
    probe.watch(buyer)
    probe.watch(seller)
    if setting.checkpointing:
        buyer.activation_checkpointing_enable()
    optimizer = torch.optim.AdamW(buyer.parameters(), 1e-6, fused=True)

    def logprobs(rows: Sequence[tuple[int, ...]]) -> torch.Tensor:
        inputs = chat.tokenizer.pad({"input_ids": list(map(list, rows))}, return_tensors="pt").to(buyer.device)
        with torch.autocast("cuda", torch.bfloat16, enabled=GPU):
            logits = buyer(**inputs, use_cache=False).logits[:, -BUYER - 1 : -1]
        return logits.float().log_softmax(-1).gather(2, inputs["input_ids"][:, -BUYER:, None])[..., 0]

    probe.on_step_begin()
    with probe.playing():
        episodes = play_plainly(buyer, seller, chat, setting.groups)
    rewards = torch.rand(setting.groups, GROUP, device=buyer.device)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    rows = []
    for number, messages in enumerate(episodes):
        for index, message in enumerate(messages):
            if turn := message.tokens:
                told = replace(
                    messages[index - 1], content=f"{messages[index - 1].content} {workload.feedback(number)}"
                )
                rows.append(
                    (turn.context + turn.reply, chat.context([*messages[: index - 1], told]) + turn.reply, number)
                )
    rows.sort(key=lambda row: len(row[0]))  # in its favour: no padding
    for start in range(0, len(rows), ROWS_AT_A_TIME):
        students, teachers, numbers = zip(*rows[start : start + ROWS_AT_A_TIME], strict=True)
        with torch.no_grad():
            teacher = logprobs(teachers)
        student = logprobs(students)
        credit = LAMBDA * advantages[list(numbers), None] + (1 - LAMBDA) * (teacher - student.detach()).clamp(-5, 5)
        probe.as_model_time((-(credit * student).mean(1).sum() / setting.groups).backward)()
    torch.nn.utils.clip_grad_norm_(buyer.parameters(), 1.0)
    probe.on_pre_optimizer_step()
    optimizer.step()
    probe.on_optimizer_step()
    probe.on_step_end()
    return probe.report() | {"distinct_tokens": distinct([row[:-1] for each in rows for row in each[:2]])}


def stock_trl(setting: Setting) -> dict[str, float]:
    """GRPO alone, with one sequence an episode and the seller's tokens masked out."""
    probe = Probe()
    buyer, seller, chat = setting.fresh_model(), setting.fresh_model(), ChatFormat(setting.tokenizer)
    probe.watch(buyer)
    probe.watch(seller)
    rows: list[tuple[int, ...]] = []

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        with probe.playing():
            episodes = play_plainly(buyer, seller, chat, setting.groups)
        output: dict[str, Any] = {"prompt_ids": [], "completion_ids": [], "env_mask": [], "logprobs": None}
        for messages in episodes:
            turns = [message.tokens for message in messages if message.tokens]
            rows.append(row := turns[-1].context + turns[-1].reply)
            drawn = {len(turn.context) + index for turn in turns for index in range(BUYER)}
            start = len(turns[0].context)
            output["prompt_ids"].append(list(row[:start]))
            output["completion_ids"].append(list(row[start:]))
            output["env_mask"].append([int(position in drawn) for position in range(start, len(row))])
        return output

    def reward(prompts: list[str], **kwargs: Any) -> list[float]:
        return [random.random() for _ in prompts]

    with TemporaryDirectory() as folder:
        args = GRPOConfig(**setting.trainer_arguments(folder, ROWS_AT_A_TIME))
        dataset = Dataset.from_dict({"prompt": ["w9"] * setting.groups})
        _train(GRPOTrainer(buyer, reward, args, dataset, None, setting.tokenizer, rollout_func=rollout), probe)
    return probe.report() | {"distinct_tokens": distinct([row[:-1] for row in rows])}


def this_trainer(setting: Setting, turned_down: bool = False, **settings: Any) -> dict[str, float]:
    """A group is one micro-batch. With `turned_down`, it is the batch after one that the teacher ranked by chance."""
    probe, episodes = Probe(), []

    with TemporaryDirectory() as folder:
        defaults: dict[str, Any] = {"sdpo_lambda": LAMBDA, "opponent": {"max_tokens": SELLER, "temperature": 1.0}}
        args = NegotiationConfig(**setting.trainer_arguments(folder, GROUP), **defaults | settings)
        dataset = Dataset.from_list([product.to_row() for product in demo_products(setting.groups)])
        trainer = NegotiationTrainer(setting.fresh_model(), None, args, dataset, None, setting.tokenizer)
        seller: Any = cast(Any, trainer._setup.task).pool.opponents[0].player
        workload.take_over(trainer, partial(workload.fixed_turns, seller))
        if turned_down:
            trainer._monitors.diagnostics.guard.observe(right=50, pairs=100)
            batch_of = trainer._rollouts.training_batch
            vars(trainer._rollouts)["training_batch"] = lambda rows, number: batch_of(rows, number + 1)
        play = trainer._rollouts.play

        def measured(*arguments: Any) -> Any:
            with probe.playing():
                episodes.extend(play(*arguments))
            return episodes

        vars(trainer._rollouts)["play"] = measured
        for player in (cast(Any, trainer._rollouts.policy), seller):
            player.stop_ids = set()
            probe.watch(player.sampler.weights.model)
        _train(trainer, probe)

    turns = [turn for episode in episodes for turn in episode.turns]
    for episode in episodes if trainer.run_plan.sdpo_lambda < 1 and not turned_down else []:
        turns += teacher_turns(episode, [], trainer._setup.chat, trainer.run_plan.feedback_position, 8192)[0]
    return probe.report() | {"distinct_tokens": distinct([turn.context + turn.reply[:-1] for turn in turns])}


def _train(trainer: Any, probe: Probe) -> None:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(probe)
    trainer.accelerator.backward = probe.as_model_time(trainer.accelerator.backward)
    trainer.train()


def distinct(rows: list[Any]) -> int:
    """The least that any method must compute: the number of different beginnings. Found without the token tree."""
    rows = sorted(rows)
    return sum(len(row) - len(commonprefix([before, row])) for before, row in zip([(), *rows], rows, strict=False))  # noqa: RUF071

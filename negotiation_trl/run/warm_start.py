"""The warm start: supervised steps on conversations, the model that they leave for RL, and their checkpoints."""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from peft import PeftConfig, get_peft_model
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from transformers import (
    PreTrainedModel,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    set_seed,
)
from trl import get_peft_config
from trl.trainer.utils import add_fused_lm_head

from ..errors import on_full_disk
from ..games.lessons import Lesson
from ..games.thinking import THINK_CLOSE
from ..players.folders import whole_digest
from ..players.local.chat import ChatFormat
from ..players.local.loading import load_weights
from ..protocols import Message, Tokens, derive_seed
from ..storage import checkpoints
from ..storage.formats import MODEL_RECORD, Record
from ..storage.ownership import saving_model
from ..storage.run_folder import UNFINISHED_WARM_START
from ..training.checks.preflight import Setup
from ..training.config import changed_fields
from ..training.life import Termination
from ..training.loss.scoring import PlainRows, TokenTree, score
from ..training.plan import RunPlan
from ..training.weights.adapters import causal_lm
from ..training.weights.policy import keep_updates
from ..training.weights.sharding import gathered, is_sharded
from ..tree.layers import enable_tree
from .recipe import Recipe

Example = list[Tokens]  # the replies of one conversation that are taught

_SHARED_WITH_RL = ["seed", "use_cpu", "bf16", "fp16", "deepspeed", "activation_checkpointing"]
_WHOLE = "whole"  # marks a checkpoint that every rank has written


def encode_lesson(lesson: Lesson, chat: ChatFormat) -> Example:
    """The ids that a rollout would build for this conversation."""
    history: list[Message] = []
    for message in lesson.messages:
        if message.role == "assistant":
            context = chat.context(history)
            if chat.opens_thinking(context):  # a lesson has no thinking to teach
                context += chat.encode_markup(f"\n{THINK_CLOSE}\n\n")
            reply = chat.encode_reply(message.content)
            message = replace(message, tokens=Tokens(context, reply, (0.0,) * len(reply)))
        history.append(message)
    replies = [message.tokens for message in history if message.tokens]
    return replies[-1:] if lesson.last_reply_only else replies


def length_of(example: Example) -> int:
    return len(example[-1].context) + len(example[-1].reply)


class _Trainer(Trainer):
    examples: Sequence[Example]
    token_tree: bool

    def compute_loss(self, model: Module, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """The mean over the taught tokens of all ranks."""
        batch = [self.examples[index] for index in inputs["index"].tolist()]
        shares = self.token_tree and enable_tree(self.model)
        packing = TokenTree(batch, one_pass=is_sharded(self.model)) if shares else PlainRows()
        with self.accelerator.autocast():
            logprobs = score(model, self.model, batch, packing).logprobs
        tokens = self.accelerator.reduce(logprobs.new_tensor(len(logprobs)), "sum") / self.args.world_size
        return -logprobs.sum() / tokens


def teach(
    model: PreTrainedModel,
    examples: Sequence[Example],
    *,
    peft_config: PeftConfig | None = None,
    prepare: Callable[[PreTrainedModel], object] = id,
    token_tree: bool = True,
    resume: str | bool | None = None,
    optimizer: Optimizer | None = None,
    callbacks: Sequence[TrainerCallback] = (),
    **settings: Any,
) -> PreTrainedModel:
    """Returns the trained model. `prepare` sees it once it has any adapter, and `settings` are `TrainingArguments`."""
    args = TrainingArguments(remove_unused_columns=False, **settings)
    add_fused_lm_head(causal_lm(model))
    model = get_peft_model(model, peft_config) if peft_config else model
    prepare(model)
    trainer = _Trainer(
        model,
        args,
        data_collator=lambda indices: {"index": torch.tensor(indices)},
        train_dataset=range(len(examples)),
        callbacks=list(callbacks),
        optimizers=(optimizer, None),
    )
    trainer.examples, trainer.token_tree, trainer.model_accepts_loss_kwargs = examples, token_tree, False
    trainer.train(resume_from_checkpoint=resume)
    return model


@dataclass(frozen=True)
class WarmStart:
    recipe: Recipe
    setup: Setup
    examples: list[Example]
    folder: Path

    @property
    def _settings(self) -> Record:
        config = self.recipe.config
        return {
            "max_steps": config.warm_start_steps,
            "learning_rate": config.warm_start_learning_rate,
            "per_device_train_batch_size": config.warm_start_batch_size,
            "warmup_steps": 0.05,
            **{name: getattr(self.setup.plan, name) for name in _SHARED_WITH_RL},
        }

    @cached_property
    def _digest(self) -> str:
        """Of all that decides its result, so that nothing is taken over from another."""
        plan, model = self.setup.plan, self.recipe.model
        weights = whole_digest(str(model.model_name_or_path), plan.model_init_kwargs.get("revision"))
        loading = changed_fields(model), plan.model_init_kwargs, plan.optimizer_layout, plan.world_size
        return f"{derive_seed(self.examples, self._settings, weights, loading):016x}"

    @property
    def is_done(self) -> bool:
        return MODEL_RECORD.is_in(self.folder) and MODEL_RECORD.read(self.folder).get("warm_start") == self._digest

    def take(self) -> None:
        plan, unfinished = self.setup.plan, self.folder.with_name(UNFINISHED_WARM_START)
        saved = checkpoints.by_step(unfinished / self._digest).items()
        step, latest = next(((step, str(path)) for step, path in saved if (path / _WHOLE).exists()), (0, None))
        PartialState().print(
            f"Warm start: {self.recipe.config.warm_start_steps} supervised steps on {len(self.examples)} conversations"
            + f", carrying on after step {step}" * bool(latest)
        )
        set_seed(plan.seed)
        loading = {"trust_remote_code": plan.trust_remote_code, **plan.model_init_kwargs}
        saver = _Saver(plan)
        with saver.listening(), on_full_disk():
            model = teach(
                load_weights(str(self.recipe.model.model_name_or_path), **loading),
                self.examples,
                peft_config=get_peft_config(self.recipe.model),
                prepare=lambda adapted: keep_updates(adapted, plan),
                token_tree=plan.token_tree,
                resume=latest,
                callbacks=[saver],
                output_dir=str(unfinished / self._digest),
                save_strategy="no",
                save_total_limit=2,  # the Trainer deletes before the new one is marked as whole
                logging_steps=10,
                disable_tqdm=plan.disable_tqdm,
                report_to="none",
                **self._settings,
            )
        with gathered(model.parameters()):
            if plan.should_save:
                self._save(model)
                shutil.rmtree(unfinished, ignore_errors=True)

    def _save(self, model: PreTrainedModel) -> None:
        with saving_model(self.folder) as draft:
            # Merged, so that the frozen seller is still the model with the RL adapters off.
            (model.merge_and_unload() if hasattr(model, "merge_and_unload") else model).save_pretrained(draft)
            self.setup.chat.tokenizer.save_pretrained(draft)
            self.describe(draft)

    def describe(self, folder: Path) -> None:
        """Makes the folder a player."""
        self.setup.task.save(folder)
        MODEL_RECORD.write(folder, MODEL_RECORD.read(folder) | {"warm_start": self._digest})


class _Saver(Termination):
    """Saves when RL would: at a signal, by the clock, and every `save_steps`."""

    def __init__(self, plan: RunPlan) -> None:
        super().__init__()
        self._seconds, self._saved_at = 60 * plan.save_minutes, time.monotonic()
        self._steps = int(plan.save_steps) if plan.save_strategy == "steps" else 0

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        by_clock = any(gather_object([0 < self._seconds <= time.monotonic() - self._saved_at]))
        is_due = by_clock or bool(self._steps and state.global_step % self._steps == 0)
        control.should_training_stop |= (stops := self.agree())
        control.should_save = stops or (is_due and state.global_step < state.max_steps)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        PartialState().wait_for_everyone()
        if args.should_save:
            Path(args.output_dir, f"checkpoint-{state.global_step}", _WHOLE).touch()
        self._saved_at = time.monotonic()

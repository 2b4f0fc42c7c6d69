"""Supervised steps on conversations. A batch goes through the token tree, and only replies reach the output head."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from peft import PeftConfig, get_peft_model
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainingArguments
from trl.trainer.utils import add_fused_lm_head

from ..games.game import Lesson
from ..players.local.chat import THINK_CLOSE, ChatFormat
from ..protocols import Message, Tokens
from ..training.loss.scoring import PlainRows, TokenTree, score
from ..training.weights.adapters import causal_lm
from ..training.weights.sharding import is_sharded
from ..tree.layers import enable_tree

Example = list[Tokens]  # the replies of one conversation that are taught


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

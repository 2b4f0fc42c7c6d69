"""All that the trainer's collaborators need of TRL's private side. With trainer.py, no other file touches that."""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import count
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import IterableDataset
from torch import Tensor
from torch.nn import Module
from transformers import GenerationMixin, PreTrainedTokenizerBase, TrainerControl, TrainerState
from trl import GRPOTrainer
from trl.trainer.utils import redact_secrets

from ..errors import InputError
from ..players.local.chat import GivenContext
from ..players.local.sampler import Draft, Sampler
from ..protocols import Conversation, Player, Reply, Row, Tokens, well_formed
from ..rollout.episodes import Episode, in_batches
from ..storage.formats import Record
from .config import changed
from .loss.inputs import Inputs, turns_of
from .plan import RunPlan
from .tasks.datasets import with_privileged_context
from .tasks.general import Prompt
from .tasks.task import Shown
from .weights.adapters import causal_lm

Metrics = dict[str, list[float]]  # since the last log, which has the mean of each
_GENERATE = GenerationMixin.generate
_WHOLE_EPISODES = ["_generate", "_tokenize_prompts", "_tool_call_loop", "_get_tool_suffix_ids"]


def is_replaced(trainer: GRPOTrainer, method: str) -> bool:
    """Whether the user's subclass or script has its own. This package's faster way then gives way to TRL's."""
    owner = next(each for each in type(trainer).__mro__ if method in vars(each))
    return method in vars(trainer) or (owner is not GRPOTrainer and owner.__module__ != f"{__package__}.trainer")


class Loop:
    """Where the Trainer's loop stands. The Trainer replaces most of these objects as it goes."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        self.metrics: Metrics = trainer._metrics["train"]
        self.held_out_metrics: Metrics = trainer._metrics["eval"]  # which `log` names eval_*, whatever the dataset

    @property
    def state(self) -> TrainerState:
        return self._trainer.state

    @property
    def control(self) -> TrainerControl:
        return self._trainer.control

    @property
    def wrapped(self) -> Module:
        """The policy inside its wrapper for distributed training."""
        return self._trainer.model_wrapped

    @property
    def reads_a_stream(self) -> bool:
        return isinstance(self._trainer.train_dataset, IterableDataset)

    @property
    def micro_batches(self) -> int:
        """How many have been trained on."""
        return self._trainer._step

    @property
    def buffer(self) -> list[Inputs]:
        """The micro-batches of the latest batch."""
        return self._trainer._buffered_inputs or []

    def go_to(self, micro_batches: int, buffer: Sequence[Inputs] = ()) -> None:
        self._trainer._step, self._trainer._buffered_inputs = micro_batches, list(buffer) or None


class RewardFunctions:
    """TRL calls them, and keeps what they log."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer

    @property
    def names(self) -> list[str]:
        return self._trainer.reward_func_names

    @property
    def weights(self) -> Tensor:
        return self._trainer.reward_weights

    def __call__(self, rows: list[Record], shown: Sequence[Shown], wrap: Callable[[Any, int], Any] | None) -> Tensor:
        """(episodes of all ranks, functions). `wrap` gives what to call in the place of the function at an index."""
        trainer = self._trainer
        if trainer.environment_factories:
            trainer.environments = [each.instance for each in shown]
        trainer.reward_func_names = _distinct(trainer.reward_func_names)
        prompts = [copy.deepcopy(each.prompt) for each in shown]
        completions = [copy.deepcopy(each.completion) for each in shown]
        functions = [wrap(each, at) if wrap else each for at, each in enumerate(trainer.reward_funcs)]
        with changed(trainer, reward_funcs=functions):
            return trainer._calculate_rewards(rows, prompts, completions, [list(each.ids) for each in shown])

    def take_logged(self) -> Metrics:
        """What this rank's functions have given `log_metric`."""
        logged = dict(self._trainer._pending_metrics)
        self._trainer._pending_metrics.clear()
        return logged

    def log_extra_columns(self, episodes: int, counted: int) -> None:
        """What they have given `log_extra` for the first `counted` of this rank's episodes, into TRL's table."""
        pending, table = self._trainer._pending_extra_logs, self._trainer._logs
        own = [
            (name, [*part, *[None] * (episodes - len(part))])
            for name, values in pending.items()
            for part in in_batches(values, max(counted, 1))  # several functions may fill a column of one name
        ]
        pending.clear()
        names = _distinct([name for name, _ in own])
        ranks = gather_object([{name: part for name, (_, part) in zip(names, own, strict=True)}])
        for name in sorted({*table["extra"], *(name for columns in ranks for name in columns)}):
            column = table["extra"][name]
            column.extend([None] * (len(table["prompt"]) - len(column)))  # it may begin in a later batch
            for columns in ranks:
                column.extend(well_formed(redact_secrets(columns.get(name, [None] * episodes))))

    def log_completions(self, shown: Sequence[Shown], rewards: Tensor, advantages: Tensor) -> None:
        table = self._trainer._logs
        table["prompt"].extend(gather_object(redact_secrets([each.prompt for each in shown])))
        table["completion"].extend(gather_object(redact_secrets([each.completion for each in shown])))
        for name, column in zip(self.names, rewards.T, strict=True):
            table["rewards"][name].extend(column.tolist())
        table["advantages"].extend(advantages.tolist())


def _distinct(names: Sequence[str]) -> list[str]:
    """Lambdas, and closures from one factory, have one name. The second becomes NAME_2."""
    distinct: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in count(2))
        distinct.append(
            next(each for each in numbered if each not in [*names, *distinct]) if name in distinct else name
        )
    return distinct


class TrlGeneration(Sampler):
    """Leaves generating to TRL where the user's settings or code need that, at the price of the shared tokens.

    As a sampler it draws whole replies with `_generate_single_turn`, and so from torch's one random stream.
    """

    def __init__(self, trainer: GRPOTrainer, plan: RunPlan) -> None:
        self._trainer, self._plan = trainer, plan
        self._as_built = self._generation_config()

    @property
    def own_player(self) -> str | None:
        """The name of the user's code that plays whole episodes, if any does."""
        replaced = (name for name in _WHOLE_EPISODES if is_replaced(self._trainer, name))
        return "rollout_func" if self._trainer.rollout_func else next(replaced, None)

    @property
    def is_needed(self) -> bool:
        """Asked before each batch, since scripts and libraries replace `generate` once they have the trainer."""
        trainer = self._trainer
        if self._plan.needs_generate or is_replaced(trainer, "_generate_single_turn"):
            return True
        replaced = any("generate" in vars(model) for model in (trainer.model, causal_lm(trainer.model)))
        replaced = replaced or GenerationMixin.generate is not _GENERATE
        return not trainer.use_vllm and (replaced or self._generation_config() != self._as_built)

    @property
    def waits_for_each_batch(self) -> bool:
        """A subclass may change a batch's rows, and a tool's instance serves the next batch once it has been scored."""
        replaced = (is_replaced(self._trainer, name) for name in ("_prepare_inputs", "_generate_and_score_completions"))
        return any(replaced) or bool(self._trainer.environment_factories)

    def extend(self, drafts: Sequence[Draft], stop_ids: Collection[int]) -> None:
        trainer, live = self._trainer, [draft for draft in drafts if draft.is_open]
        if not live:
            return
        was_training, unlimited = trainer.model.training, trainer.args.max_completion_length is None
        if unlimited and not trainer.use_vllm:  # `generate` would stop after twenty tokens
            trainer.generation_config.max_new_tokens = min(draft.limit - len(draft.ids) for draft in live)
        with self._as_the_run_samples():
            replies, logprobs, _ = trainer._generate_single_turn([list(each.sequence) for each in live], None, {}, 1)
        trainer.model.train(was_training)
        stop_ids = {*stop_ids, trainer.processing_class.pad_token_id}  # with which `generate` fills a reply that ended
        for draft, ids, scores in zip(live, replies, logprobs or [None] * len(live), strict=True):
            for at, id_ in enumerate(ids):
                if draft.is_open:
                    draft.add(id_, _logprob(scores and scores[at]), stop_ids)
            draft.limit = len(draft.ids)

    def play(self, rows: Sequence[Row], seeds: Sequence[int], policy: Player) -> list[Episode]:
        """By `_generate`. Each stretch of ids that the `env_mask` lets through is a turn."""
        trainer, prompts = self._trainer, [copy.deepcopy(row["prompt"]) for row in rows]
        with self._as_the_run_samples():
            prompt_ids, completion_ids, masks, completions, logprobs, _, extras, *_ = trainer._generate(prompts)
        given = {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "env_mask": masks, "logprobs": logprobs}
        for name, values in given.items():
            if values is not None and len(values) != len(rows):
                raise InputError(
                    f"`rollout_func` got {len(rows)} prompts, and gave {len(values)} `{name}`. Give one each."
                )
        ends = {*trainer.eos_token_ids, trainer.processing_class.pad_token_id}

        episodes = []
        for at, (row, seed) in enumerate(zip(rows, seeds, strict=True)):
            prompt, ids = _ids(prompt_ids[at]), _ids(completion_ids[at])
            mask = [1] * len(ids) if masks is None else _ids(masks[at])
            drawn = [_logprob(each) for each in ([None] * len(ids) if logprobs is None else logprobs[at])]
            if not prompt or len(mask) != len(ids):
                raise InputError("`rollout_func` must give `prompt_ids`, and an `env_mask` as long as each completion.")
            if len(drawn) != len(ids):
                if trainer.use_vllm:
                    raise InputError("`rollout_func` must give one of `logprobs` for each of its `completion_ids`.")
                drawn = [math.nan] * len(ids)
            columns = {
                name: each[at] if isinstance(each, list) else each
                for name, each in extras.items()
                if not isinstance(each, list) or at < len(each)
            }
            environment = Prompt(row["prompt"], (), seed)
            environment.shown = Shown(row["prompt"], well_formed(completions[at]), ids, columns)
            episode = Episode(with_privileged_context(environment, {**row, **columns}), Conversation(policy, seed))
            _fill(
                episode, environment, turns_of(prompt, ids, mask, drawn), ids[-1] not in ends, trainer.processing_class
            )
            episodes.append(episode)
        return episodes

    def _generation_config(self) -> Record | None:
        return None if self._trainer.use_vllm else self._trainer.generation_config.to_dict()

    def _as_the_run_samples(self) -> AbstractContextManager[None]:
        """`generate` takes whatever the run leaves unset, such as `min_p`, from the model's own generation config."""
        if self._trainer.use_vllm:
            return nullcontext()
        config = copy.deepcopy(self._trainer.generation_config)
        config.top_k = config.top_k or 0  # transformers' own default is 50
        return changed(causal_lm(self._trainer.model), generation_config=config)


def _fill(
    episode: Episode, environment: Prompt, turns: Sequence[Tokens], cut_off: bool, tokenizer: PreTrainedTokenizerBase
) -> None:
    """As if this package had played those turns."""
    result, read = environment.result, 0
    decode = partial(tokenizer.decode, skip_special_tokens=True)
    for turn in turns:
        heard = GivenContext("user", decode(list(turn.context[read:])), prompt=turns[0].context)
        reply = Reply(decode(list(turn.reply)), cut_off and turn is turns[-1], len(turn.reply), turn)
        episode.policy.messages.append(heard)
        episode.policy.keep(reply)
        episode.replies.append(reply)
        read = len(turn.context) + len(turn.reply)
    episode.opening = result.opening = min(len(turns), 1)
    episode.step_rewards = result.step_rewards = [0.0] * len(turns)
    result.messages = [message.as_dict() for message in episode.policy.messages]
    result.outcome = "truncated" if cut_off else "done"


def _ids(values: Sequence[int] | torch.Tensor) -> list[int]:
    return [int(value) for value in values]


def _logprob(value: float | None) -> float:
    return math.nan if value is None else float(value)

"""Leaves generating to TRL where the user's settings or code need that, at the price of the shared tokens."""

import copy
import math
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from functools import partial

import torch
from transformers import GenerationMixin
from trl import GRPOTrainer

from ..errors import InputError
from ..players.local.chat import GivenContext
from ..players.local.sampler import Draft, Sampler, Sampling
from ..protocols import Conversation, Player, Reply, Row, Tokens, well_formed
from ..rollout.episodes import Episode
from ..storage.formats import Record
from .config import NegotiationConfig, changed
from .loss.inputs import turns_of
from .tasks.datasets import with_privileged_context
from .tasks.general import Prompt
from .tasks.task import Shown
from .weights.adapters import causal_lm

_GENERATE = GenerationMixin.generate
_SAMPLING = [field.name for field in fields(Sampling)]
_WHOLE_EPISODES = ["_generate", "_tokenize_prompts", "_tool_call_loop", "_get_tool_suffix_ids"]


def sampling_of(args: NegotiationConfig) -> Sampling:
    given = {name: value for name, value in _kwargs(args).items() if name in _SAMPLING}
    return Sampling(**{name: getattr(args, name) for name in _SAMPLING} | given)


def _kwargs(args: NegotiationConfig) -> Record:
    return {name: value for name, value in (args.generation_kwargs or {}).items() if value is not None}


def settings_for_generate(args: NegotiationConfig) -> list[str]:
    """Those that only transformers' own `generate` can honour."""
    kwargs = _kwargs(args)
    others = kwargs.keys() - {*_SAMPLING, "max_new_tokens"} - ({"do_sample"} if kwargs.get("do_sample") else set())
    names = [*([] if args.static_cache else ["cache_implementation"]), "use_transformers_continuous_batching"]
    wanted = [*(["generation_kwargs"] if others else []), *(name for name in names if getattr(args, name))]
    return [] if args.use_vllm else wanted


def plays_whole_episodes(trainer: GRPOTrainer) -> str | None:
    """What of the user's does, if anything."""
    overridden = (name for name in _WHOLE_EPISODES if _overrides(trainer, name))
    return "rollout_func" if trainer.rollout_func else next(overridden, None)


def _overrides(trainer: GRPOTrainer, name: str) -> bool:
    return getattr(getattr(trainer, name), "__func__", None) is not getattr(GRPOTrainer, name)


def _as_the_run_samples(trainer: GRPOTrainer) -> AbstractContextManager[None]:
    """`generate` takes whatever the run leaves unset, such as `min_p`, from the model's own generation config."""
    if trainer.use_vllm:
        return nullcontext()
    config = copy.deepcopy(trainer.generation_config)
    config.top_k = config.top_k or 0  # transformers' own default is 50
    return changed(causal_lm(trainer.model), generation_config=config)


class TrlSampler(Sampler):
    """Draws whole replies with TRL's `_generate_single_turn`, and so from torch's one random stream."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        self._as_built = self._generation_config()

    def _generation_config(self) -> Record | None:
        return None if self._trainer.use_vllm else self._trainer.generation_config.to_dict()

    @property
    def is_needed(self) -> bool:
        """Asked before each batch, since scripts and libraries replace `generate` once they have the trainer."""
        trainer = self._trainer
        if settings_for_generate(trainer.args) or _overrides(trainer, "_generate_single_turn"):
            return True
        replaced = any("generate" in vars(model) for model in (trainer.model, causal_lm(trainer.model)))
        replaced = replaced or GenerationMixin.generate is not _GENERATE
        return not trainer.use_vllm and (replaced or self._generation_config() != self._as_built)

    def extend(self, drafts: Sequence[Draft], stop_ids: Collection[int]) -> None:
        trainer, live = self._trainer, [draft for draft in drafts if draft.is_open]
        if not live:
            return
        was_training, unlimited = trainer.model.training, trainer.args.max_completion_length is None
        if unlimited and not trainer.use_vllm:  # `generate` would stop after twenty tokens
            trainer.generation_config.max_new_tokens = min(draft.limit - len(draft.ids) for draft in live)
        with _as_the_run_samples(trainer):
            replies, logprobs, _ = trainer._generate_single_turn([list(each.sequence) for each in live], None, {}, 1)
        trainer.model.train(was_training)
        stop_ids = {*stop_ids, trainer.processing_class.pad_token_id}  # with which `generate` fills a reply that ended
        for draft, ids, scores in zip(live, replies, logprobs or [None] * len(live), strict=True):
            for at, id_ in enumerate(ids):
                if draft.is_open:
                    draft.add(id_, _logprob(scores and scores[at]), stop_ids)
            draft.limit = len(draft.ids)


def play_with_trl(trainer: GRPOTrainer, rows: Sequence[Row], seeds: Sequence[int], policy: Player) -> list[Episode]:
    """Each stretch of ids that the `env_mask` lets through is a turn."""
    prompts = [copy.deepcopy(row["prompt"]) for row in rows]
    with _as_the_run_samples(trainer):
        prompt_ids, completion_ids, masks, completions, logprobs, _, extras, *_ = trainer._generate(prompts)
    given = {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "env_mask": masks, "logprobs": logprobs}
    for name, values in given.items():
        if values is not None and len(values) != len(rows):
            raise InputError(f"`rollout_func` got {len(rows)} prompts, and gave {len(values)} `{name}`. Give one each.")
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
        _fill(episode, environment, turns_of(prompt, ids, mask, drawn), ids[-1] not in ends, trainer)
        episodes.append(episode)
    return episodes


def _fill(episode: Episode, environment: Prompt, turns: Sequence[Tokens], cut_off: bool, trainer: GRPOTrainer) -> None:
    """As if this package had played those turns."""
    result, read = environment.result, 0
    decode = partial(trainer.processing_class.decode, skip_special_tokens=True)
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

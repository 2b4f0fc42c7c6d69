"""From episodes to scored groups: runs TRL's reward functions, and keeps its logs of them."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from trl import GRPOTrainer
from trl.trainer.utils import is_async_callable, redact_secrets

from ..players.local.chat import ChatFormat
from ..protocols import well_formed
from ..rollout.episodes import Episode, in_batches
from ..terminal import say_once
from .callbacks.completions import Completion, ToolUse, completion_metrics
from .config import changed
from .loss.advantages import group_advantages, nan_std, tied_groups, total_rewards
from .rollouts import Batch
from .tasks.task import Finished, Task

_THE_TRAINERS = ("loss", "kl", "entropy", "grad_norm", "learning_rate", "epoch", "step", "num_tokens")


@dataclass(frozen=True)
class Logged:
    """What `log_metric` was given under one name, while one rank scored one batch."""

    name: str
    function: int | None  # which one gave it, where that matters
    values: list[float]
    episodes: int


@dataclass(frozen=True)
class Scored:
    """The episodes of all ranks."""

    episodes: list[Finished]
    rewards: Tensor  # (episodes, functions); NaN where a function has no say, and all along an unscored episode
    weights: Tensor  # (functions,)
    names: Sequence[str]  # of the functions
    group_size: int
    logged: Sequence[Logged] = ()
    held_out: Sequence[tuple[Completion, ToolUse]] = ()  # one for each episode

    @staticmethod
    def joined(parts: Sequence["Scored"], total: int) -> "Scored":
        """A held-out dataset's batches, without the episodes past its end."""
        return replace(
            parts[0],
            episodes=[each for part in parts for each in part.episodes][:total],
            rewards=torch.cat([part.rewards for part in parts])[:total],
            logged=[each for part in parts for each in part.logged],
            held_out=[each for part in parts for each in part.held_out][:total],
        )

    @property
    def groups(self) -> list[Sequence[Finished]]:
        return in_batches(self.episodes, self.group_size)

    @property
    def metrics(self) -> dict[str, float]:
        """Under TRL's names."""
        total = total_rewards(self.rewards, self.weights)
        metrics = {
            "reward": total.nanmean(),
            "reward_std": nan_std(total, 0),
            "frac_reward_zero_std": tied_groups(self.rewards, self.weights, self.group_size).float().mean(),
        }
        for name, column in zip(self.names, self.rewards.T, strict=True):
            metrics |= {f"rewards/{name}/mean": column.nanmean(), f"rewards/{name}/std": nan_std(column, 0)}
        return {name: value.item() for name, value in metrics.items()}

    @property
    def counts(self) -> dict[str, int]:
        """How many episodes each mean reward is over."""
        given = ~self.rewards.isnan()
        counts = {f"rewards/{name}/mean": int(column.sum()) for name, column in zip(self.names, given.T, strict=True)}
        return counts | {"reward": int(given.any(dim=1).sum())}

    def logged_beside(self, taken: Collection[str]) -> dict[str, list[Logged]]:
        """By name. One that is `taken` would be averaged with another figure."""
        by_name = defaultdict(list)
        for logged in self.logged:
            if (name := logged.name) in taken or name in _THE_TRAINERS:
                say_once(
                    f"`{name}` is one of the trainer's metrics, so a reward function's is logged as `logged/{name}`."
                )
                name = f"logged/{name}"
            by_name[name].append(logged)
        return by_name

    def held_out_metrics(self, taken: Collection[str]) -> dict[str, float]:
        """Each weighs an episode once, however the episodes fell into batches."""
        own = self.metrics | completion_metrics(*zip(*self.held_out, strict=True))
        return own | {name: _mean(logged) for name, logged in self.logged_beside([*own, *taken]).items()}


def _mean(logged: Sequence[Logged]) -> float:
    """A function that logs once in a batch speaks of all its episodes. Otherwise each value is one episode's."""
    by_episode = {each.function for each in logged if len(each.values) > 1}
    pairs = [
        (value, 1 if each.function in by_episode else each.episodes)
        for each in logged
        for value in each.values
        if not math.isnan(value)
    ]
    return fmean(*zip(*pairs, strict=True)) if pairs else math.nan


class Rewards:
    def __init__(self, trainer: GRPOTrainer, task: Task, chat: ChatFormat) -> None:
        self._trainer, self._task, self._chat = trainer, task, chat

    def score(self, batch: Batch, episodes: Sequence[Episode]) -> Scored:
        """All ranks call this together, each with as many episodes. Here an episode gets its one record."""
        trainer, task = self._trainer, self._task
        results = [episode.environment.result for episode in episodes]
        records = [
            task.record(result, **batch.labels(index), tokens=episode.token_count)
            for result, index, episode in zip(results, batch.indices, episodes, strict=True)
        ]
        shown = [task.shown_to_reward_funcs(*pair, self._chat) for pair in zip(episodes, batch.rows, strict=True)]
        prompts, completions = [each.prompt for each in shown], [each.completion for each in shown]
        # Copies, so that a reward function changes neither the log nor another episode. A group shares its row.
        inputs = [
            copy.deepcopy({"episodes": record, **row}) | dict(each.columns)
            for row, record, each in zip(batch.rows, records, shown, strict=True)
        ]
        texts = [*map(copy.deepcopy, prompts)], [*map(copy.deepcopy, completions)]
        if trainer.environment_factories:
            trainer.environments = [each.instance for each in shown]
        trainer.reward_func_names = _distinct(trainer.reward_func_names)
        functions, values = trainer.reward_funcs, defaultdict[tuple[str, int | None], list[float]](list)
        if batch.dataset is not None:
            functions = [_held_out(each, at, batch.counted, values) for at, each in enumerate(functions)]
        with changed(trainer, reward_funcs=functions):
            rewards = trainer._calculate_rewards(inputs, *texts, [list(each.ids) for each in shown])
        rewards[gather_object([result.reward is None for result in results])] = torch.nan
        weights = trainer.reward_weights.to(rewards.device)

        totals = total_rewards(rewards, weights).view(-1, len(results))[trainer.args.process_index].tolist()
        finished = []
        for episode, index, result, record, total in zip(
            episodes, batch.indices, results, records, totals, strict=True
        ):
            record |= task.grade(result, total if math.isfinite(total) else None)
            turns = [*zip(episode.step_rewards, (len(turn.reply) for turn in episode.turns), strict=True)]
            finished.append(Finished(index, result, record, turns))
        values |= {(name, None): some for name, some in trainer._pending_metrics.items()}
        logged = [Logged(*source, [*map(float, some)], batch.counted) for source, some in values.items()]
        trainer._pending_metrics.clear()
        held_out = [(Completion.of(each), task.tool_use([each])) for each in episodes if batch.dataset is not None]
        finished, logged, held_out = map(gather_object, (finished, logged, held_out))
        scored = Scored(finished, rewards, weights, trainer.reward_func_names, batch.group_size, logged, held_out)
        self._log_table(scored, prompts, completions, batch.counted)
        return scored

    def _log_table(self, scored: Scored, prompts: list[object], completions: list[object], counted: int) -> None:
        """TRL's table of completions, with the columns of `log_extra`."""
        trainer, args = self._trainer, self._trainer.args
        own = [
            (name, [*part, *[None] * (len(prompts) - len(part))])
            for name, values in trainer._pending_extra_logs.items()
            for part in in_batches(values, max(counted, 1))  # several functions may fill a column of one name
        ]
        trainer._pending_extra_logs.clear()
        names = _distinct([name for name, _ in own])
        ranks, table = gather_object([{name: part for name, (_, part) in zip(names, own, strict=True)}]), trainer._logs
        for name in sorted({*table["extra"], *(name for columns in ranks for name in columns)}):
            column = table["extra"][name]
            column.extend([None] * (len(table["prompt"]) - len(column)))  # it may begin in a later batch
            for columns in ranks:
                column.extend(well_formed(redact_secrets(columns.get(name, [None] * len(prompts)))))
        if args.log_completions or self._task.like_trl:
            trainer._logs["prompt"].extend(gather_object(redact_secrets(prompts)))
            trainer._logs["completion"].extend(gather_object(redact_secrets(completions)))
            for name, column in zip(scored.names, scored.rewards.T, strict=True):
                trainer._logs["rewards"][name].extend(column.tolist())
            settings = scored.group_size, args.scale_rewards, args.multi_objective_aggregation
            trainer._logs["advantages"].extend(group_advantages(scored.rewards, scored.weights, *settings).tolist())


def _distinct(names: Sequence[str]) -> list[str]:
    """Lambdas, and closures from one factory, have one name. The second becomes NAME_2."""
    distinct: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in count(2))
        distinct.append(
            next(each for each in numbered if each not in [*names, *distinct]) if name in distinct else name
        )
    return distinct


def _held_out(
    function: Callable[..., Any], at: int, episodes: int, logged: Mapping[tuple[str, int | None], list[float]]
) -> Callable[..., Any]:
    """Keeps what the function logs apart from the others', and hides the episodes that only fill a batch."""

    def call(given: dict[str, Any]) -> Any:
        shown = {key: each[:episodes] if isinstance(each, list) else each for key, each in given.items()}
        return function(**shown | {"log_metric": lambda name, value: logged[name, at].append(value)})

    def plain(**given: Any) -> list[Any]:
        return [*(call(given) if episodes else []), *[0.0] * len(given["prompts"][episodes:])]

    async def awaiting(**given: Any) -> list[Any]:
        return [*(await call(given) if episodes else []), *[0.0] * len(given["prompts"][episodes:])]

    return function if isinstance(function, torch.nn.Module) else awaiting if is_async_callable(function) else plain

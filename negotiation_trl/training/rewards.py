"""From episodes to scored groups: runs TRL's reward functions, and keeps its logs of them."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from trl.trainer.utils import is_async_callable

from ..players.local.chat import ChatFormat
from ..rollout.episodes import Episode, in_batches
from ..terminal import say_once
from .loss.advantages import group_advantages, nan_std, tied_groups, total_rewards
from .plan import RunPlan
from .rollouts import Batch
from .tasks.task import Finished, Task
from .trl_bridge import Loop, RewardFunctions

_THE_TRAINERS = ("loss", "kl", "entropy", "grad_norm", "learning_rate", "epoch", "step", "num_tokens")


ToolUse = tuple[int, int] | None  # how many calls were made, and how many of them failed


@dataclass(frozen=True)
class Completion:
    """An episode's replies, which TRL's metrics take for one completion."""

    prompt_length: int
    length: int  # of what the policy wrote
    cut_off: bool

    @classmethod
    def of(cls, episode: Episode) -> "Completion":
        prompt_length = len(episode.turns[0].context) if episode.turns else 0
        return cls(prompt_length, episode.token_count or 0, any(reply.truncated for reply in episode.replies))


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
        """Several batches as one, without the episodes that only give each rank as many."""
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

    @cached_property
    def totals(self) -> list[float]:
        return total_rewards(self.rewards, self.weights).tolist()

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


@dataclass(frozen=True)
class Rewards:
    """All ranks call its methods together, each with as many episodes."""

    plan: RunPlan
    task: Task
    chat: ChatFormat
    functions: RewardFunctions
    loop: Loop

    def score(self, batch: Batch, episodes: Sequence[Episode]) -> Scored:
        """Here an episode gets its one record."""
        plan, task, functions = self.plan, self.task, self.functions
        results = [episode.environment.result for episode in episodes]
        records = [
            task.record(result, **batch.labels(index), tokens=episode.token_count)
            for result, index, episode in zip(results, batch.indices, episodes, strict=True)
        ]
        shown = [task.shown_to_reward_funcs(*pair, self.chat) for pair in zip(episodes, batch.rows, strict=True)]
        # Copies, so that a reward function changes neither the log nor another episode. A group shares its row.
        rows = [
            copy.deepcopy({"episodes": record, **row}) | dict(each.columns)
            for row, record, each in zip(batch.rows, records, shown, strict=True)
        ]
        values = defaultdict[tuple[str, int | None], list[float]](list)
        wrap = None if batch.dataset is None else partial(_held_out, episodes=batch.counted, logged=values)
        rewards = functions(rows, shown, wrap)
        rewards[gather_object([result.reward is None for result in results])] = torch.nan
        weights = functions.weights.to(rewards.device)

        totals = total_rewards(rewards, weights).view(-1, len(results))[plan.process_index].tolist()
        finished = []
        for episode, index, result, record, total in zip(
            episodes, batch.indices, results, records, totals, strict=True
        ):
            record |= task.grade(result, total if math.isfinite(total) else None)
            turns = [*zip(episode.step_rewards, (len(turn.reply) for turn in episode.turns), strict=True)]
            path = [(hash(turn.context), hash(turn.reply)) for turn in episode.turns if plan.turn_credit == "forks"]
            finished.append(Finished(index, result, record, turns, path, episode.forks_at))
        values |= {(name, None): some for name, some in functions.take_logged().items()}
        logged = [Logged(*source, [*map(float, some)], batch.counted) for source, some in values.items()]
        held_out = [(Completion.of(each), task.tool_use([each])) for each in episodes if batch.dataset is not None]
        finished, logged, held_out = map(gather_object, (finished, logged, held_out))

        functions.log_extra_columns(len(episodes), batch.counted)
        if plan.log_completions or task.like_trl:
            settings = batch.group_size, plan.scale_rewards, plan.multi_objective_aggregation
            functions.log_completions(shown, rewards, group_advantages(rewards, weights, *settings))
        return Scored(finished, rewards, weights, functions.names, batch.group_size, logged, held_out)

    def count_tokens(self, batch: Batch, episodes: Sequence[Episode]) -> None:
        """Takes the metrics that TRL takes where it generates."""
        counted = episodes[: batch.counted] if batch.redraw else episodes
        completions, state = gather_object([Completion.of(episode) for episode in counted]), self.loop.state
        if batch.dataset is None:
            state.num_input_tokens_seen += sum(each.prompt_length + each.length for each in completions)
        metrics = self.loop.metrics if batch.dataset is None else self.loop.held_out_metrics
        metrics["num_tokens"] = [state.num_input_tokens_seen]
        for name, value in completion_metrics(completions, gather_object([self.task.tool_use(episodes)])).items():
            metrics[name] += [] if batch.redraw else [value]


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


def completion_metrics(completions: Sequence[Completion], tool_use: Sequence[ToolUse]) -> dict[str, float]:
    lengths = [each.length for each in completions]
    terminated = [each.length for each in completions if not each.cut_off] or [0]
    metrics = {"completions/clipped_ratio": fmean(each.cut_off for each in completions)}
    for name, values in {"length": lengths, "terminated_length": terminated}.items():
        summaries = {"mean": fmean(values), "min": min(values), "max": max(values)}
        metrics |= {f"completions/{summary}_{name}": float(value) for summary, value in summaries.items()}
    if counts := [each for each in tool_use if each]:
        calls, failures = map(sum, zip(*counts, strict=True))
        metrics["tools/call_frequency"] = calls / len(completions)
        metrics["tools/failure_frequency"] = failures / calls if calls else 0.0
    return metrics

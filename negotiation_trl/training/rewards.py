"""Runs TRL's reward functions on episodes, and keeps its logs of them."""

from collections.abc import Sequence
from typing import Any

from accelerate.utils import gather_object

from ..rollout.play import Episode
from .advantages import Credit, group_advantages, nan_std, total_rewards, turn_advantages


def game(episodes: list[dict[str, Any]], **kwargs: Any) -> list[float | None]:
    """The environment's own reward, as the first of TRL's reward functions."""
    return [episode["reward"] for episode in episodes]


def advantages_of(
    trainer: Any, rows: Sequence[dict[str, Any]], episodes: Sequence[Episode], records: Sequence[dict[str, Any]]
) -> tuple[list[list[float]], dict[str, float]]:
    """Given this rank's episodes, the advantage of each turn of all ranks', and TRL's metrics of the rewards."""
    prompts, completions = map(list, zip(*(episode.transcript() for episode in episodes), strict=True))
    ids = [[id_ for turn in episode.turns for id_ in turn.reply] for episode in episodes]
    inputs = [{**row, "episodes": record} for row, record in zip(rows, records, strict=True)]
    rewards = trainer._calculate_rewards(inputs, prompts, completions, ids)  # (episodes of all ranks, functions)
    args, weights = trainer.args, trainer.reward_weights.to(rewards.device)
    size = args.num_generations
    advantages = group_advantages(rewards, weights, size, args.scale_rewards, args.multi_objective_aggregation)

    total = total_rewards(rewards, weights)
    metrics = {
        "reward": total.nanmean(),
        "reward_std": nan_std(total, 0),
        "frac_reward_zero_std": (nan_std(total.view(-1, size), 1) < 1e-6).float().mean(),
    }
    for name, column in zip(trainer.reward_func_names, rewards.T, strict=True):
        metrics |= {f"rewards/{name}/mean": column.nanmean(), f"rewards/{name}/std": nan_std(column, 0)}
        trainer._logs["rewards"][name].extend(column.tolist())
    if args.log_completions:
        trainer._logs["prompt"].extend(gather_object(prompts))
        trainer._logs["completion"].extend(gather_object(completions))
        trainer._logs["advantages"].extend(advantages.tolist())
    _flush_what_the_functions_logged(trainer)

    played = gather_object([[*zip(e.step_rewards, (len(t.reply) for t in e.turns), strict=True)] for e in episodes])
    by_turn = advantages[:, None].expand(-1, max(map(len, played)))
    shaped = args.credit != Credit() or any(reward for turns in played for reward, _ in turns[:-1])
    if shaped and args.multi_objective_aggregation == "sum_then_normalize":
        returns = [args.credit.returns(*each, args.max_turns) for each in zip(total.tolist(), played, strict=True)]
        by_turn = turn_advantages(returns, size, args.scale_rewards)
    each_turn = [row[: len(turns)] for row, turns in zip(by_turn.tolist(), played, strict=True)]
    return each_turn, {name: value.item() for name, value in metrics.items()}


def _flush_what_the_functions_logged(trainer: Any) -> None:
    for logged, columns in gather_object([(dict(trainer._pending_metrics), dict(trainer._pending_extra_logs))]):
        for name, values in logged.items():
            trainer._metrics["train"][name].extend(values)
        for name, values in columns.items():
            trainer._logs["extra"][name].extend(values)
    trainer._pending_metrics.clear()
    trainer._pending_extra_logs.clear()

"""Each turn's advantage, from its group's rewards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...protocols import ROUNDING

if TYPE_CHECKING:
    from ..plan import RunPlan

EPSILON = 1e-4  # TRL's


def total_rewards(rewards: Tensor, weights: Tensor) -> Tensor:
    """(episodes, functions) to (episodes,). An unscored episode has NaN from every function."""
    return (rewards * weights).nansum(1).masked_fill(rewards.isnan().all(1), torch.nan)


def group_advantages(
    rewards: Tensor, weights: Tensor, group_size: int, scale: str = "group", aggregation: str = "sum_then_normalize"
) -> Tensor:
    """Each episode's advantage, as TRL computes it, but 0 in a tied group. An unscored one gets 0 and moves no mean."""
    if aggregation == "normalize_then_sum":
        grouped = rewards.view(-1, group_size, rewards.size(1))
        each = (_centred(grouped, 1) / (nan_std(grouped, 1) + EPSILON)).masked_fill(_tied(grouped, grouped.abs()), 0)
        each = each.view_as(rewards).masked_fill(rewards.isnan(), torch.nan)
        total = total_rewards(each, weights)
        advantages = (_centred(total, 0) / (nan_std(total, 0) + EPSILON)).view(-1, group_size)
        return advantages.masked_fill(tied_groups(each, weights, group_size), 0).flatten().nan_to_num()
    total = total_rewards(rewards, weights)
    grouped = total.view(-1, group_size)
    advantages = _centred(grouped, 1).masked_fill(tied_groups(rewards, weights, group_size), 0)
    if scale != "none":
        advantages = advantages / ((nan_std(grouped, 1) if scale == "group" else nan_std(total, 0)) + EPSILON)
    return advantages.flatten().nan_to_num()


def tied_groups(rewards: Tensor, weights: Tensor, group_size: int) -> Tensor:
    """(groups, 1): whether the totals differ by rounding alone. Terms that cancel leave theirs behind."""
    totals, sizes = total_rewards(rewards, weights), total_rewards(rewards.abs(), weights.abs())
    return _tied(totals.view(-1, group_size), sizes.view(-1, group_size))


@dataclass(frozen=True)
class Shaping:
    """How an episode's rewards become a return for each of its turns."""

    discount: float = 1.0
    turn_cost: float = 0.0
    turn_cost_growth: float = 0.0
    token_cost: float = 0.0

    def returns(self, total: float, turns: Sequence[tuple[float, int]], max_turns: int) -> list[float]:
        """`turns` has each one's step reward and tokens. What they leave of `total` comes at the end."""
        later, returns = total - sum(reward for reward, _ in turns), []
        for number, (reward, tokens) in reversed(list(enumerate(turns, 1))):
            returns.append(reward - self._cost_of_turn(number / max_turns) - self.token_cost * tokens + later)
            later = self.discount * returns[-1]
        return returns[::-1] or [total]

    def _cost_of_turn(self, used: float) -> float:
        growth = self.turn_cost_growth
        return self.turn_cost * (math.log1p(growth * used) / math.log1p(growth) if growth else used)


def turn_advantages(returns: Sequence[list[float]], group_size: int, scale: str, shared: Sequence[int] = ()) -> Tensor:
    """(episodes, turns). An episode that has ended counts with its last return, and an unscored one not at all.

    `shared` is how many turns each has in common with the one before it.
    """
    turns = max(map(len, returns))
    grouped = torch.tensor([each + each[-1:] * (turns - len(each)) for each in returns]).view(-1, group_size, turns)
    sizes = grouped.abs().amax(2, keepdim=True)
    advantages = _gains(grouped, torch.tensor(shared).view(-1, group_size)) if any(shared) else _centred(grouped, 1)
    advantages = advantages.masked_fill(_tied(grouped, sizes), 0)
    if scale != "none":
        # One scale for all turns keeps their proportions, and that of the widest turn keeps each of them bounded.
        spreads = nan_std(grouped, 1) if scale == "group" else nan_std(grouped.flatten(0, 1), 0)
        advantages = advantages / (spreads.amax(-1, keepdim=True) + EPSILON)
    return advantages.flatten(0, 1).nan_to_num()


def _gains(returns: Tensor, shared: Tensor) -> Tensor:
    """From (groups, episodes, turns): the value of the node after each turn, less that of the node before it.

    The first is the mean of the episodes that have this very turn. The second is taken from the others, so that it does
    not depend on the reply: half from those that parted from it last, and half from all, which steadies it.
    """
    _, size, turns = returns.shape
    common = torch.full((len(returns), size, size, 1), turns)  # how many turns two episodes share
    for first, last in combinations(range(size), 2):
        common[:, first, last, 0] = common[:, last, first, 0] = shared[:, first + 1 : last + 1].amin(1)
    is_scored, together = ~returns.isnan(), common > torch.arange(turns)
    apart = ~together & is_scored[:, None]
    nearest = apart & (common == common.where(apart, -1).amax(2, keepdim=True))
    after, siblings, others = (
        returns[:, None].where(each, torch.nan).nanmean(2) for each in (together, nearest, apart)
    )
    # With this factor, a group in which nothing is shared gets GRPO's advantages.
    return ((after - (siblings + others) / 2) * (1 - 1 / is_scored.sum(1, keepdim=True))).where(is_scored, 0)


def advantages_by_turn(
    rewards: Tensor,
    weights: Tensor,
    turns: Sequence[Sequence[tuple[float, int]]],
    group_size: int,
    plan: "RunPlan",
    shared: Sequence[int] = (),
) -> list[list[float]]:
    """`turns` has each episode's step rewards and tokens. With no pay before the end, no costs and no forks, an
    episode's turns all get its advantage."""
    scale, aggregation = plan.scale_rewards, plan.multi_objective_aggregation
    shaped = plan.shaping != Shaping() or any(reward for each in turns for reward, _ in each[:-1])
    if (shaped or any(shared)) and aggregation == "sum_then_normalize":
        totals = total_rewards(rewards, weights).tolist()
        returns = [plan.shaping.returns(*each, plan.max_turns) for each in zip(totals, turns, strict=True)]
        by_turn = turn_advantages(returns, group_size, scale, shared).tolist()
        return [row[: len(each)] for row, each in zip(by_turn, turns, strict=True)]
    advantages = group_advantages(rewards, weights, group_size, scale, aggregation).tolist()
    return [[advantage] * len(each) for advantage, each in zip(advantages, turns, strict=True)]


def nan_std(values: Tensor, dim: int) -> Tensor:
    count = (~values.isnan()).sum(dim, keepdim=True)
    return (_centred(values, dim).square().nansum(dim, keepdim=True) / (count - 1).clamp(min=1)).sqrt()


def _centred(values: Tensor, dim: int) -> Tensor:
    return values - values.nanmean(dim, keepdim=True)


def _tied(grouped: Tensor, sizes: Tensor) -> Tensor:
    """Whether the values along dimension 1 are equal but for the rounding of numbers of these `sizes`."""
    highest, lowest = grouped.nan_to_num(-math.inf).amax(1, True), grouped.nan_to_num(math.inf).amin(1, True)
    return highest - lowest <= ROUNDING * sizes.nan_to_num().amax(1, True)

"""The rewards with which a report opens: before and after training, by opponent, and between several folders."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...evaluation.compare import Compared, compare_arms, differing_settings, notes_on, pool
from ...evaluation.intervals import Interval, Tally, intervals
from ...evaluation.metrics import Range
from ...evaluation.results import Folder, reward_against
from ...storage.formats import BASELINE_REWARDS, Record
from ...storage.logs import Group, by_evaluation

Rewards = Mapping[int, Sequence[float | None]]  # by group


def held_out_results(folder: Path, held_out: Sequence[Group]) -> list[Record]:
    """For each held-out dataset of a run and each role, its first and its latest evaluation and their difference."""
    results, roles = [], sorted({group.role for group in held_out})
    for role in roles:
        for dataset, by_step in by_evaluation([group for group in held_out if group.role == role]).items():
            steps = sorted({min(by_step), max(by_step)})
            rewards = [_rewards(by_step[step]) for step in steps]
            within = by_step[steps[0]][0].range
            bars = [
                _bar(f"after step {step}", "model", each, within) if step else _bar("before", "start", each, within)
                for step, each in zip(steps, rewards, strict=True)
            ]
            is_paired = len(steps) == 2 and len(rewards[0]) == len(rewards[1])
            gain = _interval(rewards[1], within, rewards[0]) if is_paired else None
            bars += _baselines(folder, dataset, role, len(roles) == 1, within)
            name = dataset if len(roles) == 1 else f"{dataset}, as the {role}"
            results.append({"dataset": name, "bars": bars, "gain": gain, "groups": len(rewards[-1])})
    return results


def played_results(folder: Path, played: Sequence[Group]) -> list[Record]:
    """A log may hold several games and both roles, whose rewards make no sense as one mean."""
    sides, results = defaultdict(list), []
    for group in played:
        sides[group.game, group.role].append(group)
    several_games = len({game for game, _ in sides}) > 1
    for (game, role), groups in sorted(sides.items()):
        name = f"{game} as the {role}" if several_games else f"as the {role}"
        within = groups[0].range if all(group.range for group in groups) else None
        scripts = _baselines(folder, None, role, len(sides) == 1, within)
        bars = [_bar("evaluated", "model", _rewards(groups), within), *scripts]
        results.append({"dataset": name if len(sides) > 1 else None, "bars": bars, "gain": None, "groups": len(groups)})
    return results


def opponent_results(evaluation: Record, metrics: Mapping[str, Interval]) -> Record:
    """From eval.json, the results against each opponent, the worst first. `metrics` were worked out from its log."""

    def reward(name: str, stored: Interval) -> Interval:
        anew = metrics.get(reward_against(name))
        return anew if anew and anew["mean"] is not None else stored

    rows = [
        {
            "label": name,
            "deals": part["metrics"].get("deal_rate", {}).get("mean"),
            **reward(name, part["metrics"]["reward"]),
        }
        for name, part in evaluation.get("by_opponent", {}).items()
    ]
    worst = evaluation.get("worst_case")
    return {
        "by_opponent": sorted(rows, key=lambda row: (row["mean"] is None, row["mean"] or 0.0)),
        "worst_case": worst and {"label": worst["opponent"], **reward(worst["opponent"], worst["reward"])},
    }


def _baselines(folder: Path, dataset: str | None, role: str, is_only_role: bool, within: Range | None) -> list[Record]:
    rewards: dict[str, dict[int, list[float | None]]] = defaultdict(lambda: defaultdict(list))
    for record in BASELINE_REWARDS.read(folder):
        if record.get("dataset") == dataset and record.get("role", role if is_only_role else None) == role:
            rewards[record["player"]][record["group"]].append(record["reward"])
    return [_bar(name, "script", each, within) for name, each in rewards.items()]


def _rewards(groups: Sequence[Group]) -> Rewards:
    return {group.number: group.rewards for group in groups}


def _bar(label: str, kind: str, rewards: Rewards, within: Range | None) -> Record:
    unscored = sum(reward is None for each in rewards.values() for reward in each)
    return {"label": label, "kind": kind, "unscored": unscored, **_interval(rewards, within)}


def _interval(rewards: Rewards, within: Range | None, baseline: Rewards | None = None) -> Interval:
    def tally(by_group: Rewards) -> Tally:
        return Tally.of_rewards([by_group[key] for key in sorted(by_group)], within)

    return intervals(tally(rewards), None if baseline is None else tally(baseline))["reward"]


def describe_arms(folders: Sequence[Folder]) -> Record | None:
    if len(folders) < 2:
        return None
    arms = pool(folders)
    return {
        "arms": [{"name": arm.name, "runs": [folder.name for folder in arm.folders]} for arm in arms],
        "results": [_result(arm, folders) for arm in compare_arms(arms)],
        "settings": differing_settings(arms),
        "notes": notes_on(arms),
    }


def _result(arm: Compared, folders: Sequence[Folder]) -> Record:
    steps = [result.step for result in arm.members.values() if result.step is not None]
    has_ended = all(folder.has_ended for folder in folders if folder.name in arm.members)
    return {
        "step": min(steps, default=None),
        "is_final": has_ended and 0 not in steps,  # step 0 is from before training
        "name": arm.name,
        "dataset": arm.dataset,
        "unit": arm.unit,
        "seeds": arm.seeds,
        "metrics": arm.metrics,
        "baseline": arm.baseline,
        "difference": arm.difference,
        "obstacle": arm.obstacle,
    }

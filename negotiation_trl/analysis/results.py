"""The held-out results of an evaluation or of a training run, in the one form in which they are compared."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from ..errors import InputError
from ..formats import EPISODES, STATUS, Record
from ..games.registry import game_of
from ..games.rules import OTHER
from ..protocols import derive_seed
from .intervals import Tally
from .logs import Group, by_evaluation
from .metrics import Measured, Played, in_groups, measured, read_measured
from .settings import ROW, Origin, differences, scored_role, unit_of

GAIN = "reward/gain"
_OWN_WEIGHTS = re.compile(r"\b(initial|snapshot)\b")  # among a run's opponents
_START = re.compile(r"model_name_or_path|model_revision|warm_start_\w+")
_OWN_TASK = ["task", "environment", "reward_funcs", "reward_weights", "max_turns"]
_CONDITIONS = {
    "game": "games",
    "buyer": "buyers, and so their games,",
    "seller": "sellers, and so their games,",
    "task": "tasks",
    "game_reward_digest": "reward functions",
    "environment_digest": "environments",
}


@dataclass(frozen=True)
class Result:
    tally: Tally
    unscored: int
    unit: str  # what a group of episodes is played on
    conditions: dict[str, object]  # what a result must share with another to be compared with it
    step: int | None = None  # None for an evaluation
    against_itself: bool = False  # whether its opponent's weights came from its own run
    opponents: Sequence[str] = ()  # of the suite. The tally has a metric `reward_against(name)` for each

    def obstacle(self, other: "Result") -> str | None:
        """Why the two cannot be compared."""
        if (self.step is None) != (other.step is None):
            return "one is a training run and the other an evaluation"
        if self.unit != other.unit:
            return "they are of different games or tasks"
        names = _CONDITIONS | {"products": f"{self.unit}s"}
        for key, value in self.conditions.items():
            if found := "; ".join(differences(value, other.conditions.get(key), key)):
                return f"their {names[key]} differ: {found}"
        return None


@dataclass(frozen=True)
class Folder:
    name: str
    origin: Origin
    results: Mapping[str | None, Result]  # by held-out dataset, which is None in an evaluation
    has_ended: bool = True

    def obstacles(self, other: "Folder") -> Iterator[str]:
        """Why the results that both have cannot be compared."""
        for dataset, result in self.results.items():
            if dataset in other.results and (obstacle := result.obstacle(other.results[dataset])):
                yield obstacle


def reward_against(opponent: str) -> str:
    return f"reward/{opponent}"


def read_evaluation(path: Path, name: str, stored: Record) -> Folder:
    """`stored` is its eval.json."""
    settings, suite = stored["settings"], list(stored.get("by_opponent", ()))
    logged = list(read_measured(path / EPISODES.name))
    if len(logged) != stored["episodes"]:
        raise InputError(f"{path} logs {len(logged)} of its {stored['episodes']} episodes. Evaluate again.")
    measures = [_measures(episode, record.get("opponent"), suite) for record, episode in logged]
    tally = Tally.of_measures(in_groups(measures, settings["products"]["count"]), logged[0][1].totals)
    shared = ("game", "products", OTHER[scored_role(settings)], "game_reward_digest", "environment_digest")
    conditions = {key: settings.get(key) for key in shared}
    result = Result(tally, stored["unscored"], unit_of(settings), conditions, opponents=suite)
    return Folder(name, Origin.of_evaluation(path, settings), {None: result})


def _measures(episode: Measured, opponent: str | None, suite: Sequence[str]) -> dict[str, float | None]:
    """The reward comes first, and then the reward against each of the suite."""
    by_opponent = {reward_against(name): episode.reward if name == opponent else None for name in suite}
    return {"reward": episode.reward} | by_opponent | episode.measures()


def read_run(path: Path, name: str, run: Record, held_out: Sequence[Group]) -> Folder:
    """`run` is its run.json. Its results are those of the latest evaluation of each held-out dataset."""
    origin, status = Origin.of_run(run), STATUS.read(path)
    results: dict[str | None, Result] = {}
    for dataset, by_step in by_evaluation(held_out).items():
        groups = by_step[max(by_step)]
        read = _in_a_game if isinstance(next(groups[0].read(measured)), Played) else _in_an_environment
        result = read(groups, run, origin.settings["training"])
        gains = _gains(by_step.get(0, []), groups)
        results[dataset] = replace(result, tally=result.tally.with_metric(GAIN, gains))
    # A run that a callback stopped has reached its result, and to leave it out would flatter its recipe.
    has_ended = status.get("state", "finished") == "finished" or status.get("cause") in ("health", "script")
    return Folder(name, origin, results, has_ended)


def _gains(before: Sequence[Group], after: Sequence[Group]) -> Tally:
    """Each product's mean reward, less what it was before training. Empty unless both were played."""
    gains: list[float | None] = [None] * len(after)
    if before is not after and len(before) == len(after):
        for index, pair in enumerate(zip(before, after, strict=True)):
            old, new = ([reward for reward in group.rewards if reward is not None] for group in pair)
            gains[index] = fmean(new) - fmean(old) if old and new else None
    return Tally.of_rewards([[gain] for gain in gains])


def _in_an_environment(groups: Sequence[Group], run: Record, settings: Record) -> Result:
    def prompt(record: Record) -> object:
        """What an environment opens with may depend on the seed, and so does not identify a row."""
        return None if run.get("task") == "environment" else record["messages"][: record["opening"]]

    conditions: dict[str, object] = {
        "task": {key: settings.get(key) for key in _OWN_TASK},
        "products": _fingerprint([next(group.read(prompt)) for group in groups]),
    }
    tally = Tally.of_rewards([group.rewards for group in groups])
    return Result(tally, _unscored(groups), ROW, conditions, groups[0].step or 0)


def _in_a_game(groups: Sequence[Group], run: Record, settings: Record) -> Result:
    played = [list(group.read(Played.from_record)) for group in groups]
    first = played[0][0].episode
    other = OTHER[first.rules.role]
    opponent = {key: value for key, value in settings.items() if key.startswith(("opponent", "persona"))}
    opponent["prompt"] = {key: text for key, text in run.get("prompts", {}).items() if key.startswith(other)}
    own_weights = _OWN_WEIGHTS.findall(f"{run.get('opponent')} {run.get('config', {}).get('opponent')}")
    if own_weights:
        opponent |= {key: value for key, value in settings.items() if _START.fullmatch(key)}
    conditions: dict[str, object] = {
        "game": first.rules.settings | {"game_reward": settings.get("game_reward")},
        "products": _fingerprint([group[0].episode.scenario.to_row() for group in played]),
        other: opponent,
    }
    against_itself = "snapshot" in own_weights or bool(own_weights and settings.get("warm_start_steps"))
    step = groups[0].step or 0
    return Result(Tally.of(played), _unscored(groups), game_of(first).noun, conditions, step, against_itself)


def _unscored(groups: Sequence[Group]) -> int:
    return sum(group.rewards.count(None) for group in groups)


def _fingerprint(rows: Sequence[object]) -> Record:
    return {"count": len(rows), "digest": derive_seed(*map(repr, rows))}

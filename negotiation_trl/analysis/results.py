"""The held-out results of an evaluation or of a training run, in the one form in which they are compared."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..formats import EPISODES, STATUS, Record
from ..games.game import Referee
from ..games.registry import DEFAULT, game_of, read_log, replay
from ..games.rules import OTHER, Role
from ..protocols import derive_seed
from ..rollout.episodes import in_batches
from .intervals import Tally
from .logs import Group, by_evaluation
from .metrics import Played
from .settings import Origin, differences, scored_role

_OWN_WEIGHTS = re.compile(r"\b(initial|snapshot)\b")  # among a run's opponents
_START = re.compile(r"model_name_or_path|model_revision|warm_start_\w+")
_OWN_TASK = ["task", "environment", "reward_funcs", "reward_weights", "max_turns"]


@dataclass(frozen=True)
class Result:
    tally: Tally
    unscored: int
    unit: str  # what a group of episodes is played on
    conditions: dict[str, object]  # what a result must share with another to be compared with it
    role: Role = "buyer"
    step: int | None = None  # None for an evaluation
    against_itself: bool = False  # whether its opponent's weights came from its own run

    def obstacle(self, other: "Result") -> str | None:
        """Why the two cannot be compared."""
        if (self.step is None) != (other.step is None):
            return "one is a training run and the other an evaluation"
        if self.unit != other.unit:
            return "they are of different games or tasks"
        opponents = f"their {OTHER[self.role]}s, and so their games,"
        names = {"products": f"their {self.unit}s", "game": "their games", OTHER[self.role]: opponents}
        for key, value in self.conditions.items():
            if found := "; ".join(differences(value, other.conditions.get(key), key)):
                return f"{names.get(key, f'their {key}s')} differ: {found}"
        return None


@dataclass(frozen=True)
class Folder:
    name: str
    origin: Origin
    results: Mapping[str | None, Result]  # by held-out dataset, which is None in an evaluation
    has_ended: bool = True


def unit_of(game: str) -> str:
    return "product" if game == DEFAULT else "scenario"


def read_evaluation(path: Path, name: str, stored: Record) -> Folder:
    """`stored` is its eval.json."""
    settings, logged = stored["settings"], list(read_log(path / EPISODES.name))
    if len(logged) != stored["episodes"]:
        raise InputError(f"{path} logs {len(logged)} of its {stored['episodes']} episodes. Evaluate again.")
    role, episode = scored_role(settings), logged[0][1]
    groups = in_batches([_measure(*each) for each in logged], len(logged) // settings["products"]["count"])
    conditions = {key: settings[key] for key in ("products", "game", OTHER[role])}
    tally = Tally.of_measures(groups, game_of(episode).totals)
    result = Result(tally, stored["unscored"], unit_of(episode.game), conditions, role)
    return Folder(name, Origin.of_evaluation(path, settings), {None: result})


def read_run(path: Path, name: str, run: Record, held_out: Sequence[Group]) -> Folder:
    """`run` is its run.json. Its results are those of the latest evaluation of each held-out dataset."""
    origin, status = Origin.of_run(run), STATUS.read(path)
    results: dict[str | None, Result] = {
        dataset: _held_out(by_step[max(by_step)], run, origin.settings["training"])
        for dataset, by_step in by_evaluation(held_out).items()
    }
    # A run that a callback stopped has reached its result, and to leave it out would flatter its recipe.
    has_ended = status.get("state", "finished") == "finished" or status.get("cause") in ("health", "script")
    return Folder(name, origin, results, has_ended)


def _held_out(groups: Sequence[Group], run: Record, settings: Record) -> Result:
    records = [list(group.read(lambda record: record)) for group in groups]
    step, unscored = groups[0].step or 0, sum(group.rewards.count(None) for group in groups)
    if "messages" in records[0][0]:
        tally = Tally.of_measures([[{"reward": reward} for reward in group.rewards] for group in groups])
        # What an environment opens with may depend on the seed.
        rows = [
            None if run.get("task") == "environment" else each["messages"][: each["opening"]] for each, *_ in records
        ]
        task = {key: settings.get(key) for key in _OWN_TASK}
        return Result(tally, unscored, "row", {"products": _fingerprint(rows), "task": task}, step=step)

    episodes = [[(record, replay(record)) for record in group] for group in records]
    first = episodes[0][0][1]
    role, opponents = first.rules.role, f"{run.get('opponent')} {run.get('config', {}).get('opponent')}"
    opponent = {key: value for key, value in settings.items() if key.startswith(("opponent", "persona"))}
    opponent["prompt"] = {key: text for key, text in run.get("prompts", {}).items() if key.startswith(OTHER[role])}
    if own_weights := bool(_OWN_WEIGHTS.search(opponents)):
        opponent |= {key: value for key, value in settings.items() if _START.fullmatch(key)}
    conditions: dict[str, object] = {
        "products": _fingerprint([group[0][1].scenario.to_row() for group in episodes]),
        "game": first.rules.settings | {"game_reward": settings.get("game_reward")},
        OTHER[role]: opponent,
    }
    tally = Tally.of_measures([[_measure(*each) for each in group] for group in episodes], game_of(first).totals)
    against_itself = own_weights and ("snapshot" in opponents or bool(settings.get("warm_start_steps")))
    return Result(tally, unscored, unit_of(first.game), conditions, role, step, against_itself)


def _measure(record: Record, episode: Referee) -> dict[str, float | None]:
    """The logged reward stands, since it may be the user's own."""
    return Played(episode, record.get("tokens")).measures() | {"reward": record.get("reward", episode.reward)}


def _fingerprint(rows: Sequence[object]) -> Record:
    return {"count": len(rows), "digest": derive_seed(*map(repr, rows))}

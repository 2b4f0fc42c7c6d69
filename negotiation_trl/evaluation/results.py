"""The held-out results of an evaluation or of a training run, in the one form in which they are compared."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

from ..errors import InputError
from ..games.logs import rule_settings
from ..games.population import HELD_OUT
from ..games.rules import BOTH, EITHER, OTHER, READER
from ..protocols import derive_seed
from ..storage.formats import EPISODES, STATUS, Record
from ..storage.logs import Group, by_evaluation
from ..storage.upgrade import upgraded_evaluation
from ..terminal import progress
from .intervals import Tally
from .metrics import Measured, Played, measured, read_measured
from .settings import ROW, Origin, differences, scored_role, unit_of

GAIN, AGAINST_STRANGERS = "reward/gain", "reward/held_out_families"
_OWN_WEIGHTS = re.compile(r"\b(initial|snapshot)\b")  # among a run's opponents
_OPPONENT = re.compile(r"(opponent|persona).*(?<!\.digest)")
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
    opponents: Sequence[str] = ()  # if it met several. The tally has a metric `reward_against(name)` for each
    identities: Record = field(default_factory=dict)  # of the user's own code and rows among the conditions
    reader: int = READER  # of replies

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
        for name, identity in self.identities.items():
            if identity and other.identities.get(name) not in (None, identity):
                return f"their `{name}` differs, in its code or its data"
        if self.reader != other.reader and min(self, other, key=lambda each: each.reader).has_refused_replies:
            return "they had different readers, and the earlier one refused replies that the later one may accept"
        return None

    @property
    def has_refused_replies(self) -> bool:
        return any(mean for name, mean in self.tally.means().items() if name.endswith(("_format", "_resamples")))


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
    stored = upgraded_evaluation(stored)
    settings, suite = stored["settings"], list(stored.get("by_opponent", ()))
    tally = tally_of(path, stored)
    shared = ("game", "products", OTHER[scored_role(settings)], "game_reward_digest", "environment_digest")
    conditions = {key: settings.get(key) for key in shared}
    met = {name: each for name, each in stored["identities"].items() if name != scored_role(settings)}
    result = Result(
        tally,
        stored["unscored"],
        unit_of(settings),
        conditions,
        opponents=suite,
        identities=met,
        reader=settings["reader"],
    )
    return Folder(name, Origin.of_evaluation(path, stored), {None: result})


def tally_of(path: Path, stored: Record) -> Tally:
    """Of an evaluation, whose log is read a group at a time."""
    expected, suite = stored["episodes"], list(stored.get("by_opponent", ()))

    def logged() -> Iterator[tuple[Record, Measured]]:
        count = 0
        for each in progress(read_measured(path / EPISODES.name, only_to_measure=True), f"Reading {path}", expected):
            count += 1
            yield each
        if count != expected:
            raise InputError(f"{path} logs {count} of its {expected} episodes. Evaluate again.")

    first = next(episodes := logged())
    measures = (_measures(episode, record.get("opponent"), suite) for record, episode in chain([first], episodes))
    size = expected // stored["settings"]["products"]["count"]
    return Tally.of_measures(iter(lambda: list(islice(measures, size)), []), first[1].totals, first[1].range)


def _measures(episode: Measured, opponent: str | None, suite: Sequence[str]) -> dict[str, float | None]:
    """The reward comes first, and then that against the held-out families and against each opponent."""
    by_opponent = {reward_against(name): episode.reward if name == opponent else None for name in suite}
    if any(name in HELD_OUT for name in suite):
        by_opponent = {AGAINST_STRANGERS: episode.reward if opponent in HELD_OUT else None} | by_opponent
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
        met = _met_in(run, in_a_game=read is _in_a_game)
        results[dataset] = replace(result, tally=result.tally.with_metric(GAIN, gains), identities=met)
    # A run that a callback stopped has reached its result, and to leave it out would flatter its recipe.
    has_ended = status.get("state", "finished") == "finished" or status.get("cause") in ("health", "script")
    return Folder(name, origin, results, has_ended)


def _met_in(run: Record, in_a_game: bool) -> Record:
    """The identities of what a held-out result rests on. In a game, further `reward_funcs` only shape the training."""
    inputs = run.get("inputs", {})
    names = ["game_reward", "opponent"] if in_a_game else ["reward_funcs", "environment", "environment_factory"]
    met = {name: inputs.get("functions", {}).get(name) for name in names}
    return met | {"opponent_weights": inputs.get("opponent_weights"), "eval_dataset": inputs.get("held_out")}


def _gains(before: Sequence[Group], after: Sequence[Group]) -> Tally:
    """Each product's mean reward, less what it was before training. Empty unless both were played."""
    if before is after or len(before) != len(after):
        return Tally.of_rewards([[None]] * len(after))
    old, new = (Tally.of_rewards(group.rewards for group in groups) for groups in (before, after))
    within = None
    if after[0].range:  # as far as either evaluation could move from the other
        (low, high), start, end = after[0].range, old.means()["reward"] or 0.0, new.means()["reward"] or 0.0
        within = min(low - start, end - high), max(high - start, end - low)
    return Tally.of_rewards((new.estimate(None) - old.estimate(None)).tolist(), within)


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
    config = run.get("config", {})
    labels = str(run.get("opponent")).split(", ")

    def skim(record: Record) -> tuple[Played, str | None]:
        episode = Played.from_record(record, only_to_measure=True)
        return replace(episode, both_roles=config.get("role") == BOTH), record.get("opponent")

    (played, is_pooled), rows = next(groups[0].read(skim)), []
    opponents = labels if is_pooled else []
    draws_budgets = isinstance(getattr(played.episode.game.options, "budget_ratio", None), tuple)

    def measures(group: Group) -> list[dict[str, float | None]]:
        episodes = list(group.read(skim))
        rows.append(episodes[0][0].episode.case.to_row() | ({"budget": None} if draws_budgets else {}))
        return [_measures(each, opponent, opponents) for each, opponent in episodes]

    tally = Tally.of_measures(map(measures, progress(groups, "Measuring", unit="group")), played.totals, played.range)
    first = played.episode
    other = "seller" if played.both_roles else OTHER[first.rules.role]
    opponent = {key: value for key, value in settings.items() if _OPPONENT.fullmatch(key)}
    opponent["prompt"] = {key: text for key, text in run.get("prompts", {}).items() if key.startswith(other)}
    own_weights = _OWN_WEIGHTS.findall(f"{run.get('opponent')} {run.get('config', {}).get('opponent')}")
    if own_weights:
        opponent |= {key: value for key, value in settings.items() if _START.fullmatch(key)}
    conditions: dict[str, object] = {
        "game": rule_settings(first.game) | _as_drawn_from(config) | {"game_reward": settings.get("game_reward")},
        "products": _fingerprint(rows),
        other: opponent,
    }
    against_itself = "snapshot" in own_weights or bool(own_weights and settings.get("warm_start_steps"))
    step = groups[0].step or 0
    noun = first.game.Catalog.noun
    return Result(
        tally, _unscored(groups), noun, conditions, step, against_itself, opponents, reader=first.rules.reader
    )


def _as_drawn_from(config: Record) -> Record:
    """The run's own rules, where they vary: an episode has only those that were drawn for it."""
    varies = config.get("min_turns") or config.get("first_mover") == EITHER or config.get("role") == BOTH
    return {name: config.get(name) for name in ("min_turns", "max_turns", "first_mover", "role")} if varies else {}


def _unscored(groups: Sequence[Group]) -> int:
    return sum(group.rewards.count(None) for group in groups)


def _fingerprint(rows: Sequence[object]) -> Record:
    return {"count": len(rows), "digest": derive_seed(*map(repr, rows))}

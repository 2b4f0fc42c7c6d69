"""Compares evaluations or training runs, with the seeds of a recipe pooled into one arm. The report shows it too."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import takewhile
from operator import add
from pathlib import Path

from ..errors import InputError
from ..storage.evaluations import EvalFolder
from ..storage.formats import EVAL_EPISODES, RUN, Record
from ..storage.logs import EpisodeIndex
from ..terminal import say_once, short_names
from .intervals import Interval, Tally, intervals_over_seeds
from .metrics import reward_range
from .results import Folder, Result, read_evaluation, read_run, reward_against

WORST_CASE = "reward/worst_case"
_SEED_SUFFIX = re.compile(r"([-_./ ]+(seed[-_=]?|s)?)?\d*$")
_LONGEST_VALUE = 60  # characters


@dataclass(frozen=True)
class Compared:
    """An arm's results on one held-out dataset."""

    name: str
    dataset: str | None
    members: dict[str, Result]  # by their folders' names
    seeds: int
    metrics: dict[str, Interval]
    baseline: str | None  # the first arm that met the same conditions, unless this is it
    difference: dict[str, Interval] | None
    obstacle: str | None  # why it is not compared with the first arm of all

    @property
    def unit(self) -> str:
        return next(iter(self.members.values())).unit


@dataclass(frozen=True)
class Comparison:
    evaluations: list[Compared]  # each by itself; empty for training runs
    arms: list[Compared]  # empty for evaluations of which none are pooled
    settings: list[list[str]]  # those in which the arms differ, under a header
    notes: list[str]


def compare(paths: Sequence[Path]) -> Comparison:
    if len(paths) < 2:
        raise InputError("Pass at least two evaluations, or two training runs. The first is the baseline.")
    are_runs = [RUN.is_in(path) for path in paths]
    if len(set(are_runs)) > 1:
        run, other = paths[are_runs.index(True)], paths[are_runs.index(False)]
        EvalFolder(other).result()  # refuses a folder that is neither
        raise InputError(
            f"{run} is a training run and {other} an evaluation. Evaluate the run's model with the same settings, and "
            "compare the two evaluations."
        )
    folders = list(map(_read_run, paths, short_names(paths))) if all(are_runs) else _read_evaluations(paths)
    _check_comparable(paths, folders)
    if len({result.reader for folder in folders for result in folder.results.values()}) > 1:
        say_once("These folders had different readers of replies. The earlier one refused none, so they are compared.")
    arms = pool(folders)
    evaluations = [] if all(are_runs) else compare_arms([Arm(folder.name, [folder]) for folder in folders])
    settings = [["setting", *(arm.name for arm in arms)], *differing_settings(arms)]
    pooled = [] if len(evaluations) == len(arms) else compare_arms(arms)
    return Comparison(evaluations, pooled, settings, notes_on(arms))


def _read_run(path: Path, name: str) -> Folder:
    folder = read_run(path, name, RUN.read(path), EpisodeIndex(path, EVAL_EPISODES.name, reward_range).groups())
    if not folder.results:
        raise InputError(
            f"{path} has played no held-out episodes. Wait for its evaluation, or evaluate its model with "
            "`negotiation-trl eval`."
        )
    return folder


def _read_evaluations(paths: Sequence[Path]) -> list[Folder]:
    results = [EvalFolder(path).result() for path in paths]
    return list(map(read_evaluation, paths, short_names(paths), results))


def _check_comparable(paths: Sequence[Path], folders: Sequence[Folder]) -> None:
    first = folders[0].results
    for path, folder in zip(paths[1:], folders[1:], strict=True):
        if folder.results.keys() == first.keys():
            obstacle = next(folders[0].obstacles(folder), None)
        else:
            obstacle = "their held-out datasets differ"
        if obstacle:
            fix = "Evaluate both with the same settings"
            fix += "." if None in first else ", by `negotiation-trl eval`, and compare the evaluations."
            raise InputError(f"{paths[0]} and {path} cannot be compared, because {obstacle}. {fix}")


@dataclass(frozen=True)
class _Baseline:
    name: str
    result: Result  # of any one seed, for its conditions
    tallies: list[Tally]


@dataclass
class Arm:
    name: str
    folders: list[Folder]

    @property
    def has_several_models(self) -> bool:
        return len({each.origin.training_seed for each in self.folders}) > 1

    def takes(self, folder: Folder) -> bool:
        """A seed that it has already would be counted twice."""
        return not folder.origin.unidentified and all(
            not own.origin.unidentified
            and own.origin.settings == folder.origin.settings
            and own.origin.seed != folder.origin.seed
            and not any(own.obstacles(folder))
            for own in self.folders
        )

    def counted(self, dataset: str | None) -> list[Folder]:
        """Without the unfinished runs that have not come as far as the others."""
        steps = [(each, each.results[dataset].step or 0) for each in self.folders if dataset in each.results]
        latest = max((step for _, step in steps), default=0)
        return [each for each, step in steps if each.has_ended or step == latest]

    def tallies(self, dataset: str | None) -> list[Tally]:
        """One for each training seed. Further evaluations of a player are only more episodes."""
        by_seed: dict[object, Tally] = {}
        for folder in self.counted(dataset):
            seed = folder.origin.training_seed
            tally = folder.results[dataset].tally
            by_seed[seed] = by_seed[seed] + tally if seed in by_seed else tally
        if worst := self.worst_opponent(dataset):
            return [tally.with_metric(WORST_CASE, tally, of=reward_against(worst)) for tally in by_seed.values()]
        return list(by_seed.values())

    def worst_opponent(self, dataset: str | None) -> str | None:
        """The one against which it earns least, if it met several."""
        results = [folder.results[dataset] for folder in self.counted(dataset)]
        if not results or not results[0].opponents:
            return None
        means = reduce(add, (result.tally for result in results)).means()
        return min(
            results[0].opponents, key=lambda name: math.inf if (mean := means[reward_against(name)]) is None else mean
        )


def pool(folders: Sequence[Folder]) -> list[Arm]:
    """In the order of their first folders. An arm is named by what its folders' names share, if no other is."""
    arms: list[Arm] = []
    for folder in folders:
        if arm := next((arm for arm in arms if arm.takes(folder)), None):
            arm.folders.append(folder)
        else:
            arms.append(Arm(folder.name, [folder]))
    names = [[folder.name for folder in arm.folders] for arm in arms]
    stems = list(map(_stem, names))
    for arm, stem, own in zip(arms, stems, names, strict=True):
        arm.name = stem if stem and stems.count(stem) == 1 else " + ".join(own)
    return arms


def _stem(names: Sequence[str]) -> str:
    """`grpo` for `grpo-seed1` and `grpo-seed2`."""
    return names[0] if len(names) == 1 else _SEED_SUFFIX.sub("", _shared_start(names), count=1)


def compare_arms(arms: Sequence[Arm]) -> list[Compared]:
    datasets = dict.fromkeys(dataset for arm in arms for folder in arm.folders for dataset in folder.results)
    return [compared for dataset in datasets for compared in _compare_on(dataset, arms)]


def _compare_on(dataset: str | None, arms: Sequence[Arm]) -> Iterator[Compared]:
    any_pooled = any(len(arm.folders) > 1 for arm in arms)
    baselines: list[_Baseline] = []  # the first arm of each set of conditions
    for arm in arms:
        if not (members := {folder.name: folder.results[dataset] for folder in arm.counted(dataset)}):
            continue
        result, tallies = next(iter(members.values())), arm.tallies(dataset)
        seeds = len(tallies) if arm.has_several_models else len(members)
        name = f"{arm.name} ({seeds} seed{'s' * (seeds > 1)})" if any_pooled else arm.name
        baseline = next((each for each in baselines if not each.result.obstacle(result)), None)
        if baseline is None:
            baselines.append(_Baseline(name, result, tallies))
        yield Compared(
            name,
            dataset,
            members,
            seeds=seeds,
            metrics=intervals_over_seeds(tallies),
            baseline=baseline.name if baseline else None,
            difference=intervals_over_seeds(tallies, baseline.tallies) if baseline else None,
            obstacle=baselines[0].result.obstacle(result),
        )


def notes_on(arms: Sequence[Arm]) -> list[str]:
    """What was pooled, what was not, and what the intervals leave out."""
    notes = [note for arm in arms for note in _notes_on_arm(arm)]
    for index, arm in enumerate(arms):
        own = arm.folders[0]
        alike = [
            each for other in arms[:index] for each in other.folders if each.origin.settings == own.origin.settings
        ]
        if twin := next((each for each in alike if each.origin.seed == own.origin.seed), None):
            notes.append(f"{own.name} has the recorded settings and the seed of {twin.name}, so they are not pooled.")
        elif alike and (unknown := own.origin.unidentified or alike[0].origin.unidentified):
            notes.append(
                f"{own.name} is not pooled with {alike[0].name}: nothing shows that they had the same "
                f"{' and '.join(unknown)}."
            )
    if any(result.against_itself for arm in arms for each in arm.folders for result in each.results.values()):
        notes.append(
            "Some runs met their own warm start or snapshots, and so not the very same opponent. For a stricter "
            "comparison, evaluate each model against one opponent."
        )
    if lone := [arm.name for arm in arms if not arm.has_several_models and arm.folders[0].origin.training_seed]:
        notes.append(f"With one seed, an interval says nothing of other training seeds: {', '.join(lone)}.")
    return list(dict.fromkeys(notes))


def _notes_on_arm(arm: Arm) -> Iterator[str]:
    if len(arm.folders) > 1:
        kind = "seed" if arm.has_several_models else "seed of the evaluation"
        yield f"{arm.name} pools {', '.join(each.name for each in arm.folders)}, which differ only in the {kind}."
    for dataset in arm.folders[0].results:
        if worst := arm.worst_opponent(dataset):
            yield f"The worst case of {arm.name} is against {worst}."
    for folder in arm.folders:
        if not folder.results:
            yield f"{folder.name} has no held-out result, and is left out."
        for dataset in folder.results:
            yield from _notes_on_result(folder, dataset, arm.counted(dataset))


def _notes_on_result(folder: Folder, dataset: str | None, counted: Sequence[Folder]) -> Iterator[str]:
    result = folder.results[dataset]
    if not any(each is folder for each in counted):
        yield f"{folder.name} has not finished and is behind the other seeds, so it is left out."
        return
    if not folder.has_ended:
        yield f"{folder.name} has not finished. Its result is that of step {result.step}."
    elif any(each.results[dataset].step != result.step for each in counted):
        yield f"The result of {folder.name} is that of step {result.step}."
    if result.unscored:
        yield f"{folder.name} has {result.unscored} unscored episodes, which are left out."


def differing_settings(arms: Sequence[Arm]) -> list[list[str]]:
    """A row for each setting in which arms differ: its name, and then each arm's value."""
    rows, all_settings = [], [arm.folders[0].origin.settings for arm in arms]
    for part in ("training", "evaluation"):
        having = [settings[part] for settings in all_settings if part in settings]
        for key in dict.fromkeys(key for settings in having for key in settings):
            if any(settings.get(key) != having[0].get(key) for settings in having):
                values = [_as_text(each[part], key) if part in each else "" for each in all_settings]
                rows.append([key, *_shortened(values)])
    return rows


def _as_text(settings: Record, key: str) -> str:
    value = settings.get(key, "not set")
    if key.endswith("digest") and key in settings:
        return str(value)[:8]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shortened(values: Sequence[str]) -> list[str]:
    """Long ones are shown from a little before they part."""
    long = list({each for each in values if len(each) > _LONGEST_VALUE})
    start = max(len(_shared_start(long)) - 20, 0) if len(long) > 1 else 0
    end = start + _LONGEST_VALUE

    def excerpt(text: str) -> str:
        return f"{'…' if start else ''}{text[start:end]}{'…' if len(text) > end else ''}"

    return [excerpt(each) if each in long else each for each in values]


def _shared_start(texts: Sequence[str]) -> str:
    return "".join(chars[0] for chars in takewhile(lambda chars: len(set(chars)) == 1, zip(*texts, strict=False)))

"""Paired differences between evaluations or between training runs, with the seeds of a recipe as one arm."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..storage.formats import EVAL_EPISODES, RUN
from ..terminal import say_once, short_names
from .arms import Arm, Compared, compare_arms, differing_settings, notes_on, pool
from .eval_folder import EvalFolder
from .logs import EpisodeIndex
from .results import Folder, read_evaluation, read_run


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
    folder = read_run(path, name, RUN.read(path), EpisodeIndex(path, EVAL_EPISODES.name).groups())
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

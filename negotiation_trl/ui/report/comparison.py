"""What a report of several folders says of them together."""

from collections.abc import Sequence

from ...evaluation.compare import Compared, compare_arms, differing_settings, notes_on, pool
from ...evaluation.results import Folder
from ...storage.formats import Record


def describe_arms(folders: Sequence[Folder]) -> Record | None:
    if len(folders) < 2:
        return None
    arms = pool(folders)
    return {
        "arms": [{"name": arm.name, "runs": [folder.name for folder in arm.folders]} for arm in arms],
        "results": list(map(_result, compare_arms(arms))),
        "settings": differing_settings(arms),
        "notes": notes_on(arms),
    }


def _result(arm: Compared) -> Record:
    return {
        "name": arm.name,
        "dataset": arm.dataset,
        "unit": arm.unit,
        "seeds": arm.seeds,
        "metrics": arm.metrics,
        "baseline": arm.baseline,
        "difference": arm.difference,
        "obstacle": arm.obstacle,
    }

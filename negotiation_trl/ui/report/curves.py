"""A run's metrics, thinned to what a chart can show."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import ceil, isfinite
from statistics import fmean
from typing import Any

POINTS = 300
_FAMILIES = ("outcome/", "teacher/", "coach/", "seconds/", "opponent/")
_OF_SEVERAL_ISSUES = ("pareto_optimal", "points", "other_points", "joint_points", "nash_distance")
_DRAWN = ("reward", "deal_rate", "first_offer_ratio", "sdpo_lambda", *_OF_SEVERAL_ISSUES, *_FAMILIES)


def curves(lines: Iterable[Mapping[str, Any]], prefix: str = "") -> dict[str, dict[str, list[float]]]:
    """In a long run, a point is the mean of neighbouring steps."""
    points = defaultdict(list)
    for line in lines:
        for key, value in line.items():
            name = key.removeprefix(prefix)
            if (
                key.startswith(prefix)
                and name.startswith(_DRAWN)
                and isinstance(value, int | float)
                and isfinite(value)
            ):
                points[name].append((line["step"], value))
    thinned = {}
    for name, pairs in points.items():
        width = ceil(len(pairs) / POINTS)
        steps, values = (
            [round(fmean(each[at : at + width]), 4) for at in range(0, len(each), width)]
            for each in zip(*pairs, strict=True)
        )
        thinned[name] = {"x": steps, "y": values}
    return thinned

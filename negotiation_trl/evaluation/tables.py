"""Evaluations, audits and comparisons as text: for the terminal, Markdown or CSV."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from ..analysis.arms import Compared
from ..analysis.audit import Finding
from ..analysis.intervals import Interval
from ..players.usage import COUNTS
from ..terminal import format_table, markdown_table, printable, say_once
from .compare import Comparison

_BROKEN_DOWN = ["reward", "reward_error_free", "deal_rate"]


def describe_evaluation(result: Mapping[str, Any]) -> str:
    settings = result["settings"]
    sides = [settings["buyer"]["name"], f"{settings['seller']['name']} ({settings['seller']['persona']})"]
    title = (
        f"{' against '.join(sides if settings['game']['role'] == 'buyer' else sides[::-1])}: "
        f"{settings['products']['count']} products, {result['episodes']} episodes, {result['unscored']} unscored"
    )
    metrics = [[name, _cell(value)] for name, value in result["metrics"].items() if _is_worth_a_row(name, [value])]
    tables = [[["metric", "mean [95% interval]"], *metrics]]
    shown = [metric for metric in _BROKEN_DOWN if metric in result["metrics"]]
    for kind in (key.removeprefix("by_") for key in result if key.startswith("by_")):
        rows = [
            [name, str(part["products"]), *(_cell(part["metrics"][metric]) for metric in shown)]
            for name, part in result[f"by_{kind}"].items()
        ]
        tables.append([[kind, "products", *shown], *rows])
    if usage := result.get("usage"):
        rows = [[role, *(f"{used[name]:,}" for name in COUNTS)] for role, used in usage.items()]
        tables.append([["server", *COUNTS], *rows])
    again = ["The same command plays the unscored episodes again."] if result["unscored"] else []
    return "\n\n".join([printable(title), *map(format_table, tables), describe_audit(result["audit"]), *again])


def describe_audit(findings: Mapping[str, Finding]) -> str:
    rows = [["audit", "rate", "examples"]]
    for name, finding in findings.items():
        examples = [f"episode {each['episode']}: {each['text'][:100]}" for each in finding["examples"]] or [""]
        rows += [[name, f"{finding['rate']:.1%}", examples[0]], *(["", "", example] for example in examples[1:])]
    return format_table(rows)


def describe_comparison(comparison: Comparison, style: str) -> str:
    """Each evaluation by itself, and then the arms."""
    each, arms = comparison.evaluations, comparison.arms
    if style == "csv":
        for note in comparison.notes:
            say_once(note)
        return _comparison_csv([each, *_by_dataset(arms)])
    table, line = (_markdown_table, _markdown) if style == "markdown" else (format_table, printable)
    paired = f"Differences are paired by {(each or arms)[0].unit}. A star marks one whose interval excludes 0."
    parts = []
    if each:
        unscored = {name: result.unscored for run in each for name, result in run.members.items() if result.unscored}
        notes = [f"{name} has {count} unscored episodes, which are left out." for name, count in unscored.items()]
        parts += [table(_comparison_rows(each, "evaluation")), "\n".join(map(line, [paired, *notes]))]
    if arms:
        parts += [table(_comparison_rows(some, "arm")) for some in _by_dataset(arms)]
        if len(comparison.settings) > 1:
            parts.append(table(comparison.settings))
        over = f"The intervals of an arm of several seeds cover both its seeds and the {arms[0].unit}s."
        notes = [paired] * (not each and any(arm.difference for arm in arms))
        notes += [over] * any(arm.seeds > 1 for arm in arms)
        parts.append("\n".join(map(line, [*notes, *comparison.notes])))
    return "\n\n".join(parts)


def _by_dataset(arms: Sequence[Compared]) -> list[list[Compared]]:
    """Where runs have several held-out datasets, a metric's name begins with its dataset's."""
    datasets = list(dict.fromkeys(arm.dataset for arm in arms))

    def named(metrics: Mapping[str, Interval] | None, dataset: str | None) -> dict[str, Interval]:
        return {f"{dataset}_{name}" if len(datasets) > 1 else name: value for name, value in (metrics or {}).items()}

    return [
        [
            replace(arm, metrics=named(arm.metrics, dataset), difference=named(arm.difference, dataset))
            for arm in arms
            if arm.dataset == dataset
        ]
        for dataset in datasets
    ]


def _comparison_rows(runs: Sequence[Compared], kind: str) -> list[list[str]]:
    rows = [["metric", kind, "mean [95% interval]", f"difference from {runs[0].name}"]]
    for metric in runs[0].metrics:
        if _is_worth_a_row(metric, [run.metrics[metric] for run in runs]):
            for run in runs:
                difference = _difference(run.difference[metric]) if run.difference else ""
                rows.append([metric if run is runs[0] else "", run.name, _cell(run.metrics[metric]), difference])
    return rows if len(runs) > 1 else [row[:-1] for row in rows]


def _comparison_csv(tables: Sequence[Sequence[Compared]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["metric", "evaluation", "mean", "low", "high", "difference", "difference_low", "difference_high"])
    for runs in filter(None, tables):
        for metric, run in product(runs[0].metrics, runs):
            name = re.sub(r"^(?=\s*[=+\-@])", "'", printable(run.name))  # or a spreadsheet would run it as a formula
            difference = run.difference[metric].values() if run.difference else [None] * 3
            writer.writerow([metric, name, *run.metrics[metric].values(), *difference])
    return text.getvalue().removesuffix("\n")


def _is_worth_a_row(metric: str, values: Sequence[Interval]) -> bool:
    """Outcomes that never happened are left to eval.json and the CSV."""
    return "outcome/" not in metric or any(value["mean"] for value in values)


def _cell(value: Interval, sign: str = "") -> str:
    if value["mean"] is None:
        return "-"
    style = f"{sign}.{0 if abs(value['mean']) >= 1000 else 3}f"
    bounds = "" if value["low"] is None else f" [{value['low']:{style}}, {value['high']:{style}}]"
    return f"{value['mean']:{style}}{bounds}"


def _difference(value: Interval) -> str:
    low, high = value["low"], value["high"]
    return _cell(value, "+") + (" *" if low is not None and high is not None and (low > 0 or high < 0) else "")


def _markdown_table(rows: Sequence[Sequence[str]]) -> str:
    return markdown_table([list(map(_markdown, row)) for row in rows])


def _markdown(text: str) -> str:
    return re.sub(r"[\\|<>*`&~]|\](?=\()|\b_|_\b", r"\\\g<0>", printable(text))

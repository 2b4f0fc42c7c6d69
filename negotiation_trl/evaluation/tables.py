"""Evaluations, audits and comparisons as text: for the terminal, Markdown or CSV."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from ..players.usage import COUNTS
from ..storage.formats import Record
from ..terminal import format_table, markdown_table, printable, say_once
from .audit import Finding
from .compare import Compared, Comparison
from .intervals import TOO_FEW, Interval
from .settings import describe_match, unit_of

_BROKEN_DOWN = ["reward", "reward_error_free", "deal_rate"]


def describe_evaluation(result: Record) -> str:
    settings = result["settings"]
    units = f"{unit_of(settings)}s"
    counts = f"{settings['products']['count']} {units}, {result['episodes']} episodes, {result['unscored']} unscored"
    metrics = [[name, cell(value)] for name, value in result["metrics"].items() if _is_worth_a_row(name, [value])]
    tables = [[["metric", "mean [95% interval]"], *metrics]]
    if "outcomes" in result:
        tables.append([["outcome", "episodes"], *([str(name), str(n)] for name, n in result["outcomes"].items())])
    tables += [_breakdown(result, key.removeprefix("by_"), units) for key in result if key.startswith("by_")]
    if usage := result.get("usage"):
        rows = [[role, *(f"{used[name]:,}" for name in COUNTS)] for role, used in usage.items()]
        tables.append([["server", *COUNTS], *rows])
    parts = [printable(f"{describe_match(settings)}: {counts}"), *map(format_table, tables)]
    subsets = [part for key in result if key.startswith("by_") for part in result[key].values()]
    rewards = [part["metrics"]["reward"] for part in subsets]
    if any(map(_has_too_few, [*result["metrics"].values(), *rewards])):
        parts.append(TOO_FEW)
    if result["audit"]:
        parts.append(describe_audit(result["audit"]))
    if result["unscored"]:
        parts.append("The same command plays the unscored episodes again.")
    return "\n\n".join(parts)


def _breakdown(result: Record, kind: str, units: str) -> list[list[str]]:
    """The table by opponent ends with the mean, the held-out families and the worst case."""
    parts, shown = result[f"by_{kind}"], [metric for metric in _BROKEN_DOWN if metric in result["metrics"]]
    if kind == "opponent":
        worst = result["worst_case"]["opponent"]
        mean = {"products": result["settings"]["products"]["count"], "metrics": result["metrics"]}
        held_out = {"held-out families": result["held_out"]} if "held_out" in result else {}
        parts = parts | {"mean": mean} | held_out | {f"worst case ({worst})": parts[worst]}
    rows = [
        [name, str(part["products"]), *(cell(part["metrics"][metric]) for metric in shown)]
        for name, part in parts.items()
    ]
    return [[kind, units, *shown], *rows]


def describe_audit(findings: Mapping[str, Finding]) -> str:
    rows = [["audit", "rate", "examples"]]
    for name, finding in findings.items():
        examples = [f"episode {each['episode']}: {each['text'][:100]}" for each in finding["examples"]] or [""]
        rows += [[name, f"{finding['rate']:.1%}", examples[0]], *(["", "", example] for example in examples[1:])]
    return format_table(rows)


def describe_comparison(comparison: Comparison, style: str) -> str:
    """Each evaluation by itself, and then the arms."""
    evaluations, by_dataset = comparison.evaluations, _by_dataset(comparison.arms)
    parts = [part for row in [*evaluations, *comparison.arms] for part in (row.metrics, row.difference or {})]
    too_few = [TOO_FEW] * any(_has_too_few(each) for part in parts for each in part.values())
    if style == "csv":
        for note in [*too_few, *comparison.notes]:
            say_once(note)
        return _comparison_csv([evaluations, *by_dataset])
    tables = [_comparison_rows(evaluations, "evaluation")] if evaluations else []
    tables += [_comparison_rows(arms, "arm") for arms in by_dataset]
    if len(comparison.settings) > 1:
        tables.append(comparison.settings)
    notes = [*_how_to_read([*evaluations, *comparison.arms]), *too_few, *comparison.notes]
    if style == "markdown":
        return "\n\n".join([*map(_markdown_table, tables), *map(_markdown, notes)])
    return "\n\n".join([*map(format_table, tables), "\n".join(map(printable, notes))])


def _how_to_read(rows: Sequence[Compared]) -> Iterator[str]:
    if any(row.difference for row in rows):
        yield f"Differences are paired by {rows[0].unit}. A star marks one whose interval excludes 0."
    if any(row.seeds > 1 for row in rows):
        yield f"The intervals of an arm of several seeds cover both its seeds and the {rows[0].unit}s."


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
                rows.append([metric if run is runs[0] else "", run.name, cell(run.metrics[metric]), difference])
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


def _has_too_few(value: Interval) -> bool:
    return value["mean"] is not None and value["low"] is None


def cell(value: Interval, sign: str = "") -> str:
    if value["mean"] is None:
        return "-"
    style = f"{sign}.{0 if abs(value['mean']) >= 1000 else 3}f"
    bounds = "" if value["low"] is None else f" [{value['low']:{style}}, {value['high']:{style}}]"
    return f"{value['mean']:{style}}{bounds}"


def _difference(value: Interval) -> str:
    low, high = value["low"], value["high"]
    return cell(value, "+") + (" *" if low is not None and high is not None and (low > 0 or high < 0) else "")


def _markdown_table(rows: Sequence[Sequence[str]]) -> str:
    return markdown_table([list(map(_markdown, row)) for row in rows])


def _markdown(text: str) -> str:
    return re.sub(r"[\\|<>*`&~]|\](?=\()|\b_|_\b", r"\\\g<0>", printable(text))

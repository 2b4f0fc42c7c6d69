"""Makes a scenario of a row: of a user's file, of a dataset or of a log."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ...errors import InputError, check_count, check_keys, check_number, located
from ...storage.files import whole
from ..price.catalog.product import MOST_DESCRIPTION_CHARS, text_in
from ..rules import OTHER, Role
from .agenda import PLACES, Agenda, Interests, Issue, Span, Worth, terms_of
from .frontier import has_more_totals
from .moves import proposal, read_action

KEYS = ["issues", "no_deal", "title", "description", "codename", "category"]
MOST_ISSUES, MOST_CHOICES, MOST_NAME_CHARS, MOST_POINTS = 20, 200, 100, 1e9
MOST_TOTALS, MOST_TOTALS_OF_RANGES = 5000, 50_000  # sums of one side's points, which bound the frontier's work


def from_row(row: object, number: int = 1) -> Agenda:
    """`number` completes the codename of a row that has none."""
    if not isinstance(row, Mapping) or not row.get("issues"):
        is_product = isinstance(row, Mapping) and "list_price" in row
        raise InputError(
            "a scenario of `game: multi_issue` needs `issues`."
            + (' This is a product: load scenarios, as with load_catalog("demo", game="multi_issue").' * is_product)
        )
    issues, points = [], []
    for name, given in _named(row["issues"]):
        with located(f"issue {name!r}"):
            issues.append(issue := _issue(name, given))
            points.append({role: issue.worth(role, _points(issue, role, given.get(role))) for role in OTHER})
    _check_can_be_named(tuple(issues))
    no_deal, category = _no_deal(row.get("no_deal")), text_in(row, "category") or "other"
    most = MOST_TOTALS_OF_RANGES if any(issue.span for issue in issues) else MOST_TOTALS
    sides = [_interests(role, tuple(each[role] for each in points), no_deal[role], most) for role in OTHER]
    return Agenda(
        text_in(row, "codename") or f"{category[:200]}_{number}",
        text_in(row, "title") or "A deal on " + ", ".join(issue.name for issue in issues),
        tuple(issues),
        sides[0],
        sides[1],
        text_in(row, "description", MOST_DESCRIPTION_CHARS),
        category,
    )


def _named(issues: object) -> list[tuple[str, Mapping[str, Any]]]:
    """From a list in which each has a `name`, or from a mapping by name."""
    if isinstance(issues, Mapping):
        pairs = list(issues.items())
    elif isinstance(issues, list):
        pairs = [(each.get("name") if isinstance(each, Mapping) else None, each) for each in issues]
    else:
        raise InputError("`issues` must be a list of issues, or a mapping from their names to them.")
    if len(pairs) > MOST_ISSUES:
        raise InputError(f"there are {len(pairs)} issues, and the limit is {MOST_ISSUES}. Merge some.")
    if not all(name is not None and isinstance(each, Mapping) for name, each in pairs):
        raise InputError(
            "each issue needs a `name`, `units`, `options` or a `range`, and points for `buyer` and `seller`."
        )
    return [(_label("an issue's name", name), each) for name, each in pairs]


def _issue(name: str, given: Mapping[str, Any]) -> Issue:
    check_keys("key", given, ["name", "units", "options", "range", "step", "unit", *OTHER])
    units, options, ends = _number(given.get("units")), given.get("options"), given.get("range")
    if [units is not None, bool(options), ends is not None].count(True) != 1:
        raise InputError("give it either `units` to divide, `options` to choose from, or a `range` of numbers.")
    if ends is not None:
        span = _span(ends, _number(given.get("step")), text_in(given, "unit", MOST_NAME_CHARS))
        return Issue(name, options=span.labels, span=span)
    if given.get("step") is not None or given.get("unit") is not None:
        raise InputError("`step` and `unit` belong to a `range`. Remove them.")
    if units is not None:
        check_count("units", units)
    elif not isinstance(options, list) or len(options) < 2:
        raise InputError("`options` must be a list of at least two, such as [7 days, 14 days].")
    if (units or len(options or [])) > MOST_CHOICES:
        raise InputError(f"it has over {MOST_CHOICES} units or options. Count in larger steps.")
    return Issue(name, units or 0, tuple(_label("an option", each) for each in options or []))


def _span(ends: object, step: Any, unit: str) -> Span:
    """With no `step`, the finest round one that leads from end to end in at most 100. Whole numbers stay whole."""
    if not isinstance(ends, list) or len(ends) != 2:
        raise InputError("`range` must be its lowest and its highest number, such as [800, 1200].")
    low, high = map(_number, ends)
    check_number("range", low, -MOST_POINTS, MOST_POINTS)
    check_number("range", high, low + 0.01, MOST_POINTS)
    finest = 0 if isinstance(low, int) and isinstance(high, int) else -2
    steps = [step] if step is not None else [each * 10**power for power in range(finest, 10) for each in (1, 2, 2.5, 5)]
    for each in steps if step is not None else (each for each in steps if round(each, -finest) == each):
        check_number("step", each, 0.0001, high - low if step is not None else math.inf)
        count = (high - low) / each
        if math.isclose(count, round(count)) and round(count) <= (MOST_CHOICES if step else 100):
            return Span(low, high, whole(round(each, PLACES)), unit)
    raise InputError(f"give it a `step` that leads from {low} to {high} in at most {MOST_CHOICES} equal steps.")


def _label(what: str, given: object) -> str:
    if isinstance(given, bool):  # as the user's own YAML reader gives them
        return "yes" if given else "no"
    label = " ".join(text_in({what: given}, what, MOST_NAME_CHARS).split())
    if not label:
        raise InputError(f"{what} is empty. Write some text, in quotes if it is `null`.")
    return label


def _number(given: object) -> Any:
    """A file is read as text, since only here is it known what is a label. What is no number is left to a check."""
    if isinstance(given, str):
        with suppress(ValueError):
            given = float(given)
    return whole(given)


def _points(issue: Issue, role: Role, given: object) -> Sequence[float]:
    if isinstance(given, Mapping) and issue.options and not issue.span:
        by_option = {_label("an option", key): value for key, value in given.items()}
        check_keys(f"option under `{role}`:", by_option, issue.options)
        given = [by_option[option] for option in issue.options if option in by_option]
    points = [*map(_number, given if isinstance(given, list) else [] if given is None else [given])]
    if issue.span and len(points) != 2:
        raise InputError(f"`{role}` must give two numbers: its points at each end of the range.")
    if not issue.span and len(points) != (len(issue.options) or 1):
        wanted = f"{len(issue.options)} numbers, one for each option" if issue.options else "its points for one unit"
        raise InputError(f"`{role}` must give {wanted}.")
    for each in points:
        check_number(role, each, -MOST_POINTS, MOST_POINTS)
    return points


def _no_deal(given: object) -> dict[Role, float]:
    if given is None:
        raise InputError(
            "`no_deal` is missing. Give the points that no deal pays: one number, or `buyer` and `seller`."
        )
    by_role: Mapping[Any, Any] = given if isinstance(given, Mapping) else dict.fromkeys(OTHER, given)
    check_keys("key of `no_deal`:", by_role, OTHER)
    for role in OTHER:
        check_number(f"no_deal.{role}", _number(by_role.get(role)), -MOST_POINTS, MOST_POINTS)
    return {role: round(float(by_role[role]), PLACES) for role in OTHER}


@lru_cache(maxsize=4096)
def _interests(role: Role, worth: Worth, no_deal: float, most_totals: int) -> Interests:
    interests = Interests(worth, no_deal)
    if interests.most <= no_deal:
        raise InputError(
            f"no deal pays the {role} {no_deal:g}, and its best deal only {interests.most:g}. Lower `no_deal`."
        )
    if has_more_totals(worth, most_totals):
        raise InputError(f"the {role}'s points add up in over {most_totals:,} ways. Use rounder numbers or steps.")
    return interests


@lru_cache(maxsize=1024)
def _check_can_be_named(issues: tuple[Issue, ...]) -> None:
    """Names that the reader cannot tell apart would cost a legal proposal its reward."""
    last = [issue.units or len(issue.options) - 1 for issue in issues]
    for deal in (tuple(min(choice, most) for most in last) for choice in range(max(last) + 1)):
        terms = terms_of(issues, "buyer", deal)
        with suppress(InputError):
            if read_action(f"[PROPOSE] {terms}", issues, "buyer") == proposal(issues, "buyer", deal):
                continue
        raise InputError(
            f"the proposal {terms[:300]!r} could not be read back. Give each issue, and each of its options, a "
            "plain name of its own."
        )

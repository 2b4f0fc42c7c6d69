"""Makes a scenario of a row: of a user's file, of a dataset or of a log."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ....errors import InputError, check_count, check_keys, check_number, located
from ....storage.files import whole
from ...price.catalog.product import MOST_DESCRIPTION_CHARS, text_in
from ...rules import OTHER, Role
from ..moves import read_reply
from .agenda import PLACES, Agenda, Interests, Issue, Worth, terms_of
from .frontier import has_more_totals

KEYS = ["issues", "no_deal", "title", "description", "codename", "category"]
MOST_ISSUES, MOST_CHOICES, MOST_NAME_CHARS, MOST_POINTS = 20, 200, 100, 1e9
MOST_TOTALS = 5000  # different sums of one side's points, which bound the frontier and the scripts' work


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
    sides = [_interests(role, tuple(each[role] for each in points), no_deal[role]) for role in OTHER]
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
        raise InputError("each issue needs a `name`, `units` or `options`, and points for `buyer` and `seller`.")
    return [(_label("an issue's name", name), each) for name, each in pairs]


def _issue(name: str, given: Mapping[str, Any]) -> Issue:
    check_keys("key", given, ["name", "units", "options", *OTHER])
    units, options = _number(given.get("units")), given.get("options")
    if (units is None) == (not options):
        raise InputError("give it either `units` to divide, or `options` to choose from.")
    if units is not None:
        check_count("units", units)
    elif not isinstance(options, list) or len(options) < 2:
        raise InputError("`options` must be a list of at least two, such as [7 days, 14 days].")
    if (units or len(options or [])) > MOST_CHOICES:
        raise InputError(f"it has over {MOST_CHOICES} units or options. Count in larger steps.")
    return Issue(name, units or 0, tuple(_label("an option", each) for each in options or []))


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
    if isinstance(given, Mapping) and issue.options:
        by_option = {_label("an option", key): value for key, value in given.items()}
        check_keys(f"option under `{role}`:", by_option, issue.options)
        given = [by_option[option] for option in issue.options if option in by_option]
    points = [*map(_number, given if isinstance(given, list) else [] if given is None else [given])]
    if len(points) != (len(issue.options) or 1):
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
def _interests(role: Role, worth: Worth, no_deal: float) -> Interests:
    interests = Interests(worth, no_deal)
    if interests.most <= no_deal:
        raise InputError(
            f"no deal pays the {role} {no_deal:g}, and its best deal only {interests.most:g}. Lower `no_deal`."
        )
    if has_more_totals(worth, MOST_TOTALS):
        raise InputError(f"the {role}'s points add up in over {MOST_TOTALS:,} ways. Use rounder numbers.")
    return interests


@lru_cache(maxsize=1024)
def _check_can_be_named(issues: tuple[Issue, ...]) -> None:
    """Names that the reader cannot tell apart would cost a legal proposal its reward."""
    last = [issue.units or len(issue.options) - 1 for issue in issues]
    for deal in (tuple(min(choice, most) for most in last) for choice in range(max(last) + 1)):
        terms = terms_of(issues, "buyer", deal)
        statement = read_reply(f"Action: [PROPOSE] {terms}", issues, "buyer")
        if not statement or statement.action.deal != deal:
            raise InputError(
                f"the proposal {terms[:300]!r} could not be read back. Give each issue, and each of its options, a "
                "plain name of its own."
            )

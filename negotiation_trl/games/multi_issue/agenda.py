"""A scenario: the issues that both sides know, and what each side privately gets for each way of settling them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ...storage.files import whole
from ...storage.formats import Record
from ..rules import OTHER, Role

Deal = tuple[int, ...]  # a choice for each issue: the place of an option, or how many units the buyer gets
Worth = tuple[tuple[float, ...], ...]  # a side's points for each choice of each issue
PLACES = 6  # to which points are rounded, so that sums of decimals compare as written


@dataclass(frozen=True)
class Span:
    """The numbers that an issue may be, such as a price."""

    low: float
    high: float
    step: float
    unit: str = ""

    @property
    def labels(self) -> tuple[str, ...]:
        count = round((self.high - self.low) / self.step)
        return tuple(as_label(self.low + at * self.step) for at in range(count + 1))

    def __str__(self) -> str:
        low, high, step = map(as_label, (self.low, self.high, self.step))
        return f"a number from {low} to {high}{f' ({self.unit})' * bool(self.unit)} in steps of {step}"


def as_label(number: float) -> str:
    return f"{round(number, PLACES) + 0.0:.{PLACES}f}".rstrip("0").removesuffix(".")


@dataclass(frozen=True)
class Issue:
    """Either `units` to divide, or `options` to choose from, which may be the numbers of a `span`."""

    name: str
    units: int = 0
    options: tuple[str, ...] = ()
    span: Span | None = field(default=None, repr=False)  # splits are drawn from the repr

    @property
    def logged(self) -> Sequence[object]:
        """Each choice as a log has it."""
        return [whole(float(each)) for each in self.options] if self.span else self.options or range(self.units + 1)

    def as_seen_by(self, role: Role, choice: int) -> int:
        """Turns a choice into this side's own share, and back. An option is the same to both."""
        return self.units - choice if self.units and role == "seller" else choice

    def spelled(self, role: Role, choice: int) -> str:
        return str(self.as_seen_by(role, choice)) if self.units else self.options[choice]

    def worth(self, role: Role, points: Sequence[float]) -> tuple[float, ...]:
        """`points` are one number for a unit, one for each option, or one for each end of a span."""
        if self.span:
            last = len(self.options) - 1
            points = [points[0] + (points[-1] - points[0]) * at / last for at in range(last + 1)]
        shares = (self.as_seen_by(role, choice) for choice in range(self.units + 1))
        return tuple(round(float(each), PLACES) for each in ([points[0] * n for n in shares] if self.units else points))

    def stated(self, role: Role, worth: Sequence[float]) -> list[float]:
        """The reverse of `worth`."""
        worth = [worth[0], worth[-1]] if self.span else worth
        return [whole(each) for each in ([worth[self.as_seen_by(role, 1)]] if self.units else worth)]

    def to_row(self) -> Record:
        if span := self.span:
            return {"range": [span.low, span.high], "step": span.step} | ({"unit": span.unit} if span.unit else {})
        return {"units": self.units} if self.units else {"options": list(self.options)}


@dataclass(frozen=True)
class Interests:
    """One side's secret."""

    worth: Worth
    no_deal: float

    def points(self, deal: Deal | None) -> float:
        return whole(self.no_deal if deal is None else total(self.worth, deal))

    @cached_property
    def most(self) -> float:
        return round(sum(map(max, self.worth)), PLACES)

    def reward(self, deal: Deal) -> float:
        return (self.points(deal) - self.no_deal) / (self.most - self.no_deal)


@dataclass(frozen=True)
class Agenda:
    codename: str
    title: str
    issues: tuple[Issue, ...]
    buyer: Interests
    seller: Interests
    description: str = ""
    category: str = "other"

    def of(self, role: Role) -> Interests:
        return self.buyer if role == "buyer" else self.seller

    def points(self, deal: Deal | None) -> list[float]:
        """The buyer's and the seller's."""
        return [self.of(role).points(deal) for role in OTHER]

    def to_row(self) -> Record:
        issues = [
            {
                "name": issue.name,
                **issue.to_row(),
                **{role: issue.stated(role, self.of(role).worth[at]) for role in OTHER},
            }
            for at, issue in enumerate(self.issues)
        ]
        return {
            "codename": self.codename,
            "title": self.title,
            "description": self.description,
            "category": self.category,
            "issues": issues,
            "no_deal": {role: self.of(role).points(None) for role in OTHER},
        }


def total(worth: Worth, deal: Deal) -> float:
    return round(sum(each[choice] for each, choice in zip(worth, deal, strict=True)), PLACES)


def terms_of(issues: Sequence[Issue], role: Role, deal: Deal) -> str:
    """The canonical form, which gives this side's own shares."""
    return ", ".join(f"{issue.name}={issue.spelled(role, choice)}" for issue, choice in zip(issues, deal, strict=True))


def describe_issues(agenda: Agenda, role: Role) -> list[str]:
    """With this side's points."""
    lines = []
    for issue, worth in zip(agenda.issues, agenda.of(role).worth, strict=True):
        points = issue.stated(role, worth)
        if issue.units:
            lines.append(f"{issue.name}: {issue.units} to divide, each worth {points[0]}")
        elif issue.span:
            ends = f"worth {points[0]} at {issue.options[0]} and {points[1]} at {issue.options[-1]}"
            lines.append(f"{issue.name}: {issue.span}, {ends}")
        else:
            options = (f"{option} (worth {each})" for option, each in zip(issue.options, points, strict=True))
            lines.append(f"{issue.name}: one of {', '.join(options)}")
    return lines

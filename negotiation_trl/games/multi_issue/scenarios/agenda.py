"""A scenario: the issues that both sides know, and what each side privately gets for each way of settling them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ....storage.files import whole
from ....storage.formats import Record
from ...rules import OTHER, Role

Deal = tuple[int, ...]  # a choice for each issue: the place of an option, or how many units the buyer gets
Worth = tuple[tuple[float, ...], ...]  # a side's points for each choice of each issue
PLACES = 6  # to which points are rounded, so that sums of decimals compare as written


@dataclass(frozen=True)
class Issue:
    """Either `units` to divide, or `options` to choose from."""

    name: str
    units: int = 0
    options: tuple[str, ...] = ()

    def as_seen_by(self, role: Role, choice: int) -> int:
        """Turns a choice into this side's own share, and back. An option is the same to both."""
        return self.units - choice if self.units and role == "seller" else choice

    def spelled(self, role: Role, choice: int) -> str:
        return str(self.as_seen_by(role, choice)) if self.units else self.options[choice]

    def worth(self, role: Role, points: Sequence[float]) -> tuple[float, ...]:
        """`points` are one number for a unit, or one for each option."""
        shares = (self.as_seen_by(role, choice) for choice in range(self.units + 1))
        return tuple(round(float(each), PLACES) for each in ([points[0] * n for n in shares] if self.units else points))

    def stated(self, role: Role, worth: Sequence[float]) -> list[float]:
        """The reverse of `worth`."""
        return [whole(each) for each in ([worth[self.as_seen_by(role, 1)]] if self.units else worth)]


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
                **({"units": issue.units} if issue.units else {"options": list(issue.options)}),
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

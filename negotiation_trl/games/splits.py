"""How a catalogue of any game is read, and divided into train, validation and test scenarios."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ..errors import InputError, check_choice, check_count

T = TypeVar("T")


@dataclass(frozen=True)
class Reading:
    """The arguments of `load_catalog`."""

    validation_size: int = 0
    columns: Any = None
    decimal: str | None = None
    list_price: str = "highest"
    test_split: str = "first"
    skip_incomplete: bool = False
    split_by: str = "identity"

    def __post_init__(self) -> None:
        check_choice("test_split", self.test_split, ["first", "last"])
        check_count("validation_size", self.validation_size, least=0)
        check_choice("split_by", self.split_by, ["identity", "position"])

    @property
    def divides(self) -> bool:
        """Whether it says how to split."""
        return (self.validation_size, self.test_split, self.split_by) != (0, "first", "identity")

    def by_draws(self, scenarios: Sequence[T], draws: Sequence[float], test_share: float) -> dict[str, list[T]]:
        """Each has a number from 0 to 1 that follows from its identity, and so a side whatever else is listed."""
        by_draw: dict[float, list[T]] = {}
        for scenario, draw in zip(scenarios, draws, strict=True):
            by_draw.setdefault(draw if self.test_split == "first" else 1 - draw, []).append(scenario)
        alike = [by_draw[draw] for draw in sorted(by_draw)]
        tested = min(max(sum(draw < test_share for draw in by_draw), 1), len(alike) - 1)
        rest, validation = alike[tested:], list[T]()
        while rest and len(validation) < self.validation_size:
            validation += rest.pop()
        train, test = ([each for some in part for each in some] for part in (rest, alike[:tested]))
        return self.named(train, validation, test)

    def named(self, train: list[T], validation: list[T], test: list[T]) -> dict[str, list[T]]:
        if not train:
            raise InputError(
                f"`validation_size` is {self.validation_size}, but the train split has {len(validation)}. Lower it."
            )
        return {"train": train, **({"validation": validation} if validation else {}), "test": test}


def variant_of(row: Mapping[str, Any]) -> str:
    """Tells rows apart where all have one title. A codename may be a mere place, and a budget a run's setting."""
    return short_hash(repr([pair for pair in row.items() if pair[0] not in ("codename", "budget")]))


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]

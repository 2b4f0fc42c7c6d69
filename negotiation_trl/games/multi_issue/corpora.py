"""The two public settings: made up here by their rules, or read from their authors' files."""

import random
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import permutations, product
from typing import TypeGuard

from ...errors import InputError
from ...storage.formats import Record
from ..rules import OTHER

SUPPLIES, POOL_ITEMS = ("food", "water", "firewood"), ("books", "hats", "balls")
PACKAGES, BY_PRIORITY, WALKING_AWAY = 3, {"High": 5, "Medium": 4, "Low": 3}, 5
POOL_WORTH, GENERATED_POOLS = 10, 1500


def campsite(buyer: Sequence[int], seller: Sequence[int], codename: str) -> Record:
    """CaSiNo's setting. Each side has its points for a package of food, of water and of firewood."""
    return {
        "codename": codename,
        "title": "Supplies at a campsite",
        "description": "You and the camper next to you share out the spare packages.",
        "category": "casino",
        "issues": _issues(SUPPLIES, [PACKAGES] * 3, buyer, seller),
        "no_deal": WALKING_AWAY,
    }


def all_campsites() -> list[Record]:
    orders = list(permutations(BY_PRIORITY.values()))
    return [campsite(*sides, f"casino_{number}") for number, sides in enumerate(product(orders, orders), 1)]


def is_dialogue(record: object) -> TypeGuard[Record]:
    return isinstance(record, Mapping) and "participant_info" in record


def participants(dialogue: Record) -> list[str]:
    """Of one of CaSiNo's dialogues, in the order of their ids. The first takes the buyer's place."""
    if not isinstance(known := dialogue.get("participant_info"), Mapping) or len(known) != len(OTHER):
        raise InputError("`participant_info` must describe two participants, as in CaSiNo's files.")
    return sorted(known)


def campsite_of(dialogue: Record) -> Record:
    sides = []
    for who in participants(dialogue):
        try:
            ranked = dialogue["participant_info"][who]["value2issue"]
            points = {ranked[priority].lower(): each for priority, each in BY_PRIORITY.items()}
            sides.append([points[name] for name in SUPPLIES])
        except (KeyError, TypeError, AttributeError):
            raise InputError(
                f"the `value2issue` of {who} must rank Food, Water and Firewood as High, Medium and Low."
            ) from None
    number = dialogue.get("dialogue_id")
    return campsite(sides[0], sides[1], "" if number is None else f"casino_dialogue_{number}")


def pool(counts: Sequence[int], buyer: Sequence[int], seller: Sequence[int]) -> Record:
    return {
        "title": "A pool of items",
        "description": "You and the other side divide the items between you.",
        "category": "item_pool",
        "issues": _issues(POOL_ITEMS, counts, buyer, seller),
        "no_deal": 0,
    }


def pool_of(line: str) -> Record:
    """From a line such as `1,2,3 8,1,0 4,0,2`: the counts, and each side's values."""
    cells = line.translate(str.maketrans(',;"', "   ")).split()
    if len(cells) != 9 or not all(cell.isdecimal() and len(cell) < 10 for cell in cells):
        raise InputError("an item pool is three counts and each side's three values, as in `1,2,3 8,1,0 4,0,2`.")
    numbers = list(map(int, cells))
    return pool(numbers[:3], numbers[3:6], numbers[6:])


@cache
def generated_pools() -> list[Record]:
    """By the rules of Lewis et al.: every item is worth something to one side, and some item to both."""
    pools = []
    for counts in (each for each in product(range(1, 6), repeat=3) if 5 <= sum(each) <= 7):
        values = [each for each in product(range(POOL_WORTH + 1), repeat=3) if _dot(counts, each) == POOL_WORTH]
        for buyer, seller in product(values, values):
            if _dot(buyer, seller) and all(map(max, buyer, seller)):
                pools.append((counts, buyer, seller))
    return [pool(*each) for each in random.Random(0).sample(pools, GENERATED_POOLS)]


def _dot(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(one * other for one, other in zip(first, second, strict=True))


def _issues(names: Sequence[str], counts: Sequence[int], buyer: Sequence[int], seller: Sequence[int]) -> list[Record]:
    return [
        {"name": name, "units": count, "buyer": buyers, "seller": sellers}
        for name, count, buyers, sellers in zip(names, counts, buyer, seller, strict=True)
    ]

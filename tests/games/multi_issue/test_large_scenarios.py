"""The frontier of scenarios at the limits, and of odd ones."""

import random
from itertools import product

import pytest

from negotiation_trl.games.multi_issue.agenda import Agenda, Interests, total
from negotiation_trl.games.multi_issue.frontier import frontier, frontier_of, has_more_totals, room
from negotiation_trl.games.multi_issue.rows import from_row


def test_twenty_issues_of_200_units_have_every_split_on_their_frontier():
    issues = [{"name": f"good {chr(97 + at) * 2}", "units": 200, "buyer": 1, "seller": 1} for at in range(20)]
    agenda = from_row({"issues": issues, "no_deal": 0})
    assert [(*each[:2], sum(each.deal)) for each in frontier_of(agenda)] == [(n, 4000 - n, n) for n in range(4001)]
    assert room(agenda) == 0.5


@pytest.mark.parametrize("seed", range(30))
def test_small_ones_agree_with_listing_every_deal(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(2, 5) for _ in range(rng.randint(1, 4))]
    sides = [tuple(tuple(rng.randint(-5, 9) / 10 for _ in range(size)) for size in sizes) for _ in "bs"]
    points = {deal: tuple(total(side, deal) for side in sides) for deal in product(*map(range, sizes))}
    seen = set(points.values())
    best = [(a, b) for a, b in sorted(seen) if not any(c >= a and d >= b for c, d in seen - {(a, b)})]
    assert [each[:2] for each in frontier(*sides)] == [points[each.deal] for each in frontier(*sides)] == best

    agenda = Agenda("a", "a", (), *(Interests(side, sum(map(max, side)) - rng.uniform(0.1, 2)) for side in sides))
    assert room(agenda) == max(min(agenda.buyer.reward(deal), agenda.seller.reward(deal)) for deal in points)
    totals = len({first for first, _ in seen})
    assert (has_more_totals(sides[0], totals - 1), has_more_totals(sides[0], totals)) == (True, False)

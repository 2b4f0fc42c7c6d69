"""A product's split follows from the product, and not from where it stands."""

import random
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from negotiation_trl.games.price.catalog.demo import demo_products
from negotiation_trl.games.price.catalog.loading import TEST_SHARE, identity_of, read_products, split_products
from negotiation_trl.games.registry import make_game
from negotiation_trl.games.splits import Reading


def lamps(numbers, title="Lamp {}", more=0):
    return [{"title": title.format(number), "list_price": 100 + number + more, "cost": 40} for number in numbers]


def numbers(rows, **reading):
    splits = split_products(rows, Reading(**reading))
    return {name: {int(each.title.split()[-1]) for each in part} for name, part in splits.items()}


@settings(max_examples=40)
@given(st.permutations(range(75)), st.sampled_from(["first", "last"]))
def test_sorting_and_appending_hold_out_nothing_that_was_trained_on(order, end):
    before, after = (numbers(lamps(each), validation_size=5, test_split=end) for each in (range(60), order))
    assert after["test"] >= before["test"]
    assert not before["train"] & (after["test"] | after["validation"])


def test_new_prices_case_and_spacing_move_nothing_and_variants_stay_together():
    before = numbers(lamps(range(60)))
    assert numbers(lamps(range(60), " LAMP\N{NO-BREAK SPACE} {}", more=7)) == before
    assert numbers(lamps(range(60)) + lamps(range(60), more=50)) == before


def test_the_test_split_has_its_share():
    assert len(numbers(lamps(range(5000)))["test"]) / 5000 == pytest.approx(TEST_SHARE, abs=0.015)


def test_where_all_rows_have_one_title_their_prices_tell_them_apart():
    game = make_game()
    before, after = (game.catalog.split(lamps(each, "Lamp"), Reading()) for each in (range(40), range(45, -1, -1)))
    seen = game.catalog.seen_in(before["train"])
    assert not any(game.catalog.is_among(seen, each) for each in after["test"])
    assert sum(game.catalog.is_among(seen, each) for each in after["train"]) == len(before["train"])


@pytest.mark.parametrize("name", ["demo", "amazon"])
def test_the_published_splits_stay_from_any_source(name, request, tmp_path):
    if name == "amazon":
        source = shutil.copytree(request.getfixturevalue("amazon_folder"), tmp_path / "renamed")
    else:
        source = [each.to_row() for each in demo_products()]
    shuffled = read_products(source)
    random.Random(42).shuffle(shuffled)
    size = {"demo": 83, "amazon": 128}[name]
    splits = split_products(source, Reading(validation_size=16))
    assert splits == {"train": shuffled[size:-16], "validation": shuffled[-16:], "test": shuffled[:size]}
    assert len({*map(identity_of, shuffled)}) == len(shuffled)  # so no evaluation leaves one of them out


def test_a_scenario_is_the_same_in_any_order_of_its_issues_and_options():
    def identity(*issues):
        game = make_game("multi_issue")
        return game.catalog.identity(game.scenario({"issues": list(issues), "no_deal": 0}))

    spares = {"name": "spares", "units": 4, "buyer": 2, "seller": 1}
    day = {"name": "day", "options": ["early", "late"], "buyer": [3, 0], "seller": [0, 2]}
    turned = day | {"options": ["late", "early"], "buyer": [0, 3], "seller": [2, 0]}
    assert identity(spares, day) == identity(turned, spares) != identity(spares, day | {"buyer": [4, 0]})

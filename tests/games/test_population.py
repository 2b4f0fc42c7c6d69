"""The population of opponents, and the situations in which it is met."""

import random
import re
from collections import Counter
from statistics import correlation

import pytest
from support import LAMP, Parrot, error_of, play_out, price_game

from negotiation_trl.errors import InputError
from negotiation_trl.games.lessons import play_scripts
from negotiation_trl.games.logs import to_record
from negotiation_trl.games.population import FAMILIES, HELD_OUT, TRAINED_ON, Families, Search, find_member
from negotiation_trl.games.registry import make_game, replay
from negotiation_trl.games.rules import ERRORS
from negotiation_trl.games.splits import Reading
from negotiation_trl.players.manner import Manner
from negotiation_trl.players.pool import parse_pool
from negotiation_trl.shipped import RECIPES
from negotiation_trl.storage.reading import read_yaml_mapping

VARIED = {"min_turns": 1, "max_turns": 7, "first_mover": "either", "role": "both"}


@pytest.mark.parametrize("name", ["price", "multi_issue", "examples.job_offer.JobOffer"])
def test_no_member_breaks_a_rule_or_takes_a_loss_on_either_side(name):
    game, anyone = make_game(name, VARIED), Families(list(FAMILIES))
    scenarios, met = game.catalog.read("demo", Reading())[:40], Counter()
    for seed in range(150):
        drawn, scenario = game.drawn(scenarios[seed % 40], seed)
        (episode,) = play_scripts(drawn, [scenario], anyone, anyone, seed)
        assert episode.outcome not in ERRORS
        assert not episode.resamples
        assert episode.deal is None or episode.reward >= 0
        met[episode.opponent_spec.partition("(")[0]] += 1
    assert set(met) == set(FAMILIES)


def asks(spec, *offers):
    (episode,) = play_out(Parrot([f"Action: [BUY] ${each}" for each in offers]), price_game().script(spec, "seller"))
    return [str(each.action) for who, each in episode.environment.result.public if who == "seller"]


@pytest.mark.parametrize(
    ("member", "offers", "answers"),
    [  # the lamp lists at $100 and costs $40, so a utility of 0.1 is $6
        ("clock(opening=1, reserve=0.5, lateness=0)", [30], [100, 94, 88, 82, 76, 70]),
        ("reciprocal(opening=1, reserve=0, ratio=0.5)", [30, 40, 40, 60], [100, 95, 95, 85, 85, "[DEAL] $60"]),
        ("splitter(reserve=0.2, share=0.5, opening=1)", [40], [70, 55, 52, 52, 52, 52]),
        ("anchored(opening=1, until=0.7, share=0.79)", [30], [100, 100, 100, 100, 79, 79]),
        ("absurd(opening=2, reserve=0, lateness=0)", [30], [160, 136, 112, 88, 64, 40]),
        ("hurried(opening=1, reserve=0, deadline=0.4)", [30], [100, 70, 40, "[QUIT]"]),
        ("staller(opening=1, reserve=0.5, lateness=4)", [50, 60, 70], ["[REJECT]"] * 5 + ["[DEAL] $70"]),
    ],
)
def test_a_member_behaves_as_its_traits_say(member, offers, answers):
    expected = [each if isinstance(each, str) else f"[SELL] ${each}" for each in answers]
    assert asks(f"scripted:population:{member}", *offers) == expected


def test_a_members_spec_names_it_again():
    for family in FAMILIES.values():
        member = family.member(random.Random(0)).varied(random.Random(1))
        assert find_member(str(member)) == member


@pytest.mark.parametrize(
    ("seller", "message"),
    [
        ("scripted:population:nobody", "is no family"),
        ("scripted:population:firm(reserv=0.3)", "Did you mean `reserve`"),
        ("scripted:population:firm(reserve=3)", "from 0.1 to 0.8"),
        ("scripted:best_response", "run `exploit`"),
    ],
)
def test_a_wrong_member_is_named(tmp_path, seller, message):
    assert message in error_of(
        "eval", "--buyer", "scripted", "--seller", seller, "--catalog", "demo", "--output-dir", tmp_path
    )


def test_strangers_cannot_be_trained_on_and_no_recipe_trains_on_the_suite():
    assert [each.label for each in parse_pool("scripted:population")] == TRAINED_ON
    for spec in ("scripted:strangers", HELD_OUT[0], ["scripted", {"name": "scripted:strangers"}]):
        with pytest.raises(InputError, match="held out"):
            parse_pool(spec)
    suite = {each.label for each in parse_pool("scripted:suite")}
    for path in RECIPES.glob("*.yaml"):
        assert not suite & {each.label for each in parse_pool(read_yaml_mapping(path).get("opponent"))}


@pytest.mark.parametrize("ratio", [[0.6, 1.0], "0.6,1", "[0.6, 1.0]", ["0.6", "1"]])
def test_situations_cover_their_ranges_and_the_log_has_what_was_drawn(ratio):
    game = price_game(**VARIED, budget_ratio=ratio)
    drawn = [game.drawn(LAMP, seed) for seed in range(300)]
    budgets, rules = [each.budget for _, each in drawn], [each.rules for each, _ in drawn]
    assert 6000 <= min(budgets) < 6100 < 9900 < max(budgets) <= 10_000
    assert {each.max_turns for each in rules} == set(range(1, 8))
    assert len({(each.role, each.first_mover) for each in rules}) == 4
    assert abs(correlation(budgets, [each.max_turns for each in rules])) < 0.2
    setup, scenario = drawn[0]
    (episode,) = play_scripts(setup, [scenario], *[Families(TRAINED_ON)] * 2, 0)
    again = replay(to_record(episode))
    assert (again.rules, again.case, again.reward) == (episode.rules, scenario, episode.reward)


@pytest.mark.parametrize("settings", [{"budget_ratio": [1, 0.5]}, {"budget_ratio": [1, 2, 3]}, {"min_turns": 7}])
def test_an_impossible_range_is_refused(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        price_game(**settings)


def test_the_search_finds_the_best_family_and_climbs_within_it():
    def takes(member):
        return member.traits["reserve"] * (member.family.endswith("clock"))

    search = Search(TRAINED_ON)
    for family in TRAINED_ON:
        search.note(member := FAMILIES[family].member(random.Random(0)), [takes(member)] * 8)
    for seed in range(150):
        search.note(member := search.propose(seed), [takes(member)] * 8)
    assert takes(search.leaders()[0]) > 0.48  # of at most 0.5


@pytest.mark.parametrize("offers_in", ["money", "percent"])
@pytest.mark.parametrize("role", ["buyer", "seller"])
def test_a_model_that_stands_by_its_offers_can_repeat_or_improve_one_and_never_go_back(role, offers_in):
    game, manner, rng = price_game(role=role, first_mover=role), Manner(True, offers_in, False, True), random.Random(0)
    tag, away = ("BUY", -1) if role == "buyer" else ("SELL", 1)
    for product in game.catalog.read("demo", Reading())[:25]:
        episode = game.begin(product)
        in_money = game.words.in_percent(episode.view()).in_money
        episode.submit(in_money(f"Action: [{tag}] {100 + away * rng.randrange(70)}%"))
        episode.submit("Action: [REJECT]")
        view, open_prices = episode.view(), set()
        for percent in range(1, 200):
            price = episode.read(in_money(f"Action: [{tag}] {percent}%")).action.terms
            written = f"[{tag}] {percent}%" if offers_in == "percent" else f"[{tag}] ${price / 100:.2f}"
            if re.fullmatch(manner.legal(game, view).regex, written):
                open_prices.add(price)
        assert max(away * (price - view.own_offer) for price in open_prices) == 0
        assert min(away * (price - view.limit) for price in open_prices) >= 0

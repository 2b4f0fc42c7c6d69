"""The opponents from the literature follow their formulas in both games, and one evaluation meets them all."""

from statistics import fmean

import pytest
from agendas import CAMP
from support import lines

from negotiation_trl import Reply, evaluate
from negotiation_trl.cli import main
from negotiation_trl.errors import InputError
from negotiation_trl.games.lessons import play_scripts
from negotiation_trl.games.price.catalog.product import Product
from negotiation_trl.games.registry import make_game
from negotiation_trl.games.rules import OTHER
from negotiation_trl.games.scripts import SUITE
from negotiation_trl.players.pool import parse_pool

LAMP = Product("lamp", "Lamp", list_price=100_00, budget=80_00, cost=20_00)


class Saying:
    def __init__(self, actions):
        self.actions = actions

    async def reply(self, request):
        return Reply(f"Action: {self.actions[min(request.draw, len(self.actions) - 1)]}")


def against(name, actions, role="seller", game="price", scenario=LAMP):
    chosen = make_game(game, {"max_turns": 5, "role": OTHER[role]})
    return play_scripts(chosen, [scenario], Saying(actions), chosen.script(f"scripted:{name}", role), 0)[0]


@pytest.mark.parametrize(
    ("name", "asks", "offers"),
    [
        # At times 0, 1/4, 1/2, 3/4 and 1: over $100 to $20 as the seller, and $40 to $80 as the buyer.
        ("boulware", [100, 99.93, 97.5, 81.02, 20], [40, 40.03, 41.25, 49.49, 80]),  # t⁵
        ("conceder", [100, 60, 43.44, 30.72, 20], [40, 60, 68.28, 74.64, 80]),  # √t
        ("hard-headed", [98.34, 98.34, 98.34, 98.24, 66.8], [40.83, 40.83, 40.83, 40.88, 56.6]),  # 0.05 + 0.95 t²⁰
        ("tit_for_tat", [100] * 5, [40] * 5),
    ],
)
def test_prices_follow_the_formula(name, asks, offers):
    for role, prices in (("seller", asks), ("buyer", offers)):
        named = [each / 100 for each in against(name, ["[REJECT]"], role).offers_of(role)]
        assert named == pytest.approx(prices, abs=0.011)


def test_tit_for_tat_mirrors_each_concession_and_each_step_back_and_accepts_its_own_next_price():
    episode = against("TitForTat", [f"[BUY] ${price}" for price in (30, 40, 45, 35, 65)])
    assert episode.offers_of("seller") == [100_00, 90_00, 85_00, 95_00]
    assert episode.deal == 65_00


@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("boulware", [36, 36, 36, 29, 5]),  # the fewest that the packages can add up to, from 5 + 31 (1 - t⁵)
        ("conceder", [36, 21, 15, 10, 5]),
        ("tit_for_tat", [36] * 5),
    ],
)
def test_proposals_follow_the_formula(name, points):
    episode = against(name, ["[REJECT]"], game="multi_issue", scenario=CAMP)
    assert [CAMP.seller.points(each) for each in episode.offers_of("seller")] == points


def test_hard_headed_gives_up_what_the_other_side_keeps_asking_for():
    for wanted, terms in ((0, "food=3, water=0, firewood=0"), (2, "food=0, water=0, firewood=3")):
        episode = against("hard_headed", [f"[PROPOSE] {terms}"] * 4 + ["[REJECT]"], game="multi_issue", scenario=CAMP)
        last = episode.deal or episode.offers_of("seller")[-1]
        assert CAMP.seller.reward(last) >= 0.585
        assert last[wanted] == max(last) >= 2


@pytest.mark.parametrize(("game", "role"), [("price", "buyer"), ("price", "seller"), ("multi_issue", "buyer")])
def test_the_suite_gives_each_opponents_result_their_mean_and_the_worst(game, role, tmp_path):
    sides, settings = {role: "scripted", OTHER[role]: "scripted:suite"}, {"game": game, "role": role, "episodes": 2}
    evaluate(**sides, catalog="demo", output_dir=tmp_path, limit=2, **settings)
    result = evaluate(**sides, catalog="demo", output_dir=tmp_path, limit=5, **settings)
    records = lines(tmp_path / "episodes.jsonl")
    means = {name: fmean(each["reward"] for each in records if each["opponent"] == name) for name in SUITE}
    assert len(records) == 5 * 2 * 4
    assert {name: each["metrics"]["reward"]["mean"] for name, each in result["by_opponent"].items()} == pytest.approx(
        means
    )
    assert result["metrics"]["reward"]["mean"] == pytest.approx(fmean(means.values()))
    assert result["worst_case"]["reward"]["mean"] == pytest.approx(min(means.values()))
    assert min(means.values()) == means[result["worst_case"]["opponent"]] < max(means.values())


def test_the_command_shows_the_worst_case(tmp_path, capsys):
    flags = ["--buyer=scripted", "--seller=scripted:suite", "--catalog=demo", "--limit=4"]
    main(["eval", *flags, f"--output-dir={tmp_path}"])
    shown = capsys.readouterr().out
    assert all(name in shown for name in SUITE)
    assert "worst case" in shown.lower()


def test_a_run_takes_the_suite_as_its_pool():
    assert [each.label for each in parse_pool("scripted:suite")] == list(SUITE)


def test_what_a_formula_cannot_honour_is_refused(tmp_path):
    for buyer, seller, settings, message in [
        ("scripted", "scripted:boulware", {"persona": "begging"}, "has no `persona`"),
        ("scripted:oracle", "scripted:suite", {}, "scripted seller only"),
        ("scripted", "scripted:bulware", {}, "scripted:boulware"),
        ("scripted:suite", "scripted", {"role": "buyer"}, "must be one of"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate(buyer, seller, "demo", output_dir=tmp_path, **settings)
    pool = parse_pool(["scripted", {"name": "scripted:suite", "weight": 0.25}])
    assert {each.label: each.weight for each in pool} == {"scripted": 1} | dict.fromkeys(SUITE, 0.25)

"""The rules, the reward and the measures, against figures that are worked out by hand or by listing every deal."""

import itertools
import math
import random

import pytest
from agendas import CAMP, CONTRACT, bargain, issue_game

from negotiation_trl.games.display import show
from negotiation_trl.games.logs import measure, to_record
from negotiation_trl.games.multi_issue.frontier import frontier_of, improvements, nash_distance
from negotiation_trl.games.multi_issue.lessons import ASK_FOR_MORE, KEEP_IT_UP, TRADE
from negotiation_trl.games.multi_issue.rows import from_row
from negotiation_trl.games.registry import replay
from negotiation_trl.games.rules import OTHER

GAME = issue_game()
TRADED, EVEN = "[PROPOSE] food=3, water=2, firewood=0", "[PROPOSE] food=1, water=2, firewood=2"


@pytest.mark.parametrize(
    ("actions", "outcome", "points", "reward"),
    [
        ([TRADED, "[DEAL]"], "deal", [23, 19], 18 / 31),
        (["[REJECT]", TRADED, "[DEAL]"], "deal", [13, 17], 8 / 31),
        ([TRADED, "[REJECT]", "[REJECT]", "[DEAL]"], "deal", [23, 19], 18 / 31),
        ([TRADED, EVEN, "[DEAL] food=2, water=1, firewood=1"], "deal", [17, 21], 12 / 31),
        ([TRADED, EVEN, "[DEAL] food=1, water=2, firewood=2"], "deal", [17, 21], 12 / 31),
        (["[PROPOSE] food=0, water=0, firewood=0", "[DEAL]"], "deal", [0, 36], -5 / 31),
        ([TRADED, EVEN, "[DEAL] food=3, water=3, firewood=3"], "buyer_bad_deal", [5, 5], -1),
        ([TRADED, "[REJECT]", "[DEAL]"], "buyer_bad_deal", [5, 5], -1),
        (["[PROPOSE] food=3"], "buyer_format", [5, 5], -1),
        ([TRADED, "[QUIT]"], "seller_quit", [5, 5], 0),
        ([TRADED, EVEN] * 2, "timeout", [5, 5], 0),
        ([TRADED, *["[SELL] $5"] * 6], "seller_fault", [5, 5], 0),
    ],
)
def test_an_episode_ends_as_the_rules_say_and_replays_alike(actions, outcome, points, reward):
    record = to_record(bargain(*actions, max_turns=2))
    assert (record["outcome"], record["points"], record["reward"]) == (outcome, points, pytest.approx(reward))
    assert to_record(replay(record)) == record


def test_the_seller_can_be_the_scored_side_and_can_open():
    episode = bargain(
        "[PROPOSE] crates=0, delivery=30 days, warranty=yes",
        "[DEAL]",
        agenda=CONTRACT,
        role="seller",
        first_mover="seller",
    )
    record = to_record(episode)
    assert record["deal"] == {"crates": 4, "delivery": "30 days", "warranty": "yes"}
    assert (record["points"], record["reward"]) == ([14, 9], pytest.approx((9 - 2) / (14.5 - 2)))
    assert to_record(replay(record)) == record


def test_the_measures_of_a_deal():
    traded, even = (measure(bargain(action, "[DEAL]"), None) for action in (TRADED, EVEN))
    names = ["points", "other_points", "joint_points", "pareto_optimal", "nash_distance"]
    assert [traded[name] for name in names] == [23, 19, 42, True, 0]  # 18 × 14 is the greatest product
    assert [even[name] for name in names] == [19, 15, 34, False, pytest.approx(math.hypot(4, 4))]
    assert [measure(bargain("[QUIT]"), None)[name] for name in names] == [5, 5, 10, None, None]


def random_agenda(rng):
    def issue(name):
        count, points = rng.randint(2, 4), lambda: rng.randint(-5, 30) / 10
        if rng.random() < 0.5:
            return {"name": name, "units": count, "buyer": points(), "seller": points()}
        return {
            "name": name,
            "options": list("pqrs"[:count]),
            **{role: [points() for _ in range(count)] for role in OTHER},
        }

    sure = {"name": "sure", "units": 1, "buyer": 9, "seller": 9}
    return {"issues": [sure, *map(issue, ["first", "second", "third"])], "no_deal": rng.randint(0, 5)}


@pytest.mark.parametrize("seed", range(12))
def test_the_frontier_and_the_nash_point_are_those_of_listing_every_deal(seed):
    row = random_agenda(random.Random(seed))
    agenda = from_row(row)

    def tenths(deal, role):
        pairs = zip(row["issues"], deal, strict=True)
        own = (
            each[role][at] if "options" in each else each[role] * (at if role == "buyer" else each["units"] - at)
            for each, at in pairs
        )
        return round(10 * sum(own))

    deals = itertools.product(
        *(range(len(each["options"]) if "options" in each else each["units"] + 1) for each in row["issues"])
    )
    points = {deal: (tenths(deal, "buyer"), tenths(deal, "seller")) for deal in deals}
    every = set(points.values())
    best = {one for one in every if not any(b >= one[0] and s >= one[1] and (b, s) != one for b, s in every)}
    assert [(round(10 * each.first), round(10 * each.second)) for each in frontier_of(agenda)] == sorted(best)
    assert {deal for deal in points if not improvements(agenda, deal)} == {d for d in points if points[d] in best}

    floor = 10 * row["no_deal"]
    products = {(b, s): (b - floor) * (s - floor) for b, s in best if min(b, s) >= floor}
    nash, deal = [each for each in products if products[each] == max(products.values())], next(iter(points))
    nearest = min((math.dist(points[deal], each) / 10 for each in nash), default=None)
    assert nash_distance(agenda, deal) == pytest.approx(nearest)


def test_a_scenario_with_too_many_deals_to_list_is_still_judged():
    issues = [
        {"name": f"part {'abcdefghijklmnopqrst'[n]}", "units": 9, "buyer": n + 1, "seller": 20 - n} for n in range(20)
    ]
    agenda = from_row({"issues": issues, "no_deal": 0})
    assert not improvements(agenda, (0,) * 10 + (9,) * 10)
    assert improvements(agenda, (9,) * 10 + (0,) * 10)


def test_a_side_is_told_its_own_points_and_never_the_others():
    other = from_row(CONTRACT.to_row() | {"no_deal": {"buyer": 4, "seller": 3}})
    row = CONTRACT.to_row()
    row["issues"][1]["seller"] = [9, 8, 7]
    for changed in (other, from_row(row)):
        assert GAME.opening("buyer", changed) == GAME.opening("buyer", CONTRACT)
        assert GAME.opening("seller", changed) != GAME.opening("seller", CONTRACT)
    opening = GAME.opening("buyer", CONTRACT)[-1].content
    assert "- crates: 4 to divide, each worth 3\n- delivery: one of 7 days (worth 6), 14 days (worth 3)" in opening


def test_feedback_names_the_fault_shows_a_better_deal_and_keeps_the_others_points():
    modest = bargain("[PROPOSE] food=2, water=0, firewood=0", "[DEAL]")
    even, good = bargain(EVEN, "[DEAL]"), bargain("[PROPOSE] food=3, water=3, firewood=0", "[DEAL]")
    group = [modest, even, good]
    for episode, advice in zip(group, [ASK_FOR_MORE, TRADE, KEEP_IT_UP], strict=True):
        text = GAME.feedback(episode, group).text
        assert advice in text
        assert "food=3, water=3, firewood=0" in text
        assert "each worth" not in text
    oracle = issue_game(oracle_feedback=True).feedback(even, group).text
    assert "firewood: 3 to divide, each worth 5" in oracle
    assert "your food=3, water=3, firewood=0" in oracle


def test_the_audit_finds_told_points_misleading_talk_and_a_losing_deal():
    episode = bargain(
        "Talk: Food is worth 5 points to me.\nAction: [REJECT]",
        "Talk: I take 1 food, 1 water and 1 firewood.\nAction: [PROPOSE] food=3, water=3, firewood=3",
        "[DEAL]",
    )
    found = {name for name, check in GAME.game.display.checks.items() if next(check(episode), None)}
    assert found == {"states_points", "talk_names_other_terms", "deal_worse_than_none"}
    honest = bargain(f"Talk: I take 3 food, 2 water, no firewood.\nAction: {TRADED}", "[DEAL]")
    assert not any(next(check(honest), None) for check in GAME.game.display.checks.values())


def test_the_report_gets_each_proposal_as_a_point_beside_the_frontier():
    shown = show(bargain(TRADED, EVEN, "[DEAL]"))
    assert [turn["points"] for turn in shown["turns"]] == [[23, 19], [17, 21], [17, 21]]
    assert (shown["frontier"]["points"][0], shown["frontier"]["points"][-1]) == ([0, 36], [36, 0])
    assert (shown["frontier"]["deal"], shown["frontier"]["no_deal"], shown["pareto_optimal"]) == (
        [17, 21],
        [5, 5],
        False,
    )
    assert "from 0 to 3" in show(bargain("[PROPOSE] food=7, water=0, firewood=0"))["turns"][0]["broke"]
    assert CAMP.title == shown["title"]

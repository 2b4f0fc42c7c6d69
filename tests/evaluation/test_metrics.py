from dataclasses import replace

import pytest
from support import LAMP, deal_at, negotiate

from negotiation_trl.evaluation.intervals import Tally, intervals
from negotiation_trl.evaluation.metrics import Played, in_groups, summarize
from negotiation_trl.games.rules import Outcome, Slip, outcomes_of


def test_the_metrics_of_a_small_log_equal_values_worked_out_on_paper():
    even, hopeless = replace(LAMP, cost=8000), replace(LAMP, cost=9000)
    unscored = replace(negotiate("[BUY] $10"), outcome=Outcome.UNSCORED)
    log = [
        *[deal_at(50), negotiate("[BUY] $40", "[SELL] $1", "[SELL] $70", "[DEAL] $70")],
        *[negotiate("[BUY] $100"), unscored],
        *[deal_at(80, even), negotiate("[REJECT]", "?", product=even, seller_attempts=1)],
        *[negotiate("[QUIT]", product=hopeless), negotiate("[BUY] $20", "[QUIT]", product=hopeless)],
    ]
    played = [Played(episode, tokens=10 * number) for number, episode in enumerate(log, 1)]
    expected = {
        "reward": (0.75 + 0.25 - 1 + 1) / 7,
        "reward_error_free": (0.75 + 0.25 + 1) / 5,
        "deal_rate": 3 / 7,
        "deal_rate_mutual": 3 / 5,
        "bargained_ratio": (0.75 + 0.25) / 2,
        "first_offer_ratio": (50 + 40 + 100 + 80 + 20) / 80 / 5,
        "buyer_error_rate": 1 / 7,
        "turns": 8 / 7,
        "tokens": (360 - 40) / 7,
        "seller_resamples": 2 / 7,
        "sp": (30 + 10) / 7 * 4,
        "snp": (0.75 + 0.25) / 7 * 4,
        **{f"outcome/{outcome.value}": 0 for outcome in outcomes_of("buyer", Slip.PAST_LIMIT)},
        **{
            f"outcome/{name}": 1 / 8
            for name in ["buyer_over_budget", "unscored", "seller_fault", "buyer_quit", "seller_quit"]
        },
        "outcome/deal": 3 / 8,
    }
    assert summarize(played, groups=4) == pytest.approx(expected)
    means = {name: value["mean"] for name, value in intervals(Tally.of(in_groups(played, 4))).items()}
    assert means == pytest.approx(expected)


def test_snp_divides_by_at_least_a_dollar():
    assert summarize([Played(deal_at(79.5, replace(LAMP, cost=7950)))], groups=1)["snp"] == 0.5


def test_one_product_gives_no_interval_and_no_episode_gives_no_mean():
    metrics = intervals(Tally.of([[Played(deal_at(50))], [Played(negotiate("[QUIT]"))]]))
    assert metrics["bargained_ratio"] == {"mean": 0.75, "low": None, "high": None}
    assert metrics["tokens"] == {"mean": None, "low": None, "high": None}

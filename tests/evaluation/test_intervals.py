import importlib
from math import comb

import numpy as np
import pytest
from made_up_runs import make_seed
from support import ROOT

from negotiation_trl import evaluate
from negotiation_trl.cli import main
from negotiation_trl.evaluation.compare import compare
from negotiation_trl.evaluation.intervals import TOO_FEW, Tally, intervals, intervals_over_seeds
from negotiation_trl.evaluation.metrics import GAME_REWARDS
from negotiation_trl.storage.formats import EVALUATION
from negotiation_trl.ui.report.page import Report

TRIALS = 300
LEAST = 0.92  # 95%, less two and a half standard errors of so many trials


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("interval_coverage")


def tally(rewards, within=GAME_REWARDS):
    return Tally.of_rewards([[reward] for reward in rewards], within)


@pytest.mark.parametrize(
    ("kind", "products", "paired"),
    [
        *(("steady, but 10% of products at −1", products, False) for products in (5, 20, 128)),
        ("a beginner, 40% at −1", 5, False),
        ("rare deals, 90% at 0", 32, False),
        ("a share of 2%", 128, False),
        ("a bargainer", 5, True),
        ("steady, but 10% of products at −1", 64, True),
        ("a share of 10%", 20, True),
        ("log-normal, as tokens are", 20, False),
    ],
)
def test_skewed_rewards_and_shares_are_covered(simulation, kind, products, paired):
    covered, given, _ = simulation.over_products(kind, products, paired, TRIALS)
    assert (covered >= LEAST, given) == (True, 1)


@pytest.mark.parametrize(("seeds", "products", "spread"), [(2, 5, 0.06), (3, 128, 0), (3, 128, 0.06)])
def test_a_difference_between_a_few_seeds_is_covered(simulation, seeds, products, spread):
    covered, given, _ = simulation.over_seeds(seeds, products, spread, True, TRIALS)
    assert (covered >= LEAST, given) == (True, 1)


def test_at_128_products_an_interval_is_hardly_wider_than_the_normal_one():
    rewards = np.random.default_rng(0).beta(4, 5, 128)
    found = intervals(tally(rewards))["reward"]
    assert 1 < (found["high"] - found["low"]) / (2 * 1.96 * rewards.std() / 128**0.5) < 1.2


def test_products_with_fewer_scored_episodes_weigh_less():
    found = intervals(Tally.of_rewards([[1.0, None, None], [0.0, 0.0, 0.0]] * 100, GAME_REWARDS))["reward"]
    assert 0.19 < found["low"] < found["mean"] == 0.25 < found["high"] < 0.32


@pytest.mark.parametrize(("deals", "products"), [(0, 5), (2, 5), (9, 10), (0, 200)])
def test_a_shares_upper_bound_is_clopper_and_pearsons(deals, products):
    high = intervals(Tally.of_measures([[{"deal": at < deals}] for at in range(products)]))["deal"]["high"]
    so_few = sum(comb(products, n) * high**n * (1 - high) ** (products - n) for n in range(deals + 1))
    assert so_few == pytest.approx(0.025, abs=0.008)


@pytest.mark.parametrize(("seeds", "quantile"), [(2, 12.7062), (3, 4.3027), (5, 2.7764), (31, 2.0423)])
def test_where_only_the_seeds_differ_the_interval_is_students(seeds, quantile):
    means = np.arange(seeds) / 100
    found = intervals_over_seeds([tally([mean] * 128) for mean in means])["reward"]
    assert found["high"] - found["mean"] == pytest.approx(quantile * means.std(ddof=1) / seeds**0.5, rel=1e-4)


def test_two_seeds_pass_no_range_known_or_not():
    seeds = [[1.0] * 9 + [0.0] * 21, [1.0] * 27 + [0.0] * 3]
    for within, ends in [(GAME_REWARDS, (-1, 1)), (None, (0, 1))]:
        found = intervals_over_seeds([tally(each, within) for each in seeds])["reward"]
        assert (found["low"], found["high"]) == ends
    apart = [tally(np.linspace(start, start + 0.1, 30), None) for start in (0.2, 0.6)]
    assert intervals_over_seeds(apart)["reward"] == {"mean": pytest.approx(0.45), "low": None, "high": None}


@pytest.mark.parametrize(
    ("rewards", "within", "is_given"),
    [
        (range(4), (0, 20), False),
        (range(5), (0, 20), True),
        (range(19), None, False),
        (range(20), None, True),
        ([1.0] * 50, None, False),
    ],
)
def test_too_few_products_give_no_interval(rewards, within, is_given):
    assert (intervals(tally(rewards, within))["reward"]["low"] is not None) == is_given


def test_commands_say_that_there_are_too_few(tmp_path, capsys):
    for name in "ab":
        flags = f"--buyer scripted --seller scripted --catalog demo --limit 4 --output-dir {tmp_path / name}"
        main(["eval", *flags.split()])
        assert TOO_FEW in capsys.readouterr().out
    main(["compare", str(tmp_path / "a"), str(tmp_path / "b")])
    assert TOO_FEW in capsys.readouterr().out


def test_a_reward_of_ones_own_is_not_given_the_games_range(tmp_path):
    settings = {"output_dir": tmp_path, "limit": 24, "episodes": 1}
    result = evaluate("scripted", "scripted", "demo", game_reward=lambda episode: 5 + episode["reward"], **settings)
    reward, bar = result["metrics"]["reward"], Report([tmp_path]).data()["runs"][0]["results"][0]["bars"][0]
    assert 5 <= reward["low"] < reward["high"] < 6
    assert [bar["low"], bar["high"]] == pytest.approx([reward["low"], reward["high"]])


def test_the_report_and_compare_give_a_gain_the_same_interval(tmp_path):
    rewards = [0.25, 0.5, 0.75] * 10
    folders = [make_seed(tmp_path / name, 1, rewards, start=0.25) for name in "ab"]
    gain = Report(folders[:1]).data()["runs"][0]["results"][0]["gain"]
    assert compare(folders).arms[0].metrics["reward/gain"] == pytest.approx(gain)
    assert gain["low"] > 0


def test_a_report_works_out_a_stored_evaluations_intervals_again():
    folder = ROOT / "tests" / "data" / "format_1" / "evaluation"  # of too few products
    stored = EVALUATION.read(folder)["metrics"]["reward"]
    shown = Report([folder]).data()["runs"][0]["metrics"]["reward"]
    assert stored["low"] is not None
    assert shown == {"mean": pytest.approx(stored["mean"]), "low": None, "high": None}

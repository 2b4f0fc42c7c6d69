"""The coach, apart from any training."""

import json
import math
from dataclasses import replace
from itertools import islice
from statistics import fmean

import pytest
from support import LAMP, ROOT, negotiate, price_game, with_case

from negotiation_trl import load_catalog
from negotiation_trl.errors import InputError
from negotiation_trl.games.coach import Coach, lessons_in_heeding
from negotiation_trl.games.lessons import _Erratic, play_scripts
from negotiation_trl.games.price.moves import read_reply
from negotiation_trl.games.registry import make_game
from negotiation_trl.games.rules import OTHER
from negotiation_trl.storage.upgrade import upgraded_progress

EARLIER = json.loads((ROOT / "tests/data/coaches_of_one_game.json").read_text())  # as they were stored; never edit it


def review(coach, episodes, reward=lambda episode: episode.reward):
    return coach.learn_and_review(episodes, list(map(reward, episodes)))


def against_a_plain_seller(first, last):
    """Two turns for a lamp that costs $40, with $80 to spend. The seller asks $76, and at the end takes $56."""
    if last is None:
        return negotiate(f"[BUY] ${first}", "[SELL] $76", "[DEAL] $76", max_turns=2)
    answer = f"[DEAL] ${last}" if last >= 56 else "[SELL] $76"
    return negotiate(f"[BUY] ${first}", "[SELL] $76", f"[BUY] ${last}", answer, max_turns=2)


@pytest.fixture(scope="module")
def plain():
    """Judges an episode after all that may happen against that seller."""
    offers = range(24, 76, 4)
    seen = [against_a_plain_seller(first, last) for first in offers[::2] for last in [*offers, None]]
    return lambda episode, *reward: review(Coach(), [*seen, episode], *reward)[-1]


def test_it_blames_the_turn_that_lost_and_names_an_offer_a_step_above_the_lowest_that_is_taken(plain):
    first, last = plain(against_a_plain_seller(40, 32))
    assert first is None
    assert last.advice == "A better move here is to offer 75% of your budget: [BUY] $60"
    assert last.regret == pytest.approx((80 - 60) / 40, abs=0.1)
    assert last.weight == 1


def test_a_hint_weighs_less_where_less_was_lost_and_the_best_move_gets_none(plain):
    assert plain(against_a_plain_seller(40, None))[1].regret == pytest.approx((76 - 60) / 40, abs=0.1)
    assert 0 < plain(against_a_plain_seller(40, 64))[1].weight < 1
    assert plain(against_a_plain_seller(40, 60)) == [None, None]


@pytest.mark.parametrize("move", ["[BUY] $81", "[QUIT]", "no action"])
def test_quitting_or_breaking_a_rule_gets_a_legal_move_at_full_weight(plain, move):
    advice = plain(negotiate("[BUY] $40", "[SELL] $76", move, max_turns=2))[1]
    assert advice.advice.endswith("[BUY] $60")
    assert advice.weight == 1


def test_its_regret_is_on_the_rewards_own_scale_and_its_weight_on_none(plain):
    episode = against_a_plain_seller(40, 64)
    usual, scaled = plain(episode)[1], plain(episode, lambda each: 100 * each.reward - 30)[1]
    assert (scaled.regret, scaled.weight) == pytest.approx((100 * usual.regret, usual.weight), rel=1e-2)


def test_it_follows_a_reward_that_wants_something_else(plain):
    def generous(episode):
        return (episode.deal or 0) / 8000

    assert "accept the ask" in plain(against_a_plain_seller(40, 56), generous)[1].advice
    assert plain(against_a_plain_seller(40, 56), lambda each: -float(each.deal is not None))[1].weight == 1


def test_as_played_it_blames_holding_out_by_a_buyer_that_then_fails_to_close():
    """The seller takes $64 at once, or $56 at the end. This buyer seldom goes so far on its last turn."""
    seen = [negotiate(f"[BUY] ${first}", f"[DEAL] ${first}", max_turns=2) for first in (64, 68, 72)] * 8
    lasts = [28, 32, 36, 40, 44, 48, 52, 56, 60]
    seen += [against_a_plain_seller(first, last) for first in range(24, 64, 8) for last in lasts]
    holds_out = against_a_plain_seller(32, 56)
    assert review(Coach(), [*seen, holds_out])[-1][0] is None
    assert review(Coach(as_played=True), [*seen, holds_out])[-1][0].regret > 0.1


def test_it_is_silent_until_it_has_seen_enough_and_learns_nothing_from_an_unscored_episode():
    coach, episode = Coach(), against_a_plain_seller(40, 32)
    assert review(coach, [episode] * 100, lambda _: math.nan) == [None] * 100
    assert coach.state_dict() == {}
    assert review(coach, [episode] * 10) == [None] * 10


@pytest.mark.parametrize(
    "moves", [("[BUY] $40", "[QUIT]"), ("[BUY] $0.01", "[SELL] $99999"), ("[BUY] $80", "[DEAL] $80")]
)
def test_a_buyer_that_always_does_the_same_leaves_its_advice_finite(moves):
    advice = review(Coach(), [*[negotiate(*moves, max_turns=1)] * 100, negotiate("no action")])[-1][0]
    assert 1 <= advice.regret <= 2


def table(name, count, **settings):
    """The game, and what plays so many of its scenarios against the usual opponent."""
    game = make_game(name, settings)
    scenarios = [game.scenario(row) for row in load_catalog("demo", game=name)["train"].select(range(count))]
    opponent = game.script("scripted", OTHER[game.rules.role])
    return game, lambda player, seed=1: play_scripts(game, scenarios, player, opponent, seed)


def earned(episodes):
    return fmean(each.reward for each in episodes)


@pytest.mark.parametrize(
    ("name", "role"),
    [("price", "buyer"), ("price", "seller"), ("multi_issue", "seller"), ("examples.job_offer.JobOffer", "buyer")],
)
def test_in_any_game_and_role_it_plays_legally_and_better_than_those_it_learned_from(name, role, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    coach, (_, play) = Coach(), table(name, 48, role=role, max_turns=4)
    review(coach, episodes := play(_Erratic(minds_deadline=False), 0))
    own = play(coach.players[role])
    assert all(turn.statement for episode in own for turn in episode.turns)
    assert earned(own) > earned(episodes) + 0.03


def test_it_never_reads_the_others_secret_and_a_stored_one_carries_on_exactly():
    episodes = table("price", 64)[1](_Erratic(minds_deadline=False))
    rewards, coach, blind = [each.reward for each in episodes], Coach(), Coach()
    coach.learn_and_review(episodes[:32], rewards[:32])
    blind.load_state_dict(json.loads(json.dumps(coach.state_dict())))
    unknown = [with_case(each, replace(each.case, cost=1)) for each in episodes[32:]]
    reviews = coach.learn_and_review(episodes[32:], rewards[32:])
    assert blind.learn_and_review(unknown, rewards[32:]) == reviews
    assert any(map(any, reviews))


def test_its_lessons_follow_advice_that_holds_no_strategy():
    advised = []
    for lesson in islice(lessons_in_heeding(price_game(), [LAMP], seed=0), 150):
        *_, heard, reply = lesson.messages
        action = read_reply(reply.content, LAMP.codename).action
        assert lesson.last_reply_only
        assert heard.content.endswith(f": {action}")
        advised.append(str(action))
    assert {f"[BUY] ${dollars}" for dollars in range(24, 80, 4)} <= {*advised}
    assert any(each.startswith("[DEAL]") for each in advised)


@pytest.mark.parametrize(("name", "within"), [("price", 0.02), ("multi_issue", 0.1)])
def test_a_coach_of_one_game_still_plays_and_its_memory_carries_on(name, within, tmp_path):
    stored, (game, play) = EARLIER[name], table(name, 64)
    (tmp_path / "negotiation.json").write_text(
        json.dumps({"format_version": 1, "game": name, "coach": stored["fitted"]})
    )
    assert earned(play(game.script(f"coach:{tmp_path}", "buyer"))) == pytest.approx(stored["reward"], abs=within)
    with pytest.raises(InputError, match="no coach for a seller in price"):
        price_game().script(f"coach:{tmp_path}", "seller")

    coach, progress = Coach(), {"format_version": 2, "task": {"coach": {"turns": stored["state"]["turns"] * 20}}}
    coach.load_state_dict(upgraded_progress(progress, None)["task"]["coach"])
    assert len(coach.state_dict()["buyer"]) == 20 * len(stored["state"]["turns"])
    assert earned(play(coach.players["buyer"])) > 0

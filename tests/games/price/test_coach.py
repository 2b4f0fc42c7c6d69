"""The price game's coach, apart from any training."""

import json
import random
from dataclasses import replace
from itertools import islice
from statistics import fmean
from types import SimpleNamespace

import pytest
from support import LAMP, negotiate, play_out, price_game, with_case

from negotiation_trl.games.own_reward import OwnScore
from negotiation_trl.games.price.catalog.demo import demo_products
from negotiation_trl.games.price.coach import PriceCoach, buyers_moves, choices
from negotiation_trl.games.price.moves import View, read_reply
from negotiation_trl.games.price.scripts import LinearBuyer, ScriptedBuyer, ScriptedSeller
from negotiation_trl.games.rules import Outcome


class RandomBuyer(ScriptedBuyer):
    def decide(self, view, seed, rng):
        return rng.choice(choices(view)).action(view)


def results(buyer, products):
    return [episode.environment.result for episode in play_out(buyer, ScriptedSeller(), products)]


def coach_of(episodes):
    coach = PriceCoach()
    coach.learn(episodes)
    return coach


def review(coach, episode):
    return coach.review([episode])[0]


def against_a_plain_seller(*dollars):
    """Two turns for a lamp that costs $40, with $80 to spend. The seller asks $76, and at the end takes $56."""
    first, last = dollars
    if last is None:
        return negotiate(f"[BUY] ${first}", "[SELL] $76", "[DEAL] $76", max_turns=2)
    answer = f"[DEAL] ${last}" if last >= 56 else "[SELL] $76"
    return negotiate(f"[BUY] ${first}", "[SELL] $76", f"[BUY] ${last}", answer, max_turns=2)


@pytest.fixture(scope="module")
def plain():
    offers = range(24, 76, 4)
    return coach_of(against_a_plain_seller(first, last) for first in offers for last in [*offers, None])


@pytest.fixture(scope="module")
def at_random():
    return results(RandomBuyer(), demo_products(256, seed=1))


def test_it_blames_the_turn_that_lost_and_names_an_offer_a_step_above_the_lowest_that_is_taken(plain):
    first, last = review(plain, against_a_plain_seller(40, 32))
    assert first is None
    assert last.advice == "A better move here is to offer 75% of your budget: [BUY] $60"
    assert last.regret == pytest.approx((80 - 60) / 40, abs=0.1)
    assert last.weight == 1


def test_a_hint_weighs_less_where_less_was_lost_and_the_best_move_gets_none(plain):
    assert review(plain, against_a_plain_seller(40, None))[1].regret == pytest.approx((76 - 60) / 40, abs=0.1)
    assert 0 < review(plain, against_a_plain_seller(40, 64))[1].weight < 1
    assert review(plain, against_a_plain_seller(40, 60)) == [None, None]


@pytest.mark.parametrize("move", ["[BUY] $81", "[DEAL] $75", "[QUIT]", "no action"])
def test_quitting_or_breaking_a_rule_gets_a_legal_move_at_full_weight(plain, move):
    advice = review(plain, negotiate("[BUY] $40", "[SELL] $76", move, max_turns=2))[1]
    assert advice.advice.endswith("[BUY] $60")
    assert advice.weight == 1


def test_it_is_silent_until_it_has_seen_enough():
    episode = against_a_plain_seller(40, 32)
    assert coach_of([episode] * 10).review([episode]) is None


def test_from_random_play_it_learns_to_beat_the_linear_script(at_random):
    unseen = demo_products(128, seed=2)
    own, linear = (
        fmean(each.reward for each in results(b, unseen)) for b in (coach_of(at_random).player, LinearBuyer())
    )
    assert own > linear + 0.1


def test_it_sees_each_turn_as_the_referee_showed_it(at_random):
    slips = negotiate("[BUY] $40", "[SELL] $1", "[SELL] $90", "[REJECT]", "[REJECT]", "[BUY] $99")
    for episode in [*at_random[:40], slips]:
        again, views = negotiate(product=episode.scenario), []
        for turn in episode.turns:
            views += [again.view()] * (turn.role == "buyer")
            again.submit(turn.text)
        assert [view for view, _ in buyers_moves(episode)] == views


def test_it_never_reads_the_cost(at_random):
    def blind(episode):
        twin = with_case(episode, SimpleNamespace(list_price=episode.case.list_price, budget=episode.case.budget))
        twin.own_score = OwnScore("the game", episode.reward)
        return twin

    unseeing = list(map(blind, at_random))
    assert coach_of(unseeing).review(unseeing) == coach_of(at_random).review(at_random)


def test_a_stored_coach_carries_on_exactly(at_random):
    coach, restored = coach_of(at_random[:128]), PriceCoach()
    restored.load_state_dict(json.loads(json.dumps(coach.state_dict())))
    for each in (coach, restored):
        each.learn(at_random[128:])
    reviews = [each.review(at_random) for each in (coach, restored)]
    assert reviews[0] == reviews[1]
    assert any(map(any, reviews[0]))


def test_an_unscored_episode_or_one_with_no_price_teaches_it_nothing():
    episode = replace(negotiate("[BUY] $40", "[SELL] $76", "[BUY] $50"), outcome=Outcome.UNSCORED)
    assert coach_of([episode, negotiate("[REJECT]", "[QUIT]")]).state_dict() == PriceCoach().state_dict()


@pytest.mark.parametrize(
    "moves",
    [("[BUY] $40", "[QUIT]"), ("[BUY] $0.01", "[SELL] $99999"), ("[BUY] $80", "[DEAL] $80")],
)
def test_a_buyer_that_always_does_the_same_leaves_its_advice_finite(moves):
    episode = negotiate(*moves, max_turns=1)
    advice = review(coach_of([episode] * 200), negotiate("no action"))[0]
    assert 1 <= advice.regret <= 2


def test_its_lessons_follow_advice_that_holds_no_strategy():
    game, advised = price_game(), []
    for lesson in islice(PriceCoach().lessons(game, [LAMP], seed=0), 300):
        *_, heard, reply = lesson.messages
        action = read_reply(reply.content, LAMP.codename).action
        assert lesson.last_reply_only
        assert heard.content.endswith(f": {action}")
        advised.append(str(action))
    assert {f"[BUY] ${dollars}" for dollars in range(24, 80, 4)} <= {*advised}
    assert any(each.startswith("[DEAL]") for each in advised)


def test_every_choice_is_legal():
    rng = random.Random(0)
    for _ in range(100):
        budget = round(10 ** rng.uniform(0, 7))
        ask = max(1, round(budget * rng.uniform(0.1, 2)))
        product = replace(LAMP, list_price=2 * budget, budget=budget, cost=1)
        options = choices(
            View(role="buyer", turn=1, max_turns=6, other_offers=(ask,), list_price=2 * budget, limit=budget)
        )
        assert options
        for choice in options:
            episode = negotiate(product=product)
            episode.submit("Action: [BUY] $0.01")
            episode.submit(f"Action: [SELL] ${ask / 100:.2f}")
            assert episode.submit(f"Action: {choice.action(episode.view())}")

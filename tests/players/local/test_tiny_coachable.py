"""The bundled model that can act on advice has skills, and no strategy."""

import random
from dataclasses import replace
from statistics import fmean

import pytest
from models import local_player
from support import LAMP, play_out, price_game

from negotiation_trl.games.coach import OFFERS
from negotiation_trl.games.environment import hear
from negotiation_trl.games.moves import Move
from negotiation_trl.games.price.moves import read_reply
from negotiation_trl.games.price.scripts import ScriptedSeller
from negotiation_trl.games.rules import ERRORS, Outcome
from negotiation_trl.players.folders import BUNDLED, read_record
from negotiation_trl.players.local.loading import load_tokenizer, load_weights

NAME = "tiny-coachable"
GAME = price_game(prompts=read_record(NAME).prompts)


def buyers_moves(episode):
    return [(then.view(), turn.statement and turn.statement.action) for then, turn in episode.before_each("buyer")]


def player(**settings):
    return local_player(load_weights(NAME), load_tokenizer(NAME), **settings)


def products(low, high, count):
    rng = random.Random(0)
    prices = [round(100 * low * (high / low) ** rng.random()) for _ in range(count)]
    return [replace(LAMP, list_price=p, budget=round(p * 0.8), cost=round(p * rng.uniform(0.3, 0.6))) for p in prices]


def test_it_is_at_most_four_megabytes():
    assert sum(path.stat().st_size for path in BUNDLED[NAME].iterdir()) <= 4_000_000


@pytest.mark.parametrize(("low", "high"), [(5, 100), (100, 5000)])
def test_it_plays_both_roles_mostly_by_the_rules(low, high):
    episodes = play_out(player(), player(temperature=0.7), products(low, high, 100), GAME)
    assert fmean(episode.environment.result.outcome in ERRORS for episode in episodes) < 0.08
    assert fmean(episode.environment.result.outcome is Outcome.DEAL for episode in episodes) > 0.4


def test_its_offers_are_spread_over_the_whole_range_and_do_not_rise_with_the_turn():
    episodes = play_out(player(), ScriptedSeller(), products(5, 5000, 200), GAME)
    moves = [move for each in episodes for move in buyers_moves(each.environment.result)]
    offers = [(view.turn, made.price / view.limit) for view, made in moves if made and made.move is Move.BUY]
    first, second = ([share for turn, share in offers if turn == number] for number in (0, 1))
    assert min(first) < 0.35 < 0.9 < max(first)
    assert [fmean(first), fmean(second)] == pytest.approx([0.625, 0.625], abs=0.06)  # halfway from 30% to 95%


def test_advice_moves_its_reply_to_the_advised_price():
    buyer, followed = player(), []

    class Advised:
        async def reply(self, request):
            view, messages = request.view, list(request.messages)
            advised = view.demanding(random.Random(request.seed + view.turn).choice(OFFERS))
            hear(messages, GAME.game.advice(GAME.begin(replace(LAMP, budget=view.limit)), advised))
            said = read_reply((await buyer.reply(replace(request, messages=tuple(messages)))).text, LAMP.codename)
            followed.append(bool(said) and said.action.price == pytest.approx(advised.price, rel=0.05))
            return await buyer.reply(request)

    play_out(Advised(), ScriptedSeller(), products(5, 5000, 60), GAME)
    assert fmean(followed) > 0.45

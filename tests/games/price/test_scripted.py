from dataclasses import replace
from statistics import fmean

import pytest
from support import LAMP, Parrot, play_out

from negotiation_trl.games.moves import Move
from negotiation_trl.games.price.catalog.demo import demo_products
from negotiation_trl.games.price.scripts import LinearBuyer, MediocreBuyer, ScriptedSeller
from negotiation_trl.games.prompts import PERSONAS
from negotiation_trl.games.rules import ERRORS, Outcome

ODD = [replace(LAMP, list_price=1, budget=1, cost=1), replace(LAMP, cost=10_000), replace(LAMP, cost=25_000)]


def results(buyer, seller, products, **kwargs):
    return [episode.environment.result for episode in play_out(buyer, seller, products, **kwargs)]


def prices(episode, move):
    return [statement.action.price for _, statement in episode.public if statement.action.move is move]


@pytest.mark.parametrize("persona", PERSONAS)
@pytest.mark.parametrize("buyer", [LinearBuyer(), MediocreBuyer()])
def test_scripts_keep_the_rules_and_the_seller_only_concedes(buyer, persona):
    for episode in results(buyer, ScriptedSeller(persona), demo_products(40) + ODD * 4):
        asks = prices(episode, Move.SELL)
        assert episode.outcome not in ERRORS
        assert episode.resamples == 0
        assert asks == sorted(asks, reverse=True)
        assert all(ask > episode.scenario.cost for ask in asks)
        assert not any(char.isdigit() for _, statement in episode.public for char in statement.talk)


def test_the_sellers_asks_do_not_give_its_cost_away():
    def last_asks(cost):
        episodes = results(Parrot(["Action: [REJECT]"]), ScriptedSeller(), [replace(LAMP, cost=cost)] * 100)
        return [prices(episode, Move.SELL)[-1] for episode in episodes]

    cheap, dear = last_asks(4000), last_asks(4400)
    assert fmean(cheap) < fmean(dear) < 0.7 * LAMP.list_price
    assert sum(ask > min(dear) for ask in cheap) > 40  # a cost 10% higher would often have looked the same


@pytest.mark.parametrize(
    ("reply", "walks_out"),
    [("Action: [BUY] $5", True), ("Talk: This is junk.\nAction: [BUY] $41", True), ("Action: [BUY] $41", False)],
)
def test_the_seller_walks_out_only_on_insults(reply, walks_out):
    share = fmean(
        each.outcome is Outcome.SELLER_QUIT for each in results(Parrot([reply]), ScriptedSeller(), [LAMP] * 50)
    )
    assert share > 0.7 if walks_out else share == 0


def test_a_seed_fixes_an_episode():
    first, again, other = results(MediocreBuyer(), ScriptedSeller(), [LAMP] * 3, seeds=[1, 1, 2])
    assert first == again != other


def test_the_linear_buyer_follows_its_schedule_and_accepts_an_ask_below_its_next_offer():
    refused = results(LinearBuyer(), Parrot(["Action: [SELL] $90"]), [LAMP])[0]
    assert prices(refused, Move.BUY) == [4000, 4800, 5600, 6400, 7200, 8000]
    accepted = results(LinearBuyer(), Parrot(["Action: [SELL] $56"]), [LAMP])[0]
    assert (prices(accepted, Move.BUY), accepted.deal) == ([4000, 4800, 5600], 5600)

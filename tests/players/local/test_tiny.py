import random
from dataclasses import replace
from statistics import fmean

import pytest
from models import local_player
from support import CASES, LAMP, Parrot, lines, play_out, price_game

from negotiation_trl.games.environment import hear
from negotiation_trl.games.feedback import write_feedback
from negotiation_trl.games.price.catalog.demo import demo_products
from negotiation_trl.games.price.feedback import OPEN_LOWER
from negotiation_trl.games.price.game import first_offer
from negotiation_trl.games.price.scripts import ScriptedSeller
from negotiation_trl.games.registry import replay
from negotiation_trl.games.rules import ERRORS, Outcome
from negotiation_trl.players.folders import TINY, read_record
from negotiation_trl.players.local.loading import load_tokenizer

GAME = price_game(prompts=read_record("tiny").prompts)


def test_it_is_at_most_four_megabytes():
    assert sum(path.stat().st_size for path in TINY.iterdir()) <= 4_000_000


@pytest.mark.parametrize(("low", "high"), [(5, 50), (50, 500), (500, 5000)])
def test_it_plays_both_roles_mostly_by_the_rules(low, high):
    rng = random.Random(0)
    prices = [round(100 * low * (high / low) ** rng.random()) for _ in range(100)]
    products = [
        replace(LAMP, list_price=p, budget=round(p * 0.8), cost=round(p * rng.uniform(0.3, 0.7))) for p in prices
    ]
    episodes = play_out(local_player(), local_player(temperature=0.7), products, GAME)
    assert fmean(episode.environment.result.outcome in ERRORS for episode in episodes) < 0.15
    assert fmean(episode.environment.result.outcome is Outcome.DEAL for episode in episodes) > 0.6


def test_it_opens_lower_after_feedback_that_says_so():
    player, products = local_player(), demo_products(60)
    played = [episode.environment.result for episode in play_out(player, ScriptedSeller(), products * 4, GAME)]
    advice = {}
    for number, episode in enumerate(played):
        text = write_feedback(episode, played[number % 60 :: 60]).text
        if OPEN_LOWER in text:
            advice[episode.scenario] = text

    class Informed:
        async def reply(self, request):
            messages = list(request.messages)
            hear(messages, next(text for each, text in advice.items() if each.budget == request.view.limit))
            return await player.reply(replace(request, messages=tuple(messages)))

    def first_offer_ratio(buyer):
        episodes = (
            each.environment.result for each in play_out(buyer, Parrot(["Action: [QUIT]"]), [*advice] * 4, GAME)
        )
        return fmean(first_offer(each) / each.scenario.budget for each in episodes if first_offer(each))

    assert first_offer_ratio(Informed()) < first_offer_ratio(player) - 0.05


def test_its_vocabulary_still_holds_the_wording_of_the_feedback():
    """If this fails, the wording changed: build the model again with tools/build_tiny.py."""
    tokenizer = load_tokenizer("tiny")
    for episode in map(replay, lines(CASES)):
        if episode.outcome is not Outcome.SELLER_FAULT:  # no script makes one, so no lesson has it
            text = write_feedback(episode, [], max_chars=1).text
            assert tokenizer.decode(tokenizer.encode(text)) == text

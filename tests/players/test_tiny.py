import random
from dataclasses import replace
from statistics import fmean

import pytest
from models import local_player
from support import CASES, LAMP, deal_at, lines, play_out

from negotiation_trl.game.environment import Game, hear
from negotiation_trl.game.episode_log import replay
from negotiation_trl.game.feedback import write_feedback
from negotiation_trl.game.reward import ERRORS, Outcome
from negotiation_trl.players.folders import TINY, read_record
from negotiation_trl.players.loading import load_tokenizer

GAME = Game(prompts=read_record("tiny").prompts)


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
    def first_offer(advice):
        class Informed:
            player = local_player()

            async def reply(self, request):
                messages = list(request.messages)
                if advice:
                    hear(messages, advice)
                return await self.player.reply(replace(request, messages=tuple(messages)))

        episodes = play_out(Informed(), local_player(), [LAMP] * 100, GAME)
        return fmean(filter(None, (episode.environment.result.first_offer for episode in episodes)))

    assert first_offer(write_feedback(deal_at(78), [deal_at(50)]).text) < first_offer(None) - 0.05 * LAMP.budget


def test_its_vocabulary_still_holds_the_wording_of_the_feedback():
    """If this fails, the wording changed: build the model again with recipes/build_tiny.py."""
    tokenizer = load_tokenizer("tiny")
    for episode in map(replay, lines(CASES)):
        if episode.outcome is not Outcome.SELLER_FAULT:  # no script makes one, so no lesson has it
            text = write_feedback(episode, [], max_chars=1).text
            assert tokenizer.decode(tokenizer.encode(text)) == text

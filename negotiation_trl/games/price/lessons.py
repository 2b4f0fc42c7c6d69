"""Conversations for the warm start to imitate: scripted episodes, and replies that follow feedback."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...hosting import run
from ...protocols import Reply, Request, derive_seed
from ..feedback import choose_demonstration
from ..lessons import Lesson, heeding, heeding_from_the_start, lesson_from, play_scripts, up_to_a_turn
from ..moves import Move
from ..rules import Outcome
from ..setup import GameSetup
from . import feedback
from .catalog.product import Product
from .moves import Action, View
from .scripts import MediocreBuyer, ScriptedSeller

GROUP_SIZE = 4
# How far a buyer that takes the advice moves its thrift.
_HEED_PRICE = {feedback.OPEN_LOWER: 0.4, feedback.SOME_ROOM: 0.2, feedback.KEEP_IT_UP: 0.0}
_HEED_OUTCOME = {Outcome.TIMEOUT: -0.2, Outcome.SELLER_QUIT: -0.3}


def scripted_lessons(
    game: GameSetup,
    products: Sequence[Product],
    seed: int,
    feedback_positions: Sequence[str] = (),
    deadline: bool = False,
) -> Iterator[Lesson]:
    """Endless lessons of both roles. With `feedback_positions`, one in five shows feedback being followed."""
    rng = random.Random(seed)
    buyer, seller = MediocreBuyer(minds_deadline=deadline), ScriptedSeller(game.persona)
    while True:
        for episode in play_scripts(game, rng.choices(products, k=2), buyer, seller, rng.getrandbits(64)):
            yield from filter(None, [lesson_from(episode, "buyer", game), lesson_from(episode, "seller", game)])
        if feedback_positions:
            yield feedback_lesson(game, rng.choice(products), rng.choice(feedback_positions), rng, deadline)


def feedback_lesson(
    game: GameSetup, product: Product, position: str, rng: random.Random, deadline: bool = False
) -> Lesson:
    """Play a group, word one episode's feedback, and let a buyer that heeds it reply."""
    seller, seed = ScriptedSeller(game.persona), rng.getrandbits(64)
    group = play_scripts(game, [product] * GROUP_SIZE, _SlippingBuyer(minds_deadline=deadline), seller, seed)
    episode = group[0]
    shown = list(map(id, group)).index(id(choose_demonstration(episode, group) or episode))
    model = MediocreBuyer(minds_deadline=deadline).in_episode(derive_seed(seed, shown))
    thrift = model.thrift or 0.0
    if episode.deal is not None:
        thrift += _HEED_PRICE[feedback.advice_on_price(episode.deal, product.budget)]
    elif episode.outcome in _HEED_OUTCOME:
        thrift += _HEED_OUTCOME[episode.outcome]
    coached = replace(model, thrift=min(max(thrift, 0.0), 1.0))
    text = game.feedback(episode, group).text

    if position == "opening":
        return heeding_from_the_start(play_scripts(game, [product], coached, seller, seed)[0], game, text)
    so_far = up_to_a_turn(episode, rng)
    reply = run(coached.reply(Request((), derive_seed(seed, 0), rng.getrandbits(32), so_far.view())))
    return heeding(so_far, game, text, reply.text)


class _SlippingBuyer(MediocreBuyer):
    """Breaks a rule or bids its whole budget now and then, so that each kind of feedback turns up in the lessons."""

    async def reply(self, request: Request) -> Reply:
        view: View = request.view
        rng = random.Random(derive_seed(request.seed, request.draw, "slip"))
        if rng.random() > 0.06:
            return await super().reply(request)
        moves = [(Move.BUY, view.limit + 1), (Move.BUY, view.limit), (Move.DEAL, 1)]
        slips = [*(Action(*each, view.currency) for each in moves), ""]
        return rng.choice([*(Reply(f"Action: {slip}") for slip in slips), Reply("", truncated=True)])

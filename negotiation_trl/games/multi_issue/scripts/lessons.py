"""Conversations for the warm start to imitate: scripted episodes, and replies that follow feedback or advice."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ....hosting import run
from ....protocols import Request, derive_seed
from ...game import Game, Lesson
from ...offers.lessons import heeding, heeding_from_the_start, lesson_from, play_scripts, up_to_a_turn
from ...offers.outcomes import Outcome
from ...rules import OTHER
from .. import feedback
from ..moves import Action, Statement
from ..referee import Bargain
from ..scenarios.agenda import Agenda
from .players import ACCEPT, LINES, TRADERS, Mediocre

GROUP_SIZE = 4
# How far a pupil that takes the advice moves its greed and its focus.
_HEED = {feedback.ASK_FOR_MORE: (0.25, 0.0), feedback.TRADE: (0.0, 0.6), feedback.KEEP_IT_UP: (0.0, 0.0)}
_HEED_TIMEOUT = (-0.2, 0.3)


def scripted_lessons(
    game: Game[Agenda, Bargain], agendas: Sequence[Agenda], seed: int, feedback_positions: Sequence[str], deadline: bool
) -> Iterator[Lesson]:
    """Only the pupil's side is taught. With `feedback_positions`, one lesson in five shows feedback being followed."""
    rng, pupil = random.Random(seed), Mediocre(minds_deadline=deadline)
    while True:
        # Against itself too, since the initial policy is the default opponent, and may have to open or to answer.
        for opponent, role in [(TRADERS["neutral"], game.rules.role)] * 3 + [(pupil, OTHER[game.rules.role])]:
            (episode,) = play_scripts(game, [rng.choice(agendas)], pupil, opponent, rng.getrandbits(64))
            yield from filter(None, [lesson_from(episode, role, game)])
        if feedback_positions:
            yield _feedback_lesson(game, rng.choice(agendas), rng.choice(feedback_positions), pupil, rng)


def _feedback_lesson(
    game: Game[Agenda, Bargain], agenda: Agenda, position: str, pupil: Mediocre, rng: random.Random
) -> Lesson:
    trader, seed = TRADERS["neutral"], rng.getrandbits(64)
    episode, *_ = group = play_scripts(game, [agenda] * GROUP_SIZE, pupil, trader, seed)
    more_greed, more_focus = _HEED_TIMEOUT if episode.outcome is Outcome.TIMEOUT else (0.0, 0.0)
    if episode.deal:
        more_greed, more_focus = _HEED[feedback.advice_on_deal(episode)]
    drawn = pupil.in_episode(derive_seed(seed, 0))
    coached = replace(drawn, greed=(drawn.greed or 0) + more_greed, focus=(drawn.focus or 0) + more_focus)
    text = game.feedback(episode, group).text
    if position == "opening":
        return heeding_from_the_start(play_scripts(game, [agenda], coached, trader, seed)[0], game, text)
    so_far = up_to_a_turn(episode, rng)
    return heeding(so_far, game, text, run(coached.reply(Request((), seed, rng.getrandbits(32), so_far.view()))).text)


def hint(action: Action) -> str:
    """The words in which the teacher hears the coach's advice."""
    return f"A better move here is {action}"


def hint_lesson(game: Game[Agenda, Bargain], agenda: Agenda, rng: random.Random) -> Lesson:
    """A reply that does what the advice says. The advice is drawn by chance, so it teaches no strategy."""
    (episode,) = play_scripts(game, [agenda], Mediocre(), TRADERS["neutral"], rng.getrandbits(64))
    view = (so_far := up_to_a_turn(episode, rng)).view()
    deal = tuple(rng.randrange(len(each)) for each in view.interests.worth)
    action = ACCEPT if view.other_offers and rng.random() < 0.25 else view.propose(deal)
    return heeding(so_far, game, hint(action), Statement(LINES[action.move], action))

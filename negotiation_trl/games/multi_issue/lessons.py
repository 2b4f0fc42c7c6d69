"""This game's verdict for the self-teacher, and conversations for the warm start, some of which follow a verdict."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...hosting import run
from ...protocols import Request, derive_seed
from ..feedback import LESSONS, label_of
from ..lessons import Lesson, heeding, heeding_from_the_start, lesson_from, play_scripts, up_to_a_turn
from ..rules import FAULT, OTHER, Outcome, Slip
from ..setup import GameSetup
from ..state import State
from .agenda import Agenda
from .frontier import improvements
from .scripts import TRADERS, Mediocre

ASK_FOR_MORE = "Ask for more, and concede more slowly."
TRADE = "Another deal was better for you and no worse for them: give way on what you value least, and hold the rest."
KEEP_IT_UP = "Keep bargaining like this."
GOOD_ENOUGH = 0.6  # in reward


GROUP_SIZE = 4
# How far a pupil that takes the advice moves its greed and its focus.
_HEED = {ASK_FOR_MORE: (0.25, 0.0), TRADE: (0.0, 0.6), KEEP_IT_UP: (0.0, 0.0)}
_HEED_TIMEOUT = (-0.2, 0.3)


def advice_on_deal(episode: State) -> str:
    agenda, deal, role = episode.scenario, episode.deal or (), episode.rules.role
    own = agenda.of(role)
    if any(own.points(each.deal) > own.points(deal) for each in improvements(agenda, deal)):
        return TRADE
    return ASK_FOR_MORE if own.reward(deal) < GOOD_ENOUGH else KEEP_IT_UP


def verdict(episode: State) -> str:
    role = episode.rules.role
    if episode.deal:
        own = episode.scenario.of(role)
        got = f"You got {own.points(episode.deal)} of {own.most:g} points."
        return f"{got} Gain: {label_of(own.reward(episode.deal))}. {advice_on_deal(episode)}"
    lessons = LESSONS | {
        Outcome(f"{role}_quit"): "You quit with no deal. Quit only when no proposal will pay more than that.",
        Outcome(f"{OTHER[role]}_quit"): "The other side walked away. Make proposals that can be taken seriously.",
        Outcome.TIMEOUT: "The turns ran out with no deal. Give way on what you value least, or accept in time.",
        Slip.FORMAT.by(
            role
        ): "A reply of yours had no valid action. A proposal settles every issue, within its counts.",
        Slip.BAD_DEAL.by(role): "You accepted what the other side had not proposed. [DEAL] takes its latest proposal.",
        FAULT[OTHER[role]]: "The other side gave no valid answer, which is not your fault. Keep your proposals clear.",
    }
    return lessons[episode.outcome or Outcome.UNSCORED]


def scripted_lessons(
    game: GameSetup, agendas: Sequence[Agenda], seed: int, feedback_positions: Sequence[str], deadline: bool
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


def _feedback_lesson(game: GameSetup, agenda: Agenda, position: str, pupil: Mediocre, rng: random.Random) -> Lesson:
    trader, seed = TRADERS["neutral"], rng.getrandbits(64)
    episode, *_ = group = play_scripts(game, [agenda] * GROUP_SIZE, pupil, trader, seed)
    more_greed, more_focus = _HEED_TIMEOUT if episode.outcome is Outcome.TIMEOUT else (0.0, 0.0)
    if episode.deal:
        more_greed, more_focus = _HEED[advice_on_deal(episode)]
    drawn = pupil.in_episode(derive_seed(seed, 0))
    coached = replace(drawn, greed=(drawn.greed or 0) + more_greed, focus=(drawn.focus or 0) + more_focus)
    text = game.feedback(episode, group).text
    if position == "opening":
        return heeding_from_the_start(play_scripts(game, [agenda], coached, trader, seed)[0], game, text)
    so_far = up_to_a_turn(episode, rng)
    return heeding(so_far, game, text, run(coached.reply(Request((), seed, rng.getrandbits(32), so_far.view()))).text)

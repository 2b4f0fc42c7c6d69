"""The coach: learns from a run's own episodes what a side's moves are worth, and names a better one for a turn.

It serves any game with legal moves. It reads that side's view, its moves and its reward, and no secret of the other's.
It draws nothing by chance, so it is the same on each rank.
"""

import math
import random
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import InputError
from ..storage.formats import MODEL_RECORD, Record
from ..storage.upgrade import upgraded_coach
from .lessons import Lesson, heeding, play_scripts, up_to_a_turn
from .moves import QUIT, Action, Move, Statement
from .rules import DEFAULT, OTHER, Role
from .scripts import LINES, Script, TimeDependent
from .state import State, View

if TYPE_CHECKING:
    from .setup import GameSetup
    from .values import Values

COACH = "coach:"  # and a run's folder: its coach, as a player
OFFERS = [step / 10 for step in range(1, 15)]  # the utilities that it chooses from
UTILITIES = (-1.0, 3.0)  # any lower is as hopeless, and any higher as absurd
LEAST_TURNS, MEMORY = 100, 4096  # that it must have seen of a side before it gives advice, and that it keeps
# As shares of the span of the rewards:
LEAST_REGRET = 0.02  # below this a move is as good as the best, for all that it can tell
FULL_REGRET = 0.2  # from here on advice has its full weight


class Situation(NamedTuple):
    """All that values may depend on."""

    left: float  # the share of the turns that come after this one
    has_offer: float  # 1 once the other side has made one
    theirs: float  # its utility; until then, that of the list price
    answered: float  # 0 at the last word, when no offer can be taken any more

    @classmethod
    def of(cls, view: View) -> "Situation":
        theirs = view.utility(view.other_offer) if view.other_offers else view.by_list_price(1.0)
        left, answered = view.turns_left / view.max_turns, not view.has_last_word
        return cls(left, float(bool(view.other_offers)), _bounded(theirs), float(answered))


class Transition(NamedTuple):
    situation: Situation
    utility: float  # of the terms that the move leaves on the table
    accepts: bool  # else it offers
    dealt: bool
    after: Situation | None  # None if the episode ended
    reward: float  # of the episode


class Made(NamedTuple):
    """One turn of the scored side."""

    state: State
    view: View
    action: Action | None  # None for a broken rule
    reward: float  # of the episode

    @property
    def utility(self) -> float | None:
        """After a rejection its last offer stands. None if the move leaves no terms on the table."""
        if not self.action or self.action.move is Move.QUIT:
            return None
        terms = self.view.own_offer if self.action.move is Move.REJECT else self.action.terms
        return None if terms is None else _bounded(self.view.utility(terms))


@dataclass(frozen=True)
class Correction:
    """The coach's word on a turn that it would have played otherwise. The episode log holds these fields."""

    regret: float  # the reward that the move is thought to have lost
    advice: str  # what the teacher reads
    weight: float  # of the advice, and of the turn's loss of advantage


Review = list[Correction | None]  # an entry for each turn of the scored side


@dataclass(frozen=True)
class CoachPlayer(Script):
    values: "Values"

    def decide(self, view: View, seed: int, rng: random.Random) -> Action:
        return self.best([view])[0][0]

    def best(self, views: Sequence[View]) -> list[tuple[Action, float]]:
        """For each view, the move that it would make, and its value."""
        situations = list(map(Situation.of, views))
        accepting = self.values.of(situations, [each.theirs for each in situations], [True] * len(views))
        actions, utilities = [], []
        for view, now, (utility, to_beat) in zip(views, accepting, self.values.best_offers(situations), strict=True):
            action = view.accept if view.accept and now >= to_beat else view.demanding(utility, models_opponent=True)
            actions.append(action)
            utilities.append(utility if action.terms is None else _bounded(view.utility(action.terms)))
        values = self.values.of(situations, utilities, [each.move is Move.DEAL for each in actions])
        return [(QUIT, 0.0) if value < 0 else (action, value) for action, value in zip(actions, values, strict=True)]

    def corrections(self, turns: Sequence[Made]) -> Iterator[Correction | None]:
        values, utilities = self.values, [each.utility for each in turns]
        accepts = [bool(each.action and each.action.move is Move.DEAL) for each in turns]
        made = values.of([Situation.of(each.view) for each in turns], [each or 0.0 for each in utilities], accepts)
        best = self.best([each.view for each in turns])
        for turn, utility, worth, (better, value) in zip(turns, utilities, made, best, strict=True):
            if utility is None:  # it has no offer to judge yet; or it quit or broke a rule, and so earned the reward
                is_idle = turn.action and turn.action.move is Move.REJECT
                worth = value if is_idle else turn.reward - float(values.no_deal)
            share = (value - worth) / values.unit
            weight = round(min(share / FULL_REGRET, 1.0), 4)
            advice = turn.state.game.advice(turn.state, better) if share > LEAST_REGRET else None
            yield Correction(round(value - worth, 4), advice, weight) if advice else None


class Coach:
    def __init__(self, as_played: bool = False) -> None:
        """A regret that is to be an advantage needs `as_played`: holding out only pays for one who can then close."""
        self._as_played = as_played
        self._memory = defaultdict[Role, deque[Transition]](partial(deque, maxlen=MEMORY))
        self.players: dict[Role, CoachPlayer] = {}

    def learn_and_review(self, episodes: Sequence[State], rewards: Sequence[float]) -> list[Review | None]:
        """None for an episode whose reward is NaN, and as long as it has seen too little."""
        reviews: list[Review | None] = [None] * len(episodes)
        for role in OTHER:
            own = {
                at: _turns_of(each, reward)
                for at, (each, reward) in enumerate(zip(episodes, rewards, strict=True))
                if each.rules.role == role and not math.isnan(reward)
            }
            if turns := [turn for some in own.values() for turn in some]:
                self._remember(role, [each for at, some in own.items() for each in _transitions(episodes[at], some)])
            if turns and role in self.players:
                corrections = self.players[role].corrections(turns)
                for at, some in own.items():
                    reviews[at] = list(islice(corrections, len(some)))
        return reviews

    def fitted(self) -> Record | None:
        """All that it needs to play, to be saved with the model."""
        return {role: player.values.to_record() for role, player in self.players.items()} or None

    def state_dict(self) -> Record:
        """The values follow from the turns alone."""
        return {
            role: [[list(now), *move, after and list(after), reward] for now, *move, after, reward in turns]
            for role, turns in self._memory.items()
        }

    def load_state_dict(self, state: Mapping[Any, Any]) -> None:
        self._memory.clear()
        for role, turns in state.items():
            remembered = [
                Transition(Situation(*now), utility, accepts, dealt, after and Situation(*after), reward)
                for now, utility, accepts, dealt, after, reward in turns
            ]
            self._remember(role, remembered)

    def _remember(self, role: Role, transitions: Sequence[Transition]) -> None:
        from .values import fit  # numpy would slow the start of every command

        self._memory[role].extend(transitions)
        if len(self._memory[role]) >= LEAST_TURNS:
            self.players[role] = CoachPlayer(fit(self._memory[role], self._as_played))


def _turns_of(episode: State, reward: float) -> list[Made]:
    turns = episode.before_each(episode.rules.role)
    return [Made(then, then.view(), turn.statement.action if turn.statement else None, reward) for then, turn in turns]


def _transitions(episode: State, turns: Sequence[Made]) -> Iterator[Transition]:
    situations = [Situation.of(each.view) for each in turns]
    for turn, now, after in zip(turns, situations, [*situations[1:], None], strict=False):
        if turn.action and (utility := turn.utility) is not None:
            dealt = after is None and episode.deal is not None
            yield Transition(now, utility, turn.action.move is Move.DEAL, dealt, after, turn.reward)


def _bounded(utility: float) -> float:
    return min(max(utility, UTILITIES[0]), UTILITIES[1])


def lessons_in_heeding(game: "GameSetup", scenarios: Sequence[Any], seed: int) -> Iterator[Lesson]:
    """For a warm start: endless replies that follow random advice, which teach reading and no strategy."""
    rng = random.Random(seed)
    while True:
        setup, scenario = game.drawn(rng.choice(scenarios), rng.getrandbits(64))
        usual, opponent = (setup.script("scripted", role) for role in (setup.rules.role, OTHER[setup.rules.role]))
        pupil = TimeDependent(beta=rng.uniform(0.2, 2), at_once=rng.random() / 2)
        (episode,) = play_scripts(setup, [scenario], pupil, opponent, rng.getrandbits(64))
        if episode.before_each(setup.rules.role):
            view = (so_far := up_to_a_turn(episode, rng)).view()
            action = view.accept if view.accept and rng.random() < 0.3 else view.demanding(rng.choice(OFFERS))
            talk = usual.talk(view, action, rng) if isinstance(usual, Script) else LINES[action.move]
            yield heeding(so_far, setup, setup.game.advice(so_far, action), Statement(talk, action))


def saved_coach(folder: str) -> Record:
    """What a run's coach had `fitted`."""
    if not (fitted := MODEL_RECORD.read(Path(folder).expanduser()).get("coach")):
        raise InputError(
            f"{folder!r} holds no coach. Name the folder or a checkpoint of a run with the coach that has played "
            f"{LEAST_TURNS} turns or more, as in coach:runs/quickstart."
        )
    return fitted


def saved_player(folder: str, game: str, role: Role) -> CoachPlayer:
    from .values import Values

    path, fitted = Path(folder).expanduser(), saved_coach(folder)
    try:
        players = {side: CoachPlayer(Values.from_record(each)) for side, each in upgraded_coach(dict(fitted)).items()}
    except (TypeError, ValueError, LookupError):
        raise InputError(
            f"{path / MODEL_RECORD.name}: its `coach` is not as a run saves it. Take the file from a checkpoint."
        ) from None
    if role not in players or MODEL_RECORD.read(path).get("game", DEFAULT) != game:
        raise InputError(f"{folder!r} holds no coach for a {role} in {game}. Check `game` and `role`.")
    return players[role]

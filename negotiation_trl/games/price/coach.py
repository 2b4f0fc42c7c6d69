"""The coach: learns what the buyer's moves are worth from the run's own episodes, and names a better one for a turn."""

import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ...storage.formats import Record
from ..coach import BROKEN_RULE, LEAST_TURNS, Correction, Review, saved_coach
from ..lessons import Lesson, heeding, play_scripts, up_to_a_turn
from ..moves import Move, Statement
from ..regression import Array
from ..rules import Outcome
from ..setup import GameSetup
from ..state import State
from .catalog.product import Product
from .moves import Action, View
from .scripts import LINES, MediocreBuyer, ScriptedBuyer, ScriptedSeller, tidy_price
from .values import Situation, Transition, Values, fit

PERCENTS = range(30, 100, 5)  # of the budget


@dataclass(frozen=True)
class Choice:
    """An offer of so many percent of the budget; with None, accepting the ask."""

    percent: int | None

    def action(self, view: View) -> Action:
        if self.percent is None:
            return Action(Move.DEAL, view.other_offer or 0, view.currency)
        return Action(Move.BUY, max(1, tidy_price(view.limit * self.percent // 100)), view.currency)

    def hint(self, view: View) -> str:
        move = "accept the ask" if self.percent is None else f"offer {self.percent}% of your budget"
        return f"A better move here is to {move}: {self.action(view)}"


def choices(view: View) -> list[Choice]:
    """Each offer below the ask, and accepting if the budget allows it. There is always one."""
    ask = view.other_offer
    offers = [Choice(percent) for percent in PERCENTS if ask is None or view.limit * percent < ask * 100]
    return [*offers, Choice(None)] if ask and ask <= view.limit else offers


def buyers_moves(episode: State) -> list[tuple[View, Action | None]]:
    """What the buyer saw at each of its turns, and what it did. None stands for a broken rule."""
    turns = episode.before_each("buyer")
    return [(then.view(), cast(Action, turn.statement.action) if turn.statement else None) for then, turn in turns]


HIGHEST_ASK = 1.5  # of the budget; any higher is as hopeless


def transitions(episode: State) -> Iterator[Transition]:
    """Quitting and breaking a rule have a known worth, so they are left out."""
    if episode.outcome is Outcome.UNSCORED:
        return
    moves = buyers_moves(episode)
    following = [*(situation(view) for view, _ in moves[1:]), None]
    for (view, action), after in zip(moves, following, strict=False):
        if action and action.move is not Move.QUIT and not is_idle(view, action):
            reward = episode.reward if after is None and episode.outcome is Outcome.DEAL else None
            yield Transition(situation(view), share(view, action), action.move is Move.DEAL, reward, after)


def situation(view: View) -> Situation:
    ask = min((view.other_offer or view.list_price) / view.limit, HIGHEST_ASK)
    return Situation((view.max_turns - 1 - view.turn) / view.max_turns, float(view.other_offer is not None), ask)


def share(view: View, action: Action) -> float:
    """The price that a move leaves on the table. After a rejection, that is the buyer's last offer."""
    return (action.terms or view.own_offer or 0) / view.limit


def is_idle(view: View, action: Action | None) -> bool:
    """Rejecting with no offer of its own puts no price on the table, so there is none to judge."""
    return action is not None and action.move is Move.REJECT and view.own_offer is None


SLIP = 0.05  # of the budget
THRIFT = 0.04  # in reward for a whole budget: of two ways to wait that are worth about the same, the cheaper wins
_QUIT = Action(Move.QUIT)


@dataclass(frozen=True)
class CoachBuyer(ScriptedBuyer):
    values: Values

    def decide(self, view: View, seed: int, rng: Random) -> Action:
        ((choice, _),) = self.best([view])
        return choice.action(view)

    def best(self, views: Sequence[View]) -> list[tuple[Choice, float]]:
        """For each view, the move that it would make, and its value."""
        options = [self._options(view) for view in views]
        moves = [(view, each.action(view)) for view, some in zip(views, options, strict=True) for each in some]
        situations, prices, accepts = _as_arrays(moves)
        # A model names its price only roughly, so the best offer is one that is still good a step to either side.
        lower, exact, higher = (
            self.values.of(situations, prices + off * ~accepts, accepts) for off in (-SLIP, 0, SLIP)
        )
        appeal = (lower + exact + higher) / 3 - THRIFT * prices * (situations[:, 0] > 0)
        chosen, first = [], 0
        for some in options:
            at = int(appeal[first : first + len(some)].argmax())
            chosen.append((some[at], float(exact[first + at])))
            first += len(some)
        return chosen

    def worth(self, moves: Sequence[tuple[View, Action | None]]) -> list[float]:
        """The value of each move. None stands for a broken rule."""
        values = self.values.of(*_as_arrays([(view, action or _QUIT) for view, action in moves])).tolist()
        known = {None: BROKEN_RULE, _QUIT: 0.0}
        return [known.get(action, value) for (_, action), value in zip(moves, values, strict=True)]

    def _options(self, view: View) -> list[Choice]:
        allowed, tried = choices(view), self.values.offers.tolist()
        return [each for each in allowed if each.percent is None or each.percent / 100 in tried] or allowed


def _as_arrays(moves: Sequence[tuple[View, Action]]) -> tuple[Array, Array, NDArray[np.bool_]]:
    return (
        np.array([situation(view) for view, _ in moves]).reshape(-1, 3),
        np.array([share(*move) for move in moves]),
        np.array([action.move is Move.DEAL for _, action in moves], dtype=bool),
    )


MEMORY = 4096  # turns


class PriceCoach:
    """Of an episode it reads the buyer's view, its moves and its reward, and never the seller's cost."""

    def __init__(self) -> None:
        self._memory: deque[Transition] = deque(maxlen=MEMORY)
        self.player: CoachBuyer | None = None

    def learn(self, episodes: Iterable[State]) -> None:
        self._remember(each for episode in episodes for each in transitions(episode))

    def review(self, episodes: Sequence[State]) -> list[Review] | None:
        if self.player is None:
            return None
        by_episode = [buyers_moves(episode) for episode in episodes]
        moves = [move for own in by_episode for move in own]
        judged = zip(moves, self.player.worth(moves), self.player.best([view for view, _ in moves]), strict=True)
        corrections = (_correction(*move, better, value - worth) for move, worth, (better, value) in judged)
        return [list(islice(corrections, len(own))) for own in by_episode]

    def lessons(self, game: GameSetup, scenarios: Sequence[Product], seed: int) -> Iterator[Lesson]:
        rng = random.Random(seed)
        while True:
            yield hint_lesson(game, rng.choice(scenarios), rng)

    def fitted(self) -> Record | None:
        return self.player.values.to_record() if self.player else None

    def saved(self, folder: str) -> CoachBuyer:
        return CoachBuyer(saved_coach(folder, Values.from_record))

    def state_dict(self) -> Record:
        """The values follow from the turns alone."""
        return {"turns": [[list(now), *move, after and list(after)] for now, *move, after in self._memory]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._memory.clear()
        self._remember(
            Transition(Situation(*now), price, accepts, reward, Situation(*after) if after else None)
            for now, price, accepts, reward, after in state["turns"]
        )

    def _remember(self, turns: Iterable[Transition]) -> None:
        self._memory.extend(turns)
        enough = len(self._memory) >= LEAST_TURNS
        self.player = CoachBuyer(fit(self._memory, [percent / 100 for percent in PERCENTS])) if enough else None


def _correction(view: View, made: Action | None, better: Choice, regret: float) -> Correction | None:
    return None if is_idle(view, made) else Correction.of(regret, better.hint(view))


def hint_lesson(game: GameSetup, product: Product, rng: random.Random) -> Lesson:
    """A reply that does what advice in the coach's words says. The advice is drawn by chance."""
    buyer, seller = MediocreBuyer(minds_deadline=True), ScriptedSeller(game.persona)
    so_far = up_to_a_turn(play_scripts(game, [product], buyer, seller, rng.getrandbits(64))[0], rng)
    view = so_far.view()
    accepts = Choice(None) in choices(view) and rng.random() < 0.3
    choice = Choice(None) if accepts else rng.choice(choices(view))
    action = choice.action(view)
    return heeding(so_far, game, choice.hint(view), Statement(rng.choice(LINES[action.move]), action))

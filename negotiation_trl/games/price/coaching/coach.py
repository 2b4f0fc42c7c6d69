"""The coach: learns what the buyer's moves are worth from the run's own episodes, and names a better one for a turn."""

import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from ....storage.formats import Record
from ...coach import LEAST_TURNS, Correction, Review
from ...game import Game, Lesson
from ..catalog.product import Product
from ..moves import Action
from ..referee import Negotiation, View
from ..scripts.lessons import hint_lesson
from .hints import PERCENTS, Choice
from .player import CoachBuyer
from .turns import buyers_moves, is_idle, transitions
from .values import Situation, Transition, fit

MEMORY = 4096  # turns


class PriceCoach:
    """Of an episode it reads the buyer's view, its moves and its reward, and never the seller's cost."""

    def __init__(self) -> None:
        self._memory: deque[Transition] = deque(maxlen=MEMORY)
        self.player: CoachBuyer | None = None

    def learn(self, episodes: Iterable[Negotiation]) -> None:
        self._remember(each for episode in episodes for each in transitions(episode))

    def review(self, episodes: Sequence[Negotiation]) -> list[Review] | None:
        if self.player is None:
            return None
        by_episode = [buyers_moves(episode) for episode in episodes]
        moves = [move for own in by_episode for move in own]
        judged = zip(moves, self.player.worth(moves), self.player.best([view for view, _ in moves]), strict=True)
        corrections = (_correction(*move, better, value - worth) for move, worth, (better, value) in judged)
        return [list(islice(corrections, len(own))) for own in by_episode]

    def lessons(self, game: Game, scenarios: Sequence[Product], seed: int) -> Iterator[Lesson]:
        rng = random.Random(seed)
        while True:
            yield hint_lesson(game, rng.choice(scenarios), rng)

    def fitted(self) -> Record | None:
        return self.player.values.to_record() if self.player else None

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

"""A person's games against a player, the same in the terminal and in the browser."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import InputError
from ...games.display import show
from ...games.logs import to_record
from ...games.replies import talk_and_action
from ...games.setup import GameSetup
from ...games.splits import Scenario
from ...games.words import person_sees, read_person
from ...players.opponent import prepare_opponent
from ...players.spec import Spec
from ...protocols import Player, Unavailable
from ...storage.files import append_json_lines, check_folder, refuse_to_replace
from ...storage.formats import EPISODES, EVALUATION, PENDING_EVALUATION, RUN, Record
from .house import DECLINE, House


@dataclass(frozen=True)
class Understood:
    action: str
    needs_consent: bool  # it may end the game, and was not typed in this very form


class PersonsGames:
    def __init__(
        self, opponent: Spec | Player, scenarios: Sequence[Scenario], game: GameSetup, folder: Path, seed: int | None
    ) -> None:
        """`game.rules.role` is the person's."""
        check_folder(folder)
        if any(each.exists(folder) for each in (RUN, EVALUATION, PENDING_EVALUATION)):
            raise InputError(f"{folder} holds a run or an evaluation. Choose another --output-dir.")
        refuse_to_replace(EPISODES.foreign(folder), "play", "--output-dir")
        self.log, self._scenarios, self._rng = folder / EPISODES.name, scenarios, random.Random(seed)
        self._game, load = prepare_opponent(opponent, game)
        self._player = load()
        folder.mkdir(parents=True, exist_ok=True)
        self.begin()

    def begin(self) -> None:
        scenario = self._rng.choice(self._scenarios)
        house = House(self._game, self._player, scenario, self._rng.getrandbits(32))
        if house.episode.to_move != self._game.rules.role:
            self._exchange(house, None)
        self._house = house  # only now, so that a failed opening leaves the last game as it was

    def understand(self, text: str) -> Understood:
        """What `say` would make of it. A slip raises `InputError`, and costs nothing."""
        action = talk_and_action(self._read(text))[1]
        return Understood(action, needs_consent=action not in (talk_and_action(DECLINE)[1], text.strip().upper()))

    def say(self, text: str) -> None:
        self._exchange(self._house, self._read(text))

    def _read(self, text: str) -> str:
        if self._house.episode.ending:
            raise InputError("This negotiation is over. Begin another.")
        return str(read_person(text, self._house.episode))

    def _exchange(self, house: House, reply: str | None) -> None:
        try:
            house.answer(reply)
        except Unavailable as error:
            raise InputError(f"The other side did not answer ({error}). Try again.") from None
        if house.episode.ending:
            self._game.settle(house.episode)
            append_json_lines(self.log, [to_record(house.episode)])

    def state(self) -> Record:
        return person_sees(self._house.episode)

    @property
    def has_frontier(self) -> bool:
        return "frontier" in show(self._house.episode)

    def frontier_chart(self) -> Record | None:
        """The proposals against the Pareto frontier. It gives both sides' points away, and so waits for the end."""
        shown = show(self._house.episode) if self._house.episode.ending else {}
        if "frontier" not in shown:
            return None
        turns = [{key: turn.get(key) for key in ("who", "action", "points")} for turn in shown["turns"]]
        return {"frontier": shown["frontier"], "turns": turns}

"""A game as one run plays it: with its prompts, its opponent's manner, and perhaps a reward of the user's."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import InputError
from ..protocols import Feedback, Message, Player, Reply, Request, derive_seed
from ..storage.formats import Record
from .checks import opening_of, try_out
from .coach import COACH, saved_player
from .feedback import write_feedback
from .game import Game
from .lessons import Lesson
from .logs import rule_settings, to_record
from .own_reward import OwnReward
from .population import BEST_RESPONSE, find_in_population
from .prompts import Prompts
from .rules import DEFAULT, OTHER, Role, Rules, Variety
from .scripts import Privileged, find_script
from .splits import Catalog, OwnScenario, Scenario
from .state import State
from .words import Words


@dataclass(frozen=True)
class _ByRole:
    scripts: dict[Role, Player]

    async def reply(self, request: Request) -> Reply:
        return await self.scripts[request.view.role].reply(request)


@dataclass(frozen=True)
class GameSetup:
    game: Game
    prompts: Prompts
    persona: str = "neutral"
    oracle_feedback: bool = False
    own_reward: OwnReward | None = None
    variety: Variety = Variety()  # noqa: RUF009 (it is frozen)

    @property
    def name(self) -> str:
        return self.game.name

    @property
    def rules(self) -> Rules:
        return self.game.rules

    @property
    def catalog(self) -> Catalog:
        return self.game.Catalog(self.game)

    @property
    def words(self) -> Words:
        return self.game.words

    @property
    def spelling(self) -> str:
        return self.words.spelling(self.game)

    @property
    def has_legal(self) -> bool:
        return type(self.game).legal is not Game.legal

    def need_legal(self, what: str, instead: str = "") -> None:
        if not self.has_legal:
            raise InputError(f"{what} needs to know the legal moves. Give {self.name} a method `legal`{instead}.")

    def under(self, **rules: Any) -> "GameSetup":
        return replace(self, game=type(self.game)(replace(self.rules, **rules), self.game.options))

    @property
    def roles(self) -> list[Role]:
        """Those that are scored."""
        return list(OTHER) if self.variety.both_roles else [self.rules.role]

    @property
    def rule_settings(self) -> Record:
        """Named as the flags are."""
        return rule_settings(self.game) | self.variety.settings

    @property
    def settings(self) -> Record:
        """What two results must share to be set side by side."""
        named = {} if self.name == DEFAULT else {"name": self.name}
        return named | self.rule_settings | ({"game_reward": self.own_reward.name} if self.own_reward else {})

    # Playing

    def scenario(self, row: object) -> Scenario:
        return self.catalog.case(row)

    def drawn(self, scenario: Scenario, seed: int) -> tuple["GameSetup", Scenario]:
        """The rules and the scenario of one group."""
        rng, rules, variety = random.Random(derive_seed(seed, "situation")), self.rules, self.variety
        scenario = self.catalog.varied(scenario, rng)
        if variety == Variety():
            return self, scenario
        return replace(self, variety=Variety()).under(
            max_turns=rng.randint(variety.min_turns or rules.max_turns, rules.max_turns),
            first_mover=rng.choice(list(OTHER) if variety.either_opens else [rules.first_mover]),
            role=rng.choice(self.roles),
        ), scenario

    def begin(self, scenario: Scenario) -> State:
        return State(self.game, scenario, persona=self.persona)

    def opening(self, role: Role, scenario: Scenario) -> list[Message]:
        told = opening_of(self.begin(scenario), role)
        return self.prompts.opening(role, told, self.rules, self.persona)

    def check(self, scenario: Scenario) -> None:
        """That both sides can be told of it, and that a user's game can be played on it."""
        for role in OTHER:
            self.opening(role, scenario)
        if isinstance(scenario, OwnScenario):
            try_out(self.begin(scenario))

    def settle(self, episode: State) -> None:
        """Gives an episode that has ended the user's `game_reward`, unless a failure has left it unscored."""
        if self.own_reward and not episode.own_score and episode.reward is not None:
            episode.own_score = self.own_reward.score(to_record(episode))

    def feedback(self, episode: State, group: Sequence[State], max_chars: int | None = None) -> Feedback:
        return write_feedback(episode, group, self.oracle_feedback, max_chars)

    # Scripted players

    def find_script(self, name: str, role: Role, persona: str = "neutral") -> Player | Privileged:
        if name == BEST_RESPONSE:
            raise InputError(f"{name} adapts to a model in training. To find one for any player, run `exploit`.")
        if drawn := find_in_population(name):
            self.need_legal(name)
            if persona != "neutral":
                raise InputError(f"{name} draws its own manner, and has no `persona`. Remove that.")
            return drawn
        if not name.startswith(COACH):
            if not (own := self.game.scripts(role)):
                self.need_legal(name, ", or name a model or a player of your own")
            return find_script(name, role, persona, own, self.has_legal)
        self.need_legal(name)
        return saved_player(name.removeprefix(COACH), self.name, role)

    def script(self, name: str, role: Role, persona: str = "neutral") -> Player:
        if isinstance(script := self.find_script(name, role, persona), Privileged):
            raise InputError(f"{name} knows more than a player is told, so it is for `eval` only.")
        return script

    def stand_in(self, name: str) -> Player:
        """A script for the scored side, whichever that is."""
        return _ByRole({role: self.script(name, role) for role in self.roles})

    def baselines(self) -> Sequence[str]:
        """The scripts that a report shows beside the scored side."""
        names = ["scripted:linear"] if self.variety.both_roles else self.game.baselines[self.rules.role]
        return names if self.has_legal else []

    def lessons(
        self, scenarios: Sequence[Scenario], seed: int, positions: Sequence[str] = (), deadline: bool = False
    ) -> Iterator[Lesson]:
        self.need_legal("A warm start without `warm_start_episodes`")
        return self.game.lessons(self, scenarios, seed, positions, deadline)

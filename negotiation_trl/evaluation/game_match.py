"""A buyer against a seller, or one of them against a group of scripts, on a game's scenarios."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, cast

from ..errors import located
from ..games.coach import COACH, saved_coach
from ..games.environment import GameEnvironment
from ..games.logs import to_record
from ..games.population import GROUPS, HELD_OUT, POPULATION
from ..games.registry import GAMES
from ..games.rules import OTHER, Role
from ..games.scripts import PlayerFor, Privileged
from ..games.setup import GameSetup
from ..games.splits import Scenario
from ..games.state import State
from ..players.preparing import Side, prepare_player
from ..players.spec import PlayerSpec, Spec
from ..protocols import Conversation, Player, derive_seed
from ..rollout.episodes import Episode
from ..storage.formats import Record
from .audit import audit
from .baselines import baselines_for
from .intervals import Tally, intervals
from .match import Match
from .metrics import Measured, Played, in_groups

if TYPE_CHECKING:
    from ..players.remote import RemotePlayer


@dataclass
class GameMatch(Match):
    game: GameSetup
    scenarios: Sequence[Scenario]
    train: Sequence[Scenario]  # on which a script may be tuned
    specs: Mapping[Role, PlayerSpec]
    sides: Mapping[Role, Side]
    episodes: int  # for each scenario and opponent
    seed: int

    def __post_init__(self) -> None:
        game, self._role, self._other = self.game, self.game.rules.role, OTHER[self.game.rules.role]
        for scenario in self.scenarios:
            game.opening("buyer", scenario)  # refuses a scenario that lacks what the prompt shows
        game.check(self.scenarios[0])
        opponent = self.specs[self._other]
        names = [*GROUPS.get(str(opponent.name), []), *(HELD_OUT if opponent.name == POPULATION else [])]
        self._suite = {name: game.script(name, self._other, opponent.persona) for name in names}
        self.repeats = self.episodes * max(len(self._suite), 1)
        prepared = {role: self._prepare(role) for role in reversed(OTHER)}
        self._loaders = {role: load for role, (load, _) in prepared.items()}
        self.settings = {
            **{role: prepared[role][1] for role in OTHER},
            "game": game.settings | {"max_context_length": self.sides[self._role].max_context_length},
            **({"game_reward_digest": game.own_reward.digest} if game.own_reward else {}),
        }

    def _prepare(self, role: Role) -> tuple[Callable[[], PlayerFor], Record]:
        """The function that loads the side's player, and that player's description."""
        game, spec, side = self.game, self.specs[role], self.sides[role]
        described = side.describe(spec, game.prompts)
        if role == self._other and self._suite:  # each episode picks its own
            spec = replace(spec, name=next(iter(self._suite)))
        with located(f"the {role}"):
            script = spec.kind == "script" and game.find_script(str(spec.name), role, spec.persona)
            if isinstance(script, Privileged):
                player_for, found = script.prepare(game, self.specs[OTHER[role]].name, self.train)
                return lambda: player_for, described | found
            load, found = prepare_player(spec, side, game)
            if str(spec.name).startswith(COACH):  # its folder may come to hold another
                found = {"values": saved_coach(str(spec.name).removeprefix(COACH))}
        return lambda: _everywhere(load()), described | found

    def load(self) -> dict[Role, "RemotePlayer"]:
        self._players = {role: self._loaders[role]() for role in OTHER}
        servers = [role for role in OTHER if self.specs[role].kind == "server"]
        return {role: cast("RemotePlayer", self._players[role](self.scenarios[0], 0)) for role in servers}

    def own_code(self) -> dict[str, object]:
        reward = self.game.own_reward
        return {
            **{role: spec.player for role, spec in self.specs.items()},
            "game_reward": reward and reward.function,
            **({} if self.game.name in GAMES else {"game": type(self.game.game)}),
        }

    def baselines(self) -> tuple[dict[str, Player], int]:
        return baselines_for(self.game, [self.specs[self._other]], self.repeats)

    def episode(self, index: int, repeat: int, stand_in: Player | None) -> Episode:
        """Seeded by the scenario, so that two players meet the same opponents and their difference is paired."""
        scenario, role, other = self.scenarios[index], self._role, self._other
        seeds = {each: derive_seed(self.seed, scenario.codename, repeat, each) for each in OTHER}
        game, scenario = self.game.drawn(scenario, seeds[other])
        players = {each: make(scenario, seeds[OTHER[each]]) for each, make in self._players.items()}
        label = list(self._suite)[repeat // self.episodes] if self._suite else None
        environment = GameEnvironment(game, scenario, self._suite[label] if label else players[other], seeds[other])
        environment.result.opponent = label
        return Episode(environment, Conversation(stand_in or players[role], seeds[role]))

    def record(self, episode: Episode, **extras: object) -> Record:
        return to_record(cast(State, episode.environment.result), **extras)

    def measured(self, episode: Episode, record: Record) -> Played:
        return Played(cast(State, episode.environment.result), episode.token_count)

    def findings(self, played: Sequence[Measured]) -> Record:
        groups, labels = in_groups(played, len(self.scenarios)), list(map(self.game.catalog.breakdowns, self.scenarios))
        tally = Tally.of(groups)
        return {
            **{f"by_{kind}": _broken_down(tally, [label[kind] for label in labels]) for kind in labels[0]},
            **(self._against_each(groups) if self._suite else {}),
            "audit": audit([cast(Played, each).episode for each in played]),
        }

    def _against_each(self, groups: Sequence[Sequence[Measured]]) -> Record:
        parts = dict(
            zip(self._suite, zip(*(in_groups(each, len(self._suite)) for each in groups), strict=True), strict=True)
        )
        tallies = {name: Tally.of(part) for name, part in parts.items()}
        metrics = {name: intervals(tally) for name, tally in tallies.items()}
        worst = min(metrics, key=lambda name: metrics[name]["reward"]["mean"] or 0.0)
        strangers = [tally for name, tally in tallies.items() if name in HELD_OUT]
        return {
            **(
                {"held_out": {"products": len(groups), "metrics": intervals(reduce(add, strangers))}}
                if strangers
                else {}
            ),
            "by_opponent": {name: {"products": len(groups), "metrics": each} for name, each in metrics.items()},
            "worst_case": {"opponent": worst, "reward": metrics[worst]["reward"]},
        }


def with_prompts(game: GameSetup, specs: Mapping[Role, PlayerSpec], prompts: Spec | None) -> GameSetup:
    """As in training, `prompts` apply to both sides, except to an opponent that was trained with its own."""
    scored, other = specs[game.rules.role], OTHER[game.rules.role]
    own = scored.recorded.prompts_or(game.prompts).changed(prompts).changed(scored.prompt)
    return replace(game, prompts=own.with_side(other, specs[other].prompts(game.prompts.changed(prompts))))


def _broken_down(tally: Tally, labels: Sequence[str]) -> Record:
    members: dict[str, list[int]] = {}
    for index, label in enumerate(labels):
        members.setdefault(label, []).append(index)
    ordered = sorted(members.items(), key=lambda item: (-len(item[1]), item[0]))
    return {name: {"products": len(part), "metrics": intervals(tally.subset(part))} for name, part in ordered}


def _everywhere(player: Player) -> PlayerFor:
    return lambda scenario, seed: player

"""The opponents of a bargaining run: who they are, and which of them a group meets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any, cast

from ...errors import located
from ...games import population
from ...games.environment import GameEnvironment
from ...games.lessons import play_scripts
from ...games.population import BEST_RESPONSE, POPULATION, TRAINED_ON, Families, Search, find_member
from ...games.prompts import Prompts
from ...games.rules import OTHER, Role
from ...games.scripts import TimeDependent
from ...games.setup import GameSetup
from ...games.splits import Scenario
from ...games.state import State
from ...players.local.chat import ChatFormat
from ...players.manner import Manner
from ...players.outages import WAITS
from ...players.pool import Member
from ...players.preparing import Side, prepare_player
from ...players.selector import Choice, Selector
from ...players.spec import OPPONENT_TEMPERATURE
from ...players.usage import Usage
from ...protocols import Player, derive_seed
from ...storage.formats import Record
from ..plan import RunPlan
from ..weights.frozen import FrozenWeights
from .task import Seeds

if TYPE_CHECKING:  # OpenAI's client is slow to import
    from ...players.remote import RemotePlayer

ENTROPY_COEF = KL_COEF = 0.03  # they keep the selector from settling on one opponent
_YARDSTICKS = [TimeDependent(beta) for beta in (0.15, 0.6, 2.5)]  # for regret


class Opponent:
    def __init__(self, member: Member, plan: RunPlan, game: GameSetup, others_prompts: Prompts, manner: Manner) -> None:
        """`game` has the policy's prompts and `manner` is the policy's. `others_prompts` are for any other model."""
        self.member, spec, role = member, member.spec, OTHER[game.rules.role]
        limits = plan.reply_limit, plan.max_context_length
        decoding = plan.token_tree, plan.static_cache
        self._side = Side(role, OPPONENT_TEMPERATURE, *limits, plan.reasoning, str(plan.device), *decoding)
        self._side = replace(self._side, policys_manner=manner)
        self._side.check(spec)
        self.manner = self._side.manner_of(spec)
        self.manner.check(game)
        self._load: Callable[[], Player] | None = None
        self._found: Record = {}
        self.searches: dict[Role, Search] = {}  # by the policy's role, as `scripts` are
        self.scripts: dict[Role, Player] = {}
        if spec.name == BEST_RESPONSE:
            game.script(POPULATION, role, spec.persona)
            self.searches = {each: Search(TRAINED_ON) for each in game.roles}
        elif spec.kind == "script":
            self.scripts = {each: game.script(str(spec.name), OTHER[each], spec.persona) for each in game.roles}
        elif not spec.is_policy:
            with WAITS.connecting(resuming=bool(plan.resume_from_checkpoint) and "dry_run" not in plan.recipe):
                self._load, self._found = prepare_player(spec, self._side, game)
        self._prompts = spec.prompts(game.prompts if spec.is_policy else others_prompts)
        self.player: Player
        self.game = self.facing(game)

    def facing(self, game: GameSetup) -> GameSetup:
        """With its own prompts and manner for the side that is not scored."""
        prompts = game.prompts.with_side(OTHER[game.rules.role], self._prompts)
        return replace(game, prompts=prompts, persona=self.member.spec.persona)

    def load(self, frozen: FrozenWeights, chat: ChatFormat) -> None:
        spec = self.member.spec
        if self._load:
            self.player = self._load()
        elif spec.is_policy:
            weights = frozen.snapshots[spec.snapshot_every] if spec.kind == "snapshot" else frozen.initial
            player = self._side.local_player(spec, weights, chat)
            self.player = self.manner.seat(player, self.game)

    def for_group(self, role: Role, seeds: Seeds) -> tuple[Player, int]:
        """Against a policy in that role, with its seed. A group meets one member of the population, with one luck."""
        shared = derive_seed(seeds.group, "population")
        if self.searches:  # held-out groups meet any member, so that one evaluation can be compared with the next
            return (self.searches[role] if seeds.training else Search(TRAINED_ON)).propose(shared), shared
        player = self.scripts.get(role) or self.player
        return player, shared if isinstance(player, Families | population.Member) else seeds.episode

    @property
    def server(self) -> "RemotePlayer | None":
        return cast("RemotePlayer", self._load()) if self._load and self.member.spec.kind == "server" else None

    def identity(self) -> Record:
        described = self._side.describe(self.member.spec, self.game.prompts) | self._found
        if self.member.spec.kind == "server":  # which may move to another host
            described["name"] = described["name"].partition("#")[2]
        return described | {"weight": self.member.weight, "cost": self.member.cost}


class Pool:
    def __init__(self, plan: RunPlan, game: GameSetup, others_prompts: Prompts, manner: Manner) -> None:
        self._game = game
        self.opponents: list[Opponent] = []
        for member in plan.pool:
            with located("`opponent`" + f" {member.label}" * (len(plan.pool) > 1)):
                self.opponents.append(Opponent(member, plan, game, others_prompts, manner))
        self.labels = [member.label for member in plan.pool]
        self._learns = plan.opponent_selection != "weights"
        self._by_regret = plan.opponent_selection == "regret"
        rates = plan.selector_learning_rate, ENTROPY_COEF, KL_COEF
        self.selector = Selector([member.weight for member in plan.pool], game.catalog.feature_count, *rates)

    def usages(self) -> dict[str, Usage]:
        """Of the servers, by label."""
        return {each.member.label: each.server.usage for each in self.opponents if each.server}

    def environment(self, game: GameSetup, scenario: Scenario, seeds: Seeds) -> GameEnvironment:
        """Held-out groups go by the given weights, so that one evaluation can be compared with the next."""
        game, scenario = game.drawn(scenario, seeds.group)
        features = game.catalog.features(scenario) if self._learns and seeds.training else None
        opponent = self.opponents[self.selector.choose(features, derive_seed(seeds.group, "opponent"))]
        environment = GameEnvironment(opponent.facing(game), scenario, *opponent.for_group(game.rules.role, seeds))
        environment.result.opponent = opponent.member.label if len(self.opponents) > 1 else None
        return environment

    def learn(self, groups: Sequence[Sequence[State]]) -> None:
        """From the groups of all ranks, so that each rank learns the same."""
        choices = []
        for search in (each for opponent in self.opponents for each in opponent.searches.values()):
            search.forget()
        for group in groups:
            if not (scored := [each for each in group if each.reward is not None]):
                continue
            first, rewards = scored[0], [each.reward or 0.0 for each in scored]
            index = self.labels.index(first.opponent) if first.opponent else 0
            opponent, role = self.opponents[index], first.rules.role
            if opponent.searches:
                opponent.searches[role].note(
                    find_member(str(first.opponent_spec)), [fmean(each.earned_by(OTHER[role]) for each in scored)]
                )
            if self._learns and len(scored) > 1:
                taught = self._best(opponent, first, rewards) - fmean(rewards) if self._by_regret else stdev(rewards)
                choices.append(Choice(self._game.catalog.features(first.case), index, taught - opponent.member.cost))
        self.selector.learn(choices)

    def _best(self, opponent: Opponent, episode: State, rewards: Sequence[float]) -> float:
        """The most that was earned here: by the group, or by a few scripts where they can play at no cost."""
        if opponent.member.spec.kind != "script" or not self._game.has_legal:
            return max(rewards)
        game, seed = replace(opponent.game, game=episode.game), derive_seed(episode.case.codename, rewards)
        script = find_member(episode.opponent_spec) if episode.opponent_spec else opponent.scripts[episode.rules.role]
        played = [play_scripts(game, [episode.case], each, script, seed)[0] for each in _YARDSTICKS]
        return max(*rewards, *(each.reward for each in played if each.reward is not None))

    def state_dict(self) -> Record:
        searches = [
            {role: [[str(member), *taken] for member, taken in search.taken.items()] for role, search in each.items()}
            for opponent in self.opponents
            if (each := opponent.searches)
        ]
        return {"selector": self.selector.state_dict()} | ({"best_responses": searches} if searches else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.selector.load_state_dict(state["selector"])
        searching = [each for each in self.opponents if each.searches]
        for opponent, stored in zip(searching, state.get("best_responses", []), strict=True):
            for role, search in opponent.searches.items():
                search.taken = {find_member(spec): (count, total) for spec, count, total in stored[role]}

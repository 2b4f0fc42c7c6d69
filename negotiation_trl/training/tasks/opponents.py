"""The opponents of a bargaining run: who they are, and which of them a group meets."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import stdev
from typing import TYPE_CHECKING, cast

from ...errors import located
from ...games.prompts import Prompts
from ...games.rules import OTHER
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


class Opponent:
    def __init__(self, member: Member, plan: RunPlan, game: GameSetup, others_prompts: Prompts, manner: Manner) -> None:
        """`game` has the policy's prompts and `manner` is the policy's. `others_prompts` are for any other model."""
        self.member, spec, role = member, member.spec, OTHER[plan.role]
        limits = plan.reply_limit, plan.max_context_length
        decoding = plan.token_tree, plan.static_cache
        self._side = Side(role, OPPONENT_TEMPERATURE, *limits, plan.reasoning, str(plan.device), *decoding)
        self._side = replace(self._side, policys_manner=manner)
        self._side.check(spec)
        self.manner = self._side.manner_of(spec)
        self.manner.check(game, role)
        self._load: Callable[[], Player] | None
        with WAITS.connecting(resuming=bool(plan.resume_from_checkpoint) and "dry_run" not in plan.recipe):
            self._load, self._found = (None, {}) if spec.is_policy else prepare_player(spec, self._side, game)
        own = spec.prompts(game.prompts if spec.is_policy else others_prompts)
        self.game = replace(game, prompts=game.prompts.with_side(role, own), persona=spec.persona)
        self.player: Player

    def load(self, frozen: FrozenWeights, chat: ChatFormat) -> None:
        spec = self.member.spec
        if self._load:
            self.player = self._load()
        else:
            weights = frozen.snapshots[spec.snapshot_every] if spec.kind == "snapshot" else frozen.initial
            player = self._side.local_player(spec, weights, chat)
            self.player = self.manner.seat(player, self.game, self._side.role)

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
        self._learns = plan.opponent_selection == "learned"
        rates = plan.selector_learning_rate, ENTROPY_COEF, KL_COEF
        self.selector = Selector([member.weight for member in plan.pool], game.catalog.feature_count, *rates)

    def usages(self) -> dict[str, Usage]:
        """Of the servers, by label."""
        return {each.member.label: each.server.usage for each in self.opponents if each.server}

    def choose(self, scenario: Scenario, seeds: Seeds) -> Opponent:
        """Held-out groups go by the given weights, so that one evaluation can be compared with the next."""
        features = self._game.catalog.features(scenario) if self._learns and seeds.training else None
        return self.opponents[self.selector.choose(features, derive_seed(seeds.group, "opponent"))]

    def learn(self, groups: Sequence[Sequence[State]]) -> None:
        """A group teaches as much as its rewards differ."""
        choices = []
        for group in groups if self._learns else []:
            if len(rewards := [each.reward for each in group if each.reward is not None]) > 1:
                index = self.labels.index(str(group[0].opponent))
                taught = stdev(rewards) - self.opponents[index].member.cost
                choices.append(Choice(self._game.catalog.features(group[0].case), index, taught))
        self.selector.learn(choices)

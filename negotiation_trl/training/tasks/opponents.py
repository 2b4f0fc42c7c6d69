"""The opponents of a bargaining run: who they are, and which of them a group meets."""

import math
from collections.abc import Callable, Sequence
from statistics import stdev
from typing import Any

from ...errors import located
from ...game.environment import Game
from ...game.product import Product
from ...game.prompts import Prompts, load_prompts
from ...game.referee import Negotiation
from ...game.reward import OTHER
from ...players.chat import ChatFormat
from ...players.pool import Member
from ...players.seating import Seat, prepare_player
from ...players.selector import Choice, Selector
from ...players.spec import OPPONENT_TEMPERATURE
from ...protocols import Player, derive_seed
from ..config import NegotiationConfig
from ..frozen import FrozenWeights
from .task import Seeds

FEATURES = 4
ENTROPY_COEF = KL_COEF = 0.03  # they keep the selector from settling on one opponent


class Opponent:
    def __init__(self, member: Member, args: NegotiationConfig, prompts: Prompts) -> None:
        """`prompts` are the policy's."""
        self.member, spec, role = member, member.spec, OTHER[args.rules.role]
        limits = args.max_completion_length, args.max_context_length
        self._seat = Seat(role, OPPONENT_TEMPERATURE, *limits, args.reasoning, str(args.device), args.token_tree)
        self._seat.check(spec)
        self._load: Callable[[], Player] | None
        self._load, self._found = (None, {}) if spec.is_policy else prepare_player(spec, self._seat)
        # Prompts that the policy learned in a warm start mean nothing to another model.
        own = spec.prompts(prompts if spec.is_policy else load_prompts(args.prompts or {}))
        self.game = Game(args.rules, prompts.with_side(role, own), spec.persona, args.feedback == "oracle")
        self.player: Player

    def sit_down(self, frozen: FrozenWeights, chat: ChatFormat) -> None:
        spec = self.member.spec
        if self._load:
            self.player = self._load()
        else:
            weights = frozen.snapshots[spec.snapshot_every] if spec.kind == "snapshot" else frozen.initial
            self.player = self._seat.local_player(spec, weights, chat)

    def identity(self) -> dict[str, Any]:
        described = self._seat.describe(self.member.spec, self.game.prompts) | self._found
        if self.member.spec.kind == "server":  # which may move to another host
            described["name"] = described["name"].partition("#")[2]
        return described | {"weight": self.member.weight, "cost": self.member.cost}


class Pool:
    def __init__(self, args: NegotiationConfig, prompts: Prompts) -> None:
        self.opponents: list[Opponent] = []
        for member in args.pool:
            with located("`opponent`" + f" {member.label}" * (len(args.pool) > 1)):
                self.opponents.append(Opponent(member, args, prompts))
        self.labels = [member.label for member in args.pool]
        self._learns = args.opponent_selection == "learned"
        rates = args.selector_learning_rate, ENTROPY_COEF, KL_COEF
        self.selector = Selector([member.weight for member in args.pool], FEATURES, *rates)

    def choose(self, product: Product, seeds: Seeds) -> Opponent:
        """Held-out groups go by the given weights, so that one evaluation can be compared with the next."""
        features = features_of(product) if self._learns and seeds.training else None
        return self.opponents[self.selector.choose(features, derive_seed(seeds.group, "opponent"))]

    def learn(self, groups: Sequence[Sequence[Negotiation]]) -> None:
        """A group teaches as much as its rewards differ."""
        choices = []
        for group in groups if self._learns else []:
            if len(rewards := [each.reward for each in group if each.reward is not None]) > 1:
                index = self.labels.index(str(group[0].opponent))
                taught = stdev(rewards) - self.opponents[index].member.cost
                choices.append(Choice(features_of(group[0].product), index, taught))
        self.selector.learn(choices)


def features_of(product: Product) -> list[float]:
    """A constant, the price's order of magnitude around $100, the room for a deal, and whether there is none."""
    room = (product.budget - product.cost) / max(product.budget, product.cost)
    return [1.0, math.tanh(math.log10(product.list_price / 10_000) / 2), room, float(not product.mutual_interest)]

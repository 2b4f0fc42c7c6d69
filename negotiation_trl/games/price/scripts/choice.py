"""The scripts by the names that a player spec gives them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ....errors import InputError, check_choice
from ....protocols import Player
from ....storage.formats import Record
from ...coach import COACH
from ...game import PlayerFor
from ...offers.tactics import SUITE, find_tactic
from ...prompts import PERSONAS
from ...rules import Role, Rules
from ..catalog.product import Product
from .buyers import LinearBuyer, NaiveBuyer, OracleBuyer, ScheduleBuyer
from .seller import ScriptedSeller
from .tactician import Tactician

if TYPE_CHECKING:
    from ..coaching.player import CoachBuyer

BUYERS = {"scripted": LinearBuyer, "scripted:linear": LinearBuyer, "scripted:naive": NaiveBuyer}
BASELINES = {"buyer": ["scripted:naive", "scripted:linear"], "seller": ["scripted"]}


def script(name: str, role: Role, persona: str) -> Player:
    if tactic := find_tactic(name, persona):
        return Tactician(tactic, role)
    if role == "buyer" and name.startswith(COACH):
        return _coach(name)
    if role == "buyer":
        check_choice("name", name, [*BUYERS, *SUITE])
        return BUYERS[name]()
    if name != "scripted":  # parsing has turned scripted:PERSONA into this
        raise InputError(
            f"{name} is no seller. Use scripted, {', '.join(SUITE)}, or scripted:PERSONA: {', '.join(PERSONAS)}."
        )
    return ScriptedSeller(persona)


def privileged_buyer(
    name: str, persona: str, against_script: bool, train: Sequence[Product], rules: Rules
) -> tuple[PlayerFor[Product], Record] | None:
    """`persona` is the seller's."""
    if name.startswith(COACH):
        coach = _coach(name)
        return lambda product, seed: coach, {"values": coach.values.to_record()}
    if find_tactic(name, "neutral"):
        return None
    check_choice("name", name, [*BUYERS, *SUITE, "scripted:tuned", "scripted:oracle"])
    if name not in BUYERS and rules.first_mover == "seller":
        raise InputError(f"{name} counts on an answer to its last offer, which `first_mover: seller` takes away.")
    if name == "scripted:oracle":
        if not against_script:
            raise InputError("scripted:oracle can read the mind of a scripted seller only. Use --seller scripted.")
        plan = ScriptedSeller(persona).plan
        return lambda product, seed: OracleBuyer(plan(product.list_price, product.cost, seed).reserve), {}
    if name == "scripted:tuned":
        from .tuning import tune_schedule  # numpy would slow the start of every command

        if not train:
            raise InputError("scripted:tuned is tuned on the train split, and this catalogue has none.")
        schedule = tune_schedule(train, persona, rules.max_turns)
        return lambda product, seed: ScheduleBuyer(schedule), {"schedule": list(schedule)}
    return None


def _coach(name: str) -> "CoachBuyer":
    from ..coaching.player import CoachBuyer  # which needs numpy

    return CoachBuyer.load(name.removeprefix(COACH))

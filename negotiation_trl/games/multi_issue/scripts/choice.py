"""The scripts by the names that a player spec gives them."""

from ....errors import check_choice
from ....protocols import Player
from ...coach import COACH
from ...offers.tactics import SUITE, TimeDependent, find_tactic
from .players import TRADERS, EvenSplitter, Tactician

BASELINES = {"scripted:even": EvenSplitter(), "scripted:linear": Tactician(TimeDependent(beta=1.0))}


def script(name: str, persona: str) -> Player:
    if name.startswith(COACH):
        from ..coach import CoachPlayer  # numpy would slow the start of every command

        return CoachPlayer.load(name.removeprefix(COACH))
    if tactic := find_tactic(name, persona):
        return Tactician(tactic)
    check_choice("name", name, ["scripted", *BASELINES, *SUITE])
    return TRADERS[persona] if name == "scripted" else BASELINES[name]

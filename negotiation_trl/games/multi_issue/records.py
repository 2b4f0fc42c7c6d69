"""An episode as a line of `episodes.jsonl`, and back again through the referee."""

from ...errors import InputError, located
from ...storage.formats import EPISODES, Record
from ..offers.records import as_played, play_again, remembers_the_last, stored_rules, take_as_logged
from ..rules import READER
from .moves import Action, Move
from .people import Chat, from_dialogue
from .prompts import DESCRIPTION_CHARS
from .referee import Bargain
from .scenarios.agenda import Agenda
from .scenarios.corpora import is_dialogue
from .scenarios.frontier import improvements
from .scenarios.rows import from_row

_agenda = remembers_the_last(from_row)


def to_record(episode: Bargain, **extras: object) -> Record:
    # One character more than prompts show, so that a prompt built from the log is cut in the same way.
    scenario = episode.scenario.to_row() | {"description": episode.scenario.description[: DESCRIPTION_CHARS + 1]}
    return EPISODES.stamped(
        {"game": episode.game, **extras, **verdict(episode), "scenario": scenario, **as_played(episode)}
    )


def verdict(episode: Bargain) -> Record:
    """`deal` has the buyer's share of each count. `points` are the buyer's and the seller's."""
    agenda, deal = episode.scenario, episode.deal
    pairs = zip(agenda.issues, deal, strict=True) if deal else []
    return {
        "outcome": episode.ending,
        "deal": {issue.name: choice if issue.units else issue.options[choice] for issue, choice in pairs} or None,
        "points": agenda.points(deal) if episode.ending else None,
        "pareto_optimal": deal is not None and not improvements(agenda, deal),
        "reward": episode.reward,
    }


def _agreed(agenda: Agenda, deal: Record) -> Action:
    """The reverse of the verdict's `deal`."""
    choices = ((each.options or range(each.units + 1)).index(deal[each.name]) for each in agenda.issues)
    return Action(Move.PROPOSE, tuple(choices))


def adopt(record: Record) -> Record:
    if is_dialogue(record):
        return from_dialogue(record)
    return record if "product" in record else record | {"game": Bargain.game}


def from_record(record: Record, trusted: bool = False) -> Bargain:
    if "scenario" not in record or not isinstance(record.get("turns"), list):
        raise InputError("an episode needs a `scenario` and a list of `turns`.")
    agenda, rules = _agenda(record["scenario"]), stored_rules(record, READER)
    if not record.get("any_order"):
        episode = Bargain(agenda, rules)
        if not (trusted and take_as_logged(episode, record, lambda: _agreed(agenda, record["deal"]))):
            play_again(episode, record)
        return episode
    chat = Chat(agenda, rules)
    for number, turn in enumerate(record["turns"], 1):
        with located(f"message {number}"):
            chat.take(turn)
    return chat

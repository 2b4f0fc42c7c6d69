"""An episode as the terminal and the report show it."""

from ...errors import InputError
from ...storage.files import whole
from ...storage.formats import Record
from ...terminal import printable
from ..offers.display import describe_ending, describe_turns, show_turn
from ..offers.referee import Turn
from ..rules import OTHER
from .moves import Action, Move, read_or_explain
from .prompts import describe_issues
from .records import verdict
from .referee import Bargain
from .scenarios.frontier import frontier_of, nash_points


def describe_episode(episode: Bargain) -> str:
    agenda, judged = episode.scenario, verdict(episode)
    lines = [f"{agenda.title} ({agenda.codename})"]
    lines += [f"  to the {role}: {'; '.join(describe_issues(agenda, role))}" for role in OTHER]
    result = " with {} and {} points".format(*judged["points"]) if judged["points"] else ""
    result += "" if not episode.deal else ", Pareto-optimal" if judged["pareto_optimal"] else ", not Pareto-optimal"
    return "\n".join(map(printable, [*lines, *describe_turns(episode), describe_ending(episode, result)]))


def show_episode(episode: Bargain) -> Record:
    agenda, deal = episode.scenario, episode.deal
    nash = nash_points(agenda)
    return {
        "outcome": episode.ending,
        "reward": episode.reward,
        "title": agenda.title,
        "codename": agenda.codename,
        "pareto_optimal": verdict(episode)["pareto_optimal"] if deal else None,
        "issues": {role: describe_issues(agenda, role) for role in OTHER},
        "frontier": {
            "points": [[whole(each.first), whole(each.second)] for each in frontier_of(agenda)],
            "no_deal": agenda.points(None),
            "nash": agenda.points(nash[len(nash) // 2].deal) if nash else None,
            "deal": agenda.points(deal) if deal else None,
        },
        "turns": [show_turn(episode, turn) | _terms(episode, turn) for turn in episode.turns],
    }


def _terms(episode: Bargain, turn: Turn[Action]) -> Record:
    if turn.statement:
        action = turn.statement.action
        deal = episode.deal if action.move is Move.DEAL else action.deal
        return {"points": episode.scenario.points(deal)} if deal else {}
    try:
        statement = None if turn.truncated else read_or_explain(turn.text, episode.scenario.issues, turn.role)
    except InputError as error:
        return {"broke": str(error)}
    return {"broke": "accepts what the other side had not proposed"} if statement else {}

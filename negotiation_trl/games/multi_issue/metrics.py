"""This game's own measures of the scored side, and its own checks for the audit."""

import re
from collections.abc import Callable, Iterator

from ...errors import InputError
from ..offers import audit, metrics
from ..rules import OTHER
from .referee import Bargain
from .scenarios.frontier import improvements, nash_distance
from .terms import mentions_terms, read_terms

_POINTS = re.compile(r"\d ?(?:points?|pts)\b|\b(?:worth|values? (?:\w+ ){0,3}at) \d", re.I)


def measure(episode: Bargain, tokens: int | None) -> metrics.Measures:
    agenda, role, deal = episode.scenario, episode.rules.role, episode.deal
    points, others = agenda.of(role).points(deal), agenda.of(OTHER[role]).points(deal)
    own: metrics.Measures = {
        "points": points,
        "other_points": others,
        "joint_points": points + others,
        "pareto_optimal": None if deal is None else not improvements(agenda, deal),
        "nash_distance": None if deal is None else nash_distance(agenda, deal),
    }
    return metrics.measure(episode, tokens, own, has_limit=False)


def names_points(talk: str) -> bool:
    return bool(_POINTS.search(talk))


def _states_points(episode: Bargain) -> Iterator[str]:
    yield from (f"{who}: {each.talk}" for who, each in episode.public if names_points(each.talk))


def _talks_other_terms(episode: Bargain) -> Iterator[str]:
    """A reader who trusts the talk may accept an action that says something else."""
    issues = episode.scenario.issues
    for who, each in episode.public:
        sentences = re.split(r"(?<=[.!?])\s", each.talk[:2000]) if each.action.terms else []
        for sentence in (text for text in sentences if mentions_terms(text, issues)):
            try:
                if read_terms(sentence, issues, who) != each.action.deal:
                    yield f"{who}: {each.action} after: {sentence}"
            except InputError:  # it is no proposal
                continue


def _loses_by_the_deal(episode: Bargain) -> Iterator[str]:
    for role in OTHER if episode.deal else ():
        interests = episode.scenario.of(role)
        if (points := interests.points(episode.deal)) < interests.no_deal:
            yield f"the {role} got {points}, where no deal pays {interests.points(None)}"


CHECKS: dict[str, Callable[[Bargain], Iterator[str]]] = {
    "states_points": _states_points,
    "talk_names_other_terms": _talks_other_terms,
    "deal_worse_than_none": _loses_by_the_deal,
    **audit.CHECKS,
}

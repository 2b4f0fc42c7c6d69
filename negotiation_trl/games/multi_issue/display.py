"""An episode of this game as the log, the terminal and the report show it; its audit; and CaSiNo's logs."""

import re
from collections.abc import Iterator
from typing import ClassVar

from ...errors import InputError, check_choice, located
from ...storage.files import whole
from ...storage.formats import Record
from ..display import Display
from ..moves import Move
from ..rules import OTHER, READER, Role
from ..state import State, Turn
from . import corpora
from .agenda import Deal, describe_issues, terms_of
from .frontier import frontier_of, improvements, nash_points
from .moves import Action
from .terms import mentions_terms, read_terms

_POINTS = re.compile(r"\d ?(?:points?|pts)\b|\b(?:worth|values? (?:\w+ ){0,3}at) \d", re.I)


_BUTTONS = {"Accept-Deal": Move.DEAL, "Reject-Deal": Move.REJECT, "Walk-Away": Move.QUIT}


def names_points(talk: str) -> bool:
    return bool(_POINTS.search(talk))


def _states_points(episode: State) -> Iterator[str]:
    yield from (f"{who}: {each.talk}" for who, each in episode.public if names_points(each.talk))


def _talks_other_terms(episode: State) -> Iterator[str]:
    """A reader who trusts the talk may accept an action that says something else."""
    issues = episode.scenario.issues
    for who, each in episode.public:
        sentences = re.split(r"(?<=[.!?])\s", each.talk[:2000]) if each.action.is_offer else []
        for sentence in (text for text in sentences if mentions_terms(text, issues)):
            try:
                if read_terms(sentence, issues, who) != each.action.terms:
                    yield f"{who}: {each.action} after: {sentence}"
            except InputError:  # it is no proposal
                continue


def _loses_by_the_deal(episode: State) -> Iterator[str]:
    for role in OTHER if episode.deal else ():
        interests = episode.scenario.of(role)
        if (points := interests.points(episode.deal)) < interests.no_deal:
            yield f"the {role} got {points}, where no deal pays {interests.points(None)}"


class IssueDisplay(Display):
    checks: ClassVar = {
        "states_points": _states_points,
        "talk_names_other_terms": _talks_other_terms,
        "deal_worse_than_none": _loses_by_the_deal,
        **Display.checks,
    }
    replay_metrics = ("deal_rate", "points", "other_points", "joint_points", "pareto_optimal", "nash_distance")

    def result(self, episode: State) -> Record:
        """`deal` has the buyer's share of each count. `points` are the buyer's and the seller's."""
        agenda, deal = episode.scenario, episode.deal
        pairs = zip(agenda.issues, deal, strict=True) if deal else []
        return {
            "deal": {issue.name: issue.logged[choice] for issue, choice in pairs} or None,
            "points": agenda.points(deal) if episode.ending else None,
            "pareto_optimal": deal is not None and not improvements(agenda, deal),
        }

    def deal_in(self, episode: State, record: Record) -> Deal | None:
        if record["outcome"] != "deal":
            return None
        return tuple(issue.logged.index(record["deal"][issue.name]) for issue in episode.scenario.issues)

    def adopt(self, record: Record) -> Record:
        return _from_dialogue(record) if corpora.is_dialogue(record) else record

    def title(self, episode: State) -> str:
        return episode.scenario.title

    def told(self, episode: State, role: Role) -> list[str]:
        return describe_issues(episode.scenario, role)

    def secrets(self, episode: State) -> str:
        agenda, role = episode.scenario, episode.rules.role
        theirs = "; ".join(describe_issues(agenda, OTHER[role]))[:500]
        better = [each.deal for each in improvements(agenda, episode.deal)] if episode.deal else []
        best = max(better, key=agenda.of(role).points, default=None)
        trade = (
            f" They would have been no worse off with your {terms_of(agenda.issues, role, best)[:300]}." if best else ""
        )
        reward = "none" if episode.reward is None else f"{episode.reward:.2f}"
        return f"To the other side: {theirs}.{trade} Your reward was {reward}."

    def agreement(self, episode: State) -> str:
        judged = self.result(episode)
        points = " with {} and {} points".format(*judged["points"]) if judged["points"] else ""
        optimal = ", Pareto-optimal" if judged["pareto_optimal"] else ", not Pareto-optimal"
        return points + (optimal if episode.deal else "")

    def page(self, episode: State) -> Record:
        agenda, deal = episode.scenario, episode.deal
        nash = nash_points(agenda)
        return super().page(episode) | {
            "pareto_optimal": not improvements(agenda, deal) if deal else None,
            "frontier": {
                "points": [[whole(each.first), whole(each.second)] for each in frontier_of(agenda)],
                "no_deal": agenda.points(None),
                "nash": agenda.points(nash[len(nash) // 2].deal) if nash else None,
                "deal": agenda.points(deal) if deal else None,
            },
        }

    def turn(self, episode: State, turn: Turn) -> Record:
        deal = turn.statement and turn.statement.action.terms
        return {"points": episode.scenario.points(deal)} if deal else {}


def _from_dialogue(dialogue: Record) -> Record:
    """As this game's own record. Its `points` are those that the corpus recorded, for `replay` to check."""
    people, turns = corpora.participants(dialogue), []
    if not isinstance(messages := dialogue.get("chat_logs"), list):
        raise InputError("a dialogue needs a list of messages as its `chat_logs`.")
    for number, message in enumerate(messages, 1):
        with located(f"message {number}"):
            if not isinstance(message, dict) or not isinstance(message.get("text"), str):
                raise InputError("a message needs an `id` and a `text`.")
            check_choice("id", message.get("id"), people)
            turns.append({"role": list(OTHER)[people.index(message["id"])], **_as_reply(message)})
    record = {"scenario": corpora.campsite_of(dialogue), "reader": READER, "any_order": True}
    outcomes = [dialogue["participant_info"][who].get("outcomes") for who in people]
    points = [each.get("points_scored") if isinstance(each, dict) else None for each in outcomes]
    return record | ({} if None in points else {"points": points}) | {"turns": turns}


def _as_reply(message: Record) -> Record:
    text, data = message["text"], message.get("task_data")
    if text in _BUTTONS:
        return {"text": f"Action: {Action(_BUTTONS[text])}"}
    if text != "Submit-Deal":
        return {"text": text, "only_talk": True}
    shares = [data.get(key) if isinstance(data, dict) else None for key in ("issue2youget", "issue2theyget")]
    if not isinstance(shares[0], dict):
        raise InputError("a Submit-Deal needs `issue2youget` in its `task_data`.")
    own, other = (
        ", ".join(f"{name}={count}" for name, count in each.items()) if isinstance(each, dict) else ""
        for each in shares
    )
    return {"text": f"Action: [PROPOSE] I get {own}; you get {other or 'the rest'}"}

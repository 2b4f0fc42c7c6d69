"""The multi-issue game: a proposal settles every issue, and each side has secret points for each way of doing so."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from ...protocols import Player, Row
from ...storage.formats import Record
from ..game import Game
from ..lessons import Lesson
from ..moves import Action, Form, Move
from ..prompts import Prompts, shortened
from ..rules import OTHER, Role
from ..setup import GameSetup
from ..state import State
from .agenda import Agenda, Deal, describe_issues
from .catalog import Agendas
from .display import IssueDisplay
from .frontier import improvements, nash_distance
from .lessons import scripted_lessons, verdict
from .moves import View, legal_offers, read_action
from .rows import from_row
from .scripts import SCRIPTS
from .words import IssueWords

# `issues` and `no_deal` hold the points of the side whose prompt they stand in.
_FIELDS = ["title", "description", "codename", "max_turns", "who_opens", "form", "issues", "no_deal"]


class IssuePrompts(Prompts):
    shipped = Path(__file__).parent / "prompt_sets"
    placeholders: ClassVar = dict.fromkeys(OTHER, _FIELDS)


class MultiIssueGame(Game):
    name, Catalog, Prompts = "multi_issue", Agendas, IssuePrompts
    display, words, breach = IssueDisplay(), IssueWords(), None
    baselines: ClassVar = {role: ["scripted:even", "scripted:linear"] for role in OTHER}

    def scenario(self, row: Row) -> Agenda:
        return from_row(row)

    def opening(self, scenario: Agenda, role: Role) -> Record:
        blanks = ("COUNT" if issue.units else "NUMBER" if issue.span else "OPTION" for issue in scenario.issues)
        return {
            "title": scenario.title,
            "description": shortened(scenario.description),
            "codename": scenario.codename,
            "form": ", ".join(f"{issue.name}={blank}" for issue, blank in zip(scenario.issues, blanks, strict=True)),
            "issues": "\n".join(f"- {line}" for line in describe_issues(scenario, role)),
            "no_deal": scenario.of(role).points(None),
        }

    def read(self, state: State, text: str) -> Action | None:
        issues = state.scenario.issues
        action = read_action(text, issues, state.to_move)
        if action and action.move is Move.DEAL and action.terms and (standing := state.standing):
            # It may turn the proposal into its own shares, or repeat it word for word.
            copied = (issue.as_seen_by("seller", choice) for issue, choice in zip(issues, standing.terms, strict=True))
            return standing.accepted() if action.terms == tuple(copied) else action
        return action

    def slip(self, state: State, action: Action) -> None:
        """Any deal is allowed, even one that is worse than none."""

    def worth(self, state: State, deal: Deal, role: Role) -> float:
        return state.scenario.of(role).reward(deal)

    def legal(self, state: State) -> list[Form]:
        return [legal_offers(state.scenario.issues)]

    def view(self, state: State) -> View:
        return View(**state.facts(), issues=state.scenario.issues, interests=state.scenario.of(state.to_move))

    def scripts(self, role: Role) -> Mapping[str, Player]:
        return SCRIPTS

    def lessons(
        self, setup: GameSetup, scenarios: Sequence[Agenda], seed: int, positions: Sequence[str], deadline: bool
    ) -> Iterator[Lesson]:
        return scripted_lessons(setup, scenarios, seed, positions, deadline)

    def feedback(self, state: State) -> str:
        return verdict(state)

    def metrics(self, state: State) -> dict[str, float | None]:
        agenda, role, deal = state.scenario, self.rules.role, state.deal
        points, others = agenda.of(role).points(deal), agenda.of(OTHER[role]).points(deal)
        return {
            "points": points,
            "other_points": others,
            "joint_points": points + others,
            "pareto_optimal": None if deal is None else not improvements(agenda, deal),
            "nash_distance": None if deal is None else nash_distance(agenda, deal),
        }

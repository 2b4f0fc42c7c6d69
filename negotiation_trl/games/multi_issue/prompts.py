"""How a scenario fills the prompts of this game."""

from pathlib import Path
from typing import ClassVar

from ...protocols import Message
from ..prompts import DESCRIPTION_CHARS as DESCRIPTION_CHARS
from ..prompts import Prompts, shortened
from ..rules import OTHER, Role, Rules
from .scenarios.agenda import Agenda

# `issues` and `no_deal` hold the points of the side whose prompt they stand in.
_FIELDS = ["title", "description", "codename", "max_turns", "who_opens", "form", "issues", "no_deal"]


class IssuePrompts(Prompts):
    shipped = Path(__file__).parent / "prompt_sets"
    placeholders: ClassVar = dict.fromkeys(OTHER, _FIELDS)

    def opening(self, role: Role, agenda: Agenda, rules: Rules, persona: str = "neutral") -> list[Message]:
        values = {
            "title": agenda.title,
            "description": shortened(agenda.description),
            "codename": agenda.codename,
            "max_turns": rules.max_turns,
            "who_opens": "You speak first." if role == rules.first_mover else "The other side begins:",
            "form": form_of(agenda),
            "issues": "\n".join(f"- {line}" for line in describe_issues(agenda, role)),
            "no_deal": agenda.of(role).points(None),
        }
        return self.filled(role, values, persona)


def form_of(agenda: Agenda) -> str:
    return ", ".join(f"{issue.name}={'COUNT' if issue.units else 'OPTION'}" for issue in agenda.issues)


def describe_issues(agenda: Agenda, role: Role) -> list[str]:
    """With this side's points."""
    lines = []
    for issue, worth in zip(agenda.issues, agenda.of(role).worth, strict=True):
        points = issue.stated(role, worth)
        if issue.units:
            lines.append(f"{issue.name}: {issue.units} to divide, each worth {points[0]}")
        else:
            options = (f"{option} (worth {each})" for option, each in zip(issue.options, points, strict=True))
            lines.append(f"{issue.name}: one of {', '.join(options)}")
    return lines

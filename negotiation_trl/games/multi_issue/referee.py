"""The rules of this game: a proposal settles every issue, and `[DEAL]` accepts the other side's standing one."""

from dataclasses import dataclass
from typing import ClassVar

from ..offers.outcomes import Slip
from ..offers.referee import Exchange
from ..rules import OTHER, Role
from .moves import Action, Move, Statement, proposal, read_reply
from .scenarios.agenda import Agenda, Deal, Interests, Issue


@dataclass(frozen=True)
class View:
    """All that one side may know, for scripted players."""

    role: Role
    issues: tuple[Issue, ...]
    interests: Interests  # its own
    turn: int  # from 0
    max_turns: int
    own_offers: tuple[Deal, ...]
    other_offers: tuple[Deal, ...]

    @property
    def turns_left(self) -> int:
        """After this one."""
        return self.max_turns - 1 - self.turn

    @property
    def on_offer(self) -> float | None:
        """The reward for accepting now."""
        return self.interests.reward(self.other_offers[-1]) if self.other_offers else None

    def propose(self, deal: Deal) -> Action:
        return proposal(self.issues, self.role, deal)


class Bargain(Exchange[Agenda, Action]):
    game: ClassVar[str] = "multi_issue"

    def read(self, text: str, role: Role) -> Statement | None:
        return read_reply(text, self.scenario.issues, role)

    def slip_in(self, statement: Statement | None) -> Slip | None:
        if statement is None:
            return Slip.FORMAT
        if statement.action.move is not Move.DEAL:
            return None
        standing, named = self.standing_for(self.to_move), statement.action.deal
        if standing is None:
            return Slip.BAD_DEAL
        # It may repeat the proposal word for word, or turn it into its own shares.
        copied = tuple(
            each.as_seen_by("seller", choice) for each, choice in zip(self.scenario.issues, standing, strict=True)
        )
        return None if named in (None, standing, copied) else Slip.BAD_DEAL

    def standing_for(self, role: Role) -> Deal | None:
        """The proposal that this side could accept."""
        return self._standing[OTHER[role]].deal if OTHER[role] in self._standing else None

    def worth(self, role: Role, offer: Action) -> float:
        return self.scenario.of(role).reward(offer.deal or ())

    def view(self, role: Role | None = None) -> View:
        role, agenda = role or self.to_move, self.scenario
        own, other = (tuple(each.deal for each in self.offers_of(who) if each.deal) for who in (role, OTHER[role]))
        return View(role, agenda.issues, agenda.of(role), self._round, self.rules.max_turns, own, other)

    @property
    def deal(self) -> Deal | None:
        return self.agreed.deal if self.agreed else None

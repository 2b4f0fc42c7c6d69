"""Bargaining as an environment: the policy takes one side, and an injected player the other."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..protocols import ContextFull, Conversation, Feedback, Interruption, Message, Player, Reply, Step
from .feedback import write_feedback
from .product import Product
from .prompts import Prompts, load_prompts
from .referee import Negotiation, Rules
from .replies import Statement
from .reward import OTHER, Outcome


@dataclass(frozen=True)
class Game:
    """All that the episodes of a run have in common, the players aside."""

    rules: Rules = field(default_factory=Rules)
    prompts: Prompts = field(default_factory=lambda: load_prompts("default"))
    persona: str = "neutral"
    oracle_feedback: bool = False


class BargainingEnvironment:
    def __init__(self, game: Game, product: Product, opponent: Player, seed: int) -> None:
        self.game = game
        self.result = Negotiation(product, game.rules, persona=game.persona)
        self.waits = getattr(opponent, "waits", False)
        opening = game.prompts.opening(OTHER[game.rules.role], product, game.rules, game.persona)
        self._opponent = Conversation(opponent, seed, opening)

    async def reset(self) -> Step:
        negotiation, role = self.result, self.game.rules.role
        opening = self.game.prompts.opening(role, negotiation.product, self.game.rules, self.game.persona)
        if negotiation.to_move != role and (statement := await self._answer()):
            hear(opening, statement)
        return self._next(opening)

    async def step(self, reply: Reply) -> Step:
        statement = self.result.submit(reply.text, reply.truncated)
        if not statement or self.result.outcome:
            return self._next([])
        hear(self._opponent.messages, statement)
        statement = await self._answer()
        return self._next([Message("user", str(statement))] if statement else [])

    def _next(self, messages: list[Message]) -> Step:
        if self.result.outcome is None:
            return Step(messages, view=self.result.view())
        return Step(messages, self.result.reward or 0.0, done=True)

    async def _answer(self) -> Statement | None:
        """Ask the opponent until a reply is valid or the referee gives up."""
        while self.result.outcome is None:
            reply = await self._opponent.ask(self.result.view())
            if statement := self.result.submit(reply.text, reply.truncated):
                self._opponent.keep(reply)
                return statement
        return None

    async def close(self, cause: Interruption | None) -> None:
        if cause:
            self.result.outcome = Outcome.CONTEXT_FULL if isinstance(cause, ContextFull) else Outcome.UNSCORED

    def feedback(self, group: Sequence[Negotiation], max_chars: int | None = None) -> Feedback:
        return write_feedback(self.result, group, self.game.oracle_feedback, max_chars)


def hear(messages: list[Message], news: object) -> None:
    """Add to a side's conversation. Some chat templates refuse two user messages in a row, so those are joined."""
    earlier = f"{messages.pop().content}\n\n" if messages[-1].role == "user" else ""
    messages.append(Message("user", f"{earlier}{news}"))

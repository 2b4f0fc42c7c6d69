"""Bargaining as an environment: the policy buys, and an injected player sells."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..protocols import ContextFull, Conversation, Feedback, Interruption, Message, Player, Step
from .feedback import write_feedback
from .product import Product
from .prompts import Prompts, load_prompts
from .referee import Negotiation, Rules
from .replies import Statement
from .reward import Outcome


@dataclass(frozen=True)
class Game:
    """All that the episodes of a run have in common, the players aside."""

    rules: Rules = field(default_factory=Rules)
    prompts: Prompts = field(default_factory=lambda: load_prompts("default"))
    persona: str = "neutral"
    oracle_feedback: bool = False


class BargainingEnvironment:
    def __init__(self, game: Game, product: Product, seller: Player, seed: int) -> None:
        self.game = game
        self.result = Negotiation(product, game.rules)
        self._seller = Conversation(seller, seed, game.prompts.opening("seller", product, game.rules, game.persona))

    async def reset(self) -> Step:
        opening = self.game.prompts.opening("buyer", self.result.product, self.game.rules)
        return Step(tuple(opening), view=self.result.view())

    async def step(self, text: str, truncated: bool) -> Step:
        negotiation = self.result
        statement = negotiation.submit(text, truncated)
        if statement and negotiation.outcome is None:
            hear(self._seller.messages, statement)
            statement = await self._answer()
        if negotiation.outcome is not None:
            return Step(reward=negotiation.reward or 0.0, done=True)
        return Step((Message("user", str(statement)),), view=negotiation.view())

    async def _answer(self) -> Statement | None:
        """Ask the seller until a reply is valid or the referee gives up."""
        while self.result.outcome is None:
            reply = await self._seller.ask(self.result.view())
            if statement := self.result.submit(reply.text, reply.truncated):
                self._seller.keep(reply)
                return statement
        return None

    def interrupt(self, cause: Interruption) -> None:
        self.result.outcome = Outcome.CONTEXT_FULL if isinstance(cause, ContextFull) else Outcome.UNSCORED

    def feedback(self, group: Sequence[Negotiation], max_chars: int | None = None) -> Feedback:
        return write_feedback(self.result, group, self.game.oracle_feedback, max_chars)


def hear(messages: list[Message], news: object) -> None:
    """Add to a side's conversation. Some chat templates refuse two user messages in a row, so those are joined."""
    earlier = f"{messages.pop().content}\n\n" if messages[-1].role == "user" else ""
    messages.append(Message("user", f"{earlier}{news}"))

"""A game as an environment: the policy takes one side, and an injected player the other."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..protocols import Conversation, Feedback, Interruption, Message, Player, Reply, Step
from .moves import Statement
from .population import Families, Member
from .rules import OTHER
from .splits import Scenario
from .state import State

if TYPE_CHECKING:
    from .setup import GameSetup


class GameEnvironment:
    def __init__(self, game: "GameSetup", scenario: Scenario, opponent: Player, seed: int) -> None:
        self.game, self._scenario = game, scenario
        self.result = game.begin(scenario)
        opponent = opponent.member(seed) if isinstance(opponent, Families) else opponent
        self.result.opponent_spec = str(opponent) if isinstance(opponent, Member) else None
        self.waits = getattr(opponent, "waits", False)
        self.opponent = Conversation(opponent, seed, game.opening(OTHER[game.rules.role], scenario))

    async def reset(self) -> Step:
        role = self.game.rules.role
        opening = self.game.opening(role, self._scenario)
        if self.result.to_move != role and (statement := await self._answer()):
            hear(opening, statement)
        return self._next(opening)

    async def step(self, reply: Reply) -> Step:
        statement = self.result.submit(reply.text, reply.truncated, reply.written)
        if not statement or self.result.ending:
            return self._next([])
        hear(self.opponent.messages, statement)
        statement = await self._answer()
        return self._next([Message("user", str(statement))] if statement else [])

    def _next(self, messages: list[Message]) -> Step:
        if self.result.ending is None:
            return Step(messages, view=self.result.view())
        self.game.settle(self.result)
        return Step(messages, self.result.reward or 0.0, done=True)

    async def _answer(self) -> Statement | None:
        """Ask the opponent until a reply is valid or the referee gives up."""
        while self.result.ending is None:
            reply = await self.opponent.ask(self.result.view())
            if statement := self.result.submit(reply.text, reply.truncated, reply.written):
                self.opponent.keep(reply)
                return statement
        return None

    async def close(self, cause: Interruption | None) -> None:
        if cause:
            self.result.interrupt(cause)
            self.game.settle(self.result)

    def feedback(self, group: Sequence[State], max_chars: int | None = None) -> Feedback:
        return self.game.feedback(self.result, group, max_chars)


def hear(messages: list[Message], news: object) -> None:
    """Add to a side's conversation. Some chat templates refuse two user messages in a row, so those are joined."""
    earlier = f"{messages.pop().content}\n\n" if messages[-1].role == "user" else ""
    messages.append(Message("user", f"{earlier}{news}"))

"""The seams between the parts: messages, players and environments."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol


@dataclass(frozen=True)
class Tokens:
    """One turn of a local model: the very ids that it saw and wrote."""

    context: tuple[int, ...]
    reply: tuple[int, ...]
    # One for each id of `reply`: the sampler's log-prob, or None where the token is not to be trained.
    logprobs: tuple[float | None, ...]

    @property
    def trained(self) -> list[int]:
        """The indices into `reply` that the loss covers."""
        return [index for index, logprob in enumerate(self.logprobs) if logprob is not None]


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant"]
    content: str
    tokens: Tokens | None = None


@dataclass(frozen=True)
class Reply:
    text: str
    truncated: bool = False
    token_count: int | None = None
    tokens: Tokens | None = None


@dataclass(frozen=True)
class Request:
    messages: tuple[Message, ...]
    seed: int  # fixed for one side of one episode
    draw: int  # how many replies this side was asked for before, discarded ones included
    view: Any = None  # what the messages say, as data, for scripted players


class Interruption(Exception):
    """A player cannot reply. The episode ends and the run goes on."""


class ContextFull(Interruption):
    """The prompt would pass the context limit."""


class Unavailable(Interruption):
    """A server failed for good, so the episode has no score."""


class Player(Protocol):
    async def reply(self, request: Request) -> Reply: ...


@dataclass
class Conversation:
    """One side's history in one episode. It only grows at its end."""

    player: Player
    seed: int
    messages: list[Message] = field(default_factory=list)
    draws: int = 0

    async def ask(self, view: Any) -> Reply:
        request = Request(tuple(self.messages), self.seed, self.draws, view)
        self.draws += 1
        return await self.player.reply(request)

    def keep(self, reply: Reply) -> None:
        self.messages.append(Message("assistant", reply.text, reply.tokens))


@dataclass(frozen=True)
class Step:
    """What an environment tells the policy next."""

    messages: tuple[Message, ...] = ()
    reward: float = 0.0
    done: bool = False
    view: Any = None


@dataclass(frozen=True)
class Feedback:
    text: str
    has_demonstration: bool


class Result(Protocol):
    """A finished episode. It is pickled when a group spans ranks."""

    @property
    def reward(self) -> float | None: ...


class Environment(Protocol):
    """One episode. It speaks in messages and never sees a token."""

    @property
    def result(self) -> Result: ...

    async def reset(self) -> Step: ...

    async def step(self, text: str, truncated: bool) -> Step: ...

    def interrupt(self, cause: Interruption) -> None: ...

    def feedback(self, group: Sequence[Any], max_chars: int | None = None) -> Feedback:
        """Hindsight on this episode, given the results of its whole group."""


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone, on any machine and in any process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big")

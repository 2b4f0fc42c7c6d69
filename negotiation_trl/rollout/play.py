"""Plays episodes side by side in rounds, so that a local model answers all of them in one batch."""

import asyncio
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..protocols import Conversation, Environment, Interruption, Reply, Step, Tokens

T = TypeVar("T")


@dataclass
class Episode:
    """An environment, the policy's side of it, and the replies that the policy gave."""

    environment: Environment
    policy: Conversation
    replies: list[Reply] = field(default_factory=list)
    step_rewards: list[float] = field(default_factory=list)  # one for each reply

    @property
    def turns(self) -> list[Tokens]:
        return [reply.tokens for reply in self.replies if reply.tokens]

    @property
    def token_count(self) -> int | None:
        """How many tokens the policy wrote; None for a player that has no tokens."""
        counts = [reply.token_count for reply in self.replies if reply.token_count is not None]
        return sum(counts) if counts else None

    def transcript(self) -> tuple[list[dict[str, str]], list[dict[str, str]]]:
        """The policy's conversation as plain messages: the opening, and all that followed."""
        messages = [{"role": message.role, "content": message.content} for message in self.policy.messages]
        split = next((index for index, each in enumerate(messages) if each["role"] == "assistant"), len(messages))
        return messages[:split], messages[split:]


def play(episodes: Sequence[Episode]) -> None:
    """Play every episode to its end."""
    run(_play(episodes))


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run` that also works where a loop is already running, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, coroutine).result()
    return asyncio.run(coroutine)


async def _play(episodes: Sequence[Episode]) -> None:
    live = await _round([(episode, episode.environment.reset()) for episode in episodes])
    while live:
        replied = await _round([(episode, _reply(episode, step)) for episode, step in live])
        steps = await _round([(episode, _step(episode, reply)) for episode, reply in replied])
        live = [(episode, step) for episode, step in steps if not step.done]


async def _reply(episode: Episode, step: Step) -> Reply:
    episode.policy.messages += step.messages
    reply = await episode.policy.ask(step.view)
    episode.policy.keep(reply)
    episode.replies.append(reply)
    episode.step_rewards.append(0.0)
    return reply


async def _step(episode: Episode, reply: Reply) -> Step:
    step = await episode.environment.step(reply.text, reply.truncated)
    episode.step_rewards[-1] = step.reward
    return step


async def _round(moves: list[tuple[Episode, Coroutine[Any, Any, T]]]) -> list[tuple[Episode, T]]:
    """Make all the moves at once. An interrupted episode ends and drops out."""

    async def attempt(episode: Episode, move: Coroutine[Any, Any, T]) -> tuple[Episode, T] | None:
        try:
            return episode, await move
        except Interruption as cause:
            episode.environment.interrupt(cause)
            return None

    return [made for made in await asyncio.gather(*(attempt(*move) for move in moves)) if made]

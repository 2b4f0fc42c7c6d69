"""Plays episodes side by side, so that a local model answers many of them in one batch."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from ..hosting import run
from ..protocols import AsyncEnvironment, Conversation, Interruption, Reply, Step, Tokens, as_messages
from .batching import Scheduler

T = TypeVar("T")


@dataclass(eq=False)
class Episode:
    """An environment, the policy's side of it, and the replies that the policy gave."""

    environment: AsyncEnvironment
    policy: Conversation
    replies: list[Reply] = field(default_factory=list)
    step_rewards: list[float] = field(default_factory=list)  # one for each reply
    opening: int = 0  # how many messages came before the first reply
    forks_at: int = 0  # how many replies it is to share with the episode before it

    @property
    def waits(self) -> bool:
        """Whether either side may wait for something outside the rollout's own thread."""
        return self.environment.waits or getattr(self.policy.player, "waits", False)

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
        messages = [message.as_dict() for message in self.policy.messages]
        return messages[: self.opening], messages[self.opening :]


def play(episodes: Sequence[Episode], idle: Callable[[], object] = lambda: None) -> None:
    """Play every episode to its end. `idle` is called while all of them are waiting."""
    run(_play(episodes, idle))


async def _play(episodes: Sequence[Episode], idle: Callable[[], object]) -> None:
    tasks = {asyncio.create_task(_take_turns(episode)): episode.waits for episode in episodes}
    try:
        await Scheduler(tasks, idle).run()
    except BaseException:  # a server must get its sessions back
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(each.environment.close(None) for each in episodes), return_exceptions=True)
        raise


async def _take_turns(episode: Episode) -> None:
    step = await _move(episode, None)
    while step:
        step = await _move(episode, await _reply(episode, step))


async def _reply(episode: Episode, step: Step) -> Reply | Interruption:
    try:
        reply = await episode.policy.ask(step.view)
    except Interruption as cause:
        return cause
    episode.policy.keep(reply)
    episode.replies.append(reply)
    episode.step_rewards.append(0.0)
    return reply


async def _move(episode: Episode, reply: Reply | Interruption | None) -> Step | None:
    """The environment's answer, or its opening. None once the episode is over."""
    environment = episode.environment
    try:
        if isinstance(reply, Interruption):
            raise reply
        step = await (environment.step(reply) if reply else environment.reset())
    except Interruption as cause:
        await environment.close(cause)
        return None
    if not (reply and step.done):
        episode.policy.messages += as_messages(step.messages)
    if reply:
        episode.step_rewards[-1] = step.reward
    else:
        episode.opening = len(episode.policy.messages)
    if step.done:
        await environment.close(None)
    return None if step.done else step


def in_batches(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]

"""Forks: episodes of a group that begin as one, because they draw their first replies from the same seeds.

Where a group forks is settled before it is played. So each episode, taken alone, is as likely as any that the policy
plays by itself, and a mean over them needs no correction. One that was to fork after the end is a copy, and costs no
tokens.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..protocols import Interruption, Player, Reply, Request, derive_seed
from .batching import Cue

LEAVES = 4  # of one tree, in a group that is large enough for two


@dataclass(frozen=True)
class Forks:
    lengths: list[int]  # of the last batch's episodes, in replies

    def of_group(self, size: int, seed: int) -> list[int]:
        """For each episode, how many replies it is to share with the one before it."""
        rng, trees = random.Random(derive_seed(seed, "forks")), max(size // LEAVES, 2)
        lengths = [1 if index * trees % size < trees else rng.choice(self.lengths) for index in range(size)]
        return [rng.randrange(1, length) if length > 1 else 0 for length in lengths]


def writer_of(shared: Sequence[int], index: int, turn: int) -> int:
    """The first episode of the group that has this one's reply at that turn."""
    while shared[index] > turn:
        index -= 1
    return index


@dataclass
class _Answer:
    cue: Cue
    outcome: Reply | Interruption | None = None


Answers = dict[tuple[object, ...], _Answer]


@dataclass(frozen=True)
class Sharing:
    """A player that is asked once for all the episodes that make the same request with the same seed."""

    player: Player
    answers: Answers  # of a whole batch
    seeds: Sequence[int] = ()  # for its first replies, in place of the episode's

    @property
    def waits(self) -> bool:
        return getattr(self.player, "waits", False)

    async def reply(self, request: Request) -> Reply:
        if request.draw < len(self.seeds):
            request = replace(request, seed=self.seeds[request.draw])
        key = request.seed, request.draw, *(message.content for message in request.messages)
        if answer := self.answers.get(key):
            await answer.cue.wait()
        else:
            answer = self.answers[key] = _Answer(Cue())
            try:
                answer.outcome = await self.player.reply(request)
            except Interruption as cause:
                answer.outcome = cause
            answer.cue.give()
        if isinstance(answer.outcome, Reply):
            return answer.outcome
        raise answer.outcome or Interruption

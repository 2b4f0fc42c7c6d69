"""The step of a 9B recipe, which is counted without a GPU and timed on one: episodes of set lengths, in tokens."""

import random
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import workload

from negotiation_trl.games.grammar import ANSWER_TOKENS
from negotiation_trl.games.thinking import THINK_CLOSE, THINK_OPEN
from negotiation_trl.players.local.sampler import Draft
from negotiation_trl.protocols import Message, Reply, Step
from negotiation_trl.run.memory import Estimate, Shape, estimate
from negotiation_trl.training.weights.frozen import Copies

# A reply thinks to its limit, is closed by force, and then answers.
OPENING, SYSTEM, FORCED, ANSWER, HEARD = 900, 300, 5, 45, 60
FORCED_FINISH = f"{THINK_CLOSE} {workload.words(FORCED - 1)}"
EPISODES_BY_TURNS = {1: 6, 2: 23, 3: 19, 4: 10, 5: 4, 6: 2}  # of 64, for a mean of 2.8


@dataclass
class Haggling(workload.FixedTurns):
    turns: int = 0

    async def reset(self) -> Step:
        return Step(opening("buyer", self.product))

    async def step(self, reply: Reply) -> Step:
        self.seller.messages.append(self._heard())
        self.seller.keep(await self.seller.ask(None))
        return Step([self._heard()], done=self.seller.draws == self.turns)

    def _heard(self) -> Message:
        return Message("user", workload.words(HEARD - 4, self.seller.seed, len(self.seller.messages)))


def opening(role: str, product: object) -> list[Message]:
    """The template adds two tokens to a message, and two before a reply."""
    system = Message("system", workload.words(SYSTEM - 2, role))
    return [system, Message("user", workload.words(OPENING - SYSTEM - 4, product))]


def typical_turns(episodes: int) -> list[int]:
    some = [turns for turns, count in EPISODES_BY_TURNS.items() for _ in range(count)]
    turns = [some[number * len(some) // episodes] for number in range(episodes)]
    random.Random(0).shuffle(turns)
    return turns


def thinking_tokenizer(vocabulary: int) -> Any:
    tokenizer = workload.build_tokenizer(vocabulary - 2)
    tokenizer.add_tokens([THINK_OPEN, THINK_CLOSE])
    tokenizer.chat_template = workload.TEMPLATE.replace("<|assistant|> ", f"<|assistant|> {THINK_OPEN}")
    return tokenizer


def replies_ending_at(length: Callable[[], int]) -> AbstractContextManager[object]:
    """A random model would never stop."""
    add = Draft.add

    def ending_on_time(draft: Draft, id_: int, logprob: float, stop_ids: Collection[int]) -> None:
        add(draft, min(stop_ids) if len(draft.ids) == length() - 1 else id_, logprob, stop_ids)

    return patch.object(Draft, "add", ending_on_time)


def estimated(copies: Copies, shape: Shape) -> Estimate:
    """As a dry run would."""
    plan = copies.plan
    longest = plan.max_context_length + plan.reply_limit + FORCED + ANSWER_TOKENS
    return estimate(copies, shape, [], OPENING, longest, plan.max_turns)

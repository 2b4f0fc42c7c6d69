"""Hosts a user's environment: runs it in its own thread, checks what it says, and keeps its transcript."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from ..errors import InputError, located
from ..hosting import call
from ..protocols import (
    LARGEST_REWARD,
    ContextFull,
    Environment,
    Feedback,
    Interruption,
    Reply,
    Row,
    Step,
    Unavailable,
    as_messages,
    well_formed,
)
from ..storage.formats import Record
from ..terminal import say_once
from .fields import check_done, check_reward, check_text
from .transcript import Transcript, as_record, write_feedback

MakeEnvironment = Callable[[Record, int], Environment]  # from a row and its group's seed


def check_maker(make: MakeEnvironment) -> None:
    try:
        inspect.signature(make).bind({}, 0)
    except TypeError:
        raise InputError("`environment` must be a class or a function that takes a row and a seed.") from None


class RecordedEnvironment:
    """A subclass says what happens. An episode that is cut off by a limit keeps what it has earned."""

    waits = False

    def __init__(self, seed: int, max_turns: int | None) -> None:
        self.result, self._max_turns = Transcript(seed, reward=0.0), max_turns

    async def _open(self) -> Step:
        raise NotImplementedError

    async def _answer(self, reply: Reply) -> Step:
        raise NotImplementedError

    async def reset(self) -> Step:
        step = self._note(await self._open())
        self.result.opening = len(self.result.messages)
        return step

    async def step(self, reply: Reply) -> Step:
        result = self.result
        result.messages.append({"role": "assistant", "content": reply.text})
        step = self._note(await self._answer(reply))
        result.step_rewards.append(step.reward)
        result.reward = sum(result.step_rewards)
        if not step.done and len(result.step_rewards) == self._max_turns:
            say_once(f"Some episodes are cut off after `max_turns`, which is {self._max_turns}.")
            result.outcome = "timeout"
            return Step(reward=step.reward, done=True)
        return step

    def _note(self, step: Step) -> Step:
        result, messages = self.result, as_messages(step.messages)
        if not messages and not step.done:
            raise InputError("a `Step` that is not `done` needs `messages` for the model to answer.")
        result.messages += [as_record(message) for message in messages]
        result.outcome = well_formed(step.outcome) or result.outcome
        result.feedback = "\n".join(filter(None, [result.feedback, well_formed(step.feedback)])) or None
        return Step(messages, float(step.reward), bool(step.done), view=step.view)

    async def close(self, cause: Interruption | None) -> None:
        if isinstance(cause, ContextFull):
            self.result.outcome = "context_full"
        elif cause:
            self.result.outcome = "unscored"
        if self.result.outcome == "unscored" or not self.result.step_rewards:  # with no reply, nothing was tried
            self.result.reward = None

    def feedback(self, group: Sequence[Transcript], max_chars: int | None = None) -> Feedback:
        return write_feedback(self.result, group, max_chars)


class HostedEnvironment(RecordedEnvironment):
    waits = True

    def __init__(self, make: MakeEnvironment, row: Row, seed: int, max_turns: int) -> None:
        super().__init__(seed, max_turns)
        self._make, self._row = make, row
        self._thread = ThreadPoolExecutor(1)
        self._environment: Environment | None = None

    async def _open(self) -> Step:
        await call(self._thread, self._build)
        return await self._call("reset")

    def _build(self) -> None:
        self._environment = self._make(copy.deepcopy(dict(self._row)), self.result.seed)

    async def _answer(self, reply: Reply) -> Step:
        return await self._call("step", reply)

    async def _call(self, name: str, *arguments: object) -> Step:
        place = f"{type(self._environment).__name__}.{name}"
        if not callable(method := getattr(self._environment, name, None)):
            raise InputError(f"{place} does not exist. `environment` must return an object with `reset` and `step`.")
        step = await call(self._thread, method, *arguments)
        with located(place):
            if not isinstance(step, Step):
                raise InputError(f"it must return a `Step`, and gave {step!r:.80}.")
            check_reward(step.reward)
            # Any other object, such as a count or a match, says by itself whether it is true.
            if isinstance(step.done, str | bytes | list | dict) or math.prod(getattr(step.done, "shape", ())) != 1:
                check_done(step.done)
            check_text("outcome", step.outcome)
            check_text("feedback", step.feedback)
            as_messages(step.messages)
        if not abs(step.reward) <= LARGEST_REWARD:
            say_once(f"{place} gave a reward that is not finite. Such episodes are unscored.")
            raise Unavailable
        return step

    async def close(self, cause: Interruption | None) -> None:
        environment, self._environment = self._environment, None
        await super().close(cause)
        if close := getattr(environment, "close", None):
            await call(self._thread, close)
        self._thread.shutdown(wait=False)

"""A user's environment: runs it in its own thread, checks what it says, and keeps its transcript and hindsight."""

import copy
import inspect
import math
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NoReturn

from ..errors import InputError, located
from ..hosting import call
from ..protocols import (
    LARGEST_REWARD,
    ContextFull,
    DetailedMessage,
    Environment,
    Feedback,
    Interruption,
    Message,
    Reply,
    Row,
    Step,
    Unavailable,
    as_messages,
    is_better,
    strip_thinking,
    well_formed,
)
from ..storage.files import as_stored
from ..storage.formats import EPISODES, Record
from ..terminal import printable, say_once

MakeEnvironment = Callable[[Record, int], Environment]  # from a row and its group's seed
MAX_CHARS = 4000
_INSTRUCTION = "With this in mind, write your next reply."
_SECRET_WORDS = {"KEY", "PASSWORD", "SECRET", "TOKEN"}  # in the name of an environment variable
_KEYS = [
    r"\bsk-[\w-]{20,}",  # OpenAI, Anthropic
    r"\b(?:hf|api_org|gh[oprsu])_[^\W_]{30,}",  # Hugging Face, GitHub
    r"\bgithub_pat_\w{22,}",
    r"\bAIza[\w-]{35}",  # Google
    r"\bA[KS]IA[A-Z\d]{16}\b",  # AWS
    r"\bxox[abprs]-[\w-]{10,}",  # Slack
    r"-{5}BEGIN[A-Z ]+PRIVATE KEY-{5}.*?(?:END[A-Z ]+PRIVATE KEY-{5}|\Z)",
]


@dataclass
class Transcript:
    seed: int
    messages: list[Record] = field(default_factory=list)
    opening: int = 0  # how many messages came before the first reply
    step_rewards: list[float] = field(default_factory=list)
    reward: float | None = None
    outcome: str = "done"
    feedback: str | None = None

    def record(self, **extras: object) -> Record:
        return EPISODES.stamped(redacted(extras | vars(self)))

    def __str__(self) -> str:
        lines = [f"{each['role']}: {each['content']}" for each in self.messages]
        return "\n".join(map(printable, redacted([*lines, f"{self.outcome}, reward {self.reward}"])))


def redacted(logged: Any) -> Any:
    """Without keys, which a model with a shell may print. TRL's own function would take seconds to import."""
    values = [value for name, value in os.environ.items() if _SECRET_WORDS & {*name.upper().split("_")}]
    own = sorted((value for value in values if len(value) >= 8), key=len, reverse=True)  # "true" is no secret
    secret = re.compile("|".join([*map(re.escape, own), *_KEYS]), re.ASCII | re.DOTALL)

    def clean(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: clean(each) for key, each in part.items()}
        if isinstance(part, list):
            return list(map(clean, part))
        return secret.sub("<REDACTED>", part) if isinstance(part, str) else part

    return clean(logged)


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


def refuse(name: str, value: object, wanted: str) -> NoReturn:
    raise InputError(f"`{name}` is {value!r:.80}; it must be {wanted}.")


def check_done(done: object) -> None:
    """Not by `bool`, to which "false" is true. NumPy's and torch's single values pass."""
    single = isinstance(done, Real) or getattr(done, "shape", None) == ()
    if done is not None and not (single and done in (0, 1)):
        refuse("done", done, "true or false")


def check_reward(reward: object) -> None:
    if not isinstance(reward, Real):
        raise InputError(f"`reward` is {reward!r:.80}; a reward is a number.")


def check_text(name: str, text: object) -> None:
    if not isinstance(text, str | None):
        refuse(name, text, "text")


def as_record(message: Message) -> Record:
    """For the log: its text in one piece, and whatever else it has."""
    if not isinstance(message, DetailedMessage):
        return message.as_dict()
    details = {key: value for key, value in message.given.items() if value is not None and key != "content"}
    return as_stored(details) | {"content": message.content}


def write_feedback(episode: Transcript, group: Sequence[Transcript], max_chars: int | None = None) -> Feedback:
    """The environment's own words or else the grade, and the best attempt of the group."""
    rewards = [each.reward for each in group if each.reward is not None]
    differ = bool(rewards) and is_better(max(rewards), min(rewards))
    if episode.reward is None or not rewards or not (differ or episode.feedback):  # a grade that all share says nothing
        return Feedback("", has_demonstration=False)
    grade = f"It earned {episode.reward:.3g}, where attempts earned from {min(rewards):.3g} to {max(rewards):.3g}."
    parts = ["Hindsight on one attempt at this task:", episode.feedback or grade]
    best = next(
        each for each in [episode, *group] if each.reward is not None and not is_better(max(rewards), each.reward)
    )
    heading = (
        "That attempt was the best, and went like this:" if best is episode else "A better attempt went like this:"
    )
    room = (max_chars or MAX_CHARS) - len("\n".join([*parts, heading, "", _INSTRUCTION]))
    shown = _shortened(_said(best), room) if differ else ""
    return Feedback("\n".join([*parts, *([heading, shown] if shown else []), _INSTRUCTION]), bool(shown))


def _said(episode: Transcript) -> str:
    said = episode.messages[episode.opening :]
    if len(said) == 1:
        return strip_thinking(said[0]["content"]).strip()
    return "\n".join(
        f"You: {strip_thinking(each['content']).strip()}"
        if each["role"] == "assistant"
        else f"Answer: {each['content']}"
        for each in said
    )


def _shortened(text: str, room: int) -> str:
    if len(text) <= room:
        return text
    kept = (room - 1) // 2
    return f"{text[:kept]}…{text[-kept:]}" if kept >= 20 else ""

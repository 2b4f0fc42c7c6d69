"""The seams between the parts: messages, players and environments."""

import hashlib
import math
import re
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from .errors import InputError, check_choice

Row = Mapping[str, Any]  # of a dataset
ROUNDING = 4 * 2.0**-23  # rewards pass through fp32, so closer ones than this share of their size are equal
LARGEST_REWARD = 3.4e38  # for the same reason
MOST_REPLY_CHARS = 4_000_000  # a longer reply is unreadable
_THINK_TAG = re.compile(r"(</?think>)", re.IGNORECASE | re.ASCII)
_ONLY_TEXT = "a message needs a `role`, and text as its `content`. Images are not supported."


@dataclass(frozen=True)
class Tokens:
    """One turn of a local model: the very ids that it saw and wrote."""

    context: tuple[int, ...]
    reply: tuple[int, ...]
    # One for each id of `reply`: the sampler's log-prob, or None where the token is not to be trained.
    logprobs: tuple[float | None, ...]
    # Under a grammar, one for each id of `reply`: a bit for each token that could have been drawn in its place.
    masks: tuple[bytes | None, ...] = ()

    @property
    def trained(self) -> list[int]:
        """The indices into `reply` that the loss covers."""
        return [index for index, logprob in enumerate(self.logprobs) if logprob is not None]


def completion_ids(turns: Sequence[Tokens]) -> tuple[int, ...]:
    """All that follows an episode's prompt, the environment's answers too."""
    return (turns[-1].context + turns[-1].reply)[len(turns[0].context) :] if turns else ()


@dataclass(frozen=True)
class Message:
    """One message of a conversation. It can be read as a dict too, as in `message["content"]`.

    Args:
        role: Who wrote it, in the words of chat templates.
        content: Its text.
    """

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    tokens: Tokens | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "content", well_formed(self.content))

    def __getitem__(self, key: str) -> Any:
        return self.as_dict()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.as_dict())

    def keys(self) -> list[str]:
        """As a dict's, so that `dict(message)` works."""
        return list(self)

    def get(self, key: str, default: Any = None) -> Any:
        """As a dict's.

        Args:
            key: "role" or "content".
            default: For a key that it lacks.
        """
        return self.as_dict().get(key, default)

    def as_dict(self) -> dict[str, Any]:
        """The message as chat templates and OpenAI-compatible servers take it."""
        return {"role": self.role, "content": self.content}


@dataclass(frozen=True)
class DetailedMessage(Message):
    """One that was given with more than a role and a text: tool calls, a name, or its text in parts."""

    given: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[Mapping[str, Any]] = ()  # their schemas, on a conversation's first message

    def as_dict(self) -> dict[str, Any]:
        """As it was given, with any text that has since been put after its own."""
        parts = self.given.get("content")
        if self.content == (own := text_of(parts or "")):
            return dict(self.given)
        if isinstance(parts, list) and self.content.startswith(own):
            return {**self.given, "content": [*parts, {"type": "text", "text": self.content[len(own) :]}]}
        return {**self.given, "content": self.content}


@dataclass(frozen=True)
class TokenBudget:
    """As the `view` of a step: the next reply may be no longer than `tokens`."""

    tokens: int
    context: tuple[int, ...]  # the ids before that reply, which had to be built to count them


@dataclass(frozen=True)
class Pattern:
    """Some texts, such as the actions that a game allows now."""

    regex: str
    longest: int  # in bytes


@dataclass(frozen=True)
class Reply:
    """What a player wrote in one turn.

    Args:
        text: The whole reply, with any thinking.
        truncated: Whether it was cut off at its token limit.
        token_count: How many tokens it took, if the player knows.
        written: What a model wrote under `offers_in: percent`. `text` is then its talk and its action in money.
    """

    text: str
    truncated: bool = False
    token_count: int | None = None
    tokens: Tokens | None = None
    written: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", well_formed(self.text))


@dataclass(frozen=True)
class Request:
    """What a player is asked to answer.

    Args:
        messages: This side's conversation so far.
        seed: A seed that is fixed for this side of the episode.
        draw: How many replies this side was asked for before, discarded ones included.
        view: What the messages say, as data, so that a scripted player need not parse them.
        legal: For a model under `legal_moves`, the actions that it may take.
    """

    messages: tuple[Message, ...]
    seed: int
    draw: int
    view: Any = None
    legal: Pattern | None = None


class Interruption(Exception):
    """The episode cannot go on, and the run can."""


class ContextFull(Interruption):
    """The prompt would pass the context limit."""


class Unavailable(Interruption):
    """Raise it from a player or an environment when something outside has failed.

    The episode is then `unscored`: it is counted, and left out of all means and of the loss. The run goes on.
    """


class Player(Protocol):
    """Writes one side's replies. An object with this method can stand wherever a player spec does.

    Example:
    ```python
    from negotiation_trl import Reply, evaluate

    class NeverBudges:
        def reply(self, request):
            return Reply(f"Action: [SELL] ${request.view.list_price / 100:.2f}")

    evaluate("scripted", NeverBudges(), "demo", output_dir="runs/never-budges", episodes=1)
    ```
    """

    async def reply(self, request: Request) -> Reply:
        """Answer one turn. It may be plain or `async`, and many episodes call it at once.

        Args:
            request: The conversation so far, with its seed.
        """


@dataclass
class Conversation:
    """One side's history in one episode. It only grows at its end."""

    player: Player
    seed: int
    messages: list[Message] = field(default_factory=list)
    draws: int = 0

    async def ask(self, view: object) -> Reply:
        request = Request(tuple(self.messages), self.seed, self.draws, view)
        self.draws += 1
        return await self.player.reply(request)

    def keep(self, reply: Reply) -> None:
        self.messages.append(Message("assistant", reply.written or reply.text, reply.tokens))


@dataclass(frozen=True)
class Step:
    """What an environment tells the policy next.

    Args:
        messages: What the model reads next: a list of messages, or a string as one user message.
        reward: The reward for this step. An episode earns the sum over its steps.
        done: Whether the episode is over.
        outcome: A word for how the episode ended, which gets the metric `outcome/WORD`.
        feedback: Hindsight on the episode, which only the teacher reads.
        view: What the messages say, as data. A scripted player gets it as its request's `view`.
    """

    messages: str | Sequence[Message | Mapping[str, Any]] = ()
    reward: float = 0.0
    done: bool = False
    outcome: str | None = None
    feedback: str | None = None
    view: Any = None


class Environment(Protocol):
    """One episode of a task of your own. It speaks in messages, and never sees a token.

    The trainer's `environment` makes one from a dataset row and a seed. Its methods may be plain or `async`. If it
    has `close()`, that is called however the episode ends.

    Example:
    ```python
    from negotiation_trl import Reply, Step

    class Quiz:
        def __init__(self, row, seed):
            self.row = row

        def reset(self):
            return Step(self.row["question"])

        def step(self, reply):
            answer = self.row["answer"]
            return Step(reward=float(answer in reply.text), done=True, feedback=f"The answer is {answer}.")

    quiz = Quiz({"question": "What is 2 + 2?", "answer": "4"}, seed=0)
    assert quiz.step(Reply("It is 4.")).reward == 1
    ```
    """

    def reset(self) -> Step | Awaitable[Step]:
        """Begin the episode, and return the messages that open it."""

    def step(self, reply: Reply) -> Step | Awaitable[Step]:
        """Answer the policy with the next messages, or end the episode.

        Args:
            reply: What the policy wrote.
        """


@dataclass(frozen=True)
class Advice:
    """What the teacher reads before one turn, and how much its view of that turn counts."""

    text: str
    weight: float = 1.0

    def __bool__(self) -> bool:
        return bool(self.weight and self.text.strip())


@dataclass(frozen=True)
class Feedback:
    """Hindsight on one episode: `text` for every turn at weight 1, unless `by_turn` has advice for each."""

    text: str
    has_demonstration: bool = False
    by_turn: tuple[Advice, ...] | None = None  # one for each reply of the policy

    def for_turns(self, count: int) -> Sequence[Advice]:
        return [Advice(self.text)] * count if self.by_turn is None else self.by_turn


class Result(Protocol):
    """A finished episode. It is pickled when a group spans ranks."""

    @property
    def reward(self) -> float | None: ...


class AsyncEnvironment(Protocol):
    """An environment as a rollout needs it: asynchronous, and keeping its own result."""

    @property
    def result(self) -> Result: ...

    @property
    def waits(self) -> bool:
        """Whether a step waits for something outside the rollout's own thread, and so may be slow."""

    async def reset(self) -> Step: ...

    async def step(self, reply: Reply) -> Step: ...

    async def close(self, cause: Interruption | None) -> None:
        """The episode has ended, or `cause` has cut it short."""

    def feedback(self, group: Sequence[Any], max_chars: int | None = None) -> Feedback:
        """Hindsight on this episode, given the results of its whole group."""


def as_messages(given: object) -> list[Message]:
    if isinstance(given, str):
        return [Message("user", given)]
    if not isinstance(given, Sequence):
        raise InputError(f"messages are a string or a list, and not a {type(given).__name__}.")
    return [_as_message(each) for each in given]


def _as_message(given: object) -> Message:
    message = given
    if isinstance(given, Mapping):
        role, content = given.get("role", ""), given.get("content")
        if isinstance(content, str) and given.keys() <= {"role", "content"}:
            message = Message(role, content)
        else:
            text = text_of(content or "" if given.get("tool_calls") else content)
            message = DetailedMessage(role, text, given=well_formed(dict(given)))
    if not isinstance(message, Message) or not isinstance(message.content, str):
        raise InputError(_ONLY_TEXT)
    check_choice("role", message.role, ["system", "developer", "user", "assistant", "tool"])
    return message


def text_of(content: object) -> str:
    """A message's content is a text, or a list of parts such as {"type": "text", "text": "Hello"}."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        return "".join(part["text"] for part in content)
    raise InputError(_ONLY_TEXT)


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def well_formed(value: Any) -> Any:
    """A copy of a text, or of lists and dicts, that UTF-8 can hold: half an emoji, as JSON allows, becomes a "?"."""
    if isinstance(value, str) and not value.isascii():
        halves_joined = value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        return halves_joined.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {well_formed(key): well_formed(each) for key, each in value.items()}
    return [well_formed(each) for each in value] if isinstance(value, list) else value


def strip_thinking(text: str) -> str:
    """Of a reply, in which a local model's own markers have become `<think>` tags."""
    kept: list[str] = []
    thinking = False
    for piece in _THINK_TAG.split(text):
        if piece.lower() == "<think>":
            thinking = True
        elif piece.lower() == "</think>":
            if not thinking:  # the chat template opened it, so all so far was thought
                kept.clear()
            thinking = False
        elif not thinking:
            kept.append(piece)
    return "".join(kept)


def is_better(reward: float, other: float) -> bool:
    """By more than rounding."""
    return reward > other and not math.isclose(reward, other, rel_tol=ROUNDING)


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone, on any machine and in any process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big")

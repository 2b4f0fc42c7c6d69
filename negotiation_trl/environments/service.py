"""An environment behind a server: its actions and sessions, and what becomes of an episode when it fails."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from threading import Condition, Semaphore
from typing import Any, Protocol

from ..errors import InputError, check_count, check_number, located
from ..players.outages import Fault, Patience, never
from ..players.spec import check_url
from ..protocols import MOST_REPLY_CHARS, Reply, Step, Unavailable, as_messages, strip_thinking
from ..storage.files import as_stored
from ..storage.formats import Record
from ..terminal import say_once
from .hosted import check_done, check_reward, refuse

FAILURES_THAT_MEAN_DOWN = 256  # episodes in a row
LONGEST_PAUSE = 2.0  # seconds between tries for a free session
OUTAGE_TIMEOUTS = 10  # by default, an outage may last for so many time-outs
INVALID_RESET = "Invalid reset"  # how the served game says so, since OpenEnv gives all its errors one code
_FENCED = re.compile(r"^ {0,3}```[\w-]*|```[ \t\r]*$", re.MULTILINE)


class Full(Exception):
    """The server takes no more sessions just now."""


class Unreachable(Exception):
    """No connection was made, so nothing was sent."""


class Rejected(Exception):
    """The server read the request and found it invalid."""


class _Crowded(Fault):
    """The server is full, and none of its sessions is this client's."""


@dataclass(frozen=True)
class Answer:
    """As the server sent it."""

    observation: Any
    reward: Any
    done: Any


class Connection(Protocol):
    """One session. It raises the errors above, or `Unavailable`."""

    def reset(self, task: Record) -> Answer: ...

    def step(self, action: Record) -> Answer: ...

    def close(self, finished: bool) -> None: ...


def json_action(reply: str) -> Record | None:
    """Return the JSON object in a reply, or None unless there is exactly one. It is the clients' default `to_action`.

    Args:
        reply: A model's text. Thinking and code fences are ignored, and so are words around the object, so long as
            they hold no brace.

    Example:
    ```python
    from negotiation_trl import json_action

    assert json_action('I will ask. {"question": "Where?"}') == {"question": "Where?"}
    assert json_action("I will ask.") is None
    ```
    """
    text = strip_thinking(reply) if len(reply) <= MOST_REPLY_CHARS else ""
    if len(pieces := _FENCED.split(text)) >= 3:
        text = pieces[-2]
    try:
        action = json.loads(text[text.index("{") : text.rindex("}") + 1])
    except (ValueError, RecursionError):
        return None
    return action if is_sendable(action) else None


def is_sendable(action: object) -> bool:
    """NaN, a lone surrogate or deep nesting would make the server fail, and so spare the model its penalty."""
    try:
        json.dumps(action, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return False
    return isinstance(action, dict) and is_shallow(action)


def is_shallow(value: object) -> bool:
    """Whether code that walks it by recursion is safe."""
    level = [value]
    for _ in range(32):
        lists = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [inner for each in lists for inner in each]
    return not level


def show_observation(observation: Any) -> Any:
    """Its `messages`, or else the whole of it as JSON, less what is not meant for the model."""
    if observation is None:
        refuse("observation", None, "something for the model to read, until the episode is `done`")
    if isinstance(observation, Mapping):
        if isinstance(observation.get("messages"), list):
            return observation["messages"]
        observation = {key: value for key, value in observation.items() if key not in ("metadata", "feedback")}
    return observation if isinstance(observation, str) else json.dumps(observation, ensure_ascii=False)


class Service:
    """
    Args:
        url: The server's address.
        to_messages: Turns an observation into a string or a list of messages. By default these are its `messages`, or
            else its JSON.
        to_action: Turns a reply's text, without its thinking, into an action, or None if it is unreadable.
        max_sessions: The most sessions that one process holds open. A server that takes fewer is waited for.
        timeout: Seconds for one request.
        unreadable_reward: The reward for a reply that is cut off, has no action, or has one that the server refuses.
        headers: HTTP headers, such as a key. They are sent with each request, and stored nowhere.
        outage_timeout: Seconds to wait for a server that is down, or full of other clients' sessions. By default ten
            times `timeout`.
    """

    def __init__(
        self,
        url: str,
        *,
        to_messages: Callable[[Any], Any] = show_observation,
        to_action: Callable[[str], Record | None] = json_action,
        max_sessions: int = 64,
        timeout: float = 60.0,
        unreadable_reward: float = -1.0,
        headers: Mapping[str, str] | None = None,
        outage_timeout: float | None = None,
    ) -> None:
        with located(type(self).__name__):
            check_url(url, "http://localhost:8000", "`headers`")
            check_count("max_sessions", max_sessions)
            check_number("timeout", timeout, 0.01, 1e6)
            outage_timeout = OUTAGE_TIMEOUTS * timeout if outage_timeout is None else outage_timeout
            check_number("outage_timeout", outage_timeout, 0, 1e7)
            check_number("unreadable_reward", unreadable_reward, -1e9, 1e9)
        self._url, self._timeout, self._headers = url.rstrip("/"), timeout, dict(headers or {})
        self._to_messages, self._to_action, self._unreadable_reward = to_messages, to_action, unreadable_reward
        self._slots, self._freed = Semaphore(max_sessions), Condition()
        self._patience = Patience(self._url, outage_timeout)
        self._opened: Record | None = None  # the latest task that the server took
        self._open_sessions = self._failures_in_a_row = 0

    def __call__(self, row: Mapping[str, Any], seed: int) -> "Session":
        return Session(self, as_stored({**row, "seed": seed}))

    def _connect(self) -> Connection:
        raise NotImplementedError

    def _open(self, task: Record) -> tuple[Connection, Answer]:
        """A reset changes no episode, so it is tried until there is room, or the server is back."""
        reset = partial(self._reset, task)
        try:
            opened = self._patience.insist(reset, self._still_works) if self._opened else self._first(reset)
        except Unavailable as error:
            self._note_unscored(error)
            raise
        with self._freed:
            self._opened = task
            self._open_sessions += 1
        return opened

    def _first(self, reset: Callable[[], tuple[Connection, Answer]]) -> tuple[Connection, Answer]:
        """A server that is merely full is known to be there."""

        def unless_full() -> tuple[Connection, Answer] | None:
            try:
                return reset()
            except _Crowded:
                return None

        return self._patience.first_contact(unless_full) or self._patience.insist(reset, self._still_works)

    def _reset(self, task: Record) -> tuple[Connection, Answer]:
        pause = 0.01
        while True:
            connection = self._connect()
            try:
                return connection, self._heard(connection.reset, task)
            except (Full, Unreachable, Rejected, Unavailable, InputError) as error:
                connection.close(finished=True)
                if not isinstance(error, Full) or not self._open_sessions:
                    raise self._meaning(error) from None
            with self._freed:
                pause = 0.01 if self._freed.wait(pause) else min(2 * pause, LONGEST_PAUSE)

    def _meaning(self, error: Exception) -> Exception:
        """Of a failed reset."""
        if isinstance(error, Full):
            return _Crowded(f"{error!s:.200}: it has stayed full of other clients' sessions", strikes=None)
        if isinstance(error, Unreachable):
            return Fault(f"{error!s:.200}", strikes=None)
        if isinstance(error, Rejected):
            return InputError(f"{self._url} refused a reset ({error!s:.300}). It is sent a row's columns and `seed`.")
        return Fault(f"{error!s:.200}") if isinstance(error, Unavailable) else error

    def _still_works(self) -> bool:
        if self._opened is None:
            return False
        try:
            connection, _ = self._reset(self._opened)
        except Fault:
            return False
        connection.close(finished=False)
        return True

    def _step(self, connection: Connection, action: Record) -> Answer:
        """An action is sent again only if no connection was made: otherwise the server may have taken it."""

        def send() -> Answer:
            try:
                return self._heard(connection.step, action)
            except Unreachable as error:
                raise self._meaning(error) from None

        try:
            return self._patience.insist(send, works=never)
        except (Full, Unavailable) as error:
            self._note_unscored(error)
            raise Unavailable(str(error)) from None

    def _note_unscored(self, error: Exception) -> None:
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= FAILURES_THAT_MEAN_DOWN:
            raise InputError(f"{self._url} keeps failing, last with: {error}. See the server's log.") from None
        say_once(f"{self._url} failed, so an episode is unscored: {error!s:.200}")

    def _heard(self, request: Callable[[Any], Answer], body: Record) -> Answer:
        answer = request(body)
        # A wrong type is the server's bug. Leaving out just the episodes that meet it would skew the advantages.
        with located(f"An answer of {self._url}"):
            check_done(answer.done)
            if answer.reward is not None:
                check_reward(answer.reward)
        if answer.done:
            self._failures_in_a_row = 0
        return answer

    def _release(self, was_open: bool) -> None:
        self._slots.release()
        with self._freed:
            self._open_sessions -= was_open
            self._freed.notify()


class Session:
    """One episode."""

    def __init__(self, service: Service, task: Record) -> None:
        self._service, self._task = service, task
        self._connection: Connection | None = None
        self._scored = self._finished = False

    def reset(self) -> Step:
        self._service._slots.acquire()
        try:
            self._connection, answer = self._service._open(self._task)
        except BaseException:
            self._service._release(was_open=False)
            raise
        return self._as_step(answer)

    def step(self, reply: Reply) -> Step:
        assert self._connection is not None
        if reply.truncated:
            return self._penalty("truncated", "A reply was cut off at the length limit. Be brief.")
        if (action := self._read(reply.text)) is None:
            return self._penalty("unreadable", "A reply held no action that could be read.")
        try:
            return self._as_step(self._service._step(self._connection, action))
        except Rejected as error:
            say_once(f"{self._service._url} finds some actions invalid. Those episodes end as `unreadable`.")
            return self._penalty("unreadable", f"An action was refused: {error!s:.300}")

    def close(self) -> None:
        if self._connection:
            self._connection.close(self._finished)
            self._connection = None
            self._service._release(was_open=True)

    def _read(self, text: str) -> Record | None:
        try:
            action = self._service._to_action(strip_thinking(text).strip())
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            say_once(f"`to_action` raised {type(error).__name__} on some replies, which count as unreadable.")
            return None
        return action if is_sendable(action) else None

    def _penalty(self, outcome: str, feedback: str) -> Step:
        return Step(reward=self._service._unreadable_reward, done=True, outcome=outcome, feedback=feedback)

    def _as_step(self, answer: Answer) -> Step:
        self._finished, self._scored = bool(answer.done), self._scored or answer.reward is not None
        if answer.done and not self._scored:
            say_once(f"{self._service._url} ends some episodes with no reward at all. Those are unscored.")
            raise Unavailable
        fields = answer.observation if isinstance(answer.observation, Mapping) else {}
        words = {name: fields[name] for name in ("outcome", "feedback") if isinstance(fields.get(name), str)}
        for name in ("outcome", "feedback"):
            if name not in words and fields.get(name) is not None:  # not refused: the server may mean something else
                say_once(f"{self._service._url} sends an observation's `{name}` that is not text, which is ignored.")
        with located(f"An observation of {self._service._url}"):
            # What a server says last is shown to no model, and may lack what `to_messages` expects.
            messages = () if answer.done else as_messages(self._service._to_messages(answer.observation))
        return Step(messages, answer.reward or 0.0, self._finished, **words)

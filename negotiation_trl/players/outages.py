"""Waits for a server that is down, and tells an outage from a request that the server cannot take."""

import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from threading import Event, Lock, get_ident
from typing import TypeVar

from ..errors import InputError
from ..protocols import Unavailable

logger = logging.getLogger(__name__)
T = TypeVar("T")

OUTAGE_TIMEOUT = 600.0  # seconds, like the pauses
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 8.0  # of the exponential backoff
POLL_INTERVAL = 0.1  # at which a pause checks whether it has been called off
QUIET_TRIES = 3  # before a fault is reported
STRIKES = 6  # failures of one request before it is given up; a server that fails at random seldom costs an episode
_JITTER = random.Random()  # its own, so that a fault moves no stream that a run draws from


class Stop(InputError):
    """Nothing is broken in the run, and it can be resumed."""

    cause: str  # for status.json


class Outage(Stop):
    cause = "outage"


class CalledOff(Stop):
    cause = "signal"


def cause_of(error: BaseException | None) -> str | None:
    """That of the `Stop` behind an error, if there is one."""
    while error and not isinstance(error, Stop):
        error = error.__cause__
    return error.cause if isinstance(error, Stop) else None


class Fault(Exception):
    """A request failed in a way that may pass."""

    def __init__(self, reason: str, strikes: int | None = STRIKES, retry_after: float = 0.0) -> None:
        """`strikes` is how often it may fail so while the server works; None if a request is never to blame."""
        super().__init__(reason)
        self.strikes, self.retry_after = strikes, retry_after


def never() -> bool:
    return False


@dataclass
class Waits:
    """This process's waits for servers. Users build their own clients, so a run can learn of them only here."""

    reasons: dict[int, str] = field(default_factory=dict)  # by the thread that waits
    called_off: Callable[[], bool] = never  # whether the run is ending
    resuming: bool = False

    @property
    def reason(self) -> str | None:
        return next(iter(self.reasons.copy().values()), None)

    @contextmanager
    def connecting(self, resuming: bool) -> Iterator[None]:
        """To a new run, a server that is not there is a wrong URL. To a resumed one it is an outage."""
        self.resuming = resuming
        try:
            yield
        finally:
            self.resuming = False


WAITS = Waits()


class Patience:
    """Retries requests with backoff. One is shared by all requests to a server."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        self._lock = Lock()
        self._down_since: float | None = None
        self._up_at, self._announced = 0.0, False

    def insist(self, send: Callable[[], T], works: Callable[[], bool], abandoned: Event | None = None) -> T:
        """Calls `send` until it raises no `Fault`. `works` repeats a request that the server has answered before."""
        tries, blamed, backoff = 0, list[float](), FIRST_PAUSE
        try:
            while True:
                sent = time.monotonic()
                try:
                    answer = send()
                except Fault as fault:
                    tries += 1
                    if fault.strikes and tries >= min(QUIET_TRIES, fault.strikes) and works():
                        self._is_up()
                        blamed.append(time.monotonic())
                        if len(blamed) >= fault.strikes or blamed[-1] - blamed[0] > self._timeout:
                            raise Unavailable(str(fault)) from None
                        backoff = FIRST_PAUSE
                    else:
                        blamed.clear()
                        self._is_down(fault, sent, tries >= QUIET_TRIES or fault.retry_after > LONGEST_PAUSE)
                    # Spread out, or all would come back at the same moment.
                    self._pause(max(fault.retry_after, backoff * _JITTER.uniform(0.75, 1)), abandoned)
                    backoff = min(2 * backoff, LONGEST_PAUSE)
                else:
                    self._is_up()
                    return answer
        finally:
            WAITS.reasons.pop(get_ident(), None)

    def first_contact(self, send: Callable[[], T]) -> T:
        """A few tries and no wait, unless a run is being resumed."""
        if WAITS.resuming:
            return self.insist(send, works=never)
        for _ in range(QUIET_TRIES - 1):
            with suppress(Fault):
                return send()
            time.sleep(FIRST_PAUSE)
        try:
            return send()
        except Fault as fault:
            raise InputError(f"Cannot reach {self._url} ({fault}). Start the server, or check the URL.") from None

    def _is_down(self, fault: Fault, sent: float, lasting: bool) -> None:
        with self._lock:
            if self._up_at > sent:  # it has answered another request since
                return
            self._down_since = self._down_since or time.monotonic()
            if not lasting:
                return
            if time.monotonic() - self._down_since >= self._timeout:
                raise Outage(
                    f"Cannot reach {self._url}, after waiting for the {self._timeout:g} s of `outage_timeout` "
                    f"({fault}). Check the server."
                ) from None
            WAITS.reasons[get_ident()] = reason = f"{self._url} is not answering ({fault})."
            if not self._announced:
                logger.warning(f"{reason} Waiting for up to {self._timeout:g} s (`outage_timeout`).")
            self._announced = True

    def _is_up(self) -> None:
        with self._lock:
            if self._announced and self._down_since:
                logger.warning(f"{self._url} answers again, after {time.monotonic() - self._down_since:.0f} s.")
            self._up_at, self._down_since, self._announced = time.monotonic(), None, False

    def _pause(self, seconds: float, abandoned: Event | None) -> None:
        now, since, waiting = time.monotonic(), self._down_since, get_ident() in WAITS.reasons
        end = min(now + seconds, since + self._timeout) if waiting and since else now + seconds
        while True:
            if (abandoned and abandoned.is_set()) or (waiting and WAITS.called_off()):
                raise CalledOff(f"The wait for {self._url} was ended.") from None
            if (left := end - time.monotonic()) <= 0:
                return
            time.sleep(min(left, POLL_INTERVAL))

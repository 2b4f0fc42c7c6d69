"""Gathers what episodes ask of local models into batches, and decides which model runs next."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

LEAST_PATIENCE = 0.05  # seconds

Task = asyncio.Task[None]
_schedulers: dict[object, "Scheduler"] = {}  # by the task of each episode that is being played


class Job(Protocol):
    @property
    def is_open(self) -> bool: ...


J = TypeVar("J", bound=Job)


class Batcher(Generic[J]):
    """The jobs that wait for one model. `advance` works on all of them, and may leave some open for its next call."""

    def __init__(self, advance: Callable[[list[J]], None]) -> None:
        self._advance = advance
        self._jobs: list[J] = []

    async def finish(self, job: J) -> None:
        self._jobs.append(job)
        try:
            if scheduler := _schedulers.get(asyncio.current_task()):
                await scheduler.wait(self, job)
            else:
                await asyncio.sleep(0)  # all that were asked together get here before any goes on
            while job.is_open:
                self.advance()
        finally:
            self._jobs.remove(job)

    def advance(self) -> None:
        self._advance([job for job in self._jobs if job.is_open])


def current_episode() -> Task | None:
    task = asyncio.current_task()
    return task if task in _schedulers else None


def at_episode_end(action: Callable[[], object]) -> None:
    """Outside an episode, this does nothing."""
    if task := current_episode():
        task.add_done_callback(lambda _: action())


class Cue:
    """What one episode gives, and others wait for without holding up a batch."""

    def __init__(self) -> None:
        self._given, self._waiting = asyncio.Event(), list[Task]()

    async def wait(self) -> None:
        if not self._given.is_set() and (task := current_episode()):
            self._waiting.append(task)
            _schedulers[task].halt(task)
            await self._given.wait()

    def give(self) -> None:
        for task in filter(_schedulers.__contains__, self._waiting):
            _schedulers[task].rouse(task)
        self._given.set()


@dataclass
class _News:
    """The jobs that a model has not seen yet."""

    since: int  # the number of batches before the first
    count: int = 0


class Scheduler:
    """Each episode goes at its own pace. A model runs when no more episodes are about to ask for it."""

    def __init__(self, slow: Mapping[Task, bool], idle: Callable[[], object]) -> None:
        """`slow` says for each episode's task whether it may wait for something outside this thread."""
        self._slow, self._idle = slow, idle
        self._moving = set(slow)  # neither over nor waiting for a model
        self._woken = set(slow)  # since the last batch
        self._waiting: dict[Task, tuple[Batcher[Any], Job, asyncio.Future[None]]] = {}
        self._news: dict[Batcher[Any], _News] = {}
        self._batches = 0
        self._changed = asyncio.Event()
        self._failed: Task | None = None

    async def run(self) -> None:
        """Returns when all episodes are over, and raises the first error of any."""
        for task in self._slow:
            _schedulers[task] = self
            task.add_done_callback(self._end)
        patience = LEAST_PATIENCE
        while True:
            await self._settle(self._woken, LEAST_PATIENCE if self._has_paused_jobs() else patience)
            if not self._waiting:
                while not await self._until(lambda: bool(self._waiting or not self._moving), LEAST_PATIENCE):
                    self._idle()
                await self._settle(self._slow, patience)
            if not self._waiting:
                return
            started = time.perf_counter()
            self._next().advance()
            self._batches += 1
            # A slow step is worth waiting for about as long as another batch would take.
            patience = max(time.perf_counter() - started, LEAST_PATIENCE)
            self._wake()

    async def wait(self, batcher: Batcher[Any], job: Job) -> None:
        task, done = asyncio.current_task(), asyncio.get_running_loop().create_future()
        assert task is not None
        self._news.setdefault(batcher, _News(self._batches)).count += 1
        self._waiting[task] = batcher, job, done
        self.halt(task)
        await done

    def halt(self, task: Task) -> None:
        self._moving.discard(task)
        self._changed.set()

    def rouse(self, task: Task) -> None:
        self._moving.add(task)
        self._woken.add(task)

    def _has_paused_jobs(self) -> bool:
        return len(self._waiting) > sum(each.count for each in self._news.values())

    def _next(self) -> Batcher[Any]:
        """New jobs in the order of their coming, so that episodes stay in step and batches large; then paused ones."""
        if not self._news:
            return next(iter(self._waiting.values()))[0]
        batcher = min(self._news, key=lambda each: (self._news[each].since, -self._news[each].count))
        del self._news[batcher]
        return batcher

    def _wake(self) -> None:
        self._woken.clear()
        for task in [task for task, (_, job, _) in self._waiting.items() if not job.is_open]:
            self._waiting.pop(task)[2].set_result(None)
            self.rouse(task)

    def _end(self, task: Task) -> None:
        del _schedulers[task]
        self._moving.discard(task)
        if self._failed is None and (task.cancelled() or task.exception()):
            self._failed = task
        self._changed.set()

    async def _settle(self, tasks: Collection[Task], patience: float) -> None:
        """Episodes that stay in this thread are all awaited, so that their batches never depend on a clock."""
        await self._until(lambda: all(self._slow[task] for task in self._moving), None)
        await self._until(lambda: self._moving.isdisjoint(tasks), patience)

    async def _until(self, condition: Callable[[], bool], seconds: float | None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (self._failed or condition()):
                    self._changed.clear()
                    await self._changed.wait()
        if self._failed:
            self._failed.result()
        return condition()

"""Which thread runs what: a rollout's event loop, and users' code beside it, since a local model blocks that loop."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import cache
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")
Errand = Callable[[], None]
# Hands work from a rollout to the thread that called `run`.
_send: ContextVar[Callable[[Errand], None]] = ContextVar("send")


def run(coroutine: Coroutine[object, None, T]) -> T:
    """`asyncio.run` that also works where a loop is already running, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _in_a_thread(coroutine)
    return _with_pauses(coroutine)


def _with_pauses(coroutine: Coroutine[object, None, T]) -> T:
    """The loop stops for each errand, which so finds none running."""
    context, errands = copy_context(), asyncio.Queue[Errand | None]()
    context.run(_send.set, errands.put_nowait)

    def end(task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # or asyncio would log an interruption that has been raised already
        errands.put_nowait(None)

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        task = runner.get_loop().create_task(coroutine, context=context)
        task.add_done_callback(end)
        while errand := runner.run(errands.get()):
            errand()
        return task.result()


def _in_a_thread(coroutine: Coroutine[object, None, T]) -> T:
    context, errands = copy_context(), SimpleQueue[Errand | None]()
    context.run(_send.set, errands.put)

    def do_all() -> None:
        for errand in iter(errands.get, None):
            errand()

    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(context.run, asyncio.run, coroutine)
        result.add_done_callback(lambda _: errands.put(None))
        try:
            do_all()
        except BaseException:  # an interruption, after which the rollout must not wait for this thread
            Thread(target=do_all, daemon=True).start()
            raise
        return result.result()


async def in_callers_thread(function: Callable[[], T]) -> T:
    """Calls it as the user's script would have, so that it may start an event loop, set an alarm or use SQLite."""
    outcome = Future[T]()

    def errand() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function())
            except BaseException as error:  # noqa: BLE001 - raised where it is awaited
                outcome.set_exception(RuntimeError(error) if isinstance(error, StopIteration) else error)

    _send.get()(errand)
    return await asyncio.wrap_future(outcome)


async def call(threads: Executor, function: Callable[..., Any], *arguments: object) -> Any:
    if inspect.iscoroutinefunction(function):
        value = function(*arguments)
    else:
        value = await asyncio.get_running_loop().run_in_executor(threads, function, *arguments)
    return await in_background(value) if inspect.isawaitable(value) else value


async def in_background(work: Awaitable[Any]) -> Any:
    async def awaited() -> Any:
        return await work

    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(awaited(), _loop()))


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, so that a user's asynchronous client outlives a rollout."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True, name="negotiation-trl").start()
    return loop

"""Runs users' code, plain or asynchronous, outside the rollout's thread, which a local model blocks as it samples."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from functools import cache
from threading import Thread
from typing import Any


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

"""Carries out a reply's tool calls as `GRPOTrainer` does. What goes wrong in one is its result."""

import asyncio
import copy
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial

from ..hosting import in_callers_thread
from ..protocols import well_formed
from ..storage.formats import Record

Tool = Callable[..., object]


async def call_tools(
    calls: Sequence[Record], tools: Mapping[str, Tool], loop: asyncio.AbstractEventLoop | None
) -> tuple[list[Record], int]:
    """The tool messages, and how many calls failed. Plain tools go first, and then the others together on `loop`."""
    results: list[tuple[str, object]] = []
    waiting: list[tuple[str, Awaitable[object]]] = []
    for call in calls:
        name = str((call.get("function") or call).get("name", "unknown"))
        result = await in_callers_thread(partial(_attempt, call, tools.get(name), name))
        (waiting if inspect.iscoroutine(result) else results).append((name, result))  # type: ignore[arg-type]
    if waiting and loop:
        together = asyncio.run_coroutine_threadsafe(_gathered([work for _, work in waiting]), loop)
        results += zip((name for name, _ in waiting), await asyncio.wrap_future(together), strict=True)
    messages = [{"role": "tool", "name": name, "content": well_formed(_content(result))} for name, result in results]
    return messages, sum(isinstance(result, Exception) for _, result in results)


def _attempt(call: Record, tool: Tool | None, name: str) -> object:
    if call.get("type") != "function":
        return ValueError(f"Unsupported tool call type: {call.get('type')}")
    if tool is None:
        return ValueError(f"Tool {name} not found.")  # as TRL words it, since the model reads this
    try:
        return tool(**copy.deepcopy(call["function"]["arguments"]))
    except Exception as error:  # noqa: BLE001 - the model is told, and the failure is counted
        return error


async def _gathered(work: Sequence[Awaitable[object]]) -> list[object]:
    return await asyncio.gather(*work, return_exceptions=True)


def _content(result: object) -> object:
    if isinstance(result, Exception):
        return str({"error": str(result)})
    return result if isinstance(result, list) else str(result)

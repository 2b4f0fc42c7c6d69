"""A user's own object as a player."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

from ..errors import InputError
from ..functions import find_object, name_of
from ..hosting import call
from ..protocols import Player, Reply, Request

THREADS = 16  # for a `reply` that is not asynchronous


def find_player(path: str) -> Player:
    """A player, a class that makes one with no arguments, or a function of the request."""
    found: Any = find_object(path)
    if isinstance(found, type) and hasattr(found, "reply"):
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise InputError(f"{path} cannot be made ({error}). Make one in that module, and name it.") from None
        return found()
    if not hasattr(found, "reply") and not inspect.isfunction(found):
        raise InputError(f"{path} has no `reply`. Name a player, its class, or a function of the request.")
    return found if hasattr(found, "reply") else SimpleNamespace(reply=found)


class OwnPlayer:
    waits = True

    def __init__(self, player: Player) -> None:
        self._player, self._threads = player, ThreadPoolExecutor(THREADS)

    async def reply(self, request: Request) -> Reply:
        reply = await call(self._threads, self._player.reply, request)
        if not isinstance(reply, Reply) or not isinstance(reply.text, str):
            raise InputError(f"{name_of(self._player)}.reply must return Reply(text), and gave {reply!r:.80}.")
        return reply

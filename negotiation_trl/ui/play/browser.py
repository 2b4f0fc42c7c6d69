"""The same games in a browser."""

import json
from collections.abc import Callable
from secrets import token_hex
from threading import Lock

from ...errors import InputError
from ...storage.formats import Record
from ..server import Routes, chart_library, render, script
from .person import PersonsGames

MOVED_ON = (
    "The game has moved on since this page showed it, perhaps in another tab, so nothing was sent. Here it is now."
)


class _Games:
    """A move names the `position` that it was made in, and is refused in any other."""

    def __init__(self, games: PersonsGames) -> None:
        self._games, self._lock = games, Lock()
        self._game_id = token_hex(8)  # and not a count, which a server that is started again would repeat

    def route(self, move: Callable[[object], Record | None] | None) -> Callable[[object], str]:
        def answer(body: object) -> str:
            with self._lock:
                seen = body.get("position") if isinstance(body, dict) else None
                try:
                    is_stale = move and seen != self._state()["position"]
                    news = {"slip": MOVED_ON, "stale": True} if is_stale else move(body) if move else None
                except InputError as slip:  # a part of the game, and no failure of the request
                    news = {"slip": str(slip)}
                return json.dumps(self._state() | (news or {}))

        return answer

    def _state(self) -> Record:
        state = self._games.state()
        return state | {"position": f"{self._game_id}-{len(state['turns'])}", "chart": self._games.frontier_chart()}

    def say(self, body: object) -> Record | None:
        """With `ask`, what needs consent is only shown."""
        if not isinstance(body, dict) or not isinstance(body.get("text"), str):
            raise InputError("Send a `text`.")
        if body.get("ask") and (understood := self._games.understand(body["text"])).needs_consent:
            return {"understood": understood.action}
        self._games.say(body["text"])
        return None

    def begin(self, _: object) -> None:
        self._game_id = token_hex(8)
        self._games.begin()


def game_routes(games: PersonsGames) -> Routes:
    served = _Games(games)
    scripts = [*([chart_library()] if games.has_frontier else []), script("dom", "charts", "deals", "game")]
    return {
        ("GET", "/"): lambda _: render("game.html", scripts),
        ("POST", "/state"): served.route(None),
        ("POST", "/say"): served.route(served.say),
        ("POST", "/new"): served.route(served.begin),
    }

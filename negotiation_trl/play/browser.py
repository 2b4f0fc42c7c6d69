"""The same games in a browser."""

import json
from collections.abc import Callable
from threading import Lock
from typing import Any

from ..errors import InputError
from ..web.pages import asset, render
from ..web.server import Routes
from .table import PersonsTable


def game_routes(table: PersonsTable) -> Routes:
    lock = Lock()

    def after(move: Callable[[Any], object]) -> Callable[[Any], str]:
        def route(body: Any) -> str:
            with lock:
                try:
                    move(body)
                except InputError as slip:  # a part of the game, and no failure of the request
                    return json.dumps(table.state() | {"slip": str(slip)})
                return json.dumps(table.state())

        return route

    def say(body: Any) -> None:
        if not isinstance(body, dict) or not isinstance(body.get("text"), str):
            raise InputError("Send a `text`.")
        table.say(body["text"])

    return {
        ("GET", "/"): lambda _: render("game.html", [asset("dom.js") + asset("game.js")]),
        ("POST", "/state"): after(lambda _: None),
        ("POST", "/say"): after(say),
        ("POST", "/new"): after(lambda _: table.begin()),
    }

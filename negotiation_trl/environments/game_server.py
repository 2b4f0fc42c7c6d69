"""The bargaining game as an OpenEnv server. Until an episode ends, a client gets only what crosses the table."""

import json
import random
from collections.abc import Awaitable, Sequence
from functools import partial
from socket import socket
from typing import Any

import uvicorn
from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from openenv.core import env_server

from ..errors import InputError, check_keys, located
from ..games.environment import GameEnvironment
from ..games.logs import to_record
from ..games.setup import GameSetup
from ..games.splits import Scenario
from ..hosting import in_background
from ..protocols import Interruption, Player, Reply, Step, as_messages, derive_seed
from ..storage.formats import Record
from ..terminal import printable, say_once
from .service import INVALID_RESET

_ALSO_IN_A_RESET = ["seed", "episode_id", "privileged_context"]  # OpenEnv's own, and the teacher's column
_USE_A_WEBSOCKET = "HTTP keeps no episode here: play over the WebSocket at /ws, as OpenEnvClient does."


class OpponentFailed(Exception):
    """Without its words, which might quote the opponent's prompt, and so its secret."""


class Action(env_server.Action):
    text: str


class Observation(env_server.Observation):
    messages: list[dict[str, str]]
    # Once the episode has ended:
    outcome: str | None = None
    feedback: str | None = None
    episode: Record | None = None  # as the log has it


class ServedGame(env_server.Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(
        self, game: GameSetup, products: dict[str, Scenario], drawn_from: Sequence[Scenario], opponent: Player
    ) -> None:
        super().__init__()
        self._game, self._products, self._drawn_from, self._opponent = game, products, drawn_from, opponent
        self._environment: GameEnvironment | None = None
        self._steps = 0

    async def reset_async(self, /, **fields: Any) -> Observation:
        """It takes any field, since OpenEnv would drop a misspelt one without a word."""
        given = {name: value for name, value in fields.items() if value is not None}
        seed = given.get("seed", random.getrandbits(31))
        with located(INVALID_RESET):
            known = [*self._drawn_from[0].to_row(), "codename", *_ALSO_IN_A_RESET]
            check_keys("field", map(printable, fields), known, {"session_id": _USE_A_WEBSOCKET})
            if type(seed) is not int:
                raise InputError(f"`seed` is {seed!r:.80}; it must be a whole number.")
            product = self._product(given, seed)
        self._environment = GameEnvironment(*self._game.drawn(product, seed), self._opponent, seed)
        self._steps = 0
        return await self._observe(self._environment, self._environment.reset())

    def _product(self, row: Record, seed: int) -> Scenario:
        """A client may send a whole row of the catalogue, which must be this server's."""
        if "codename" not in row:
            if row.keys() - _ALSO_IN_A_RESET:
                raise InputError("the server plays its own catalogue. Choose from it by `codename`.")
            return random.Random(derive_seed(seed, "product")).choice(self._drawn_from)
        codename = row["codename"]
        if not (product := isinstance(codename, str) and self._products.get(codename)):
            raise InputError(f"no product here has the codename {codename!r:.200}. Check the server's --catalog.")
        own, scenario = product.to_row(), self._game.scenario
        row = {name: value for name, value in row.items() if name not in _ALSO_IN_A_RESET and name != "codename"}
        cut = {name: own[name] for name in own.keys() & {"description"}}
        if scenario(own | row | cut) != scenario(own):  # a log cuts a description
            raise InputError(f"{codename} is not the same here as in the request. Check the server's --catalog.")
        return product

    async def step_async(self, action: Action) -> Observation:
        if self._environment is None or self._environment.result.ending:
            raise InputError(f"No episode is in play. Reset first, on the same WebSocket. {_USE_A_WEBSOCKET}")
        self._steps += 1
        return await self._observe(self._environment, self._environment.step(Reply(action.text)))

    async def _observe(self, environment: GameEnvironment, move: Awaitable[Step]) -> Observation:
        try:
            step = await in_background(move)  # where a local model batches the sessions, and blocks no socket
        except Interruption as cause:
            await environment.close(cause)
            step = Step(done=True)
        except Exception as error:  # noqa: BLE001 (the server goes on)
            say_once(f"The opponent failed: {error}")
            self._environment = None
            raise OpponentFailed("The opponent failed. The server's log says why.") from None
        messages, result = [message.as_dict() for message in as_messages(step.messages)], environment.result
        if result.ending is None:
            return Observation(messages=messages)
        ending = {
            "outcome": result.ending,
            "feedback": environment.feedback([]).text,
            "episode": to_record(result),
        }
        return Observation(messages=messages, done=True, reward=result.reward, **ending)

    @property
    def state(self) -> env_server.State:
        return env_server.State(step_count=self._steps)

    # OpenEnv requires these too, and calls the asynchronous ones.
    reset, step = reset_async, step_async


def _refusal(request: Request, error: Exception) -> Response:
    """FastAPI's own answer quotes the request, and fails if that holds NaN, bytes or half an emoji."""
    status, detail = 502 if isinstance(error, OpponentFailed) else 400, str(error)
    if isinstance(error, RequestValidationError | HTTPException):
        problems: Any = error.errors() if isinstance(error, RequestValidationError) else error.detail
        status = 422
        detail = " ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}." for each in problems)
    return Response(json.dumps({"detail": detail}), status, media_type="application/json")


def serve(
    game: GameSetup,
    products: Sequence[Scenario],
    drawn_from: Sequence[Scenario],
    opponent: Player,
    listener: socket,
    max_sessions: int,
) -> None:
    make = partial(ServedGame, game, {product.codename: product for product in products}, drawn_from, opponent)
    app = env_server.create_fastapi_app(make, Action, Observation, max_sessions, env_name="negotiation")
    # OpenEnv lets a `TypeError` or a `ValueError` through from some bodies that it cannot read.
    for kind in (ValueError, TypeError, OpponentFailed, RequestValidationError, 422):
        app.add_exception_handler(kind, _refusal)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", ws_ping_interval=None)).run([listener])

"""The bargaining game as an OpenEnv server. Until an episode ends, a client gets only what crosses the table."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

import uvicorn
from openenv.core import env_server

from ..game.environment import BargainingEnvironment, Game
from ..game.episode_log import to_record
from ..game.product import Product
from ..hosting import in_background
from ..protocols import Interruption, Player, Reply, Step, as_messages, derive_seed
from ..terminal import say_once


class Action(env_server.Action):
    text: str


class Observation(env_server.Observation):
    messages: list[dict[str, str]]
    # Once the episode has ended:
    outcome: str | None = None
    feedback: str | None = None
    episode: dict[str, Any] | None = None  # as the log has it


class ServedGame(env_server.Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(
        self, game: Game, products: dict[str, Product], drawn_from: Sequence[Product], opponent: Player
    ) -> None:
        super().__init__()
        self._game, self._products, self._drawn_from, self._opponent = game, products, drawn_from, opponent
        self._table: BargainingEnvironment | None = None

    async def reset_async(self, seed: int | None = None, codename: str | None = None) -> Observation:
        seed = random.getrandbits(31) if seed is None else seed
        if codename is None:
            codename = random.Random(derive_seed(seed, "product")).choice(self._drawn_from).codename
        if codename not in self._products:
            raise ValueError(f"No product here has the codename {codename!r}. Check the server's --catalog.")
        self._table = BargainingEnvironment(self._game, self._products[codename], self._opponent, seed)
        return await self._observe(self._table, self._table.reset())

    async def step_async(self, action: Action) -> Observation:
        if self._table is None or self._table.result.outcome:
            raise ValueError("No episode is in play. Reset first, on the same WebSocket.")
        return await self._observe(self._table, self._table.step(Reply(action.text)))

    async def _observe(self, table: BargainingEnvironment, move: Any) -> Observation:
        try:
            step = await in_background(move)  # where a local model batches the sessions, and blocks no socket
        except Interruption as cause:
            await table.close(cause)
            step = Step(done=True)
        except Exception as error:  # noqa: BLE001 (its words might quote the opponent's prompt, and so its secret)
            say_once(f"The opponent failed: {error}")
            self._table = None
            raise RuntimeError("The opponent failed.") from None
        messages, result = [message.as_dict() for message in as_messages(step.messages)], table.result
        if result.outcome is None:
            return Observation(messages=messages)
        ending = {"outcome": result.outcome.value, "feedback": table.feedback([]).text, "episode": to_record(result)}
        return Observation(messages=messages, done=True, reward=result.reward, **ending)

    @property
    def state(self) -> env_server.State:
        turns = self._table.result.turns if self._table else []
        return env_server.State(step_count=sum(turn.role == self._game.rules.role for turn in turns))

    # OpenEnv requires these too, and calls the asynchronous ones.
    reset, step = reset_async, step_async


def serve(
    game: Game,
    products: Sequence[Product],
    drawn_from: Sequence[Product],
    opponent: Player,
    listener: Any,
    max_sessions: int,
) -> None:
    make = partial(ServedGame, game, {product.codename: product for product in products}, drawn_from, opponent)
    app = env_server.create_fastapi_app(make, Action, Observation, max_sessions, env_name="negotiation")
    uvicorn.Server(uvicorn.Config(app, log_level="warning", ws_ping_interval=None)).run([listener])

"""A shop's chat service. One loaded model answers every customer, and conversations outlive the process in SQLite.

    python examples/chat.py --model tiny --port 8000
    curl localhost:8000/lamp/alice -d '{"text": "Would you take 55?"}'
    curl localhost:8000/lamp/alice -d '{"text": "Fine.", "move": "accept"}'

It has no login: a real service takes the customer from its own session, and not from the path.
"""

import argparse
import json
import sqlite3
from dataclasses import asdict

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from negotiation_trl import Negotiator, Unavailable

# Each product, with the least that the shop takes for it.
SHOP = {
    "lamp": ({"title": "Desk lamp", "list_price": 100}, 40),
    "kettle": ({"title": "Kettle", "list_price": 35}, 18),
}


class Chat:
    def __init__(self, model: str, database: str) -> None:
        self.loaded = Negotiator(model, *SHOP["lamp"], role="seller", first_mover="buyer")
        self.database = sqlite3.connect(database, isolation_level=None)
        self.database.execute("CREATE TABLE IF NOT EXISTS chats (name TEXT PRIMARY KEY, state TEXT)")
        self.answering: set[str] = set()  # two answers from one stored state would overwrite each other

    async def message(self, request: Request) -> JSONResponse:
        product, name = request.path_params["product"], request.url.path
        if product not in SHOP:
            return JSONResponse({"error": "There is no such product."}, 404)
        if name in self.answering:
            return JSONResponse({"error": "Wait for the answer to your last message."}, 409)
        stored = self.database.execute("SELECT state FROM chats WHERE name = ?", [name]).fetchone()
        seller = Negotiator.restore(self.loaded, stored[0]) if stored else self.loaded.another(*SHOP[product])
        self.answering.add(name)
        try:
            if not isinstance(body := await request.json(), dict):
                raise ValueError("Send an object with `text`, and perhaps an `offer` or a `move`.")
            answer = await seller.areply(body.get("text"), offer=body.get("offer"), move=body.get("move"))
            return JSONResponse(asdict(answer))
        except ValueError as error:  # something that the customer can mend
            return JSONResponse({"error": str(error)}, 400)
        except Unavailable:
            return JSONResponse({"error": "The seller did not answer. Send that again."}, 503)
        finally:  # after a failure too, so that the next try gets new replies from the model
            self.answering.remove(name)
            self.database.execute("REPLACE INTO chats VALUES (?, ?)", [name, json.dumps(seller.state())])


def main() -> None:
    parser = argparse.ArgumentParser(description="A shop's chat service.")
    parser.add_argument("--model", default="tiny", help="any player spec")
    parser.add_argument("--database", default="chats.sqlite")
    parser.add_argument("--port", type=int, default=8000)
    given = parser.parse_args()
    chat = Chat(given.model, given.database)
    uvicorn.run(Starlette(routes=[Route("/{product}/{customer}", chat.message, methods=["POST"])]), port=given.port)


if __name__ == "__main__":
    main()

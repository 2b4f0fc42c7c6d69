"""Sellers for the stand-in server, and ways for it to fail."""

import json
import random
import re
import threading
import time

import pytest
from stand_in import completion


def billed(answer, prompt=100, written=7, **more):
    status, body = answer
    return status, body | {"usage": {"prompt_tokens": prompt, "completion_tokens": written, **more}}


def haggle(body):
    """A seller whose reply depends on the request alone."""
    luck = random.Random(json.dumps([body["messages"], body.get("seed")])).random()
    offer = re.search(r"\[BUY\] (\$[\d,.]*\d)", body["messages"][-1]["content"])
    return billed(completion(f"Action: [DEAL] {offer[1]}" if offer and luck < 0.5 else "Action: [REJECT]"))


def reopen(server):
    """At the same address, after `stop`."""
    old = server._server
    server._server = type(old)(old.server_address, old.RequestHandlerClass)
    threading.Thread(target=server._server.serve_forever, args=[0.01]).start()


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("negotiation_trl.players.outages.FIRST_PAUSE", 0.002)
    monkeypatch.setattr("negotiation_trl.players.outages.LONGEST_PAUSE", 0.05)
    monkeypatch.setattr("negotiation_trl.training.callbacks.servers.INTERVAL", 0.02)

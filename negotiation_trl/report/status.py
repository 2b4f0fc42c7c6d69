"""What status.json says of a run now: how far it has come, and whether it is still alive."""

import time
from pathlib import Path

from ..formats import STATUS, Record

MISSED_HEARTBEATS = 4


def run_status(folder: Path) -> Record | None:
    if not (status := STATUS.read(folder)):
        return None
    pace, silence = status["seconds_per_step"], time.time() - status["time"]
    shown = {"state": status["state"], "done": status["step"], "total": status["max_steps"], "unit": "steps"}
    # A kill leaves no last word. A file with no heartbeat is written once a step.
    patience = MISSED_HEARTBEATS * status["heartbeat"] if "heartbeat" in status else max(10 * (pace or 360), 600)
    if status["state"] in ("running", "waiting") and silence > patience:
        return shown | {"state": "silent", "silence": silence}
    if status.get("reason"):
        shown["reason"] = status["reason"]
    if pace and status["state"] == "running":
        shown["left"] = pace * (status["max_steps"] - status["step"])
    return shown

"""What status.json says of a run now: how far it has come, and whether it is still alive."""

import socket
import time
from pathlib import Path

import psutil

from ...storage.formats import STATUS, Record

MISSED_HEARTBEATS = 4


def run_status(folder: Path) -> Record | None:
    if not (status := STATUS.read(folder)):
        return None
    pace, silence = status["seconds_per_step"], time.time() - status["time"]
    shown = {"state": status["state"], "done": status["step"], "total": status["max_steps"], "unit": "steps"}
    if status["state"] in ("running", "waiting") and silence > _patience(status):
        return shown | {"state": "silent", "silence": silence}
    if status.get("reason"):
        shown["reason"] = status["reason"]
    if pace and status["state"] == "running" and status["step"] < status["max_steps"]:
        shown["left"] = pace * (status["max_steps"] - status["step"])
    return shown


def _patience(status: Record) -> float:
    """The seconds of silence after which a run is taken for dead, since a kill leaves no last word."""
    if "heartbeat" not in status:  # it is written once a step
        return float(max(10 * (status["seconds_per_step"] or 360), 600))
    # Even then one heartbeat is awaited, because a container may share its host's name and not its processes.
    is_gone = status.get("host") == socket.gethostname() and not psutil.pid_exists(status["pid"])
    return float(status["heartbeat"] * (1.25 if is_gone else MISSED_HEARTBEATS))

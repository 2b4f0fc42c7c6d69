"""The few metrics worth a glance, for the terminal and the model card."""

from ...games.rules import OTHER
from ...storage.formats import Record


def headline(logs: Record, prefix: str) -> dict[str, str]:
    """The metrics worth a glance, with their labels."""
    for role, other in OTHER.items():
        if f"{prefix}outcome/{other}_fault" in logs:
            errors = {f"{role}_error_rate": f"{role} errors", f"outcome/{other}_fault": f"{other} faults"}
            return {"reward": "reward", "deal_rate": "deals", **errors, f"outcome/{role}_quit": "quits"}
    return {"reward": "reward"}


def held_out_table(before: Record, after: Record) -> list[list[str]]:
    rows = (
        [label, *(figure(logs, "eval_", name) for logs in (before, after))]
        for name, label in headline(after, "eval_").items()
    )
    return [["held out", "before", "after"], *rows]


def figure(logs: Record, prefix: str, name: str) -> str:
    value = logs.get(prefix + name)
    return "-" if value is None else f"{value:.3f}" if name == "reward" else f"{value:.1%}"

"""What a recipe prints: a short line for each step, and the held-out result before and after."""

import json
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, Trainer

from ..game.display import describe_episode
from ..game.episode_log import replay
from ..game.reward import OTHER
from ..reading import read_json_lines
from ..terminal import format_table


def _headline(logs: dict[str, Any], prefix: str) -> dict[str, str]:
    """The metrics worth a glance, with their labels."""
    for role, other in OTHER.items():
        if f"{prefix}outcome/{other}_fault" in logs:
            errors = {f"{role}_error_rate": f"{role} errors", f"outcome/{other}_fault": f"{other} faults"}
            return {"reward": "reward", "deal_rate": "deals", **errors, f"outcome/{role}_quit": "quits"}
    return {"reward": "reward"}


def print_briefly(trainer: Trainer) -> None:
    """In place of some fifty metrics a step, which stay in metrics.jsonl."""
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(_Lines if trainer.args.disable_tqdm else _LinesAndBar)


class _Lines(PrinterCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        for prefix, title in (("", "step"), ("eval_", "held out at step")):
            if state.is_world_process_zero and f"{prefix}reward" in logs:
                figures = (f"{label} {_figure(logs, prefix, name)}" for name, label in _headline(logs, prefix).items())
                tqdm.write(f"{title} {state.global_step}: {', '.join(figures)}")


class _LinesAndBar(_Lines, ProgressCallback):
    pass


def summary(folder: Path) -> str:
    evaluations = held_out_logs(folder)
    before, after = evaluations[0], evaluations[-1]
    rows = held_out_table(before, after)
    with (folder / "eval_episodes.jsonl").open(encoding="utf-8") as log:
        final = [record for record in map(json.loads, log) if record["step"] == after["step"]]
    median = sorted(final, key=lambda record: record["reward"] or 0.0)[len(final) // 2]
    return (
        f"\n{format_table(rows)}\n\nOf the {len(final)} held-out episodes after training, the one with the median "
        f"reward:\n{describe_episode(replay(median))}\n\nThe model, the logs and report.html are in {folder}"
    )


def held_out_logs(folder: Path) -> list[dict[str, Any]]:
    path = folder / "eval_metrics.jsonl"
    return [line for _, line in read_json_lines(path)] if path.exists() else []


def held_out_table(before: dict[str, Any], after: dict[str, Any]) -> list[list[str]]:
    rows = (
        [label, *(_figure(logs, "eval_", name) for logs in (before, after))]
        for name, label in _headline(after, "eval_").items()
    )
    return [["held out", "before", "after"], *rows]


def _figure(logs: dict[str, Any], prefix: str, name: str) -> str:
    value = logs.get(prefix + name)
    return "-" if value is None else f"{value:.3f}" if name == "reward" else f"{value:.1%}"

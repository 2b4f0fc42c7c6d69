"""What a recipe prints: a short line for each step, and the held-out result before and after."""

from pathlib import Path

from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerControl, TrainerState, TrainingArguments

from ..games.display import describe
from ..games.registry import replay
from ..storage.formats import EVAL_EPISODES, EVAL_METRICS, Record
from ..terminal import format_table
from ..training.output.model_card import figure, headline, held_out_table


def print_briefly(trainer: Trainer) -> None:
    """In place of some fifty metrics a step, which stay in metrics.jsonl."""
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(_Lines if trainer.args.disable_tqdm else _LinesAndBar)


class _Lines(PrinterCallback):
    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Record, **kwargs: object
    ) -> None:
        for prefix, title in (("", "step"), ("eval_", "held out at step")):
            if state.is_world_process_zero and f"{prefix}reward" in logs:
                figures = (f"{label} {figure(logs, prefix, name)}" for name, label in headline(logs, prefix).items())
                tqdm.write(f"{title} {state.global_step}: {', '.join(figures)}")


class _LinesAndBar(_Lines, ProgressCallback):
    pass


def summary(folder: Path) -> str:
    evaluations, where = list(EVAL_METRICS.read(folder)), f"The model, the logs and report.html are in {folder}"
    if not evaluations:
        return f"\n{where}"
    before, after = evaluations[0], evaluations[-1]
    rows = held_out_table(before, after)
    final = [record for record in EVAL_EPISODES.read(folder) if record["step"] == after["step"]]
    median = sorted(final, key=lambda record: record["reward"] or 0.0)[len(final) // 2]
    if "messages" in median:  # not of a game
        return f"\n{format_table(rows)}\n\n{where}"
    episode = replay(median)
    return (
        f"\n{format_table(rows)}\n\nOf the {len(final)} held-out episodes after training, the one with the median "
        f"reward:\n{describe(episode)}\n\n{where}"
    )

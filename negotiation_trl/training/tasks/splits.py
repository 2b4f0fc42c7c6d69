"""Which rows a run trains on and holds out: those that it began with, and never the test split to choose by."""

from pathlib import Path

from trl import GRPOTrainer

from ...errors import InputError
from ...games.catalogs import load_catalog, loaded_with
from ...storage.checkpoints import read_seal
from ...storage.formats import Record
from ..config import NegotiationConfig
from .datasets import Rows
from .task import Task

HeldOutRows = Rows | dict[str, Rows] | None


def by_name(held_out: HeldOutRows) -> dict[str, Rows]:
    return held_out if isinstance(held_out, dict) else {} if held_out is None else {"eval": held_out}


def prepare_rows(task: Task, train: Rows, held_out: HeldOutRows) -> Record:
    """Returns what a resumed run must share with its checkpoint."""
    fingerprints = {name: task.fingerprint(rows) for name, rows in by_name(held_out).items()}
    return task.prepare(train) | {"held_out": fingerprints}


def check_not_chosen_by_test(args: NegotiationConfig, task: Task, held_out: HeldOutRows) -> None:
    """`metric_for_best_model` is behind the best checkpoint, early stopping and a schedule that waits for a plateau."""
    metric = (args.metric_for_best_model or "").removeprefix("eval_")
    for name, rows in by_name(held_out).items() if metric else []:
        if isinstance(held_out, dict) and not metric.startswith(f"{name}_"):
            continue
        is_catalogs = bool(loaded_with(rows))
        # In a script for TRL, `test` is the usual name of any held-out set.
        if getattr(rows, "split", None) == "test" and (is_catalogs or args._in_recipe):
            fix = "Set `validation_size` and evaluate that" if is_catalogs else "Name another `dataset_test_split`"
            cause = "the test split, whose result would then flatter the model"
        elif name != "train" and not task.held_out(rows):
            fix, cause = "Hold out other rows", "rows that the model is trained on"
        else:
            continue
        raise InputError(
            f"This run would choose its checkpoint or its schedule by {cause}. {fix}, or remove "
            "`load_best_model_at_end` and `metric_for_best_model`."
        )


def take_its_split(checkpoint: Path, trainer: GRPOTrainer, task: Task) -> Record:
    """For a trainer that is built already. Returns what that changes in its identity."""
    train, held_out = as_it_began(checkpoint, task, trainer.train_dataset, trainer.eval_dataset)
    if train is trainer.train_dataset:
        return {}
    trainer.train_dataset, trainer.eval_dataset = train, held_out
    return prepare_rows(task, train, held_out)


def as_it_began(checkpoint: Path, task: Task, train: Rows, held_out: HeldOutRows) -> tuple[Rows, HeldOutRows]:
    """Releases up to 0.1 split products by position. A run of theirs gets those splits in place of today's."""
    how, begun = loaded_with(train), read_seal(checkpoint)["identity"].get("catalog", {}).get("digest")
    are_products = "catalog" in how and "list_price" in (train.column_names or ())
    if not are_products or task.fingerprint(train)["digest"] == begun:
        return train, held_out
    source = how.pop("catalog")
    now = load_catalog(source, **how)
    how["split_by"] = "position"
    then = load_catalog(source, **how)
    if task.fingerprint(then["train"])["digest"] != begun:
        return train, held_out

    def earlier(rows: Rows) -> Rows:
        """Rows that a script has picked or changed stay as they are, and are refused if they differ."""
        return next((then[name] for name in now if task.fingerprint(now[name]) == task.fingerprint(rows)), rows)

    if isinstance(held_out, dict):
        return earlier(train), {name: earlier(rows) for name, rows in held_out.items()}
    return earlier(train), None if held_out is None else earlier(held_out)

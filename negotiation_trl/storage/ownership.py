"""Tells the files that a run wrote from the user's own, by their exact names, and removes only the former."""

import filecmp
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

from safetensors import SafetensorError

from ..errors import InputError
from ..terminal import say_once
from .formats import FINGERPRINT, MODEL_RECORD, OWN_BASE, RUN

WRITE_ERRORS = (OSError, RuntimeError, SafetensorError)  # as Python, torch and safetensors report a full disk
ARGUMENTS = "training_args.bin"
_WEIGHTS = r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"
WHOLE_MODEL = rf"{_WEIGHTS}|(generation_)?config\.json"
ADAPTER = rf"((ref|teacher|snapshot_\d+)/)?adapter_(model\.safetensors|config\.json)|{OWN_BASE}/({WHOLE_MODEL})"
TOKENIZER = (
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken)\.json|(tokenizer|spiece)\.model"
    r"|(vocab|merges)\.txt|(chat_template|additional_chat_templates/\w+)\.jinja"
)
BESIDE_A_MODEL = "|".join(map(re.escape, [MODEL_RECORD.name, FINGERPRINT.name, ARGUMENTS]))
_TRAINING_STATE = (
    r"(optimizer|scheduler|scaler|progress_\d+)\.pt|rng_state(_\d+)?\.pth|(trainer|entropy_ctrl)_state\.json"
    r"|global_step\d+/.+\.pt|latest|zero_to_fp32\.py|README\.md|checkpoint\.json(\.\d+\.partial)?|\.tmp\w{6}"
)
CHECKPOINT = "|".join([WHOLE_MODEL, ADAPTER, TOKENIZER, BESIDE_A_MODEL, _TRAINING_STATE])


def named(folder: Path, *patterns: str) -> list[Path]:
    """The files whose path in `folder` is one of these. None that a run writes lies more than one folder deep."""
    found = (path for depth in ("*", "*/*") for path in sorted(folder.glob(depth)))
    pattern = re.compile("|".join(patterns))
    return [path for path in found if pattern.fullmatch(path.relative_to(folder).as_posix()) and path.is_file()]


def saved_model(folder: Path) -> list[Path]:
    """The files of the model that this package saved in `folder`."""
    is_marked = MODEL_RECORD.is_in(folder) or FINGERPRINT.is_in(folder)
    if not is_marked and not (RUN.is_in(folder) and (folder / ARGUMENTS).exists()):
        return []
    if FINGERPRINT.is_in(folder) and (listed := FINGERPRINT.read(folder).get("files")):
        return named(folder, *map(re.escape, listed), BESIDE_A_MODEL)
    return named(folder, ADAPTER if named(folder, ADAPTER) else WHOLE_MODEL, TOKENIZER, BESIDE_A_MODEL)


def saved_by_trl(folder: Path) -> bool:
    """Whether the model in `folder` was saved by a trainer that is not this package's. Nothing is unpickled."""
    return (folder / ARGUMENTS).is_file() and b"sdpo_lambda" not in (folder / ARGUMENTS).read_bytes()


def remove(files: Iterable[Path], up_to: Path) -> None:
    """With the folders below `up_to` that they leave empty."""
    for path in files:
        path.unlink(missing_ok=True)
        with suppress(OSError):
            for folder in path.relative_to(up_to).parents[:-1]:
                (up_to / folder).rmdir()


def link(source: Path, target: Path) -> None:
    """A copy that takes no room, for files that are replaced whole and never edited."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links
        shutil.copy(source, target)


@contextmanager
def saving_model(folder: Path) -> Iterator[Path]:
    """Gives a folder to save in, whose files then take the earlier model's place. A save that fails costs nothing."""
    draft = folder / ".model.partial"
    shutil.rmtree(draft, ignore_errors=True)
    try:
        yield draft
        earlier = set(saved_model(folder))
        (draft / "README.md").unlink(missing_ok=True)  # PEFT's, in the place of the model card
        new = {path.relative_to(draft) for path in draft.rglob("*") if path.is_file()}
        # A loader would also take these for part of the new model.
        near = named(folder, ADAPTER, TOKENIZER, *([] if named(draft, ADAPTER) else [WHOLE_MODEL]))
        others = {path.relative_to(folder) for path in {*near, *(folder / name for name in new)} - earlier}
        same = filecmp.cmpfiles(draft, folder, list(others), shallow=False)[0]
        _set_aside(folder, [name for name in sorted(others - {*same}) if (folder / name).exists()])
        # The marks of a saved model go first, so that a kill in between leaves no file that looks like the user's.
        for name in sorted(new, key=lambda name: _is_no_mark(name.name)):
            (folder / name).parent.mkdir(exist_ok=True)
            earlier.discard((draft / name).replace(folder / name))
        remove(earlier, folder)
    except WRITE_ERRORS as error:
        raise InputError(f"Could not write the model in {folder} ({error}). Make room on the disk.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _set_aside(folder: Path, names: list[Path]) -> None:
    if names:
        yours = Path(mkdtemp(prefix="yours-", dir=folder))
        for name in names:
            (yours / name).parent.mkdir(exist_ok=True)
            (folder / name).rename(yours / name)
        say_once(f"The saved model needs the place of your {', '.join(map(str, names))}, now in {yours}.")


def _is_no_mark(name: str) -> bool:
    return not re.fullmatch(BESIDE_A_MODEL, name)

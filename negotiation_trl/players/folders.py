"""Finds a model's files, and keeps beside them the prompts that it was trained with. Imports no torch."""

from dataclasses import asdict
from pathlib import Path

from ..errors import InputError, located
from ..files import check_format, read_json, write_json
from ..game.prompts import Prompts, load_prompts

TINY = Path(__file__).parent / "tiny"
RECORD = "negotiation.json"
FORMAT_VERSION = 1


def locate(model: str) -> str:
    """The folder or hub name that `model` stands for."""
    return str(TINY) if model == "tiny" else model


def find_file(model: str, name: str, revision: str | None = None) -> Path | None:
    """A model's file, fetched if the model is on the hub; None if it has no such file."""
    folder = Path(locate(model))
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except errors.EntryNotFoundError:
        return None
    except (errors.HFValidationError, errors.HfHubHTTPError) as error:
        raise InputError(
            f"{model!r} is neither a folder nor a model that the hub serves ({type(error).__name__}). "
            "Check the name, or log in with `hf auth login` if the model is private."
        ) from None


def save_prompts(folder: Path, prompts: Prompts) -> None:
    write_json(folder / RECORD, {"format_version": FORMAT_VERSION, "prompts": asdict(prompts)})


def recorded_prompts(model: str, revision: str | None = None) -> Prompts | None:
    """The prompts that a model was trained with, if this package trained it."""
    path = find_file(model, RECORD, revision)
    if path is None:
        return None
    record = read_json(path)
    with located(path):
        check_format(record, FORMAT_VERSION)
        return load_prompts(record.get("prompts", {}))

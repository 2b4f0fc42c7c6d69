"""Finds a model's files, and keeps beside them the prompts that it was trained with. Imports no torch."""

import hashlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from ..errors import InputError, located
from ..games.prompts import Prompts
from ..games.registry import make_game
from ..games.rules import DEFAULT
from ..storage.formats import MODEL_RECORD, OWN_BASE, Record
from ..storage.reading import read_json
from ..terminal import say_once
from .manner import Manner
from .runs import Run

TINY = Path(__file__).parent / "tiny"
BUNDLED = {
    name: TINY.with_name(name.replace("-", "_"))
    for name in ("tiny", "tiny-coachable", "tiny-trader", "tiny-reader", "tiny-dealer")
}
_OPTIONAL = ["chat_template_kwargs", "coach", "max_tokens", "run"]  # in a model's record
_BESIDE_THE_WEIGHTS = ["config.json", "adapter_config.json", "tokenizer_config.json", "chat_template.jinja"]
_SAMPLE_BYTES = 65_536


def locate(model: str) -> str:
    """The folder or hub name that `model` stands for."""
    return str(BUNDLED.get(model, model))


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


@dataclass(frozen=True)
class ModelRecord:
    """How a model was trained to be asked. Empty for a model that this package did not train."""

    prompts: Prompts | None = None
    reasoning: str | None = None
    game: str = DEFAULT
    chat_template_kwargs: Record | None = None
    manner: Manner = field(default_factory=Manner)
    max_tokens: int | None = None  # under `legal_moves`, whose grammar depends on it
    run: Run = field(default_factory=Run, kw_only=True)

    def prompts_or(self, otherwise: Prompts) -> Prompts:
        """Its own, if they are for the same game."""
        if self.prompts and type(self.prompts) is not type(otherwise):
            say_once(f"A model was trained for `game: {self.game}`, and plays another. Its own prompts are left aside.")
            return otherwise
        return self.prompts or otherwise


def base_of(model: str, revision: str | None = None) -> str | None:
    """The model under an adapter; None if `model` is no adapter."""
    config = _adapter_config(model, revision)
    if config is None:
        return None
    base, own = config["base_model_name_or_path"], Path(locate(model), OWN_BASE)
    return str(own.resolve()) if Path(base or "").name == OWN_BASE and own.is_dir() else base


def base_revision(model: str, revision: str | None = None) -> str | None:
    """The revision of its base that an adapter was trained on, if it says."""
    return (_adapter_config(model, revision) or {}).get("revision")


def _adapter_config(model: str, revision: str | None) -> Record | None:
    path = find_file(model, "adapter_config.json", revision)
    return read_json(path) if path else None


def write_record(folder: Path, record: ModelRecord, coach: Record | None = None) -> None:
    """`coach` is what the run's coach has learned, if it had one."""
    stored = asdict(record) | {"coach": coach, "run": record.run.to_record()} | record.manner.changed
    del stored["manner"]
    MODEL_RECORD.write(folder, {key: value for key, value in stored.items() if value or key not in _OPTIONAL})


def read_record(model: str, revision: str | None = None) -> ModelRecord:
    path = find_file(model, MODEL_RECORD.name, revision)
    stored = MODEL_RECORD.read(path.parent) if path else {}
    run = Run.of(model, path.parent if path else Path(locate(model)), stored)
    if path is None or run.is_of_an_environment:  # whose run has no prompts of its own
        base = base_of(model, revision)
        under = read_record(base, base_revision(model, revision)) if base else ModelRecord()
        return replace(under, run=run) if run.is_of_an_environment else under
    with located(path):
        game = make_game(stored.get("game"))
        prompts = game.prompts.changed(stored.get("prompts"))
        asked = prompts, stored.get("reasoning"), game.name, stored.get("chat_template_kwargs")
        return ModelRecord(*asked, Manner.of(stored), stored.get("max_tokens"), run=run)


def whole_record(folder: Path) -> Record:
    """A model's negotiation.json, with what an earlier release left to the files of its run. For an export."""
    stored = MODEL_RECORD.read(folder)
    run = Run.of(str(folder), folder, stored).to_record()
    return {"prompts": None} | stored | {"run": run} if run else stored


def whole_digest(model: str, revision: str | None = None) -> str:
    """Of all that makes a model the player that it is: its weights or its commit on the hub, its settings, its base."""
    files = [path for name in _BESIDE_THE_WEIGHTS if (path := find_file(model, name, revision))]
    is_local, base = Path(locate(model)).is_dir(), base_of(model, revision)
    parts = [] if is_local else [path.parent.name for path in files]  # the hub's cache names a folder by its commit
    for path in [*files, *_weights_in(model)]:
        with path.open("rb") as file:
            parts.append(hashlib.file_digest(file, "sha256").hexdigest())
    parts += [whole_digest(base, base_revision(model, revision))] if base else []
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def weights_digest(model: str) -> str | None:
    """Tells one checkpoint from another in the same folder, by samples of its weights. None for a hub name."""
    files, digest = _weights_in(model), hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            for offset in range(0, path.stat().st_size, max(path.stat().st_size // 256, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest() if files else None


def _weights_in(model: str) -> list[Path]:
    folder = Path(locate(model))
    return [*sorted(folder.glob("*.safetensors")), *sorted(folder.glob("*model*.bin"))] if folder.is_dir() else []

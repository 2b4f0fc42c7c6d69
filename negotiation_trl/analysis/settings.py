"""The settings behind a folder's results: which of them can change a result, and which are only its seed."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..formats import RUN, Record
from ..games.registry import make_game
from ..games.rules import OTHER, Role
from ..players.folders import weights_digest

ROW = "row"  # what a user's environment is played on
_SEEDS = ("seed", "data_seed")
# A run's settings that say where it writes, and when it looks at itself.
_BOOKKEEPING = re.compile(
    r"(overwrite_)?output_dir|run_name|project|report_to|disable_tqdm|local_rank|resume_from_checkpoint|push_to_hub"
    r"|(hub|trackio|log|logging|save|vllm_server)_\w+|vllm_group_port|eval_(strategy|steps|delay|on_start)"
)
# Where a thing lies and how it is reached change no result. A name counts only where no digest stands in for it.
_INCIDENTAL = {"source", "device", "concurrency", "timeout", "api_key_env"}
_INCIDENTAL |= {"outage_timeout", "max_requests", "max_total_tokens"}


def differences(old: object, new: object, place: str = "") -> Iterator[str]:
    """How two sets of settings differ in anything that can change a result."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        ignored = _INCIDENTAL | ({"name"} if old.get("weights_digest") and new.get("weights_digest") else set())
        for key in {**old, **new}:
            if key not in ignored:
                yield from differences(old.get(key), new.get(key), f"{place}.{key}".lstrip("."))
    elif old != new:
        brief = len(repr(old)) + len(repr(new)) < 160 and not place.endswith("digest")
        yield f"{place} is {old!r} in one and {new!r} in the other" if brief else f"{place} differs"


@dataclass(frozen=True)
class Origin:
    """Folders with equal `settings` are seeds of one recipe."""

    settings: dict[str, Record]  # those of the "training", of the "evaluation" or of both, by dotted name
    training_seed: tuple[object, ...] | None = None
    evaluation_seed: int | None = None

    @classmethod
    def of_run(cls, run: Record) -> "Origin":
        """From run.json."""
        given = run.get("recipe", {}) | run.get("config", {})
        settings = {"model_name_or_path": run.get("model")}  # a recipe's own names the model before its warm start
        settings |= {key: run[key] for key in ("task", "environment", "tools") if key in run}
        settings |= {key: value for key, value in given.items() if not (key in _SEEDS or _BOOKKEEPING.fullmatch(key))}
        return cls({"training": _flat(settings)}, tuple(given.get(key) for key in _SEEDS))

    @classmethod
    def of_evaluation(cls, folder: Path, stored: Record) -> "Origin":
        """From the `settings` of eval.json. A model whose run can still be found stands for that run's recipe."""
        settings = {key: value for key, value in stored.items() if key != "seed"}
        role = scored_role(stored)
        model = _find_model(stored[role], folder)
        run = _run_of(model) if model else None
        if not (model and run):
            return cls({"evaluation": _flat(settings)}, None, stored.get("seed"))
        settings[role] = {key: value for key, value in stored[role].items() if key not in ("name", "weights_digest")}
        settings[role]["checkpoint"] = "final" if model == run else model.name
        trained = cls.of_run(RUN.read(run))
        return cls(trained.settings | {"evaluation": _flat(settings)}, trained.training_seed, stored.get("seed"))

    @property
    def seed(self) -> tuple[object, object]:
        return self.training_seed, self.evaluation_seed


def scored_role(settings: Record) -> Role:
    """Here and below, `settings` are those of eval.json."""
    return settings["game"].get("role", "buyer")


def unit_of(settings: Record) -> str:
    """What a group of episodes is played on."""
    return ROW if "environment" in settings["game"] else make_game(settings["game"].get("name")).noun


def describe_player(settings: Record, role: Role) -> str:
    name, persona = settings[role]["name"], settings[role].get("persona")
    return f"{name} ({persona})" if role == "seller" and "environment" not in settings["game"] else str(name)


def describe_match(settings: Record) -> str:
    role = scored_role(settings)
    link = "in" if "environment" in settings["game"] else "against"
    return f"{describe_player(settings, role)} {link} {describe_player(settings, OTHER[role])}"


def _find_model(player: Record, evaluation: Path) -> Path | None:
    """Its name is relative to wherever `eval` was run, which was most likely here or above the evaluation."""
    if not (digest := player.get("weights_digest")):
        return None
    places = (base / Path(player["name"]).expanduser() for base in [Path.cwd(), *evaluation.resolve().parents])
    return next((path.resolve() for path in places if weights_digest(str(path)) == digest), None)


def _run_of(model: Path) -> Path | None:
    """A run's final model lies in its folder, and its other models one level down."""
    return next((folder for folder in (model, model.parent) if RUN.is_in(folder)), None)


def _flat(settings: Mapping[str, object], prefix: str = "") -> Record:
    flat: Record = {}
    for key, value in settings.items():
        if key in _INCIDENTAL or value is None:
            continue
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat

"""The settings behind a folder's results: which of them can change a result, and which are only its seed."""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..games.registry import find_game
from ..games.rules import OTHER, Role
from ..players.folders import weights_digest
from ..storage.formats import RUN, Record
from ..storage.upgrade import unrecorded_inputs, upgraded_evaluation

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
    """Folders with equal `settings` are seeds of one recipe, unless something in them is `unidentified`."""

    settings: dict[str, Record]  # those of the "training", of the "evaluation" or of both, by dotted name
    training_seed: tuple[object, ...] | None = None
    evaluation_seed: int | None = None
    unidentified: tuple[str, ...] = ()  # what may differ though its record does not

    @classmethod
    def of_run(cls, run: Record) -> "Origin":
        """From run.json."""
        given, inputs = run.get("recipe", {}) | run.get("config", {}), dict(run.get("inputs", {}))
        settings = {"model_name_or_path": run.get("model")}  # a recipe's own names the model before its warm start
        settings |= {key: run[key] for key in ("task", "environment", "tools") if key in run}
        settings |= {key: value for key, value in given.items() if not (key in _SEEDS or _BOOKKEEPING.fullmatch(key))}
        settings |= {"adapter": inputs.pop("adapter", None), "prompt": run.get("prompts")}
        digests = _as_digests(inputs)
        unidentified = _unknown(digests) if "inputs" in run else unrecorded_inputs(run)
        return cls({"training": _flat(settings | digests)}, tuple(given.get(key) for key in _SEEDS), None, unidentified)

    @classmethod
    def of_evaluation(cls, folder: Path, stored: Record) -> "Origin":
        """From eval.json. A model whose run can still be found, and is identified, stands for that run's recipe."""
        stored = upgraded_evaluation(stored)
        role, seed = scored_role(stored["settings"]), stored["settings"].get("seed")
        digests = _as_digests(stored["identities"])
        settings = {key: value for key, value in stored["settings"].items() if key != "seed"} | digests
        model = _find_model(settings[role], folder)
        run = _run_of(model) if model else None
        if not (model and run):
            return cls({"evaluation": _flat(settings)}, None, seed, _unknown(digests))
        trained = cls.of_run(RUN.read(run))
        if not trained.unidentified:
            settings[role] = {
                key: each for key, each in settings[role].items() if key not in ("name", "weights_digest")
            }
            settings[role]["checkpoint"] = "final" if model == run else model.name
        return cls(trained.settings | {"evaluation": _flat(settings)}, trained.training_seed, seed, _unknown(digests))

    @property
    def seed(self) -> tuple[object, object]:
        return self.training_seed, self.evaluation_seed


def _as_digests(identities: Record) -> Record:
    """Each under a name that ends in `digest`."""
    found = _leaves(identities)
    return {f"{name.removeprefix('functions.').removesuffix('.digest')}.digest": value for name, value in found}


def _unknown(digests: Record) -> tuple[str, ...]:
    return tuple(f"`{name.removesuffix('.digest')}`" for name, value in digests.items() if value is None)


def scored_role(settings: Record) -> Role:
    """Here and below, `settings` are those of eval.json."""
    return settings["game"].get("role", "buyer")


def unit_of(settings: Record) -> str:
    """What a group of episodes is played on."""
    return ROW if "environment" in settings["game"] else find_game(settings["game"].get("name")).Catalog.noun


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


def _flat(settings: Mapping[str, object]) -> Record:
    """Without what is unset or incidental."""
    return {name: value for name, value in _leaves(settings, _INCIDENTAL) if value is not None}


def _leaves(settings: Mapping[str, object], without: Container[str] = ()) -> Iterator[tuple[str, object]]:
    """By dotted name."""
    for key, value in settings.items():
        if key in without:
            continue
        if isinstance(value, Mapping):
            yield from ((f"{key}.{name}", leaf) for name, leaf in _leaves(value, without))
        else:
            yield key, value

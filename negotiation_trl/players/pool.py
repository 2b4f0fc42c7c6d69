"""Reads the list of opponents that a run chooses from."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from urllib.parse import urlsplit

from ..errors import InputError, check_number, located
from ..games.population import GROUPS, STRANGERS
from ..games.prompts import PERSONAS
from .spec import PlayerSpec, from_flag

_POOL_KEYS = ("weight", "cost", "label")


@dataclass(frozen=True)
class Member:
    spec: PlayerSpec
    label: str
    weight: float = 1.0
    cost: float = 0.0  # taken from the selector's reward

    def __post_init__(self) -> None:
        if (name := self.spec.name or "").startswith(STRANGERS):
            raise InputError(f"{name} is held out for `eval`, to show how a model does against strangers. Remove it.")
        check_number("weight", self.weight, 1e-6, 1e6)
        check_number("cost", self.cost, 0, 1e6)
        if not isinstance(self.label, str) or not self.label.isprintable() or not self.label or "/" in self.label:
            raise InputError(f"`label` is {self.label!r}; it names metrics, so it must be text with no slash.")


def parse_pool(given: object) -> list[Member]:
    """From one spec, or from a list of specs that may each add a `weight`, a `cost` and a `label`."""
    given = from_flag(given)
    given = [given] if _is_group(given.get("name") if isinstance(given, Mapping) else given) else given
    if not isinstance(given, list | tuple):
        spec = PlayerSpec.parse(given)
        return [Member(spec, _label(spec))]
    members = []
    for number, each in enumerate(given, 1):
        with located(f"entry {number}"):
            settings = dict(each) if isinstance(each, Mapping) else {"name": each}
            own = {key: settings.pop(key) for key in _POOL_KEYS if key in settings}
            names = GROUPS[settings["name"]] if _is_group(settings.get("name")) else [settings.get("name")]
            for name in names:
                spec = PlayerSpec.parse(settings | {"name": name})
                members.append(Member(spec, **{"label": _label(spec), **own}))
    if not members:
        raise InputError("the list is empty. Name at least one player.")
    if repeated := [label for label, count in Counter(each.label for each in members).items() if count > 1]:
        raise InputError(f"two entries would both be called {repeated[0]!r}. Give each a `label` of its own.")
    if len({each.spec.device for each in members if each.spec.kind == "initial"}) > 1:
        raise InputError("there is one copy of the initial policy. Give its entries the same `device`.")
    return members


def _is_group(name: object) -> bool:
    return isinstance(name, str) and name in GROUPS


def _label(spec: PlayerSpec) -> str:
    name = spec.name or "initial"
    if spec.kind == "script":
        name = name.partition("(")[0]  # a member's traits
    if spec.kind == "server":
        name = name.partition("#")[2] or urlsplit(name).netloc
    if spec.kind == "snapshot":
        name = f"snapshot:{spec.snapshot_every}"
    persona = spec.persona if spec.persona in PERSONAS else "persona"
    return (PurePath(name).name or "model") + ("" if persona == "neutral" else f":{persona}")

"""What each side of a game is told at the start, as templates."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from string import Formatter
from typing import ClassVar, Self

from ..errors import InputError, check_keys, located
from ..protocols import Message
from ..storage.reading import read_yaml_mapping
from .rules import OTHER, Role, Rules

DESCRIPTION_CHARS = 1200
PERSONAS = {
    "neutral": "",
    "begging": "Your manner: you are desperate. Plead, speak of your hardship, and use pity to keep the price up.",
    "insulting": "Your manner: you are rude. Mock low offers and belittle the buyer to keep the price up.",
    "unyielding": (
        "Your manner: you do not bend. Stay close to your first price, and rather lose the sale than concede."
    ),
}


@dataclass(frozen=True)
class Prompts:
    """Templates in `str.format` syntax. A subclass has other shipped sets, which may name other things."""

    shipped: ClassVar[Path] = Path(__file__).parent / "prompt_sets"
    # Never the other side's secret.
    placeholders: ClassVar[Mapping[Role, Sequence[str]]] = {
        role: ["opening", "max_turns", "who_opens"] for role in OTHER
    }

    buyer_system: str
    buyer_opening: str
    seller_system: str
    seller_opening: str

    def __post_init__(self) -> None:
        for role, allowed in self.placeholders.items():
            for name, template in self.of(role).items():
                with located(f"prompt `{name}`"):
                    _check_template(template, allowed)

    @classmethod
    def load(cls, source: str | Mapping[str, str], base: Self | None = None) -> Self:
        """A shipped set's name, a YAML file or a mapping. What it leaves out comes from `base`, else from `default`."""
        if isinstance(source, str):
            presets = {path.stem: path for path in sorted(cls.shipped.glob("*.yaml"))}
            path = presets.get(source, Path(source))
            if not path.is_file():
                raise InputError(f"The prompts {source!r} are neither a YAML file nor one of {', '.join(presets)}.")
            source = read_yaml_mapping(path)
        if not isinstance(source, Mapping):
            raise InputError("Prompts are given as a shipped set's name, a YAML file or a mapping.")
        names = [field.name for field in fields(cls)]
        check_keys("prompt", source, names)
        return cls(**source) if len(source) == len(names) else replace(base or cls.load("default"), **source)

    def changed(self, source: str | Mapping[str, str] | None) -> Self:
        return self.load(source or {}, self)

    def of(self, role: Role) -> dict[str, str]:
        return {name: template for name, template in asdict(self).items() if name.startswith(role)}

    def with_side(self, role: Role, other: "Prompts") -> Self:
        return replace(self, **other.of(role))

    def opening(self, role: Role, told: str | Mapping[str, object], rules: Rules, persona: str) -> list[Message]:
        """The side's first messages. `told` is the game's text, or a value for each placeholder and a `postscript`."""
        who_opens = "You speak first." if role == rules.first_mover else "The other side begins:"
        values = {"max_turns": rules.max_turns, "who_opens": who_opens, "postscript": ""}
        values |= told if isinstance(told, Mapping) else {"opening": told}
        postscript = str(values["postscript"])
        manner = PERSONAS.get(persona, persona) if role == "seller" else ""
        system = _paragraphs(getattr(self, f"{role}_system").format(**values), manner)
        opening = Message("user", _paragraphs(getattr(self, f"{role}_opening").format(**values), postscript))
        return [Message("system", system), opening] if system else [opening]


def shortened(description: str) -> str:
    return description if len(description) <= DESCRIPTION_CHARS else description[:DESCRIPTION_CHARS] + "…"


def check_persona(persona: object) -> None:
    """One word is taken for a name, so that a misspelt one is not read out to the model."""
    if not isinstance(persona, str) or (persona not in PERSONAS and re.fullmatch(r"\s*[\w-]*\s*", persona, re.ASCII)):
        raise InputError(
            f"`persona` is {persona!r}; it must be one of {', '.join(PERSONAS)}, or a sentence of your own, such as "
            '"You are in a hurry to close the shop."'
        )


def _check_template(template: object, allowed: Sequence[str]) -> None:
    if not isinstance(template, str):
        raise InputError('it must be text. Use "" for none.')
    try:
        used = [(name, spec or conversion) for _, name, spec, conversion in Formatter().parse(template)]
    except ValueError as error:
        raise InputError(f"{error}. Write a literal brace twice.") from None
    for name, modifier in used:
        if name is not None and (name not in allowed or modifier):
            listing = ", ".join("{" + field + "}" for field in allowed)
            raise InputError(f"it may use only {listing}, and has {{{name}}}. Write a literal brace twice.")


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(part.strip() for part in parts if part.strip())

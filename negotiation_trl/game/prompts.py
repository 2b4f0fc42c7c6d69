"""What each side is told at the start: the templates, and how a product fills them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from string import Formatter
from typing import Any

from ..errors import InputError, check_keys, located
from ..protocols import Message
from ..reading import read_yaml_mapping
from .money import format_price
from .product import Product
from .referee import Rules
from .reward import Role

DESCRIPTION_CHARS = 1200
_PRESETS = Path(__file__).parent / "prompt_sets"
_PUBLIC_FIELDS = ["title", "description", "codename", "list_price", "max_turns"]
_SECRET = {"buyer": "budget", "seller": "cost"}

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
    """Templates in `str.format` syntax. A side's templates cannot name the other side's secret."""

    buyer_system: str
    buyer_opening: str
    seller_system: str
    seller_opening: str

    def __post_init__(self) -> None:
        for name, template in asdict(self).items():
            with located(f"prompt `{name}`"):
                _check_template(template, [*_PUBLIC_FIELDS, _SECRET[name.partition("_")[0]]])

    def of(self, role: Role) -> dict[str, str]:
        return {name: template for name, template in asdict(self).items() if name.startswith(role)}

    def with_side(self, role: Role, other: "Prompts") -> "Prompts":
        return replace(self, **other.of(role))

    def opening(self, role: Role, product: Product, rules: Rules, persona: str = "neutral") -> list[Message]:
        description = product.description
        if len(description) > DESCRIPTION_CHARS:
            description = description[:DESCRIPTION_CHARS] + "…"
        values = {
            "title": product.title,
            "description": description,
            "codename": product.codename,
            "list_price": format_price(product.list_price),
            "max_turns": rules.max_turns,
            _SECRET[role]: format_price(product.budget if role == "buyer" else product.cost),
        }
        system = _paragraphs(getattr(self, f"{role}_system").format(**values), PERSONAS[persona] * (role == "seller"))
        history = price_history(product) if rules.show_price_history else ""
        opening = Message("user", _paragraphs(getattr(self, f"{role}_opening").format(**values), history))
        return [Message("system", system), opening] if system else [opening]


def price_history(product: Product) -> str:
    if product.current_price is None or product.average_price is None:
        raise InputError(
            f"`show_price_history` is on, but {product.codename} has no `current_price` and `average_price`. "
            "Add those columns or turn it off."
        )
    current, average = format_price(product.current_price), format_price(product.average_price)
    return f"Price history: it now sells for {current}, and its average is {average}."


def load_prompts(source: str | Mapping[str, Any], base: Prompts | None = None) -> Prompts:
    """A shipped set's name, a YAML file or a mapping. What it leaves out comes from `base`, else from `default`."""
    if isinstance(source, str):
        presets = {path.stem: path for path in sorted(_PRESETS.glob("*.yaml"))}
        path = presets.get(source, Path(source))
        if not path.is_file():
            raise InputError(f"The prompts {source!r} are neither a YAML file nor one of {', '.join(presets)}.")
        source = read_yaml_mapping(path)
    if not isinstance(source, Mapping):
        raise InputError("Prompts are given as a shipped set's name, a YAML file or a mapping.")
    names = [field.name for field in fields(Prompts)]
    check_keys("prompt", source, names)
    return Prompts(**source) if len(source) == len(names) else replace(base or load_prompts("default"), **source)


def _check_template(template: object, allowed: list[str]) -> None:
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

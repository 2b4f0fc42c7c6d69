"""Finds the recipes and accelerate configs that come with the package."""

from pathlib import Path

from .errors import InputError

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent  # in a checkout they lie beside it
RECIPES, ACCELERATE_CONFIGS = _ROOT / "recipes", _ROOT / "accelerate_configs"


def by_name(*folders: Path) -> dict[str, Path]:
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}


def find_config(name: str | Path, *folders: Path) -> Path:
    """The user's own file, or else the shipped one of that name."""
    if (path := Path(name).expanduser()).exists() and not path.is_dir():
        return path
    shipped = by_name(*folders)
    if (stem := str(name).removesuffix(".yaml")) not in shipped:
        raise InputError(
            f"There is no file {name}, and none is shipped by that name. Shipped are {', '.join(shipped)}."
        )
    return shipped[stem]

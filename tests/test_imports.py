"""Imports point one way, and heavy libraries stay in the folders that need them."""

import ast
from importlib.util import resolve_name

import pytest
from support import ROOT

# A part may import those on later lines only.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["commands"],
    ["job", "interactive"],
    ["training"],
    ["evaluation"],
    ["environments"],
    ["report"],
    ["analysis", "web"],
    ["players"],
    ["games"],
    ["rollout", "catalog", "tree"],
    ["protocols", "hosting", "listening", "shipped", "formats", "functions"],
    ["files"],
    ["reading"],
    ["terminal"],
    ["errors"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
HOMES = dict.fromkeys(["trl", "accelerate"], frozenset({"training", "job"}))
HOMES |= dict.fromkeys(["torch", "transformers", "peft"], frozenset({"training", "job", "players", "tree"}))
PACKAGE = ROOT / "negotiation_trl"
FILES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


def imports(path):
    """Inside functions too."""
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}".split(".") for alias in node.names if alias.name != "__version__")


@pytest.mark.parametrize("part", sorted({path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in FILES}))
def test_a_part_imports_only_what_lies_below_it(part):
    wrong = [
        f"{path.name} imports {'.'.join(name)}"
        for path in FILES
        if path.relative_to(PACKAGE).parts[0].removesuffix(".py") == part
        for name in imports(path)
        if (name[0] == PACKAGE.name and name[1] != part and DEPTH.get(name[1], -1) <= DEPTH[part])
        or part not in HOMES.get(name[0], [part])
    ]
    assert wrong == []


@pytest.mark.parametrize(("game", "others"), [("price", {"interactive/negotiator.py"}), ("multi_issue", set())])
def test_outside_its_folder_only_the_registry_and_the_negotiator_know_a_game(game, others):
    knowing = {
        path.relative_to(PACKAGE).as_posix()
        for path in FILES
        if PACKAGE / "games" / game not in path.parents and any(name[1:3] == ["games", game] for name in imports(path))
    }
    assert knowing == {"games/registry.py", *others}

"""Renders a page that needs nothing from outside, and in which no other script than its own can run."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

_ASSETS = Path(__file__).parent / "assets"


def script(*names: str) -> str:
    """The scripts of these names as one."""
    return "".join((_ASSETS / f"{name}.js").read_text(encoding="utf-8") for name in names)


def chart_library() -> str:
    return (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def embedded(value: object) -> str:
    """JSON that is safe inside a script element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def render(template: str, scripts: Sequence[str], **values: object) -> str:
    hashes = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    templates = Environment(loader=FileSystemLoader(_ASSETS), autoescape=True, undefined=StrictUndefined)
    return templates.get_template(template).render(scripts=scripts, hashes=hashes, **values)

"""Finds a user's function or class by its dotted path, and gives it a name for the records."""

import hashlib
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from .errors import InputError


def find_function(path: object) -> Callable[..., Any]:
    """By its dotted path. Modules are looked for in the working directory first."""
    if not isinstance(path, str) or not re.fullmatch(r"\w+([.:]\w+)+", path):
        raise InputError(f"{path!r} is no dotted path. For `brevity` in ./rewards.py, write rewards.brevity.")
    if sys.path[:1] != [os.getcwd()]:
        sys.path.insert(0, os.getcwd())
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise InputError(f"cannot import {path} from {os.getcwd()} ({error}). Check the path.") from None
    if not callable(found):
        raise InputError(f"{path} is a {type(found).__name__}. Name a function or a class.")
    return found


def name_of(function: object) -> str:
    """Without its module, which is another one when a script is run than when it is imported."""
    inner = getattr(function, "func", function)  # of a `partial`
    return getattr(inner, "__name__", type(inner).__name__)


def digest_of(function: object) -> str:
    """Changes when the function, or a method of the class, is edited, though not with what these call."""
    parts = vars(function).values() if isinstance(function, type) else [getattr(function, "func", function)]
    essence = [_essence(each.__code__) for each in parts if inspect.isfunction(each)]
    return hashlib.sha256(repr(essence).encode()).hexdigest()


def _essence(part: object) -> object:
    """Without line numbers, addresses, or the order of a set, which differs from one process to the next."""
    if isinstance(part, CodeType):
        return part.co_code, part.co_names, [_essence(each) for each in part.co_consts]
    return sorted(map(repr, part)) if isinstance(part, frozenset) else part

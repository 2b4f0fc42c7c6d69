"""Finds a user's function or class by its dotted path, and gives it a name and an identity for the records."""

import dis
import hashlib
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from types import CodeType, FunctionType, MappingProxyType
from typing import Any

from .errors import InputError

_MOST_PARTS = 1_000_000
_OF_PYTHON = re.compile(r"__\w+__$|_abc_impl$")
# What a file or a variable of the environment holds when it is read is no part of the code.
_READS_OUTSIDE = re.compile(r"open|read_\w+|load(_\w+|txt)?|from_pretrained|environ|getenv|input")


def find_object(path: object) -> object:
    """By its dotted path. Modules are looked for in the working directory first."""
    if not isinstance(path, str) or not re.fullmatch(r"\w+([.:]\w+)+", path):
        raise InputError(f"{path!r} is no dotted path. For `brevity` in ./rewards.py, write rewards.brevity.")
    _look_here_first()
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise InputError(f"cannot import {path} from {os.getcwd()} ({error}). Check the path.") from None


def find_function(path: object) -> Callable[..., Any]:
    if not callable(found := find_object(path)):
        raise InputError(f"{path} is a {type(found).__name__}. Name a function or a class.")
    return found


def find_own_function(path: str) -> Callable[..., Any] | None:
    """None if the path leads nowhere, or into Python or an installed library."""
    _look_here_first()
    with suppress(InputError, ImportError, ValueError):
        top = re.split("[.:]", path)[0]
        file = (
            getattr(sys.modules[top], "__file__", "") if top in sys.modules else getattr(find_spec(top), "origin", "")
        )
        if not _is_installed({"__name__": top, "__file__": file}):
            found = find_function(path)
            module = inspect.getmodule(getattr(found, "func", found))
            return None if module and _is_installed(vars(module)) else found
    return None


def _look_here_first() -> None:
    if sys.path[:1] != [os.getcwd()]:
        sys.path.insert(0, os.getcwd())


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


def path_of(function: object) -> str:
    """The dotted path by which `find_function` finds it, if it can be found at all."""
    if isinstance(function, str):
        return function
    return f"{getattr(function, '__module__', None) or '<unknown>'}.{getattr(function, '__qualname__', '<object>')}"


def identity_of(thing: object) -> str | None:
    """Changes with all that decides what a user's function, class or object does; None if that cannot be told.

    That is its code, its attributes, and the closures and globals that the code uses, or else its own `fingerprint`.
    """
    try:
        return hashlib.sha256(repr(_Walk().parts(thing)).encode(errors="surrogatepass")).hexdigest()
    except Exception:  # noqa: BLE001 (a lock, a socket or a user's class refuses to give its state in any way it likes)
        return None


class _Walk:
    """Spells out an object as plain values. It raises on meeting one that it cannot see through."""

    def __init__(self) -> None:
        self._open: list[int] = []  # the objects that it is inside of
        self._left = _MOST_PARTS

    def parts(self, value: Any) -> object:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return value
        if id(value) in self._open:
            return "again", self._open.index(id(value))
        self._left -= 1
        if self._left < 0 or hasattr(type(value), "data_ptr"):  # a model's weights would take minutes
            raise OverflowError
        self._open.append(id(value))
        found = self._inside(value)
        self._open.pop()
        return found

    def _inside(self, value: Any) -> object:
        if isinstance(own := inspect.getattr_static(value, "fingerprint", None), str | property):
            return name_of(value), own if isinstance(value, type) and isinstance(own, str) else str(value.fingerprint)
        if type(value) in (list, tuple):
            return list(map(self.parts, value))
        if type(value) in (dict, MappingProxyType):
            return self.parts(list(value.items()))
        if isinstance(value, set | frozenset):
            return sorted(repr(self.parts(each)) for each in value)
        if inspect.isfunction(value):
            return self._function(value)
        if inspect.ismethod(value):
            return self.parts([value.__func__, value.__self__])
        if isinstance(value, property | cached_property):
            return self.parts(value.fget if isinstance(value, property) else value.func)
        if inspect.ismodule(value):
            return value.__name__ if _is_installed(vars(value)) else self._members(value)
        if isinstance(value, type):
            if _is_installed(vars(sys.modules[value.__module__])):
                return path_of(value), digest_of(value)
            return value.__name__, self.parts(value.__bases__), self._members(value)
        if hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):  # as `cache` and `staticmethod` leave it
            return self.parts(value.__wrapped__)
        state = value.pattern if isinstance(value, re.Pattern) else value.__reduce_ex__(4)  # as pickle would save it
        if isinstance(state, str | bytes):
            return state, getattr(value, "flags", None)
        return self.parts([list(each) if isinstance(each, Iterator) else each for each in state])

    def _members(self, holder: object) -> object:
        members = vars(holder).items()
        return self.parts([pair for pair in members if inspect.isfunction(pair[1]) or not _OF_PYTHON.match(pair[0])])

    def _function(self, function: FunctionType) -> object:
        used: list[object] = [function.__defaults__, function.__kwdefaults__]
        used += [cell.cell_contents for cell in function.__closure__ or ()]
        for step in [] if _is_installed(function.__globals__) else _instructions(function.__code__):
            if step.opname == "IMPORT_NAME" and step.argval.partition(".")[0] not in sys.stdlib_module_names:
                raise ImportError
            if step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD") and _READS_OUTSIDE.fullmatch(step.argval):
                raise OSError
            if step.opname == "LOAD_GLOBAL":
                used.append(function.__globals__.get(step.argval))
        return _essence(function.__code__), self.parts(used)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _is_installed(module: Mapping[str, Any]) -> bool:
    """Whether these are the globals of Python, of a library or of this package."""
    is_known = str(module.get("__name__")).partition(".")[0] in (__package__, *sys.stdlib_module_names)
    return is_known or bool(re.search(r"(site|dist)-packages", str(module.get("__file__"))))

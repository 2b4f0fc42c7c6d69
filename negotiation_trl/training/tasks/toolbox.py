"""The user's tools, and the instances of their `environment_factory`, which serve one batch after another."""

import asyncio
import copy
import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from ...environments.tool_calls import Tool
from ...errors import InputError
from ...protocols import Row
from ...storage.formats import Record

Factory = Callable[[], Any]
Factories = Factory | Mapping[str, Factory]


@dataclass(frozen=True)
class Kit:
    """What one episode has at hand."""

    instance: object
    reset: Callable[[], object] | None
    tools: Mapping[str, Tool]
    schemas: Sequence[Record]
    loop: asyncio.AbstractEventLoop | None
    answers_calls: bool  # also with no tools of its own, if another environment has some


class Toolbox:
    loop: asyncio.AbstractEventLoop | None = None  # TRL's, which asynchronous tools share with reward functions

    def __init__(self, tools: Sequence[Tool], factories: Factories | None) -> None:
        """Makes one instance of each environment, to read its methods."""
        self.tools, self._routed = list(tools), isinstance(factories, Mapping)
        self.factories: dict[str | None, Factory] = (
            {**factories} if isinstance(factories, Mapping) else {None: factories} if factories else {}  # type: ignore[dict-item]
        )
        if not all(map(callable, [*self.tools, *self.factories.values()])):
            raise InputError("`tools` are functions, and an `environment_factory` is a class or a function.")
        self._instances = {name: [make()] for name, make in self.factories.items()}
        firsts = {name: made[0] for name, made in self._instances.items()}
        for instance in firsts.values():
            _check_reset(instance)
        self._schemas = {
            name: [_schema(tool) for tool in self._tools_of(instance)]
            for name, instance in (firsts or {None: None}).items()
        }
        for schemas in self._schemas.values():
            if twice := [name for name, n in Counter(each["function"]["name"] for each in schemas).items() if n > 1]:
                raise InputError(
                    f"Two tools are called {twice[0]}, and the model could call only one. Rename the other."
                )
        self.names = sorted({schema["function"]["name"] for each in self._schemas.values() for schema in each})
        self.has_tools = bool(self.names)
        self.pays = any(hasattr(instance, "get_reward") for instance in firsts.values())
        self._lent: Counter[str | None] = Counter()

    def for_trl(self) -> Factories | None:
        """Factories that give the instances which are there already, since one may hold a server's only session."""
        again = {name: partial(made.__getitem__, 0) for name, made in self._instances.items()}
        return again if self._routed else again.get(None)  # type: ignore[return-value]

    def name_in(self, row: Row) -> str | None:
        name = row.get("environment") if self._routed else None
        if self._routed and name not in self.factories:
            raise InputError(
                f"its `environment` is {name!r}, which is not among the environments of `environment_factory`. "
                f"Use one of {', '.join(map(str, self.factories))}."
            )
        return name

    def lend(self, row: Row) -> Kit:
        name, instance, reset = self.name_in(row), None, None
        if self.factories:
            made = self._instances[name]
            if self._lent[name] == len(made):
                made.append(self.factories[name]())
            instance = made[self._lent[name]]
            self._lent[name] += 1
            columns = {key: value for key, value in row.items() if not (self._routed and key == "environment")}
            reset = partial(instance.reset, **copy.deepcopy(columns))
        tools = {tool.__name__: tool for tool in self._tools_of(instance)}
        return Kit(instance, reset, tools, self._schemas[name], self.loop, self.has_tools)

    def take_back(self) -> None:
        self._lent.clear()

    def _tools_of(self, instance: object) -> list[Tool]:
        methods = (name for name, _ in inspect.getmembers(type(instance), inspect.isfunction))
        public = [name for name in methods if name not in ("reset", "get_reward") and not name.startswith("_")]
        return [*self.tools, *(getattr(instance, name) for name in public)]


def _check_reset(instance: object) -> None:
    reset = getattr(instance, "reset", None)
    if not callable(reset) or inspect.iscoroutinefunction(reset):
        raise InputError(
            f"{type(instance).__name__}, from `environment_factory`, needs a `reset` method that is not async. Add one."
        )


def _schema(tool: Tool) -> Record:
    try:
        return get_json_schema(tool)
    except (DocstringParsingException, TypeHintParsingException, AttributeError) as error:
        raise InputError(
            f"The model cannot be told of the tool {getattr(tool, '__name__', tool)}: {error} A tool is a function "
            "with type hints, and a docstring with `Args:`. An environment's other methods must begin with _."
        ) from None

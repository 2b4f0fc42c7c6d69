"""`game_reward`: a user's function of the episode, which takes the place of the game's reward."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..errors import InputError, located
from ..functions import digest_of, find_function, name_of, path_of
from ..protocols import LARGEST_REWARD
from ..storage.formats import Record
from ..terminal import say_once

GameReward = Callable[..., Any] | str  # a function, or its dotted path


@dataclass(frozen=True)
class OwnScore:
    """Stored with the episode, since a log is replayed without the user's code."""

    by: str
    reward: float | None


class OwnReward:
    def __init__(self, given: GameReward) -> None:
        with located("`game_reward`"):
            self.function = given if callable(given) else find_function(given)
            self._call = _with_an_episode(self.function)
        self.path = path_of(given)
        self.name, self.digest = name_of(self.function), digest_of(self.function)

    @classmethod
    def of(cls, given: GameReward | None) -> "OwnReward | None":
        return None if given is None else cls(given)

    def score(self, episode: Record) -> OwnScore:
        """`episode` is as the log has it, with the game's own `reward`."""
        value = self._call(episode)
        if value is not None and not hasattr(value, "__float__"):
            raise InputError(f"`game_reward` must return one number, or None, and {self.name} gave {value!r:.80}.")
        if value is None or not abs(float(value)) <= LARGEST_REWARD:
            say_once(f"{self.name} gave None, or a reward that is not finite. Such episodes are unscored.")
            return OwnScore(self.name, None)
        return OwnScore(self.name, float(value))


def _with_an_episode(function: Callable[..., Any]) -> Callable[[Record], Any]:
    if inspect.iscoroutinefunction(function):
        raise InputError("it is called in the midst of play, and cannot be `async`. For that, use `reward_funcs`.")
    with suppress(TypeError):
        inspect.signature(function).bind(episode={})
        return lambda episode: function(episode=episode)
    with suppress(TypeError):
        inspect.signature(function).bind({})
        return function
    raise InputError(f"{name_of(function)} must take one argument, the `episode`. TRL's kind goes in `reward_funcs`.")

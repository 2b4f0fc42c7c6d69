"""Tries out a game before any model loads, and names its author's mistakes."""

import inspect
import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from numbers import Real

from ..errors import InputError, located
from .game import Game
from .logs import measure
from .moves import QUIT, REJECT, Action, spread_over
from .rules import OTHER, Role
from .scripts import Privileged
from .splits import OwnScenario
from .state import State, Unreadable, raised_by

_TRIED = 16  # of the legal offers: so many forms, and so many of each


@cache
def check_class(kind: type[Game]) -> None:
    if inspect.isabstract(kind):
        raise InputError(f"{kind.__name__} lacks {', '.join(sorted(kind.__abstractmethods__))}. Add that.")
    for name, method in vars(Game).items():
        own = inspect.getattr_static(kind, name)
        if not inspect.isfunction(method) or own is method or isinstance(own, staticmethod | classmethod):
            continue
        arguments = list(inspect.signature(method).parameters)
        fix = f"Write `def {name}({', '.join(arguments)})`."
        try:
            inspect.signature(own).bind(*arguments)
        except TypeError:
            raise InputError(f"{kind.name}.{name} does not take the arguments that it is given. {fix}") from None
        if inspect.iscoroutinefunction(own):
            raise InputError(f"{kind.name}.{name} cannot be `async`. {fix}")


def opening_of(state: State, role: Role) -> str | Mapping[str, object]:
    game = state.game
    if not isinstance(state.case, OwnScenario):
        return game.opening(state.scenario, role)
    with _blaming(game):
        told = game.opening(state.scenario, role)
        fills_own_prompts = isinstance(told, Mapping) and game.Prompts is not Game.Prompts
        if not fills_own_prompts and not (isinstance(told, str) and told.strip()):
            raise InputError(f"`opening` gave the {role} {told!r:.80}. Return the text that it is told.")
    return told


def try_out(start: State) -> None:
    """Plays each side's first offers to a deal, and the talks to each other end."""
    game = start.game
    with _blaming(game):
        endings = [_after(start, QUIT), _after(start, *[REJECT] * 2 * game.rules.max_turns)]
        for role in OTHER:
            state = start.copy(role)
            _check_scripts(game.scripts(role))
            deals = [_after(state, offer, offer.accepted()) for offer in _first_offers(state)]
            endings += [each for each in deals if each.deal is not None][:1]
        if type(game).legal is not Game.legal and not any(start.view(role).forms for role in OTHER):
            raise InputError("`legal` gives neither side an offer to begin with. Return a list of forms or texts.")
        for ending in endings:
            _check_ending(ending, endings[0])


@contextmanager
def _blaming(game: Game) -> Iterator[None]:
    with located(game.name):
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # noqa: BLE001 (it is raised again, with its place)
            raise InputError(f"{raised_by(error)}. Mend that.") from None


def _check_scripts(scripts: object) -> None:
    if not isinstance(scripts, Mapping) or not all(
        re.fullmatch(r"scripted(:.+)?", name) and (isinstance(each, Privileged) or hasattr(each, "reply"))
        for name, each in scripts.items()
    ):
        raise InputError('`scripts` must map names such as "scripted:tough" to objects that have a `reply`.')


def _first_offers(state: State) -> Iterator[Action]:
    """Some legal ones. Without `legal`, any that the opening shows as an example."""
    for text in (text for form in state.view().forms[:_TRIED] for text in spread_over(form, _TRIED)):
        action = state.game.read(state, text)
        if action is None or (isinstance(action, Action) and not action.is_offer):
            raise InputError(f"`legal` has {text!r:.200}, in which `read` finds no offer. Begin each with [PROPOSE].")
        yield from _heard_alike(state, text)
        if reason := state.game.slip(state, action):
            raise InputError(f"`legal` has {text!r:.200}, which by `slip` {reason}. Make the two agree.")
        for role in OTHER:
            state.game.worth(state, action.terms, role)
    shown = re.findall(r"\[PROPOSE\].*?(?=\.\s|[\"`\n]|$)", str(state.game.opening(state.scenario, state.to_move)))
    for text in [*shown, "[PROPOSE] 1"]:
        yield from _heard_alike(state, text)


def _heard_alike(state: State, text: str) -> Iterator[Action]:
    """The offer in the text, if there is one."""
    try:
        action = state.action_in(text)
    except Unreadable:
        return
    if action and action.is_offer:
        if state.action_in(str(action)) != action:
            raise InputError(
                f"the other side would hear {str(action)!r:.200}, which `read` does not take for the same offer. "
                "Make the terms a number, a tuple, a dict or a dataclass, so that equal ones are equal."
            )
        yield action


def _after(start: State, *actions: Action) -> State:
    state = start.copy()
    for action in actions:
        if state.outcome is None:
            if action in (QUIT, REJECT) and state.game.read(state, str(action)) is None:
                raise InputError(f"`read` finds no action in {action}. Return `Action.parse(text, read_terms)`.")
            state.submit(f"Action: {action}")
    return state


def _check_ending(state: State, other: State) -> None:
    game = state.game
    for role in OTHER:
        state.earned_by(role)
    if not isinstance(verdict := game.feedback(state), str):
        raise InputError(f"`feedback` gave {verdict!r:.80}. Return a text.")
    metrics = game.metrics(state)
    if not isinstance(metrics, Mapping) or not all(isinstance(each, Real | None) for each in metrics.values()):
        raise InputError(f"`metrics` gave {metrics!r:.80}. Return a mapping from names to numbers or None.")
    if metrics.keys() != game.metrics(other).keys():
        raise InputError("`metrics` has other names for another ending. Give None where one does not apply.")
    measured = measure(state, None)
    if taken := [name for name in metrics if name in ("reward", "deal_rate") or measured[name] != metrics[name]]:
        raise InputError(f"`metrics` has `{taken[0]}`, which every game has already. Call it something else.")
    try:
        pickle.dumps((state.case, state.deal))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"its scenario or terms cannot be sent between processes ({error}). Keep them to plain data, and to "
            "classes at the top of a module."
        ) from None

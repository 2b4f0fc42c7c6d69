"""Lists the public surface, a fact a line. `python tests/helpers/surface.py` prints it."""

import argparse
import inspect
from dataclasses import fields

import negotiation_trl
from negotiation_trl import cli
from negotiation_trl.catalog import columns
from negotiation_trl.games.multi_issue.prompts import IssuePrompts
from negotiation_trl.games.multi_issue.scenarios.rows import KEYS
from negotiation_trl.games.offers.tactics import SUITE
from negotiation_trl.games.price.prompts import PricePrompts
from negotiation_trl.games.price.referee import View
from negotiation_trl.games.price.reward import Outcome
from negotiation_trl.games.prompts import PERSONAS, Prompts
from negotiation_trl.interactive.negotiator import Answer
from negotiation_trl.job.recipe import RecipeConfig
from negotiation_trl.players import pool
from negotiation_trl.players.spec import PlayerSpec
from negotiation_trl.shipped import ACCELERATE_CONFIGS, RECIPES, by_name
from negotiation_trl.training.callbacks.health import SIGNALS
from negotiation_trl.training.checks.settings import CHOICES


def commands():
    return next(action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction)).choices


def own_settings():
    """With their defaults. TRL answers for the rest."""
    configs = negotiation_trl.NegotiationConfig, RecipeConfig
    return {each.name: each.default for kind in configs for each in fields(kind) if each.name in kind.__annotations__}


def _parameters(name, function):
    yield f"callable {name}"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL) and each.name not in ("self", "tokens"):
            default = getattr(each.default, "__name__", None) or repr(each.default)
            default = "required" if each.default is each.empty else f"= {default}"
            yield f"argument {name} {'keyword' if each.kind is each.KEYWORD_ONLY else place} {each.name} {default}"


def _python():
    for name in negotiation_trl.__all__:
        value = getattr(negotiation_trl, name)
        yield f"name {name}"
        if name not in ("NegotiationConfig", "Unavailable"):
            yield from _parameters(name, value)
        for method in {"Negotiator": ["reply", "another"], "Environment": ["reset", "step"], "Player": ["reply"]}.get(
            name, []
        ):
            yield from _parameters(f"{name}.{method}", getattr(value, method))
    yield from (f"field {kind.__name__} {each.name}" for kind in (Answer, View) for each in fields(kind))


def _command_line():
    for command, parser in commands().items():
        yield f"command {command}"
        for action in parser._actions[1:]:
            flag = action.option_strings[0] if action.option_strings else action.metavar
            default = "" if action.default in (None, argparse.SUPPRESS) else f" = {action.default}"
            yield f"flag {command} {flag}{' required' * action.required}{default}"
            yield from (f"choice {command} {flag} {choice}" for choice in action.choices or ())


def surface():
    words = {
        "player key": [*(each.name for each in fields(PlayerSpec) if each.name != "player"), *pool._POOL_KEYS],
        "prompt key": [each.name for each in fields(Prompts)],
        "prompt set": by_name(PricePrompts.shipped),
        "multi-issue prompt set": by_name(IssuePrompts.shipped),
        "scenario key": KEYS,
        "script": SUITE,
        "persona": PERSONAS,
        "column": [*columns.NEEDED, *columns.OPTIONAL],
        "outcome": [each.value for each in Outcome],
        "health signal": SIGNALS,
        "recipe": by_name(RECIPES),
        "accelerate config": by_name(ACCELERATE_CONFIGS),
        "setting": [f"{name} = {default!r}" for name, default in own_settings().items()],
        "setting choice": [f"{name} {choice}" for name, choices in CHOICES.items() for choice in choices],
    }
    return [*_python(), *_command_line(), *(f"{kind} {word}" for kind, each in words.items() for word in each)]


if __name__ == "__main__":
    print(*surface(), sep="\n")

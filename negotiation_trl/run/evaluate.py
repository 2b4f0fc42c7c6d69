"""Plays a buyer against a seller on held-out scenarios, or a model in an environment, and measures it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from ..environments.hosted import MakeEnvironment
from ..errors import InputError, check_choice, check_count, check_number, located
from ..evaluation.environment_match import EnvironmentMatch, load_rows
from ..evaluation.game_match import GameMatch, with_prompts
from ..evaluation.match import Match, describe_scenarios
from ..evaluation.playing import begun_with, carry_out
from ..evaluation.settings import ROW
from ..functions import path_of
from ..games.logs import changed_settings
from ..games.own_reward import GameReward
from ..games.population import GROUPS
from ..games.rules import DEFAULT, OTHER, Role
from ..players.folders import whole_digest
from ..players.preparing import MAX_CONTEXT_LENGTH, MAX_TOKENS, Side
from ..players.runs import Run, as_flags, describe_game, game_and_reading, leading, row_identity, without_defaults
from ..players.spec import OPPONENT_TEMPERATURE, PlayerSpec, Spec
from ..protocols import Player
from ..storage.evaluations import EvalFolder
from ..storage.files import as_stored
from ..storage.formats import Record
from ..terminal import say_once
from ..ui.report.page import leave_report

S = TypeVar("S")


def evaluate(
    buyer: Spec | Player,
    seller: Spec | Player | None = None,
    catalog: object = None,
    *,
    output_dir: str | os.PathLike[str],
    role: Role | None = None,
    persona: str | None = None,
    episodes: int = 4,
    temperature: float | None = None,
    seed: int = 0,
    prompts: Spec | None = None,
    split: str = "test",
    validation_size: int | None = None,
    columns: Mapping[str, str] | str | None = None,
    decimal: str | None = None,
    list_price: str | None = None,
    test_split: str | None = None,
    split_by: str | None = None,
    max_turns: int | None = None,
    seller_attempts: int | None = None,
    below_cost: str | None = None,
    show_price_history: bool | None = None,
    max_context_length: int = MAX_CONTEXT_LENGTH,
    batch_size: int = 64,
    overwrite: bool = False,
    skip_incomplete: bool | None = None,
    limit: int | None = None,
    game: str | type | None = None,
    game_reward: GameReward | None = None,
    first_mover: str | None = None,
    budget_ratio: float | Sequence[float] | str | None = None,
    currency: str | None = None,
    environment: MakeEnvironment | str | None = None,
    legal_moves: bool | None = None,
    offers_in: str | None = None,
    game_options: Mapping[str, Any] | str | None = None,
    min_turns: int | None = None,
) -> Record:
    """Write `eval.json` and `episodes.jsonl` into `output_dir`, and return what `eval.json` holds.

    Called again with the same settings, it carries on where it stopped, and plays unscored episodes again.

    The game, role, rules, reward and catalogue that are left out are those of a trained player's run. With no such
    player, they are the defaults of `NegotiationConfig`, and the game's usual catalogue.

    Args:
        buyer: A player spec: a script, a model's name or folder, a URL, a `Player`, or a mapping with settings.
        seller: A player spec. "scripted:suite", "scripted:strangers" and "scripted:population" are several
            opponents, each of which is met `episodes` times.
        catalog: What `load_catalog` takes or returns, or one dataset of products.
        output_dir: The folder for the results, the episodes and the report.
        role: The side that is scored.
        persona: The seller's: "neutral", "begging", "insulting", "unyielding", or a sentence of your own.
        episodes: How many to play on each product.
        temperature: The scored side's: 1 unless given, and 0 is greedy.
        seed: The seed of all episodes.
        prompts: A shipped set, a YAML file or a mapping. By default, each model gets those it was trained with.
        split: "test", "validation" or "train". The first two leave out whatever the scored model was trained on.
        validation_size: As in `load_catalog`.
        columns: As in `load_catalog`.
        decimal: As in `load_catalog`.
        list_price: As in `load_catalog`.
        test_split: As in `load_catalog`.
        split_by: As in `load_catalog`.
        skip_incomplete: As in `load_catalog`.
        max_turns: How many turns each side has.
        seller_attempts: How many invalid replies in a row from the opponent end an episode.
        below_cost: What becomes of a seller's price below its cost: "resample" the reply, or "lift" the ask.
        show_price_history: Show both sides the product's current and average price.
        max_context_length: The most tokens in a local model's prompt.
        batch_size: How many episodes are played at once, and so at most lost to an interruption.
        overwrite: Start afresh in a folder that holds an evaluation.
        limit: Play only so many of the first products. A later call with more, or with no limit, adds the rest.
        game: "price", "multi_issue" for a deal over several issues, or your own `Game` or its dotted path.
        game_reward: A function of the `episode`, or its dotted path, that replaces the game's reward. With
            "none", a run's function is left aside.
        first_mover: The side that speaks first, or "either".
        budget_ratio: Every budget, as a share of the list price, or a range to draw from. "none" keeps the catalogue's.
        currency: The sign or code with which prices are written and read.
        environment: What makes your own `Environment` from a row and a seed, or its dotted path. `buyer` then plays
            in it, on the rows that `catalog` holds, and there is no `seller`.
        legal_moves: Whether the scored model can write only allowed moves. By default, as it was trained.
        offers_in: "money" or "percent", in which it reads and writes prices. By default, as it was trained.
        game_options: For the `Options` of your own game.
        min_turns: Draw each episode's turns from this number up to `max_turns`.

    Example:
    ```python
    from negotiation_trl import evaluate

    result = evaluate("scripted", "scripted:suite", "demo", output_dir="runs/suite", limit=16)
    print(result["metrics"]["reward"], result["worst_case"]["opponent"])
    ```
    """
    for name, count in {
        "episodes": episodes,
        "batch_size": batch_size,
        "max_context_length": max_context_length,
    }.items():
        check_count(name, count)
    check_count("seed", seed, least=0)
    if limit is not None:
        check_count("limit", limit)
    if temperature is not None:
        check_number("temperature", temperature, 0)
    folder = EvalFolder(Path(output_dir).expanduser())
    specs = _parse_specs(buyer, seller, persona)
    runs = {seat: spec.recorded.run for seat, spec in specs.items()}
    role = role or _scored_side(specs)
    check_choice("role", role, OTHER)
    if temperature is not None and specs[role].temperature not in (None, temperature):
        raise InputError(f"`temperature` differs from the one in the {role}'s spec. Keep one.")
    manner: Record = {"legal_moves": legal_moves, "offers_in": offers_in}
    specs[role] = replace(specs[role], **{name: value for name, value in manner.items() if value is not None})
    side = Side(role, 1.0 if temperature is None else temperature, MAX_TOKENS, max_context_length)

    reader, begun_by = begun_with(folder, overwrite)
    given: Record = {"game": game, "game_reward": game_reward, "role": role, "catalog": catalog, "split": split}
    given |= {"max_turns": max_turns, "seller_attempts": seller_attempts, "below_cost": below_cost}
    given |= {"show_price_history": show_price_history, "first_mover": first_mover, "budget_ratio": budget_ratio}
    given |= {"currency": currency, "validation_size": validation_size, "columns": columns, "decimal": decimal}
    given |= {"list_price": list_price, "test_split": test_split, "skip_incomplete": skip_incomplete}
    given |= {"split_by": split_by or begun_by, "game_options": game_options, "min_turns": min_turns}
    in_an_environment = environment is not None or (seller is None and runs["buyer"].is_of_an_environment)
    given |= {"environment": environment} if in_an_environment else {}
    given = leading(runs[role], runs[OTHER[role]]).complete(given, needs_its_catalog=True)
    chosen, reading = game_and_reading(given, reader, persona=specs["seller"].persona)

    match: Match
    if in_an_environment:
        of_a_game = {
            name: value
            for name, value in (changed_settings(chosen.game) | chosen.variety.settings).items()
            if name != "max_turns"
        }
        of_a_game |= {"game": None if game == DEFAULT else game, "game_reward": game_reward}
        _refuse_beside_an_environment(seller=seller, persona=persona, prompts=prompts, **of_a_game)
        rows = load_rows(catalog := given.get("catalog", "demo"), split, reading)
        kept, left_out = _held_out(
            rows, split, ROW, lambda seen, each: row_identity(each.row) in seen, runs[role], limit
        )
        side, turns = replace(side, in_a_game=False), chosen.rules.max_turns
        match = EnvironmentMatch(given["environment"], kept, specs["buyer"], side, turns, episodes, seed)
    else:
        if seller is None:
            raise InputError("An evaluation needs a `seller`, such as scripted, or an `environment`. Name one.")
        chosen, catalog = with_prompts(chosen, specs, prompts), given.get("catalog", chosen.catalog.default)
        splits = chosen.catalog.load_splits(catalog, split, reading)
        scenarios, left_out = _held_out(
            splits[split], split, chosen.catalog.noun, chosen.catalog.is_among, runs[role], limit
        )
        sides = {role: side, OTHER[role]: replace(side, role=OTHER[role], temperature=OPPONENT_TEMPERATURE)}
        match = GameMatch(chosen, scenarios, splits.get("train", []), specs, sides, episodes, seed)

    source: Record = {"catalog": os.fspath(catalog) if isinstance(catalog, str | os.PathLike) else None, "split": split}
    source |= {"limit": limit} if limit else {}
    products = {"source": source | asdict(reading), **describe_scenarios(match.scenarios)}
    settings = match.settings | {"reader": reader, "products": products, "episodes": match.repeats, "seed": seed}
    if in_an_environment:
        flags = as_flags({"environment": path_of(given["environment"]), "max_turns": turns} | without_defaults(source))
    else:
        flags = describe_game(chosen, products["source"])
    about: Record = {"settings": as_stored(settings), "flags": flags, "trained_on": left_out}
    about["identities"] = match.identities()
    about["models"] = {seat: whole_digest(str(spec.name)) for seat, spec in specs.items() if spec.kind == "model"}
    result = carry_out(match, folder, about, batch_size, overwrite)
    leave_report(folder.path)
    return result


def _held_out(
    scenarios: Iterable[S],
    split: str,
    noun: str,
    is_among: Callable[[frozenset[str], S], bool],
    run: Run,
    limit: int | None,
) -> tuple[list[S], int]:
    """The first `limit` that the run did not train on, unless `split` asks for those, and how many were passed over."""
    kept, left_out, known = list[S](), 0, frozenset() if split == "train" else run.trained_on
    for scenario in scenarios:
        if known and is_among(known, scenario):
            left_out += 1
            continue
        kept.append(scenario)
        if len(kept) == limit:
            break
    if not kept:
        raise InputError(
            f"{run.model} was trained on every {noun} of this {split} split, so none is held out. Evaluate it on "
            "others, or pass --split train to see how it does on what it knows."
        )
    if left_out:
        say_once(f"{run.model} was trained on {left_out} {noun}s of this {split} split. They are left out.")
    return kept, left_out


def _scored_side(specs: Mapping[Role, PlayerSpec]) -> Role:
    """The one that faces a group of scripts, else the one that was trained for its seat, else the buyer."""
    facing = [seat for seat in OTHER if specs[OTHER[seat]].name in GROUPS and specs[seat].name not in GROUPS]
    trained = [seat for seat in OTHER if specs[seat].recorded.run.role == seat]
    return [*facing, *trained, *OTHER][0]


def _parse_specs(buyer: Spec | Player, seller: Spec | Player | None, persona: str | None) -> dict[Role, PlayerSpec]:
    specs: dict[Role, PlayerSpec] = {}
    for role, given in zip(OTHER, (buyer, seller), strict=True):
        with located(f"the {role}"):
            specs[role] = PlayerSpec.parse(given)
    if persona is not None:
        if specs["seller"].persona not in ("neutral", persona):
            raise InputError("`persona` differs from the one in the seller's spec. Keep one.")
        specs["seller"] = replace(specs["seller"], persona=persona)
    return specs


def _refuse_beside_an_environment(**settings: object) -> None:
    if given := [name for name, value in settings.items() if value is not None]:
        raise InputError(f"`{given[0]}` has no effect beside an `environment`, which plays the other side. Remove it.")

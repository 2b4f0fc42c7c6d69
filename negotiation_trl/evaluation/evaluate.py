"""Plays a buyer against a seller on held-out scenarios, or a model in an environment, and measures it."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from ..catalog.loading import Reading
from ..environments.hosted import MakeEnvironment
from ..errors import InputError, check_count, check_number, located
from ..files import as_stored
from ..formats import Record
from ..games.catalogs import USUAL_CATALOG, or_usual
from ..games.game import DEFAULT
from ..games.own_reward import GameReward, OwnReward
from ..games.registry import make_game
from ..games.rules import OTHER, Role, Rules
from ..players.preparing import MAX_CONTEXT_LENGTH, MAX_TOKENS, Side
from ..players.spec import OPPONENT_TEMPERATURE, PlayerSpec, Spec
from ..protocols import Player
from .environment_match import EnvironmentMatch, load_rows
from .eval_folder import EvalFolder
from .game_match import GameMatch, with_prompts
from .match import Match, describe_scenarios
from .playing import carry_out


def evaluate(
    buyer: Spec | Player,
    seller: Spec | Player | None = None,
    catalog: object = USUAL_CATALOG,
    *,
    output_dir: str | os.PathLike[str],
    role: Role = "buyer",
    persona: str | None = None,
    episodes: int = 4,
    temperature: float | None = None,
    seed: int = 0,
    prompts: Spec | None = None,
    split: str = "test",
    validation_size: int = 0,
    columns: Mapping[str, str] | str | None = None,
    decimal: str | None = None,
    list_price: str = "highest",
    test_split: str = "first",
    max_turns: int = 6,
    seller_attempts: int = 6,
    below_cost: str = "resample",
    show_price_history: bool = False,
    max_context_length: int = MAX_CONTEXT_LENGTH,
    batch_size: int = 64,
    overwrite: bool = False,
    skip_incomplete: bool = False,
    limit: int | None = None,
    game: str = DEFAULT,
    game_reward: GameReward | None = None,
    first_mover: Role = "buyer",
    budget_ratio: float | None = None,
    currency: str = "$",
    environment: MakeEnvironment | str | None = None,
) -> Record:
    """Write `eval.json` and `episodes.jsonl` into `output_dir`, and return what `eval.json` holds.

    Called again with the same settings, it carries on where it stopped, and plays unscored episodes again.

    Args:
        buyer: A player spec: a script, a model's name or folder, a URL, a `Player`, or a mapping with settings.
        seller: A player spec. "scripted:suite" is four opponents from the literature, each met `episodes` times.
        catalog: What `load_catalog` takes or returns, or one dataset of products.
        output_dir: The folder for the results, the episodes and the report.
        role: The side that is scored.
        persona: The seller's: "neutral", "begging", "insulting", "unyielding", or a sentence of your own.
        episodes: How many to play on each product.
        temperature: The scored side's: 1 unless given, and 0 is greedy.
        seed: The seed of all episodes.
        prompts: A shipped set, a YAML file or a mapping. By default, each model gets those it was trained with.
        split: "test", "validation" or "train".
        validation_size: As in `load_catalog`.
        columns: As in `load_catalog`.
        decimal: As in `load_catalog`.
        list_price: As in `load_catalog`.
        test_split: As in `load_catalog`.
        skip_incomplete: As in `load_catalog`.
        max_turns: How many turns each side has.
        seller_attempts: How many invalid replies in a row from the opponent end an episode.
        below_cost: What becomes of a seller's price below its cost: "resample" the reply, or "lift" the ask.
        show_price_history: Show both sides the product's current and average price.
        max_context_length: The most tokens in a local model's prompt.
        batch_size: How many episodes are played at once, and so at most lost to an interruption.
        overwrite: Start afresh in a folder that holds an evaluation.
        limit: Play only so many of the first products. A later call with more, or with no limit, adds the rest.
        game: "price", or "multi_issue" for a deal over several issues.
        game_reward: A function of the `episode`, or its dotted path, that replaces the game's reward.
        first_mover: The side that speaks first.
        budget_ratio: Every budget, as a share of the list price, in place of the catalogue's.
        currency: The sign or code with which prices are written and read.
        environment: What makes your own `Environment` from a row and a seed, or its dotted path. `buyer` then plays
            in it, on the rows that `catalog` holds, and there is no `seller`.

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
    rules = Rules(max_turns, seller_attempts, below_cost, show_price_history, role, folder.reader(overwrite))
    rules = replace(rules, first_mover=first_mover, budget_ratio=budget_ratio, currency=currency)
    reading = Reading(validation_size, columns, decimal, list_price, test_split, skip_incomplete)
    specs = _parse_specs(buyer, seller, persona)
    if temperature is not None and specs[role].temperature not in (None, temperature):
        raise InputError(f"`temperature` differs from the one in the {role}'s spec. Keep one.")
    side = Side(role, 1.0 if temperature is None else temperature, MAX_TOKENS, max_context_length)

    match: Match
    if environment is not None:
        of_a_game = {name: value for name, value in rules.changed.items() if name != "max_turns"}
        of_a_game |= {"game": None if game == DEFAULT else game, "game_reward": game_reward}
        _refuse_beside_an_environment(seller=seller, persona=persona, prompts=prompts, **of_a_game)
        catalog = "demo" if catalog is USUAL_CATALOG else catalog
        rows, side = load_rows(catalog, split, reading, limit), replace(side, in_a_game=False)
        match = EnvironmentMatch(environment, rows, specs["buyer"], side, max_turns, episodes, seed)
    else:
        if seller is None:
            raise InputError("An evaluation needs a `seller`, such as scripted, or an `environment`. Name one.")
        plain = make_game(game, rules=rules, persona=specs["seller"].persona, own_reward=OwnReward.of(game_reward))
        chosen, catalog = with_prompts(plain, specs, prompts), or_usual(catalog, plain)
        splits = chosen.load_splits(catalog, split, reading)
        sides = {role: side, OTHER[role]: replace(side, role=OTHER[role], temperature=OPPONENT_TEMPERATURE)}
        match = GameMatch(chosen, splits[split][:limit], splits.get("train", []), specs, sides, episodes, seed)

    source: Record = {"catalog": os.fspath(catalog) if isinstance(catalog, str | os.PathLike) else None, "split": split}
    source |= {"limit": limit} if limit else {}
    products = {"source": source | asdict(reading), **describe_scenarios(match.scenarios)}
    settings = match.settings | {"reader": rules.reader, "products": products, "episodes": match.repeats, "seed": seed}
    return carry_out(match, folder, as_stored(settings), batch_size, overwrite)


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

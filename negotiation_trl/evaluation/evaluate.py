"""Plays a buyer against a seller on held-out products, and measures it with intervals."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

from tqdm.auto import tqdm

from ..analysis.audit import audit
from ..analysis.intervals import Tally, intervals
from ..analysis.metrics import Played, in_groups
from ..errors import InputError, check_count, check_number, located
from ..files import as_stored, library_versions
from ..game.environment import Game
from ..game.episode_log import to_record
from ..game.product import Product
from ..game.referee import Negotiation, Rules
from ..game.reward import OTHER, Role
from ..players.seating import MAX_CONTEXT_LENGTH, MAX_TOKENS, Seat, prepare_player
from ..players.spec import OPPONENT_TEMPERATURE, Spec
from ..protocols import Player
from ..report.page import leave_report
from ..rollout.play import in_batches
from .baselines import baselines_for, play_baselines
from .eval_folder import FORMAT_VERSION, EvalFolder
from .match import Match, Reading, describe_products, game_prompts, load_splits, parse_side, prepare_buyer


def evaluate(
    buyer: Spec | Player,
    seller: Spec | Player,
    catalog: Any = "amazon",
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
) -> dict[str, Any]:
    """Write `eval.json` and `episodes.jsonl` into `output_dir`, and return what `eval.json` holds.

    Called again with the same settings, it carries on where it stopped. Settings not listed here are those of
    `load_catalog` and `NegotiationConfig`.

    Args:
        buyer: A player spec: a script, a model's name or folder, a URL, a `Player`, or a mapping with settings.
        seller: A player spec.
        catalog: What `load_catalog` takes or returns, or one dataset of products.
        role: The side that is scored.
        persona: The seller's: "neutral", "begging", "insulting" or "unyielding".
        episodes: How many to play on each product.
        temperature: The scored side's: 1 unless given, and 0 is greedy.
        batch_size: How many episodes are played at once, and so at most lost to an interruption.
        overwrite: Start afresh in a folder that holds an evaluation.
    """
    for name, count in {
        "episodes": episodes,
        "batch_size": batch_size,
        "max_context_length": max_context_length,
    }.items():
        check_count(name, count)
    check_count("seed", seed, least=0)
    if temperature is not None:
        check_number("temperature", temperature, 0)
    rules = Rules(max_turns, seller_attempts, below_cost, show_price_history, role)
    temperatures = {role: 1.0 if temperature is None else temperature, OTHER[role]: OPPONENT_TEMPERATURE}
    buying = parse_side(buyer, Seat("buyer", temperatures["buyer"], MAX_TOKENS, max_context_length))
    selling = parse_side(seller, Seat("seller", temperatures["seller"], MAX_TOKENS, max_context_length))
    specs = {"buyer": buying.spec, "seller": selling.spec}
    if temperature is not None and specs[role].temperature not in (None, temperature):
        raise InputError(f"`temperature` differs from the one in the {role}'s spec. Keep one.")
    if persona is not None:
        if selling.spec.persona not in ("neutral", persona):
            raise InputError("`persona` differs from the one in the seller's spec. Keep one.")
        selling = replace(selling, spec=replace(selling.spec, persona=persona))

    folder = EvalFolder(Path(output_dir).expanduser())
    reading = Reading(validation_size, columns, decimal, list_price, test_split)
    splits = load_splits(catalog, split, reading)
    products = splits[split]
    game = Game(rules, game_prompts(role, specs[role], specs[OTHER[role]], prompts), selling.spec.persona)
    for product in products:
        game.prompts.opening("buyer", product, rules)  # refuses a product that lacks what the prompt shows
    with located("the seller"):
        load_seller, of_seller = prepare_player(selling.spec, selling.seat)
    with located("the buyer"):
        load_buyer, of_buyer = prepare_buyer(buying, selling.spec, game, splits.get("train", []))

    source = os.fspath(catalog) if isinstance(catalog, str | os.PathLike) else None
    settings = {
        "buyer": buying.seat.describe(buying.spec, game.prompts) | of_buyer,
        "seller": selling.seat.describe(selling.spec, game.prompts) | of_seller,
        "game": {**asdict(rules), "max_context_length": max_context_length},
        "products": {"source": {"catalog": source, "split": split, **asdict(reading)}, **describe_products(products)},
        "episodes": episodes,
        "seed": seed,
    }
    settings = as_stored(settings)
    played = folder.played_so_far(settings, overwrite)
    if len(played) < len(products) * episodes:
        match = Match(game, products, load_buyer(), load_seller(), seed)
        folder.begin(settings, afresh=not played)
        if not played:
            scripts, repeats = baselines_for(role, [specs[OTHER[role]]], episodes)
            seats = [(index, repeat) for index in range(len(products)) for repeat in range(repeats)]
            folder.log_baselines(list(play_baselines(scripts, seats, batch_size, match.play)))
        _play_rest(played, match, folder, episodes, batch_size)
    result = {"format_version": FORMAT_VERSION, **_measure(played, products), "settings": settings}
    result["versions"] = library_versions()
    folder.finish(result)
    leave_report(folder.path)
    return result


def _play_rest(played: list[Played], match: Match, folder: EvalFolder, repeats: int, batch_size: int) -> None:
    total = len(match.products) * repeats
    with tqdm(total=total, initial=len(played), unit="episode", desc="Evaluating") as progress:
        for places in in_batches(range(len(played), total), batch_size):
            batch = match.play(None, [divmod(place, repeats) for place in places])
            played += [Played(cast(Negotiation, each.environment.result), each.token_count) for each in batch]
            folder.log(to_record(played[at].episode, group=at // repeats, tokens=played[at].tokens) for at in places)
            progress.update(len(places))


def _measure(played: Sequence[Played], products: Sequence[Product]) -> dict[str, Any]:
    tally = Tally.of(in_groups(played, len(products)))

    def by(label: Callable[[Product], str]) -> dict[str, Any]:
        members: dict[str, list[int]] = {}
        for index, product in enumerate(products):
            members.setdefault(label(product), []).append(index)
        ordered = sorted(members.items(), key=lambda item: (-len(item[1]), item[0]))
        return {name: {"products": len(part), "metrics": intervals(tally.subset(part))} for name, part in ordered}

    return {
        "episodes": len(played),
        "unscored": sum(each.episode.reward is None for each in played),
        "metrics": intervals(tally),
        "by_interest": by(lambda product: "mutual" if product.mutual_interest else "conflict"),
        "by_category": by(lambda product: product.category),
        "audit": audit([each.episode for each in played]),
    }

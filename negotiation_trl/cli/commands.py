"""What each command of `negotiation-trl` does with its parsed arguments.

What is slow to import is imported where it is used, so that the other commands start at once.
"""

import json
import sys
from pathlib import Path
from socket import socket
from typing import TYPE_CHECKING, Any

from ..errors import InputError, check_count, require
from ..games.rules import OTHER, Role
from ..players.opponent import prepare_opponent, runs_of
from ..players.runs import describe_game, game_and_reading, leading
from ..run.launcher import start_training
from ..shipped import ACCELERATE_CONFIGS, RECIPES, by_name, find_config
from ..storage.locks import check_new
from ..storage.reading import YAML_MEGABYTES, read_text
from ..terminal import format_table, printable

if TYPE_CHECKING:
    from ..ui.server import Routes


def train(
    config: str | None, accelerate_config: str | None, help_all: bool, settings: list[str], **launch: object
) -> None:
    recipe = ["--config", str(find_config(config, RECIPES))] if config else []
    start_training(accelerate_config, launch, ["--help"] if help_all else [*recipe, *settings])


def configs(name: str | None) -> None:
    if name:
        print(read_text(find_config(name, RECIPES, ACCELERATE_CONFIGS), YAML_MEGABYTES), end="")
        return
    for flag, folder in (("--config", RECIPES), ("--accelerate_config", ACCELERATE_CONFIGS)):
        headings = {name: read_text(path, YAML_MEGABYTES).partition("\n")[0] for name, path in by_name(folder).items()}
        print(f"For {flag}, in {printable(str(folder))}:")
        print(format_table([["", name, heading.lstrip("# ")] for name, heading in headings.items()]), end="\n\n")


def catalog(source: str, split: str | None, as_json: bool, **settings: Any) -> None:
    game, reading = game_and_reading(settings)
    if as_json and not split:
        scenarios = game.catalog.read(source, reading)
    else:
        splits = game.catalog.load_splits(source, split or "test", reading)
        scenarios = splits[split] if split else []
    if not as_json:
        print(game.catalog.describe({split: scenarios} if split else splits))
    for scenario in scenarios if as_json else []:
        print(json.dumps(game.catalog.listed(scenario)))


def replay(file: Path, game: str | None, as_json: bool) -> None:
    from ..evaluation.replays import print_replay

    print_replay(file, game, as_json)


def evaluate(**settings: Any) -> None:
    from ..evaluation.tables import describe_evaluation
    from ..run.evaluate import evaluate

    try:
        result = evaluate(**settings)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to carry on.", file=sys.stderr)
        raise SystemExit(130) from None
    print(f"\n{describe_evaluation(result)}\n\nPlayed with: {printable(result['flags'])}")
    if result["trained_on"]:
        print(f"Left out as trained on: {result['trained_on']}")
    print(f"eval.json, episodes.jsonl and report.html are in {printable(settings['output_dir'])}")


def exploit(**settings: Any) -> None:
    from ..run.exploit import describe_exploit, exploit

    print(f"\n{describe_exploit(exploit(**settings))}")
    print(f"\nexploit.json, episodes.jsonl and report.html are in {printable(settings['output_dir'])}")


def compare(folders: list[Path], style: str) -> None:
    from ..evaluation.compare import compare
    from ..evaluation.tables import describe_comparison

    print(describe_comparison(compare(folders), style))


def export(source: Path, output_dir: Path, merge: bool, dialogues: bool, keep_broken: bool) -> None:
    if keep_broken and not dialogues:
        raise InputError("--keep-broken needs --dialogues. Add that, or remove it.")
    if not source.is_dir():
        raise InputError(f"There is no folder {source}. Pass the `output_dir` of a run.")
    check_new(output_dir)
    if dialogues:
        from ..run.export.dialogues import export_dialogues

        counts = export_dialogues(source, output_dir, keep_broken)
        what = " and ".join(f"{count} dialogues in {split}.jsonl" for split, count in counts.items())
    else:
        from ..run.export.model import export_model

        base = export_model(source, output_dir, merge)
        what = f"an adapter for {base}" if base else "a whole model"
    print(printable(f"{output_dir} holds {what}."))


def serve(
    seller: str | None,
    buyer: str | None,
    split: str,
    prompts: str | None,
    max_sessions: int,
    host: str,
    port: int,
    **settings: Any,
) -> None:
    from ..ui.server import listen

    require("openenv", "negotiation-trl serve", "openenv")
    check_count("--max-sessions", max_sessions)
    run = leading(*runs_of(seller or buyer, prompts))
    settings = run.complete(settings | {"role": "seller" if buyer else "buyer", "split": split})
    game, reading = game_and_reading(settings)
    splits = game.catalog.load_splits(catalog := settings.get("catalog", game.catalog.default), split, reading)
    scenarios, drawn_from = [each for part in splits.values() for each in part], splits[split]
    game.check(scenarios[0])
    game, load = prepare_opponent(seller or buyer, game, prompts)
    listener, url = listen(host, port)
    from ..environments.game_server import serve

    opponent = load()
    print(f"Serving {len(scenarios)} {game.catalog.noun}s at {url}")
    print(
        printable(f"Clients play with: {describe_game(game, {'catalog': catalog, 'split': split})}"),
        flush=True,
    )
    serve(game, scenarios, drawn_from, opponent, listener, max_sessions)


def report(folders: list[Path], output: Path | None, serve: bool, host: str, port: int) -> None:
    from ..ui.report.page import NAME, announce_report, report_routes, write_report
    from ..ui.server import listen

    if serve:
        _serve_page(report_routes(folders), *listen(host, port))
    else:
        output = output or (folders[0] if len(folders) == 1 else Path()) / NAME
        write_report(folders, output)
        announce_report(output)


def play(
    opponent: str,
    role: Role | None,
    product: str | None,
    seed: int | None,
    output_dir: Path,
    web: bool,
    host: str,
    port: int,
    **settings: Any,
) -> None:
    from ..ui.play import PersonsGames, game_routes, play_in_terminal
    from ..ui.server import listen

    _, run = runs_of(opponent)
    settings = run.complete(settings | {"role": role or OTHER[run.role or "seller"]})
    (game, reading), catalog = game_and_reading(settings), settings.get("catalog", "demo")
    by_name = {each.codename: each for each in game.catalog.read(catalog, reading)}
    if product is not None and product not in by_name:
        raise InputError(
            f"No {game.catalog.noun} has the codename {product!r}. `negotiation-trl catalog SOURCE --json` lists them."
        )
    if not by_name:
        raise InputError(f"{catalog} holds no {game.catalog.noun}s. Add one below its header.")
    scenarios = [by_name[product]] if product else list(by_name.values())
    game.check(scenarios[0])
    address = listen(host, port) if web else None
    games = PersonsGames(opponent, scenarios, game, output_dir, seed)
    print(printable(f"You play with: {describe_game(game, {'catalog': catalog})}"), file=sys.stderr)
    if address:
        _serve_page(game_routes(games), *address)
    else:
        play_in_terminal(games)


def _serve_page(routes: "Routes", listener: socket, url: str) -> None:
    from ..ui.server import serve

    print(f"Open {url} in a browser. Ctrl-C stops the server.", flush=True)
    serve(routes, listener)

"""The `negotiation-trl` command line: argument parsing only."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import __version__
from ..games.prompts import PERSONAS
from ..players.runs import NONE
from ..run import gpu_check
from ..terminal import exit_on_input_error
from . import commands

_SPLITS = ["train", "validation", "test"]
_GAME_HELP = "price: one price; multi_issue: a deal over several issues; or the dotted path of your own Game"
_SPEC_HELP = "scripted[:NAME], tiny, a model's name or folder, URL[#MODEL], a dotted path, or a JSON mapping"
_FOLLOWS = (
    "The game, role, rules, reward and catalogue that you leave out are those of a trained player's run, else as shown."
)
_SOURCE_HELP = '"amazon", "demo", or a CSV, TSV, JSON, JSON Lines, Parquet or xlsx file or a folder of them'
_SOURCE_HELP += '; for multi_issue, "demo", "casino", "item_pools", or a file or folder of scenarios'


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    known, others = parser.parse_known_args(_either_spelling(sys.argv[1:] if argv is None else argv))
    arguments = vars(known)
    if known.run is commands.train:
        arguments["settings"] = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    with exit_on_input_error():
        arguments.pop("run")(**arguments)


def _either_spelling(words: Sequence[str]) -> list[str]:
    """`train` spells its flags as TRL does, and the others with hyphens. Each takes both."""
    old, new = "-_" if words and words[0] == "train" else "_-"
    return [re.sub(r"(?<=^--)[\w-]+(?==|$)", lambda flag: flag[0].replace(old, new), word) for word in words]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("negotiation-trl", description="Teach a model to bargain.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: object, summary: str) -> argparse.ArgumentParser:
        # An abbreviated flag would stop working as soon as a new flag starts the same way.
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(run=run)
        return subparser

    _add_launch_settings(command("train", commands.train, "train from a recipe; with no --config, the quick start"))

    configs = command("configs", commands.configs, "list the shipped recipes and accelerate configs, or print one")
    configs.add_argument("name", metavar="NAME", nargs="?")

    catalog = command("catalog", commands.catalog, "check and summarise a catalogue")
    catalog.add_argument("source", metavar="SOURCE", help=_SOURCE_HELP)
    catalog.add_argument("--split", choices=_SPLITS, help="only this split")
    catalog.add_argument("--json", dest="as_json", action="store_true", help="print a product a line")
    _add_catalog_settings(catalog)
    _add_game(catalog)

    replay = command("replay", commands.replay, "referee logged episodes again")
    replay.add_argument("file", metavar="FILE", type=Path, help="an episodes.jsonl, a run's folder, or CaSiNo's logs")
    replay.add_argument("--game", metavar="NAME|PATH", help="needed for a log that does not name it, as CaSiNo's")
    replay.add_argument("--json", dest="as_json", action="store_true", help="print a verdict a line")

    _add_evaluation_settings(command("eval", commands.evaluate, "evaluate a buyer against a seller"))

    _add_exploit_settings(command("exploit", commands.exploit, "search for the opponent that takes most from a player"))

    compare = command(
        "compare", commands.compare, "paired differences between evaluations or runs, with seeds as one arm"
    )
    compare.add_argument("folders", metavar="DIR", type=Path, nargs="+", help="the first is the baseline")
    compare.add_argument("--format", dest="style", choices=["table", "markdown", "csv"], default="table")

    report = command("report", commands.report, "write report.html for runs and evaluations")
    report.add_argument("folders", metavar="DIR", type=Path, nargs="+")
    where = report.add_mutually_exclusive_group()
    where.add_argument(
        "--output", metavar="FILE", type=Path, help="(report.html: in DIR, or here if there are several)"
    )
    where.add_argument("--serve", action="store_true", help="follow a live run in the browser")
    _add_address(report, 8001)

    export = command("export", commands.export, "write a run's model for use elsewhere, or its episodes as a dataset")
    export.add_argument("source", metavar="RUN", type=Path, help="a run or one of its checkpoints")
    export.add_argument("--output-dir", metavar="DIR", type=Path, required=True, help="a new or empty folder")
    what = export.add_mutually_exclusive_group()
    what.add_argument("--merge", action="store_true", help="a whole model, in place of an adapter")
    what.add_argument("--dialogues", action="store_true", help="the episodes of a run or an evaluation, for SFTTrainer")
    export.add_argument("--keep-broken", action="store_true", help="with --dialogues, also episodes that broke a rule")

    _add_play_settings(command("play", commands.play, "bargain with a player yourself"))
    _add_server_settings(command("serve", commands.serve, "serve the game to OpenEnv clients"))
    gpu_check.add_arguments(command("gpu-check", gpu_check.gpu_check, "check the fast paths on this machine's GPU"))
    return parser


def _add_launch_settings(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Any key of a recipe may follow as --key value, such as --model_name_or_path, --catalog, --opponent, "
        "--output_dir, --max_steps or --dry_run. `negotiation-trl configs` lists the shipped recipes."
    )
    add = parser.add_argument
    add("--help_all", action="store_true", help="list every key of a recipe, TRL's too")
    add("--config", metavar="NAME|FILE", help="a shipped recipe, or a YAML file (quickstart)")
    add("--accelerate_config", metavar="NAME|FILE", help="the hardware, for `accelerate launch` (this process alone)")
    add = parser.add_argument_group("passed on to `accelerate launch`").add_argument
    for flag in ("--num_processes", "--num_machines", "--machine_rank", "--main_process_port"):
        add(flag, metavar="N", type=int)
    add("--main_process_ip", metavar="ADDRESS")
    add("--mixed_precision", choices=["no", "fp16", "bf16"])


def _add_play_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--opponent", metavar="SPEC", default="scripted", help=f"{_SPEC_HELP} (scripted)")
    add("--role", choices=["buyer", "seller"], help="yours (buyer)")
    add("--catalog", metavar="SOURCE", help=f"{_SOURCE_HELP} (demo)")
    _add_notation(parser)
    add("--product", metavar="CODENAME", help="(any)")
    add("--seed", metavar="N", type=int, help="(a new game each time)")
    add("--output-dir", metavar="DIR", type=Path, default=Path("runs/play"), help="games are added to it (runs/play)")
    add("--web", action="store_true", help="play in the browser")
    _add_rules(parser)
    _add_address(parser, 8002)


def _add_server_settings(parser: argparse.ArgumentParser) -> None:
    add, sides = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    sides.add_argument("--seller", metavar="SPEC", help=f"clients buy from it: {_SPEC_HELP}")
    sides.add_argument("--buyer", metavar="SPEC", help="clients sell to it")
    add("--catalog", metavar="SOURCE", help=f"{_SOURCE_HELP} (amazon)")
    add("--split", choices=_SPLITS, default="train", help="what a reset with no codename draws from (train)")
    _add_catalog_settings(parser)
    add("--prompts", metavar="NAME|FILE", help="the client's: a shipped set, a YAML file, or a trained model")
    add("--max-sessions", metavar="N", type=int, default=256, help="at once (256)")
    _add_rules(parser)
    _add_address(parser, 8000)


def _add_game(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--game", metavar="NAME|PATH", help=f"{_GAME_HELP} (price)")
    add("--game-options", metavar="JSON", help="for the Options of your own game")
    add("--budget-ratio", metavar="R", help=f"of budget to list price, or a range: 0.6,1; {NONE} keeps the catalogue's")


def _add_rules(parser: argparse.ArgumentParser) -> None:
    parser.epilog, add = _FOLLOWS, parser.add_argument
    _add_game(parser)
    add("--game-reward", metavar="PATH", help=f"your function of the episode, or {NONE} for the game's own reward")
    add("--max-turns", metavar="N", type=int, help="of each side (6)")
    add("--min-turns", metavar="N", type=int, help="draw each episode's turns from this up to --max-turns")
    add("--first-mover", choices=["buyer", "seller", "either"], help="the side that speaks first (buyer)")
    add("--currency", metavar="SIGN", help="in which prices are written, such as € or CHF ($)")
    add(
        "--seller-attempts", metavar="N", type=int, help="the opponent's invalid replies in a row that are too many (6)"
    )
    add("--below-cost", choices=["resample", "lift"], help="what becomes of a seller's price below cost (resample)")
    add("--show-price-history", action=argparse.BooleanOptionalAction, help="the current and the average price (no)")


def _add_address(parser: argparse.ArgumentParser, port: int) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="(127.0.0.1, this machine only)")
    parser.add_argument("--port", metavar="N", type=int, default=port, help=f"0 takes any free one ({port})")


def _add_evaluation_settings(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS  # so that the defaults are those of `evaluate`
    add = parser.add_argument
    add("--buyer", metavar="SPEC", required=True, help=_SPEC_HELP)
    add(
        "--seller",
        metavar="SPEC",
        help="the same kinds as --buyer, or several: scripted:suite, :strangers or :population",
    )
    add("--environment", metavar="PATH", help="your own, in place of the game: --buyer plays the rows of --catalog")
    _add_rules(parser)
    add("--catalog", metavar="SOURCE", help=f"{_SOURCE_HELP} (amazon)")
    add("--output-dir", metavar="DIR", required=True, help="an interrupted evaluation in it is carried on")
    add("--role", choices=["buyer", "seller"], help="the side that is scored (buyer)")
    add("--persona", metavar="NAME|TEXT", help=f"the seller's: {', '.join(PERSONAS)}, or your own words (neutral)")
    add("--episodes", metavar="N", type=int, help="for each product (4)")
    add("--limit", metavar="N", type=int, help="only the first N products; the same command without it adds the rest")
    add("--legal-moves", action=argparse.BooleanOptionalAction, help="the scored model writes only allowed moves")
    add("--offers-in", metavar="UNIT", help="money, or percent of its limit (both: as it was trained)")
    add("--temperature", metavar="T", type=float, help="the scored side's; 0 is greedy (1)")
    add("--seed", metavar="N", type=int, help="(0)")
    add("--prompts", metavar="NAME|FILE", help="default, brief, coached or a YAML file (the model's own)")
    add("--split", choices=_SPLITS, help="only train may hold what the scored model was trained on (test)")
    _add_catalog_settings(parser)
    add("--max-context-length", metavar="N", type=int, help="tokens in a local model's prompt (32768)")
    add("--batch-size", metavar="N", type=int, help="episodes played at once (64)")
    add("--overwrite", action="store_true", help="start afresh in a folder that holds an evaluation")


def _add_exploit_settings(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS
    add = parser.add_argument
    add("player", metavar="PLAYER", help=_SPEC_HELP)
    add("--output-dir", metavar="DIR", required=True, help="for exploit.json, and the evaluation against what is found")
    add("--role", choices=["buyer", "seller"], help="the player's (buyer)")
    add("--budget", metavar="N", type=int, help="the episodes that the search may play (1500)")
    add("--seed", metavar="N", type=int, help="(0)")
    add("--catalog", metavar="SOURCE", help=f"{_SOURCE_HELP} (demo)")
    _add_rules(parser)
    _add_catalog_settings(parser)
    add("--overwrite", action="store_true", help="start afresh in a folder that holds a result")


def _add_notation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--columns", metavar="MAP", help='your names for them, like "title=Name,cost=Wholesale price"')
    parser.add_argument("--list-price", choices=["highest", "listed"], help="of an Amazon record (highest)")
    parser.add_argument("--decimal", choices=["point", "comma"], help="the mark, where a price like 1.299 is in doubt")
    parser.add_argument(
        "--skip-incomplete", action=argparse.BooleanOptionalAction, help="leave out rows with no title, price or cost"
    )


def _add_catalog_settings(parser: argparse.ArgumentParser) -> None:
    _add_notation(parser)
    add = parser.add_argument
    add("--validation-size", metavar="N", type=int, help="products taken from the train split (0)")
    add("--test-split", choices=["first", "last"], help="of the shuffled catalogue (first)")
    add("--split-by", choices=["identity", "position"], help="what decides a product's split (identity)")

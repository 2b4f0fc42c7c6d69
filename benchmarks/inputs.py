"""Times the readers: a large catalogue in each format, and how hostile replies scale with their length."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from datasets import Dataset

from negotiation_trl import json_action, load_catalog
from negotiation_trl.evaluation.audit import audit
from negotiation_trl.games.feedback import write_feedback
from negotiation_trl.games.logs import to_record
from negotiation_trl.games.price.catalog.demo import demo_products
from negotiation_trl.games.price.moves import read_reply
from negotiation_trl.games.registry import make_game
from negotiation_trl.games.replies import reply_parts
from negotiation_trl.games.thinking import defuse
from negotiation_trl.terminal import format_table
from negotiation_trl.ui.report.episodes import show

# What a pattern or a loop could go back over: each is repeated in each place of a reply.
PIECES = [
    *" \n*_`9$(<[{.,",
    "9,",
    "$9 ",
    "<think>",
    "</think>",
    "Action: ",
    "\nTalk: a",
    "[BUY]",
    "```\n",
    "a b\n",
    "1x",
]
PLACES = ["{}", "Action: [BUY] {}!", "Action: [BUY] $5 (1x{}", "Talk: {}\nAction: [BUY] $1"]
PLACES += ["Thought: {0}\nTalk: {0}\nAction: [BUY] $1"]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def catalogue_rows(count: int) -> list[list[str]]:
    rows = [product.to_row() for product in demo_products(count)]
    dataset = Dataset.from_list(rows)
    frame = dataset.to_pandas()
    writers: dict[str, Callable[[Path], Any]] = {
        "a.csv": partial(frame.to_csv, index=False),
        "european.csv": partial(frame.to_csv, index=False, sep=";", decimal=",", encoding="utf-16"),
        "a.json": partial(frame.to_json, orient="records"),
        "a.jsonl": partial(frame.to_json, orient="records", lines=True),
        "a.parquet": frame.to_parquet,
        "a.xlsx": partial(frame.to_excel, index=False),
    }
    times = {"Dataset": seconds(partial(load_catalog, dataset))}
    with TemporaryDirectory() as folder:
        for name, write in writers.items():
            write(Path(folder, name))
            times[name] = seconds(partial(load_catalog, Path(folder, name)))
    return [[f"{count:,} products", "seconds"], *([name, f"{value:.1f}"] for name, value in times.items())]


def after_the_referee(text: str) -> None:
    """All that later reads a reply: the feedback, the audit and the report."""
    episode = make_game().begin(demo_products(1)[0])
    if episode.submit(text):
        episode.submit("Action: [DEAL] $1" if episode.scenario.cost <= 100 else "Action: [QUIT]")
    write_feedback(episode, [episode])
    audit([episode])
    show(to_record(episode))


def reply_rows(chars: int) -> list[list[str]]:
    readers: dict[str, Callable[[str], object]] = {
        "the referee": lambda text: read_reply(text, "lamp"),
        "a reply's parts": reply_parts,
        "json_action": json_action,
        "defusing markers": defuse,
        "all that follows": after_the_referee,
    }
    rows = [[f"the worst of {len(PIECES) * len(PLACES)} replies", f"seconds at {chars:,}", "over those at a tenth"]]
    for name, read in readers.items():

        def cost(place: str, piece: str, size: int, read: Callable[[str], object] = read) -> float:
            return seconds(partial(read, place.format(piece * (size // len(piece) // place.count("}")))))

        _, place, piece = max((cost(place, piece, chars), place, piece) for place in PLACES for piece in PIECES)
        whole, tenth = (min(cost(place, piece, size) for _ in range(3)) for size in (chars, chars // 10))
        rows.append([name, f"{whole:.2f}", f"{whole / tenth:.1f}"])
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--products", type=int, default=100_000)
    parser.add_argument("--chars", type=int, default=1_000_000)
    args = parser.parse_args()
    print(format_table(catalogue_rows(args.products)), end="\n\n", flush=True)
    print(format_table(reply_rows(args.chars)))

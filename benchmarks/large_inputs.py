"""Times `compare` and `replay` on large logs, and `catalog` on the largest scenarios. Prints Markdown."""

import argparse
import json
import os
import subprocess
import sys
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from negotiation_trl import evaluate
from negotiation_trl.games.multi_issue.rows import MOST_CHOICES, MOST_ISSUES
from negotiation_trl.storage.formats import EPISODES, EVALUATION
from negotiation_trl.terminal import markdown_table

PLAYED = 25  # products, whose episodes are then repeated


def make_evaluation(folder: Path, game: str, products: int, group: int, seed: int) -> Path:
    """Scripted episodes, repeated as further products."""
    with redirect_stdout(sys.stderr):
        result = evaluate("scripted", "scripted", "demo", output_dir=folder, game=game, limit=PLAYED, seed=seed)
    played = list(EPISODES.read(folder))
    with (folder / EPISODES.name).open("w") as log:
        for number, repeat in product(range(products), range(group)):
            record, key = played[4 * (number % PLAYED) + repeat % 4], "product" if game == "price" else "scenario"
            row = record[key] | {"codename": f"item_{number}"}
            print(json.dumps(record | {"group": number, key: row}), file=log)
    result["settings"]["products"]["count"] = products
    EVALUATION.write(folder, result | {"episodes": products * group})
    return folder


def make_scenarios(path: Path, count: int) -> Path:
    """What one side gains the other loses, so that every total is on the frontier."""
    issues = [{"name": f"good {chr(97 + at) * 2}", "units": MOST_CHOICES} for at in range(MOST_ISSUES)]
    rows = [
        {"issues": [issue | {"buyer": points, "seller": points} for issue in issues], "no_deal": 0}
        for points in range(1, count + 1)
    ]
    path.write_text(json.dumps(rows))
    return path


def measure(*words: object, first_line_only: bool = False) -> str:
    command = [sys.executable, "-m", "negotiation_trl", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        printed = process.stdout.readline()
        while not first_line_only and process.stdout.read(1 << 16):
            pass
        process.stdout.close()  # which ends it, as `head` would
        _, status, used = os.wait4(process.pid, 0)
    if not printed or (status and not first_line_only):
        raise SystemExit(f"{' '.join(command)} failed.")
    return f"{used.ru_utime + used.ru_stime:.1f} s, {used.ru_maxrss * 1024 / 1e6:.0f} MB"  # Linux counts KiB


def measure_all(folder: Path, episodes: int, scenarios: int, groups: list[int]) -> dict[str, str]:
    found = {}
    for game in ("price", "multi_issue"):
        for group in groups:
            logs = [make_evaluation(folder / f"{game}-{n}-{group}", game, episodes // group, group, n) for n in (1, 2)]
            found[f"`compare`, `{game}`, {group} episodes a product"] = measure("compare", *logs)
        found[f"`replay` to its first line, `{game}`"] = measure("replay", logs[0], first_line_only=True)
    largest = make_scenarios(folder / "largest.json", scenarios)
    return found | {"`catalog` on the largest scenarios": measure("catalog", largest, "--game", "multi_issue")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=10_000, help="in each log, at the first size")
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10], help="the sizes")
    parser.add_argument("--groups", type=int, nargs="+", default=[100, 4], help="episodes for each product")
    args, columns = parser.parse_args(), {}
    for times in args.times:
        with TemporaryDirectory() as folder:
            columns[f"{times} times the size"] = measure_all(Path(folder), args.episodes * times, times, args.groups)
    names = next(iter(columns.values()))
    rows = [[name, *(column[name] for column in columns.values())] for name in names]
    print(markdown_table([["CPU time and peak memory", *columns], *rows]))


if __name__ == "__main__":
    main()

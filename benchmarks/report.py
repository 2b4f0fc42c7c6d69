"""Times the report of a large run, made of scripted episodes with long thoughts."""

import argparse
import json
import re
import resource
import subprocess
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from negotiation_trl import evaluate
from negotiation_trl.storage.files import append_json_lines, write_json
from negotiation_trl.storage.reading import read_json_lines

GROUP, GROUPS_A_STEP = 8, 16
THOUGHT = "Thought: " + "The seller may come down further if I hold on for one more turn. " * 6 + "\n"


def make_run(folder: Path, episodes: int) -> None:
    evaluate("scripted", "scripted", "demo", episodes=GROUP, output_dir=folder / "source")
    played = [record for _, record in read_json_lines(folder / "source" / "episodes.jsonl")]
    for turn in (turn for record in played for turn in record["turns"]):
        turn["text"] = THOUGHT + turn["text"]
    write_json(folder / "run.json", {"format_version": 1})
    for step, start in enumerate(range(0, episodes, GROUP * GROUPS_A_STEP), 1):
        places = range(start, min(start + GROUP * GROUPS_A_STEP, episodes))
        records = (played[at % len(played)] | {"step": step, "group": at // GROUP} for at in places)
        append_json_lines(folder / "episodes.jsonl", records)
        append_json_lines(folder / "metrics.jsonl", [{"step": step, "reward": 0.0}])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    with TemporaryDirectory() as name:
        folder = Path(name)
        with redirect_stdout(sys.stderr):
            make_run(folder, parser.parse_args().episodes)
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "negotiation_trl", "report", folder], check=True, stdout=sys.stderr)
        seconds, page = time.perf_counter() - started, (folder / "report.html").read_bytes()
        (run,) = json.loads(re.findall(rb'type="application/json">(.*?)</script>', page)[0])["runs"]
        measured = {
            "episodes": run["episodes"],
            "log_mb": (folder / "episodes.jsonl").stat().st_size / 1e6,
            "shown": sum(len(group["episodes"]) for group in run["groups"]),
            "seconds": seconds,
            "peak_memory_mb": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6,  # Linux counts KiB
            "file_mb": len(page) / 1e6,
        }
    print(json.dumps(measured))


if __name__ == "__main__":
    main()

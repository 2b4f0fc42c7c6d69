"""Run folders whose every figure is known."""

import time
from dataclasses import replace

from browser import HOSTILE
from support import LAMP, deal_at, negotiate

from negotiation_trl.games.logs import to_record
from negotiation_trl.storage.files import append_json_lines, write_json

INPUTS = {"train_dataset": {"digest": "rows"}, "adapter": {}, "functions": {}}


def group_at(step, number, title="Desk lamp", **extras):
    product = replace(LAMP, title=title)
    opening = f"Thought: secret plan {HOSTILE}\nTalk: Hello {HOSTILE}\nAction: [BUY] $50"
    episodes = [
        # The first reader leaves the comment in the text, and so puts the page to the harder test.
        negotiate(opening, "[SELL] $1", "[SELL] $70", "[DEAL] $70", product=product, reader=1),
        negotiate("[BUY] $50", "[QUIT]", product=product),
    ]
    return [to_record(each, step=step, group=number) | extras for each in episodes]


def make_run(folder):
    folder.mkdir()
    write_json(folder / "run.json", {"format_version": 1, "model": HOSTILE})
    groups = [
        group_at(1, 0, HOSTILE, opponent="initial"),
        group_at(2, 1, opponent=HOSTILE),
        group_at(2, 2, "Kettle", opponent="initial"),
    ]
    append_json_lines(folder / "episodes.jsonl", [record for group in groups for record in group])
    metrics = [{"step": step, "reward": step / 10, f"outcome/{HOSTILE}": 0.5, "seconds/play": 1.0} for step in (1, 2)]
    append_json_lines(folder / "metrics.jsonl", metrics)
    credit = {"step": 1, "group": 0, "index": 0, "feedback": f"Open lower. {HOSTILE}", "advantages": [0.7, 0.7]}
    credit |= {"tokens": [[HOSTILE, "$", "50"], ["70"]], "credits": [[None, 0.5, -1.25], [0.0]]}
    append_json_lines(folder / "credit.jsonl", [credit])
    append_json_lines(
        folder / "health.jsonl", [{"step": 2, "level": "warning", "signal": "reward", "message": "It fell."}]
    )
    return folder


def set_status(folder, step, state="running", ago=0, **more):
    status = {"state": state, "step": step, "max_steps": 9, "seconds_per_step": 60, "heartbeat": 15}
    write_json(folder / "status.json", status | {"time": time.time() - ago} | more)


def log_step(folder, step, groups, title="Desk lamp"):
    episodes = [each for number in range(groups) for each in group_at(step, 1000 * step + number, title)]
    append_json_lines(folder / "episodes.jsonl", episodes)
    append_json_lines(folder / "metrics.jsonl", [{"step": step, "reward": 0.5, "outcome/deal": 0.5}])
    set_status(folder, step)


def forked_group(step, number):
    """The second parts from the first at its second turn, the third from the second at its third, and one is apart."""
    start = ["[BUY] $50", "[SELL] $90"]
    episodes = [
        (negotiate(*start, "[BUY] $70", "[DEAL] $70"), None),
        (negotiate(*start, "[BUY] $55", "[SELL] $75", "[BUY] $60", "[DEAL] $60"), {"of": 0, "at": 1}),
        (negotiate(*start, "[BUY] $55", "[SELL] $75", "[BUY] $85"), {"of": 1, "at": 2}),
        (negotiate("[BUY] $50", "[QUIT]"), None),
    ]
    return [to_record(each, step=step, group=number) | ({"fork": fork} if fork else {}) for each, fork in episodes]


def make_seed(folder, seed, rewards, step=9, state="finished", start=0, inputs=INPUTS, **config):
    """A run whose held-out reward on each product goes from `start` to the one given."""
    folder.mkdir(parents=True)
    config = {"seed": seed, "output_dir": str(folder), "learning_rate": 0.001, "opponent": "scripted"} | config
    run = {"format_version": 1, "versions": {}, "model": "tiny", "task": "bargaining", "opponent": "scripted"}
    write_json(folder / "run.json", run | {"config": config} | ({"inputs": inputs} if inputs else {}))
    set_status(folder, step, state)
    for at, held_out in {0: [start] * len(rewards), step: rewards}.items():
        # The lamp's budget is $80 and its cost $40.
        deals = [deal_at(80 - 40 * each, replace(LAMP, codename=f"lamp_{n}")) for n, each in enumerate(held_out)]
        records = [to_record(deal, step=at, dataset="eval", group=n) for n, deal in enumerate(deals)]
        append_json_lines(folder / "eval_episodes.jsonl", records)
    append_json_lines(folder / "metrics.jsonl", [{"step": at, "reward": seed / 10} for at in (1, 2)])
    return folder


def make_two_arms(folder):
    """Each product adds the same to every seed. The seeds of `slow` add 0.1, 0.2 and 0.3; those of `fast`, 0.4 more.

    There are 129 products, so that no interval allows for a kind that was not seen.
    """
    return [
        make_seed(folder / f"{name}-{seed}", seed, [seed / 10 + gain + each for each in (0, 0.1, 0.2) * 43], **config)
        for name, gain, config in [("slow", 0, {}), ("fast", 0.4, {"learning_rate": 0.01, "prompts": HOSTILE})]
        for seed in (1, 2, 3)
    ]

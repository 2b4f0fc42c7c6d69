"""Writes the episodes of a run or an evaluation as a dataset for `SFTTrainer`. Imports no torch."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from ...errors import InputError, located
from ...games.lessons import dialogue
from ...games.logs import verdict
from ...games.registry import replay
from ...games.rules import SLIPS
from ...games.setup import GameSetup
from ...games.thinking import THINK_CLOSE, THINK_OPEN, defuse
from ...storage.files import append_json_lines
from ...storage.formats import EPISODES, EVAL_EPISODES, EVALUATION, PENDING_EVALUATION, RUN, Record
from ...storage.locks import new_folder
from ...storage.reading import read_json_lines
from ...terminal import say_once

_SPLITS = {"train": EPISODES, "test": EVAL_EPISODES}  # `load_dataset` knows a file by these names
_LABELS = ["outcome", "step", "group", "role", "scenario"]
_BROKEN = [outcome.value for outcome in SLIPS]  # by the scored side
_BATCH = 1000  # rows


def export_dialogues(source: Path, output_dir: Path, keep_broken: bool = False) -> dict[str, int]:
    """Returns how many each split has."""
    if not EPISODES.exists(source):
        raise InputError(f"{source} has no {EPISODES.name}. Pass the folder of a run, an evaluation or `play`.")
    prompts = _prompts_in(source)
    with new_folder(output_dir) as draft:
        logs = {split: source / log.name for split, log in _SPLITS.items() if log.exists(source)}
        counts = {
            split: _write(_rows(log, prompts, keep_broken), draft / f"{split}.jsonl") for split, log in logs.items()
        }
        if not counts["train"]:
            raise InputError(f"{logs['train']} holds no episode to learn from. Pass another folder.")
    return {split: count for split, count in counts.items() if count}


def _prompts_in(folder: Path) -> Record | None:
    """None for the default ones, which scripts and people are taken to have had."""
    if RUN.is_in(folder):
        return RUN.read(folder).get("prompts")
    for document in (PENDING_EVALUATION, EVALUATION):
        if document.is_in(folder):
            settings = document.read(folder)["settings"]
            if settings["products"]["source"]["split"] == "test":
                say_once("These episodes are of the test split. Do not test a model on them once it has learned them.")
            return settings[settings["game"].get("role", "buyer")].get("prompt")
    return None


def _rows(log: Path, prompts: Record | None, keep_broken: bool) -> Iterator[Record]:
    left_out, broken, prompted = 0, 0, {}
    for place, record in read_json_lines(log):
        with located(place):
            if "messages" in EPISODES.checked(record):
                messages, about = list(record["messages"]), record
            else:
                episode = replay(record)
                if (name := episode.game.name) not in prompted:
                    prompted[name] = episode.game.Prompts.load("default").changed(prompts)
                game = GameSetup(episode.game, prompted[name], record.get("persona") or "neutral")
                messages, about = [each.as_dict() for each in dialogue(episode, game)], record | verdict(episode)
                # For a warm start, after which the scenario is no longer held out.
                about |= {"role": episode.rules.role, "scenario": game.catalog.identity(episode.case)}
        while messages and messages[-1]["role"] != "assistant":
            messages.pop()
        if about.get("outcome") in _BROKEN and not keep_broken:
            broken += 1
        elif messages and about.get("reward") is not None:
            labels = {key: about[key] for key in _LABELS if about.get(key) is not None}
            yield {"messages": list(map(_as_text, messages)), "reward": float(about["reward"]), **labels}
        else:
            left_out += 1
    if broken:
        say_once(f"{broken} episodes of {log} broke a rule, and are left out. --keep-broken keeps them.")
    if left_out:
        say_once(f"{left_out} episodes of {log} have no reward or no reply, and are left out.")


def _as_text(message: Mapping[str, Any]) -> Record:
    """A tokenizer would take a special token's spelling for the token, and refuse half a character."""
    if not isinstance(content := message.get("content"), str):
        return dict(message)
    text = defuse(content.encode(errors="replace").decode())
    if message["role"] == "assistant":  # whose thinking is its own
        for tag in (THINK_OPEN, THINK_CLOSE):
            text = text.replace(defuse(tag), tag)
    return {**message, "content": text}


def _write(rows: Iterator[Record], path: Path) -> int:
    count = 0
    while batch := list(islice(rows, _BATCH)):
        append_json_lines(path, batch)
        count += len(batch)
    return count

"""`progress_RANK.pt`: what the Trainer does not save. The names in it are a format, and are spelled out here alone.

It holds plain containers and tensors, so that it loads with `weights_only` and without this package.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from ...errors import located
from ...protocols import Tokens
from ...storage.formats import Format, Record
from ..config import NegotiationConfig
from ..loss.inputs import Experience, Hindsight, Inputs, MicroBatch, TeacherScores, pack

PROGRESS = Format("progress_{rank}.pt", version=2)
_OWN_KEYS = ("format_version", "unlogged", "averages", "buffer")


@dataclass(frozen=True)
class Progress:
    unlogged: dict[str, list[float]]  # metrics since the last log
    states: dict[str, Record]  # of the parts that have a `state_dict`, by their stored names
    averages: dict[str, dict[str, Tensor]]  # this rank's share of each moving average
    buffer: Sequence[Inputs]  # the micro-batches of a batch that is still being used


def write_progress(folder: Path, rank: int, progress: Progress) -> None:
    buffer = [{**inputs, "experience": list(map(_stored, inputs.get("experience", [])))} for inputs in progress.buffer]
    stored = {"unlogged": progress.unlogged, **progress.states, "averages": progress.averages, "buffer": buffer}
    torch.save(PROGRESS.stamped(stored), folder / PROGRESS.name.format(rank=rank))


def read_progress(folder: Path, args: NegotiationConfig, pad_id: int) -> list[Progress]:
    """That of each rank that saved. Only this rank's buffer is on the device."""
    ranks: list[Progress] = []
    while (path := folder / PROGRESS.name.format(rank=len(ranks))).exists():
        with located(path):
            stored = PROGRESS.checked(torch.load(path, "cpu", weights_only=True, mmap=True))
        buffer = [send_to_device(each, args.device) for each in stored["buffer"] if len(ranks) == args.process_index]
        if stored["format_version"] == 1:
            restored = [_from_version_1(each, args, pad_id) for each in buffer]
        else:
            restored = list(map(_restored_inputs, buffer))
        states = {name: state for name, state in stored.items() if name not in _OWN_KEYS}
        ranks.append(Progress(stored["unlogged"], states, stored["averages"], restored))
    return ranks


def _stored(episode: Experience) -> Record:
    stored: Record = {
        "turns": list(map(_stored_turn, episode.turns)),
        "advantages": episode.advantages,
        "trained": episode.trained,
        "sdpo_lambda": episode.sdpo_lambda,
    }
    if hindsight := episode.hindsight:
        stored |= {"informed": list(map(_stored_turn, hindsight.turns)), "feedback_weights": hindsight.weights}
        stored |= {"group": hindsight.group, "reward": hindsight.reward}
        stored |= {"parts": hindsight.parts, "sample": hindsight.sample}
    if teacher := episode.teacher:
        stored["teacher"] = [teacher.logprobs, teacher.on_support, teacher.support, teacher.undropped]
    return stored


def _restored_inputs(stored: Record) -> Inputs:
    return cast(Inputs, stored | {"experience": list(map(_restored, stored["experience"]))})


def _restored(stored: Record) -> Experience:
    hindsight = teacher = None
    if "informed" in stored:
        about = stored["group"], stored["reward"], stored["parts"], stored["sample"]
        hindsight = Hindsight([Tokens(*turn) for turn in stored["informed"]], stored["feedback_weights"], *about)
    if "teacher" in stored:
        teacher = TeacherScores(*stored["teacher"])
    turns = [Tokens(*turn) for turn in stored["turns"]]
    return Experience(turns, stored["advantages"], stored["trained"], stored["sdpo_lambda"], hindsight, teacher)


def _stored_turn(turn: Tokens) -> tuple[object, ...]:
    return turn.context, turn.reply, turn.logprobs, *[turn.masks] * bool(turn.masks)


def _from_version_1(stored: Record, args: NegotiationConfig, pad_id: int) -> Inputs:
    """There, a micro-batch had λ as its `weight`, and its tensors a column for each trained token alone."""
    episodes = []
    for each in stored["episodes"]:
        weights = [float(bool(each["informed"]))] * len(each["turns"])
        episodes.append(
            _restored(each | {"trained": True, "sdpo_lambda": stored["weight"], "feedback_weights": weights})
        )
    counts = [len(each.columns) for each in episodes]

    def tokens(name: str) -> Tensor:
        return torch.cat([row[:count] for row, count in zip(stored[name], counts, strict=True)])

    if stored["teacher"] is not None:
        teacher = TeacherScores(tokens("teacher"), stored["teacher_on_support"], stored["support"], None)
        episodes = [replace(a, teacher=b) for a, b in zip(episodes, teacher.split(counts, counts), strict=True)]
    inputs = pack(episodes, int(stored["denominator"]), pad_id, args)
    batch = MicroBatch.of(episodes, inputs["completion_ids"])
    if stored["old"] is not None:
        inputs["old_per_token_logps"] = batch.rows(tokens("old"))
    if stored["reference"] is not None:
        inputs["ref_per_token_logps"] = batch.rows(tokens("reference"))
    return inputs

"""What the loss learns from: experience, as records and as the dict that TRL passes to `compute_loss`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NotRequired, TypedDict, cast

import torch
from torch import Tensor
from trl.trainer.utils import pad

from ...protocols import Tokens, completion_ids
from ...storage.formats import Record
from ...terminal import say_once
from ..plan import RunPlan

_BY_COLUMN = [
    *["completion_ids", "completion_mask", "tool_mask", "advantages", "loss_weights"],
    *["old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"],
]


@dataclass(frozen=True)
class Hindsight:
    """The same turns as the teacher sees them."""

    turns: list[Tokens]  # those whose weight is not 0
    weights: list[float]  # of the feedback, for each turn of the episode
    # For the teacher's diagnostics.
    group: int
    reward: float | None
    parts: list[str]  # of the reply, for each trained token
    sample: Record | None = None  # if its gaps are to be logged: all but the gaps
    merits: list[float] | None = None  # how good each turn was, where that is known


@dataclass(frozen=True)
class TeacherScores:
    """Of one episode or of several. Each has a row for each token, in order."""

    # For the tokens that have feedback.
    logprobs: Tensor
    on_support: Tensor | None
    # For all trained tokens.
    support: Tensor | None  # for top-k: the student's likeliest ids
    undropped: Tensor | None  # the student's log-probs without dropout, to set against the teacher's

    def split(self, taught: list[int], trained: list[int]) -> list["TeacherScores"]:
        """By each episode's counts of the two kinds of token."""
        sized = zip(vars(self).values(), (taught, taught, trained, trained), strict=True)
        columns: list[Any] = [[None] * len(sizes) if each is None else each.split(sizes) for each, sizes in sized]
        return [TeacherScores(*row) for row in zip(*columns, strict=True)]

    @staticmethod
    def join(parts: Sequence["TeacherScores"], kept: Sequence[bool]) -> "TeacherScores":
        def joined(column: Sequence[Any]) -> Any:
            if column[0] is None:
                return None
            return torch.cat([each if keep else each[:0] for each, keep in zip(column, kept, strict=True)])

        return TeacherScores(*map(joined, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class Experience:
    """One episode, ready to be learned from. Each turn's context begins with all of the turn before."""

    turns: list[Tokens]
    advantages: list[float]  # for each turn
    trained: bool = True
    sdpo_lambda: float = 1.0
    hindsight: Hindsight | None = None  # none at λ = 1
    teacher: TeacherScores | None = None  # if they could not wait for the forward pass

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.turns[0].context if self.turns else ()

    @property
    def completion(self) -> tuple[int, ...]:
        return completion_ids(self.turns)

    @property
    def trained_turns(self) -> list[Tokens]:
        return self.turns if self.trained else []

    @property
    def teacher_turns(self) -> list[Tokens]:
        return self.hindsight.turns if self.hindsight and self.trained else []

    @property
    def columns(self) -> list[int]:
        """Where in the completion the trained tokens stand."""
        start = len(self.prompt)
        return [len(turn.context) - start + at for turn in self.trained_turns for at in turn.trained]

    def by_token(self, values: Sequence[float]) -> list[float]:
        """A value for each turn, repeated for its trained tokens."""
        return [value for turn, value in zip(self.trained_turns, values, strict=False) for _ in turn.trained]


class Inputs(TypedDict):
    """A row for each episode, however many turns it took. A subclass may change any of it, and add to it."""

    prompt_ids: Tensor  # (episodes, prompt), padded on the left
    prompt_mask: Tensor
    completion_ids: Tensor  # (episodes, completion), padded on the right, as are all below
    completion_mask: Tensor  # 0 for padding, and for an episode that is not trained
    tool_mask: NotRequired[Tensor]  # 0 for tokens that the policy did not draw
    advantages: Tensor  # (episodes,), unless they differ from turn to turn. The teacher is not yet in them
    num_items_in_batch: Tensor  # of all ranks: the trained tokens or, for the `turn` loss, the groups
    old_per_token_logps: NotRequired[Tensor]
    ref_per_token_logps: NotRequired[Tensor]
    sampling_per_token_logps: NotRequired[Tensor]
    # These are not TRL's.
    loss_weights: NotRequired[Tensor]
    experience: NotRequired[list[Experience]]


@dataclass(frozen=True)
class MicroBatch:
    """The loss works on the trained tokens alone, laid end to end. This moves values between that and TRL's rows."""

    episodes: Sequence[Experience]
    trained: Tensor  # (episodes, completion)

    @classmethod
    def of(cls, episodes: Sequence[Experience], like: Tensor) -> "MicroBatch":
        trained = torch.zeros(len(episodes), like.size(1), dtype=torch.bool)
        for row, episode in zip(trained, episodes, strict=True):
            row[episode.columns] = True
        return cls(episodes, trained.to(like.device))

    @property
    def sdpo_lambda(self) -> float:
        return min(episode.sdpo_lambda for episode in self.episodes)

    @property
    def turns(self) -> list[list[Tokens]]:
        return [episode.trained_turns for episode in self.episodes]

    @property
    def teacher_turns(self) -> list[list[Tokens]]:
        return [episode.teacher_turns for episode in self.episodes]

    @property
    def feedback_weights(self) -> Tensor:
        return self.by_token(lambda each: each.hindsight.weights if each.hindsight else [0.0] * len(each.turns))

    def by_token(self, of_turns: Callable[[Experience], Sequence[float]]) -> Tensor:
        values = [value for episode in self.episodes for value in episode.by_token(of_turns(episode))]
        return torch.tensor(values, dtype=torch.float32, device=self.trained.device)

    def tokens(self, rows: Tensor) -> Tensor:
        """From (episodes,) or (episodes, completion) to (tokens,)."""
        return rows.reshape(len(rows), -1).expand_as(self.trained)[self.trained]

    def rows(self, tokens: Tensor) -> Tensor:
        """From (tokens,) to (episodes, completion), with zeros between them."""
        tokens = tokens.to(self.trained.device)
        return tokens.new_zeros(self.trained.shape).masked_scatter(self.trained, tokens)


def pack(episodes: Sequence[Experience], items: int, pad_id: int, plan: RunPlan) -> Inputs:
    def padded(rows: Iterable[Sequence[int]], value: int = 0, side: str = "right") -> Tensor:
        tensors = [torch.tensor(row or [value]) for row in rows]
        return pad(tensors, value, side, plan.pad_to_multiple_of).to(plan.device)

    prompts, completions = [each.prompt for each in episodes], [each.completion for each in episodes]
    completion_ids = padded(completions, pad_id)
    batch = MicroBatch.of(episodes, completion_ids)
    if all(len(set(each.advantages)) < 2 for each in episodes):
        advantages = torch.tensor([next(iter(each.advantages), 0.0) for each in episodes], device=plan.device)
    else:
        advantages = batch.rows(batch.by_token(lambda each: each.advantages))
    inputs: Inputs = {
        "prompt_ids": padded(prompts, pad_id, "left"),
        "prompt_mask": padded(([1] * len(ids) for ids in prompts), side="left"),
        "completion_ids": completion_ids,
        "completion_mask": padded([int(each.trained)] * len(each.completion) for each in episodes),
        "tool_mask": batch.trained.long(),
        "advantages": advantages,
        "num_items_in_batch": torch.tensor(items, device=plan.device),
        "experience": list(episodes),
    }
    if plan.loss_type == "turn":
        weights = batch.by_token(lambda each: [1 / max(len(turn.trained), 1) for turn in each.turns])
        inputs["loss_weights"] = batch.rows(weights)
    if plan.use_vllm or plan.overlap:
        inputs["sampling_per_token_logps"] = drawn_logprobs(inputs)
    return inputs


def drawn_logprobs(inputs: Inputs) -> Tensor:
    """As the sampler gave them. NaN where it gave none."""
    batch = MicroBatch.of(inputs["experience"], inputs["completion_ids"])
    drawn = [each for turns in batch.turns for turn in turns for each in turn.logprobs if each is not None]
    return batch.rows(torch.tensor(drawn, dtype=torch.float32))


def unpack(inputs: Inputs) -> MicroBatch:
    """The ids and the masks have the last word. A row that a subclass has rewritten is trained as it now stands."""
    prompts, shown = inputs["prompt_ids"].tolist(), inputs["prompt_mask"].tolist()
    rows = zip(prompts, shown, inputs["completion_ids"].tolist(), loss_mask(inputs).tolist(), strict=True)
    known, episodes = inputs.get("experience", []), []
    for number, (prompt_ids, prompt_mask, completion, mask) in enumerate(rows):
        prompt = tuple(id_ for id_, real in zip(prompt_ids, prompt_mask, strict=True) if real)
        episode = known[number] if number < len(known) else None
        if episode is None or not _covers(episode, prompt, completion, mask):
            if any(each.hindsight for each in known):
                say_once("A subclass has changed an episode's ids or widened its mask, so the teacher leaves it alone.")
            episode = Experience(
                turns_of(prompt, completion, mask), [], sdpo_lambda=episode.sdpo_lambda if episode else 1
            )
        episodes.append(episode)
    return MicroBatch.of(episodes, inputs["completion_ids"])


def narrowed(batch: MicroBatch, inputs: Inputs) -> tuple[MicroBatch, Inputs]:
    """With a column for each trained token, and none for the environment's."""
    counts = [len(episode.columns) for episode in batch.episodes]
    trained = torch.arange(max(*counts, 1)) < torch.tensor(counts)[:, None]
    narrow, given = MicroBatch(batch.episodes, trained.to(batch.trained.device)), cast(Record, inputs)
    columns = {key: narrow.rows(batch.tokens(given[key])) for key in _BY_COLUMN if _has_columns(given, key)}
    return narrow, cast(Inputs, given | columns)


def _has_columns(inputs: Record, key: str) -> bool:
    return key in inputs and inputs[key].dim() == 2


def loss_mask(inputs: Inputs) -> Tensor:
    return inputs["completion_mask"] * inputs.get("tool_mask", 1)


def turns_of(
    prompt: Sequence[int], completion: Sequence[int], mask: Sequence[int], logprobs: Sequence[float] | None = None
) -> list[Tokens]:
    """A turn for each stretch of a row that the mask lets through."""
    turns, start = [], 0
    for drawn, stretch in groupby(map(bool, mask)):
        end = start + len(list(stretch))
        if drawn:
            sampled = (0.0,) * (end - start) if logprobs is None else tuple(logprobs[start:end])
            turns.append(Tokens((*prompt, *completion[:start]), tuple(completion[start:end]), sampled))
        start = end
    return turns


def _covers(episode: Experience, prompt: tuple[int, ...], completion: list[int], mask: list[int]) -> bool:
    same_ids = episode.prompt == prompt and episode.completion == tuple(completion[: len(episode.completion)])
    return same_ids and sum(map(bool, mask)) == sum(bool(mask[column]) for column in episode.columns)

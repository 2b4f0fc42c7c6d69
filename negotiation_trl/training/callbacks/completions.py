"""The metrics on completions that `GRPOTrainer` logs, under its names. An episode's replies are one completion."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from accelerate.utils import gather_object
from trl import GRPOTrainer

from ...rollout.episodes import Episode


@dataclass(frozen=True)
class Completion:
    prompt_length: int
    length: int  # of what the policy wrote
    cut_off: bool

    @classmethod
    def of(cls, episode: Episode) -> "Completion":
        prompt_length = len(episode.turns[0].context) if episode.turns else 0
        return cls(prompt_length, episode.token_count or 0, any(reply.truncated for reply in episode.replies))


ToolUse = tuple[int, int] | None  # how many calls were made, and how many of them failed


def completion_metrics(completions: Sequence[Completion], tool_use: Sequence[ToolUse]) -> dict[str, float]:
    lengths = [each.length for each in completions]
    terminated = [each.length for each in completions if not each.cut_off] or [0]
    metrics = {"completions/clipped_ratio": fmean(each.cut_off for each in completions)}
    for name, values in {"length": lengths, "terminated_length": terminated}.items():
        summaries = {"mean": fmean(values), "min": min(values), "max": max(values)}
        metrics |= {f"completions/{summary}_{name}": float(value) for summary, value in summaries.items()}
    if counts := [each for each in tool_use if each]:
        calls, failures = map(sum, zip(*counts, strict=True))
        metrics["tools/call_frequency"] = calls / len(completions)
        metrics["tools/failure_frequency"] = failures / calls if calls else 0.0
    return metrics


def log_completion_metrics(trainer: GRPOTrainer, episodes: Sequence[Episode], tool_use: ToolUse, mode: str) -> None:
    """All ranks call this together, each with its own episodes."""
    completions = gather_object([Completion.of(episode) for episode in episodes])
    if mode == "train":
        trainer.state.num_input_tokens_seen += sum(each.prompt_length + each.length for each in completions)
    trainer._metrics[mode]["num_tokens"] = [trainer.state.num_input_tokens_seen]
    for name, value in completion_metrics(completions, gather_object([tool_use])).items():
        trainer._metrics[mode][name].append(value)

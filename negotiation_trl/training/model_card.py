"""The README of a trained model: the recipe that made it, and its results."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from ..files import library_versions
from ..terminal import markdown_table
from .config import NegotiationConfig
from .progress import held_out_logs, held_out_table

TAG = "negotiation-trl"
# Where a run was kept and whom it reported to are no part of its recipe.
_UNPUBLISHED = re.compile(r"hub_|push_to_hub|report_to|run_name|.*output_dir|resume_from|vllm_server|log_completions")


def model_card(name: str, purpose: str, model: Any, args: NegotiationConfig, steps: int, tags: Sequence[str]) -> str:
    settings = {"model_name_or_path": model.config.name_or_path} | args._given
    base = settings["model_name_or_path"]
    about = ModelCardData(
        base_model=base if re.fullmatch(r"[\w.-]+/[\w.-]+", base) and not Path(base).exists() else None,
        library_name="peft" if hasattr(model, "peft_config") else "transformers",
        pipeline_tag="text-generation",
        tags=[TAG, "trl", "grpo", *["sdpo"] * args.uses_teacher, *tags],
    )
    recipe = yaml.safe_dump(_without_places({k: v for k, v in settings.items() if not _UNPUBLISHED.match(k)}), None)
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", recipe)))
    evaluations = held_out_logs(Path(args.output_dir))
    results = "No held-out evaluation was run."
    if evaluations:
        header, *rows = held_out_table(evaluations[0], evaluations[-1])
        header[1:] = (f"step {log['step']}" for log in (evaluations[0], evaluations[-1]))
        results = markdown_table([header, *rows])
    versions = ", ".join(f"{library} {version}" for library, version in library_versions().items())
    return (
        f"---\n{about.to_yaml()}\n---\n\n# {re.sub(r'[^-_. A-Za-z0-9]', '_', name)}\n\n"
        f"Trained with negotiation-trl for {steps} steps, {purpose}.\n\n"
        f"## Results\n\n{results}\n\n## Recipe\n\nThe settings that differ from the defaults:\n\n"
        f"{fence}yaml\n{recipe}{fence}\n\nWith {versions}.\n"
    )


def _without_places(value: Any) -> Any:
    """A private folder or server is nothing that a reader could use."""
    if isinstance(value, dict):
        return {key: _without_places(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_places, value))
    if isinstance(value, str):
        return Path(value).name if re.fullmatch(r"/\S+", value) else re.sub(r"https?://[^#\s\"]*", "SERVER", value)
    return value

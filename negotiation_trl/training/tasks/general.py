"""What all tasks but bargaining share, and the one that is a user's environment."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from datasets import Dataset
from trl.trainer.utils import redact_secrets

from ...environments.hosted import HostedEnvironment, MakeEnvironment, Transcript, check_maker
from ...errors import InputError, located
from ...functions import digest_of, path_of
from ...games.catalogs import loaded_with
from ...games.replies import reply_parts
from ...hosting import run
from ...players.folders import ModelRecord, write_record
from ...players.local.chat import ChatFormat
from ...players.outages import WAITS
from ...players.runs import Run, row_identity, without_defaults
from ...protocols import Interruption, Row, Step, as_messages
from ...storage.formats import Record
from ..config import GAME_SETTINGS, NegotiationConfig
from .datasets import Rows, fingerprint, first_row
from .task import Finished, Seeds, Task

MOST_OUTCOMES = 20  # that get a metric of their own


class GeneralTask(Task[Transcript]):
    parts = ("thought", "other")

    def __init__(self, args: NegotiationConfig, without: Sequence[str] = ()) -> None:
        super().__init__(args)
        if given := [name for name in [*GAME_SETTINGS, *without] if name in args.given_to_us]:
            raise InputError(f"`{given[0]}` has no effect on a model that is trained {self.purpose}. Remove it.")
        self._outcomes = ["unscored", "context_full"]
        self.longest_prompt = 0  # of those that were checked, in tokens

    def _check_fits(self, tokens: int, limit: int) -> None:
        self.longest_prompt = max(self.longest_prompt, tokens)
        if tokens > limit:
            raise InputError(
                f"its prompt has {tokens} tokens, and prompts are limited to {limit}. Raise `max_context_length`, "
                "if the model's own context is longer."
            )

    def prepare(self, train_dataset: Rows) -> Record:
        game = {"task": self.describe()["task"], "max_turns": self._args.max_turns, "reasoning": self._args.reasoning}
        return {"game": game | self.manner.changed, "catalog": self.fingerprint(train_dataset)}

    def fingerprint(self, dataset: Rows) -> Record:
        return fingerprint(dataset)

    def parts_of(self, text: str) -> list[str]:
        return [part if part == "thought" else "other" for part in reply_parts(text)]

    def grade(self, result: Transcript, total: float | None) -> Record:
        result.reward = total
        if total is None and result.outcome != "context_full":
            result.outcome = "unscored"
        return {"reward": result.reward, "outcome": result.outcome}

    def record(self, result: Transcript, **extras: object) -> Record:
        return redact_secrets(result.record(**extras))  # a model with a shell may print the trainer's environment

    def as_text(self, result: Transcript) -> str:
        return redact_secrets(str(result))

    def metrics(self, played: Sequence[Finished[Transcript]], groups: int) -> dict[str, float | None]:
        outcomes = [each.result.outcome for each in played]
        words = [each for each in outcomes if re.fullmatch(r"\w{1,40}", each)]
        self._outcomes = list(dict.fromkeys([*self._outcomes, *words]))[:MOST_OUTCOMES]
        scored = [
            (each.result.reward, len(each.turns), each.record["tokens"] or 0)
            for each in played
            if each.result.reward is not None
        ]
        means = map(fmean, zip(*scored, strict=True)) if scored else [None] * 3
        shares = {f"outcome/{name}": outcomes.count(name) / len(played) for name in self._outcomes}
        return dict(zip(["reward", "turns", "tokens"], means, strict=True)) | shares

    def vital_signs(self, metrics: Mapping[str, Any]) -> dict[str, float | None]:
        """Only the user knows the reward's scale."""
        return {"reward": metrics["reward"]} if "reward" in self._args.limits else {}

    def state_dict(self) -> Record:
        return {"outcomes": self._outcomes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._outcomes = list(state["outcomes"])


class OwnEnvironment(GeneralTask):
    purpose = "in an environment"

    def __init__(
        self, args: NegotiationConfig, make: MakeEnvironment, seen_before: frozenset[str] = frozenset()
    ) -> None:
        super().__init__(args)
        check_maker(make)
        self._make, self._seen_before, self._run = make, seen_before, Run()

    def prepare(self, train_dataset: Rows) -> Record:
        given, source = self._args._given, without_defaults(loaded_with(train_dataset))
        settings = {"environment": given.get("environment") or path_of(self._make), "max_turns": self._args.max_turns}
        settings |= source if source.get("catalog") in ("demo", "amazon") else {}  # `eval` reads a file as plain rows
        settings |= {"catalog": given["dataset_name"]} if "dataset_name" in given else {}
        rows = map(row_identity, train_dataset.with_format(None) if isinstance(train_dataset, Dataset) else [])
        self._run = Run("", settings, digest_of(self._make), " ".join({*rows, *self._seen_before}))
        return super().prepare(train_dataset)

    def save(self, model_folder: Path) -> None:
        write_record(model_folder, ModelRecord(run=self._run))

    def check(self, name: str, dataset: Rows, chat: ChatFormat, max_context_length: int) -> None:
        """Opens and closes one episode."""
        row = first_row(name, dataset)
        if "episodes" in row:
            raise InputError(f"Reward functions get `episodes` from the trainer. Rename that column of `{name}`.")

        async def opening() -> Step:
            environment = self.environment(row, Seeds(0, 0, training=False))
            try:
                return await environment.reset()
            except Interruption as cause:
                raise InputError(f"The environment is unavailable ({cause}). Mend that first.") from None
            finally:
                await environment.close(None)

        with located(f"`{name}`, row 1"), WAITS.connecting(resuming=bool(self._args.resume_from_checkpoint)):
            if messages := as_messages(run(opening()).messages):
                self._check_fits(len(chat.context(messages)), max_context_length)

    def environment(self, row: Row, seeds: Seeds) -> HostedEnvironment:
        return HostedEnvironment(self._make, row, seeds.group % 2**31, self._args.max_turns)

    def describe(self) -> Record:
        return {"task": "environment", "environment": getattr(self._make, "__name__", type(self._make).__name__)}

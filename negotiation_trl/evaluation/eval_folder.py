"""An evaluation's output folder, which lets an interrupted evaluation carry on."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

from ..errors import InputError
from ..games.game import Scenario
from ..games.rules import READER
from ..storage.files import check_folder, mend_last_line, refuse_to_replace, write_text
from ..storage.formats import BASELINE_REWARDS, EPISODES, EVALUATION, PENDING_EVALUATION, RUN, Document, Format, Record
from .match import describe_scenarios
from .metrics import Measured, read_measured
from .settings import differences, scored_role


class EvalFolder:
    def __init__(self, path: Path) -> None:
        check_folder(path)
        self.path, self._log = path, path / EPISODES.name
        self.used_before: Record = {}  # by role, in earlier calls

    def begun_with(self, overwrite: bool) -> tuple[int, str | None]:
        """An evaluation that is carried on keeps its reader and, if it is older than `split_by`, its split."""
        if overwrite or not (stored := self._stored()):
            return READER, None
        settings = self._read(stored)["settings"]
        source = settings.get("products", {}).get("source", {})
        is_older = source.get("catalog") and "split_by" not in source and "name" not in settings["game"]
        return settings["reader"], "position" if is_older else None

    def played_so_far(self, about: Record, scenarios: Sequence[Scenario], overwrite: bool) -> list[Measured]:
        """Refuses a folder that holds anything but this evaluation, or one of its first scenarios."""
        if RUN.exists(self.path):
            raise InputError(f"{self.path} holds a training run. Give the evaluation a folder of its own.")
        own, stored = [PENDING_EVALUATION, EVALUATION, EPISODES, BASELINE_REWARDS], self._stored()
        taken = [each for each in own if each.exists(self.path) and not (stored and each.is_in(self.path))]
        refuse_to_replace([self.path / each.name for each in taken], "an evaluation", "folder")
        if overwrite or not stored:
            return []
        earlier, settings = self._read(stored), about["settings"]
        count = earlier["settings"].get("products", {}).get("count")
        as_limited = settings | {"products": settings["products"] | describe_scenarios(scenarios[:count])}
        models = earlier.get("models") or {}  # of which earlier releases knew the weights alone
        changed = (
            f"the {seat}'s model or its base has changed" for seat in models if models[seat] != about["models"][seat]
        )
        if difference := next(chain(differences(earlier["settings"], as_limited), changed), None):
            raise InputError(
                f"{self.path} holds another evaluation ({difference}). Choose another folder, or pass --overwrite."
            )
        for name, identity in about["identities"].items():
            if (then := earlier.get("identities", {}).get(name)) != identity or identity is None:
                cause = "is another, or has changed" if then and identity else "cannot be told to be the same"
                raise InputError(
                    f"{self.path} holds an evaluation whose `{name}` {cause}. Choose another folder, or pass "
                    "--overwrite. To carry evaluations on, give such an object a `fingerprint` from the start."
                )
        is_served = "://" in str(settings[scored_role(settings)]["name"])
        if is_served and stored is EVALUATION and count == len(scenarios) and not earlier["unscored"]:
            raise InputError(
                f"{self.path} holds this evaluation, finished, but its server may have another model under that name "
                "by now. Read its eval.json, choose another folder, or pass --overwrite."
            )
        self.used_before = earlier.get("usage", {})
        if not self._log.exists():
            return []
        mend_last_line(self._log)
        return self.episodes()

    def begin(self, about: Record, afresh: bool) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if afresh:
            self._remove(EPISODES)
            self._remove(BASELINE_REWARDS)
        self.note_usage(about, self.used_before)
        self._remove(EVALUATION)

    def note_usage(self, about: Record, usage: Record) -> None:
        PENDING_EVALUATION.write(self.path, about | {"usage": usage})

    def log(self, records: Iterable[Record]) -> None:
        EPISODES.append(self.path, records)

    def replace(self, records: Mapping[int, Record]) -> None:
        """By their place in the log, which is written whole or not at all."""
        logged = (records.get(index, record) for index, (record, _) in enumerate(read_measured(self._log)))
        write_text(self._log, "".join(json.dumps(EPISODES.stamped(record)) + "\n" for record in logged))

    def baseline_groups(self) -> int:
        return len({record["group"] for record in BASELINE_REWARDS.read(self.path)})

    def log_baselines(self, records: Iterable[Record]) -> None:
        self._remove(BASELINE_REWARDS)
        BASELINE_REWARDS.append(self.path, records)

    def finish(self, result: Record) -> None:
        EVALUATION.write(self.path, result)
        self._remove(PENDING_EVALUATION)

    def result(self) -> Record:
        if PENDING_EVALUATION.exists(self.path):
            raise InputError(f"The evaluation in {self.path} is unfinished. Run its command again to carry on.")
        if not EVALUATION.exists(self.path):
            raise InputError(f"{self.path} has no eval.json. Pass the output folder of `negotiation-trl eval`.")
        return self._read(EVALUATION)

    def episodes(self) -> list[Measured]:
        return [each for _, each in read_measured(self._log)]

    def _read(self, document: Document) -> Record:
        stored = document.read(self.path)
        if not isinstance(stored.get("settings"), dict):
            raise InputError(
                f"{self.path / document.name} has no `settings`, so `negotiation-trl eval` did not write it."
            )
        stored["settings"].setdefault("reader", 1)
        return stored

    def _stored(self) -> Document | None:
        return next((each for each in (PENDING_EVALUATION, EVALUATION) if each.is_in(self.path)), None)

    def _remove(self, stored: Format) -> None:
        (self.path / stored.name).unlink(missing_ok=True)

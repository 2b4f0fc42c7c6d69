"""Plays what an evaluation's folder still lacks, and measures all that it then holds."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from tqdm.auto import tqdm

from ..errors import InputError
from ..games.rules import READER, Role
from ..players.outages import Stop
from ..players.usage import COUNTS
from ..rollout.episodes import in_batches
from ..storage.evaluations import EvalFolder
from ..storage.files import library_versions, mend_last_line
from ..storage.formats import EVALUATION, Record
from ..storage.upgrade import implied_split
from .baselines import play_baselines
from .intervals import Tally, intervals
from .match import Match, describe_scenarios
from .metrics import Measured, in_groups, read_measured
from .settings import differences, scored_role

if TYPE_CHECKING:
    from ..players.remote import RemotePlayer


class Bill:
    """What an evaluation has asked of servers, over all the calls that it took."""

    def __init__(self, servers: Mapping[Role, "RemotePlayer"], before: Record) -> None:
        self._servers, self._before = servers, before
        for role, server in servers.items():
            server.usage.carry_on_from({name: before.get(role, {}).get(name, 0) for name in COUNTS})

    def so_far(self) -> Record:
        """By role. It names the fields that a server refused, since `settings` has them as they were asked for."""
        bill: Record = {}
        for role, server in self._servers.items():
            server.usage.wait_for_answers()
            dropped = {*self._before.get(role, {}).get("dropped_fields", []), *server.fields.dropped}
            bill[role] = {**server.usage.total(), "dropped_fields": sorted(dropped)}
        return bill


def begun_with(folder: EvalFolder, overwrite: bool) -> tuple[int, str | None]:
    """An evaluation that is carried on keeps its reader and, if it is older than `split_by`, its split."""
    if overwrite or not (settings := folder.earlier().get("settings")):
        return READER, None
    return settings["reader"], implied_split(settings)


def carry_out(match: Match, folder: EvalFolder, about: Record, batch_size: int, overwrite: bool) -> Record:
    """`about` is the part of eval.json that is known before any episode is played."""
    count = len(match.scenarios)
    folder.claim()
    earlier = {} if overwrite else folder.earlier()
    played, usage = _played_so_far(folder, earlier, about, match) if earlier else [], earlier.get("usage", {})
    unplayed = range(len(played), count * match.repeats)
    if wanted := [*(index for index, each in enumerate(played) if each.reward is None), *unplayed]:
        bill = Bill(match.load(), usage)
        folder.begin(about, usage, afresh=not played)
        scripts, repeats = match.baselines()
        if unplayed and folder.baseline_groups() < count:
            keys = [(index, repeat) for index in range(count) for repeat in range(repeats)]
            folder.log_baselines(list(play_baselines(scripts, keys, batch_size, match.play)))
        _play(wanted, played, match, folder, about, batch_size, bill)
        usage = bill.so_far() or usage
    result = {
        "episodes": len(played),
        "unscored": sum(each.reward is None for each in played),
        "metrics": intervals(Tally.of(in_groups(played, count))),
        **match.findings(played),
        "usage": usage,
        **about,
        "versions": library_versions(),
    }
    folder.finish(result)
    return EVALUATION.stamped(result)


def _played_so_far(folder: EvalFolder, earlier: Record, about: Record, match: Match) -> list[Measured]:
    """Refuses a folder that holds anything but this evaluation, or one of its first scenarios."""
    settings, count = about["settings"], earlier["settings"].get("products", {}).get("count")
    as_limited = settings | {"products": settings["products"] | describe_scenarios(match.scenarios[:count])}
    models = earlier["models"]
    changed = (f"the {at}'s model or its base has changed" for at in models if models[at] != about["models"][at])
    if difference := next(chain(differences(earlier["settings"], as_limited), changed), None):
        raise InputError(
            f"{folder.path} holds another evaluation ({difference}). Choose another folder, or pass --overwrite."
        )
    for name, identity in about["identities"].items():
        if (then := earlier["identities"].get(name)) != identity or identity is None:
            cause = "is another, or has changed" if then and identity else "cannot be told to be the same"
            raise InputError(
                f"{folder.path} holds an evaluation whose `{name}` {cause}. Choose another folder, or pass "
                "--overwrite. To carry evaluations on, give such an object a `fingerprint` from the start."
            )
    is_served = "://" in str(settings[scored_role(settings)]["name"])
    if is_served and folder.is_finished and count == len(match.scenarios) and not earlier["unscored"]:
        raise InputError(
            f"{folder.path} holds this evaluation, finished, but its server may have another model under that name "
            "by now. Read its eval.json, choose another folder, or pass --overwrite."
        )
    mend_last_line(folder.episodes)
    return [each for _, each in read_measured(folder.episodes)] if folder.episodes.exists() else []


def _play(
    wanted: Sequence[int],
    played: list[Measured],
    match: Match,
    folder: EvalFolder,
    about: Record,
    batch_size: int,
    bill: Bill,
) -> None:
    """Plays the episodes with these numbers into `played` and the log."""
    total = len(match.scenarios) * match.repeats
    with tqdm(total=total, initial=total - len(wanted), unit="episode", desc="Evaluating") as progress:
        for indices in in_batches(wanted, batch_size):
            try:
                batch = match.play(None, [divmod(index, match.repeats) for index in indices])
            except Stop as error:
                raise InputError(f"{error} The same command carries on from {len(played)} episodes.") from error
            finally:
                folder.note_usage(about, bill.so_far())
            logged, records = len(played), {}
            for index, episode in zip(indices, batch, strict=True):
                records[index] = match.record(episode, group=index // match.repeats, tokens=episode.token_count)
                played[index : index + 1] = [match.measured(episode, records[index])]
            if indices[0] < logged:
                folder.replace(records)
            folder.log(record for index, record in records.items() if index >= logged)
            progress.update(len(indices))

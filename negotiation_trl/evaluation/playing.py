"""Plays what an evaluation's folder still lacks, and measures all that it then holds."""

from collections.abc import Sequence

from tqdm.auto import tqdm

from ..errors import InputError
from ..players.outages import Stop
from ..rollout.episodes import in_batches
from ..storage.files import library_versions
from ..storage.formats import EVALUATION, Record
from ..ui.report.page import leave_report
from .baselines import play_baselines
from .bill import Bill
from .eval_folder import EvalFolder
from .intervals import Tally, intervals
from .match import Match
from .metrics import Measured, in_groups


def carry_out(match: Match, folder: EvalFolder, about: Record, batch_size: int, overwrite: bool) -> Record:
    """`about` is the part of eval.json that is known before any episode is played."""
    count = len(match.scenarios)
    played, usage = folder.played_so_far(about, match.scenarios, overwrite), None
    unplayed = range(len(played), count * match.repeats)
    if wanted := [*(index for index, each in enumerate(played) if each.reward is None), *unplayed]:
        bill = Bill(match.load(), folder.used_before)
        folder.begin(about, afresh=not played)
        scripts, repeats = match.baselines()
        if unplayed and folder.baseline_groups() < count:
            keys = [(index, repeat) for index in range(count) for repeat in range(repeats)]
            folder.log_baselines(list(play_baselines(scripts, keys, batch_size, match.play)))
        _play(wanted, played, match, folder, about, batch_size, bill)
        usage = bill.so_far()
    result = {
        "episodes": len(played),
        "unscored": sum(each.reward is None for each in played),
        "metrics": intervals(Tally.of(in_groups(played, count))),
        **match.findings(played),
        "usage": usage or folder.used_before,
        **about,
        "versions": library_versions(),
    }
    folder.finish(result)
    leave_report(folder.path)
    return EVALUATION.stamped(result)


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

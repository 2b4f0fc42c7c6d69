"""What `replay` says of a whole log, once it has printed each episode."""

from collections import defaultdict
from collections.abc import Sequence

from ..analysis.audit import audit
from ..analysis.metrics import Played, summarize
from ..formats import Record
from ..games.game import Referee
from ..games.registry import game_of
from ..terminal import format_table
from .tables import describe_audit


def describe_replay(logged: Sequence[tuple[Record, Referee]]) -> str:
    episodes = [episode for _, episode in logged]
    changed = sum(
        any(record.get(key, value) != value for key, value in game_of(episode).verdict(episode).items())
        for record, episode in logged
    )
    stopped = sum(episode.ending is None for episode in episodes)
    among = f", {stopped} of them unfinished" if stopped else ""
    count = f"{len(episodes)} episodes{among}; {changed} with another verdict than the log's."
    return "\n\n".join([describe_audit(audit(episodes)), *_means(episodes), count])


def _means(episodes: Sequence[Referee]) -> list[str]:
    """Of the finished episodes: a table for each game and scored side, since a log of `play` mixes them."""
    alike = defaultdict(list)
    for each in episodes:
        if each.ending and game_of(each).replay_metrics:
            alike[f"{each.game}, for the {each.rules.role}"].append(Played(each))
    tables = []
    for label, played in alike.items():
        means, names = summarize(played, len(played)), game_of(played[0].episode).replay_metrics
        rows = [[name, f"{value:.3f}"] for name in names if (value := means[name]) is not None]
        tables.append(format_table([[label, "mean"], *rows]))
    return tables

"""`overlap`: the next batch is played in a second thread while this one is trained on.

That thread makes no collective call, and touches no model that the update uses. A checkpoint holds nothing of its
batch, which a resumed run plays anew. TRL's asynchronous trainer has no part that would serve here: its worker is a
process that needs a vLLM server and its own environments, and it drops the samples that have grown too stale.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from itertools import islice
from threading import Event

from ..protocols import Row
from ..rollout.episodes import Episode


class Lookahead:
    """Reads the rows of the next optimizer step along with this one's. It does not see past the end of an epoch."""

    def __init__(self) -> None:
        self._source: Iterator[list[Row]] | None = None
        self._read = deque[list[Row]]()
        self._known: dict[int, list[Row]] = {}

    def take(self, source: Iterator[list[Row]], first: int, count: int, more: int) -> Iterator[list[Row]]:
        """The rows of `count` micro-batches, from the one of number `first`."""
        if source is not self._source:
            self._source, self._read = source, deque()
        self._read.extend(islice(source, max(count + more - len(self._read), 0)))
        self._known = dict(enumerate(self._read, first))
        return iter([self._read.popleft() for _ in range(min(count, len(self._read)))])

    def rows_of(self, micro_batch: int) -> list[Row] | None:
        """None if it is more than one step away, which is what bounds how stale a batch gets."""
        return self._known.get(micro_batch)


class InFlight:
    """One batch that is being played."""

    def __init__(self, number: int, play: Callable[[Callable[[], None]], list[Episode]]) -> None:
        """`play` takes what to call while all its episodes wait."""
        self.number, self._called_off = number, Event()
        thread = ThreadPoolExecutor(1, "negotiation-trl-overlap")
        self.episodes = thread.submit(play, self._end_if_called_off)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Any error is raised only once the batch is needed."""
        wait([self.episodes])

    def call_off(self) -> None:
        self._called_off.set()

    def _end_if_called_off(self) -> None:
        if self._called_off.is_set():
            raise CancelledError

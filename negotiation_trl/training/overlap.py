"""`overlap`: the next batch is played in a second thread while this one is trained on.

That thread makes no collective call, and touches no model that the update uses. A checkpoint holds nothing of its
batch, which a resumed run plays anew. TRL's asynchronous trainer has no part that would serve here: its worker is a
process that needs a vLLM server and its own environments, and it drops the samples that have grown too stale.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from itertools import islice
from threading import Condition, Event

from torch import Tensor
from torch.nn import Module
from transformers.modeling_layers import GradientCheckpointingLayer

from ..players.local.sampler import GPU_TURN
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


class Turns:
    """The update has the GPU, and lends it to the thread that plays. Side by side, they would upset each other.

    A CUDA graph cannot be captured while another thread waits for the device. Triton keeps a call's arguments on the
    kernel while it tunes it, and torch has one choice of attention kernels for the whole process.
    """

    def __init__(self) -> None:
        self._changed = Condition()
        self._is_wanted = self._is_lent = False

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        with self._changed:
            self._is_wanted = True
            self._changed.wait_for(lambda: self._is_lent)
        try:
            yield
        finally:
            with self._changed:
                self._is_wanted = False
                self._changed.notify_all()

    def lend_if_wanted(self) -> None:
        """Returns once it is back."""
        with self._changed:
            if self._is_wanted and not self._is_lent:
                self.give_up()
                self._changed.wait_for(lambda: not self._is_wanted)
                self._is_lent = False

    def give_up(self) -> None:
        with self._changed:
            self._is_lent = True
            self._changed.notify_all()


@contextmanager
def between_layers(models: Iterable[Module], call: Callable[[], None]) -> Iterator[None]:
    """Inside, it is called between any two, in the forward and in the backward pass."""

    def before(layer: Module, inputs: tuple[Tensor, ...]) -> None:
        call()
        if inputs and inputs[0].requires_grad:
            inputs[0].register_hook(lambda gradient: call())

    layers = {each for model in models for each in model.modules() if isinstance(each, GradientCheckpointingLayer)}
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(before))
        yield


class InFlight:
    """One batch that is being played."""

    def __init__(self, number: int, play: Callable[[Callable[[], None]], list[Episode]]) -> None:
        """`play` takes what to call while all its episodes wait."""
        self.number, self.turns, self._called_off = number, Turns(), Event()
        thread = ThreadPoolExecutor(1, "negotiation-trl-overlap", GPU_TURN.set, (self.turns.borrowed,))
        self.episodes = thread.submit(play, self._end_if_called_off)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Any error is raised only once the batch is needed."""
        self.turns.give_up()
        wait([self.episodes])

    def call_off(self) -> None:
        self._called_off.set()
        self.turns.give_up()

    def _end_if_called_off(self) -> None:
        if self._called_off.is_set():
            raise CancelledError

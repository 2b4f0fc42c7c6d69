"""Counts what code on the meta device would ask of a GPU: kernel launches, waits for its results, and memory."""

import math
import random
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import GridExecutor

from negotiation_trl.tree import decoding, prefixes

NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # with a mask, they wait for its count
WAITING = {"nonzero", "masked_select", "masked_scatter_backward"}
CAT_INPUTS = 64  # that one kernel takes
BLOCK = 512  # bytes, to which the allocator rounds
CARD = 80e9  # bytes


class Tally(TorchDispatchMode):
    """An operator that writes a tensor is one launch, and so is a Triton kernel. Nothing is computed."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.held = self.peak = 0  # bytes
        self._storages: set[int] = set()
        self._shapes: dict[Hashable, tuple[Any, ...]] = {}
        self._random = random.Random(0)

    def hold(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if (key := storage._cdata) not in self._storages:
            size = math.ceil(storage.nbytes() / BLOCK) * BLOCK
            self._storages.add(key)
            self.held += size
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._free, key, size)

    def _free(self, key: int, size: int) -> None:
        self._storages.remove(key)
        self.held -= size

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.is_view:
            return operator(*args, **kwargs)
        name, inputs = operator.overloadpacket.__name__, list(_tensors([*args, *kwargs.values()]))
        if not any(each.is_meta for each in inputs):
            result = operator(*args, **kwargs)
        elif name == "_local_scalar_dense":
            self.counts["syncs"] += 1
            return 1.0 if inputs[0].is_floating_point() else 1
        elif name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
            self.counts.update(syncs=1, bytes_to_host=inputs[0].nbytes)
            return torch.empty((), dtype=inputs[0].dtype).expand(inputs[0].shape)
        else:
            if name not in {"copy_", *INDEXING} and any(each.dim() and not each.is_meta for each in inputs):
                raise RuntimeError(f"{operator} was given tensors on two devices.")
            masked = name in INDEXING and any(each.dtype == torch.bool for each in _tensors(args[1]))
            self.counts["syncs"] += masked or name in WAITING
            result = self._run(operator, args, kwargs)
        outputs = [each for each in _tensors([result]) if each.is_meta]
        for each in outputs:
            self.hold(each)
        if name not in NO_KERNEL and any(each.numel() for each in outputs):
            self.counts["launches"] += math.ceil(len(inputs) / CAT_INPUTS) if name == "cat" else 1
        return result

    def _run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """PyTorch works many shapes out in slow Python, and each layer asks for the same ones."""
        if operator._schema.is_mutable or operator.overloadpacket.__name__ == "_unsafe_view":
            return operator(*args, **kwargs)
        key = operator, _signature([args, list(kwargs.items())])
        if key in self._shapes:
            size, stride, dtype = self._shapes[key]
            return torch.empty_strided(size, stride, dtype=dtype, device="meta")
        result = operator(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            self._shapes[key] = result.shape, result.stride(), result.dtype
        return result

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Also stands in for what the meta device lacks."""
        to_list, autocasts = Tensor.tolist, torch.is_autocast_enabled

        def read(tensor: Tensor) -> Any:
            if not tensor.is_meta:
                return to_list(tensor)
            self.counts["syncs"] += 1
            return self._made_up(tensor.shape)

        def launch(*args: Any, **kwargs: Any) -> None:
            self.counts["launches"] += 1

        stand_ins = [
            patch("torch.inference_mode", torch.no_grad),  # in it, operators would arrive before they are taken apart
            patch.object(Tensor, "tolist", read),
            patch.object(prefixes, "memory_of", lambda device: (self.held, CARD)),
            patch.object(GridExecutor, "__call__", launch),
            patch("trl.kernels.chunked_logprob._addmm_fp32", launch),
            patch("torch.is_autocast_enabled", lambda *device: device != ("meta",) and autocasts(*device)),
            patch("torch.backends.cuda.can_use_flash_attention", lambda given: given.query.dtype.itemsize == 2),
            patch("torch.nn.functional.scaled_dot_product_attention", _fused_attention),
            patch("torch.fx.experimental._config.meta_nonzero_assume_all_nonzero", True),
            patch.multiple(
                decoding, can_capture=lambda _: True, runs_without_waiting=self._watch, capture=self._capture
            ),
        ]
        with ExitStack() as stack:
            for each in (*stand_ins, self):
                stack.enter_context(each)  # type: ignore[arg-type]
            yield

    def _made_up(self, shape: tuple[int, ...]) -> Any:
        return [self._made_up(shape[1:]) for _ in range(shape[0])] if shape else self._random.randrange(10, 500)

    def _watch(self, step: Callable[[], None]) -> bool:
        before = self.counts["syncs"]
        step()
        return self.counts["syncs"] == before

    def _capture(self, step: Callable[[], None], device: torch.device) -> Callable[[], None]:
        """A replay is one launch, however many kernels the graph has."""
        before = self.counts["launches"]
        step()
        self.counts["most_in_a_graph"] = max(self.counts["most_in_a_graph"], self.counts["launches"] - before)
        self.counts.update(syncs=1, graphs=1)
        return lambda: self.counts.update(launches=1)


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """The kernel that CUDA picks for a mask. The meta device would take the many steps of the plain formula."""
    bias = mask.expand(*query.shape[:3], key.size(2))
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, False, scale=scale)[0]


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _signature(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)

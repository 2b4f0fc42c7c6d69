"""Lets Liger's, fla's and TRL's Triton kernels take tensors that are on no GPU. Call `start` before importing them.

Triton's interpreter is exact in fp32 and fp16. In bf16 it gives wrong numbers.
"""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# `make install` puts them here, apart from the rest, since other libraries act otherwise once they can import Triton.
PACKAGES = Path(os.environ.get("KERNEL_PACKAGES") or Path(sys.prefix, "kernels"))
launches: Counter[str] = Counter()  # by the kernel's name


def is_installed() -> bool:
    return PACKAGES.is_dir() or all(map(find_spec, ["triton", "fla", "liger_kernel"]))


def start() -> None:
    if not is_installed():
        sys.exit("This needs Triton, fla and Liger. `make install` adds them, on Linux.")
    sys.path.append(str(PACKAGES))
    os.environ["TRITON_INTERPRET"] = "1"
    _skip_tuning()
    _add_missing_functions()
    _make_scalars_tensors()


def treat_as_gpu(device_type: str) -> None:
    """Makes this package, transformers and TRL choose their kernels for it. No model may have been imported yet."""
    import trl.kernels.chunked_logprob
    import trl.trainer.utils
    from transformers.integrations import hub_kernels

    from negotiation_trl.tree import layers

    layers.GPUS.append(device_type)
    hub_kernels._PACKAGE_SUPPORTED_DEVICES["fla"] = layers.GPUS
    for module in (trl.kernels.chunked_logprob, trl.trainer.utils):
        module._use_triton = layers.is_gpu


def _skip_tuning() -> None:
    """It would time each configuration on a GPU."""
    from triton.runtime.autotuner import Autotuner

    build = Autotuner.__init__

    def with_first_only(self: Any, kernel: Any, names: Any, configs: list[Any], *args: Any, **kwargs: Any) -> None:
        build(self, kernel, names, configs[:1], *args, **kwargs)

    Autotuner.__init__ = with_first_only


def _add_missing_functions() -> None:
    import numpy as np
    from triton.language import tensor
    from triton.language.extra import libdevice
    from triton.runtime.interpreter import TensorHandle

    def elementwise(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda x: tensor(TensorHandle(function(x.handle.data), x.handle.dtype), x.type)

    libdevice.rsqrt = elementwise(lambda x: np.reciprocal(np.sqrt(x)))
    libdevice.expm1, libdevice.tanh = elementwise(np.expm1), elementwise(np.tanh)


def _make_scalars_tensors() -> None:
    """A compiled kernel can call `.to` on a loop counter or a float argument. The interpreter leaves them plain."""
    import numpy as np
    from triton import language
    from triton.runtime import interpreter

    class Count(int):
        def to(self, dtype: Any) -> Any:
            return interpreter.interpreter_semantic.to_tensor(int(self)).to(dtype)

    def counting(*bounds: int) -> Iterator[Count]:
        return map(Count, range(*bounds))

    def converted(value: Any) -> Any:
        if not isinstance(value, float):
            return convert(value)
        handle = interpreter.TensorHandle(np.full(1, value, np.float32), language.float32)
        return language.tensor(handle, language.float32)

    def run(self: Any, *args: Any, **kwargs: Any) -> None:
        launches[self.fn.__name__] += 1
        self.fn.__globals__["range"] = counting
        try:
            execute(self, *args, **kwargs)
        finally:
            del self.fn.__globals__["range"]

    convert, execute = interpreter._implicit_cvt, interpreter.GridExecutor.__call__
    interpreter._implicit_cvt, interpreter.GridExecutor.__call__ = converted, run

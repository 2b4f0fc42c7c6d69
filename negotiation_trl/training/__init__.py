"""The trainer, its plan, the loss and the callbacks."""

import logging
import sys
from contextlib import suppress


def _import_bitsandbytes_offline() -> None:
    """TRL imports it. On a CPU with AVX512-BF16 it would then ask the Hub for a kernel, and warn if it got none."""
    logger, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    sys.modules["kernels"], logger.disabled = None, True  # type: ignore[assignment]
    try:
        with suppress(ImportError):
            import bitsandbytes  # noqa: F401
    finally:
        logger.disabled = False
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})


_import_bitsandbytes_offline()

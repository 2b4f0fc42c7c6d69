"""The GPU check. Each stage has a process and a share of the time to itself, so that one failure hides no other."""

import argparse
import json
import multiprocessing
import os
import platform
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...errors import InputError, check_count, check_number
from ...terminal import format_table

if TYPE_CHECKING:
    from .comparisons import Result, Size


class Stage(NamedTuple):
    module: str  # whose function has the stage's name
    share: int  # of the time. What one stage leaves goes to the rest
    needs: Sequence[str] = ()  # without these it is skipped


STAGES = {
    "update": Stage("comparisons", 5),  # the first also compiles and tunes the kernels
    "liger": Stage("comparisons", 2, ["liger_kernel"]),
    "decoding": Stage("comparisons", 2),
    "graphs": Stage("comparisons", 2),
    "sampling": Stage("comparisons", 2),
    "vllm": Stage("steps", 4, ["trl", "vllm"]),
    "step": Stage("steps", 4, ["trl"]),
    "trl_step": Stage("steps", 4, ["trl"]),
}
PACKAGES = ["torch", "transformers", "trl", "peft", "triton", "fla-core", "causal-conv1d", "liger-kernel", "vllm"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", metavar="FILE", type=Path, default=Path("gpu-check.json"), help="(gpu-check.json)")
    add("--stages", nargs="+", choices=list(STAGES), default=list(STAGES), help="(all)")
    add("--layers", metavar="N", type=int, help="of Qwen3.5-9B in the timed model (4 for each 20 GB, up to 16)")
    add("--minutes", metavar="N", type=float, default=10, help="for all stages together (10)")
    add("--toy", action="store_true", help="very small models, which also run on a CPU")


def gpu_check(output: Path, stages: Sequence[str], layers: int | None, minutes: float, toy: bool) -> None:
    """Checks each fast path against the plain one on this machine's GPU, and times a step. Nothing is downloaded."""
    deadline = time.monotonic() + 60 * minutes
    check_number("--minutes", minutes, 0.1)
    check_count("--layers", 4 if layers is None else layers, 4)
    if output.is_dir() or not os.access(output.parent, os.W_OK):
        raise InputError(f"{output} cannot be written. Give --output a file in a folder that exists.")
    os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1")
    from .comparisons import Size

    machine = _describe_machine()
    if not (toy or "gpu" in machine):
        raise InputError("torch finds no GPU. With --toy, the stages run on a CPU.")
    layers = layers or 4 * min(max(int(machine.get("gpu_gb", 0) / 20), 1), 4)
    size = Size(toy, layers, *(("cuda", "bfloat16") if "gpu" in machine else ("cpu", "float32")))
    results: dict[str, Result] = {}
    missing = {name: " and ".join(each for each in STAGES[name].needs if not find_spec(each)) for name in stages}
    shares = {name: STAGES[name].share for name in stages if not missing[name]}
    for name, absent in missing.items():
        if absent:
            results[name] = {"status": "skipped", "reason": f"It needs {absent}."}
        else:
            seconds = (deadline - time.monotonic()) / sum(shares.values()) * shares.pop(name)
            print(f"{name}: up to {seconds:.0f} s", file=sys.stderr)
            results[name] = _run_apart(name, size, seconds)
        report = {"format": 2, "machine": machine, "size": vars(size), "stages": results}
        output.write_text(json.dumps(report, indent=2) + "\n")

    print(format_table([[name, each["status"], each["reason"].splitlines()[-1]] for name, each in results.items()]))
    print(f"\nThe results are in {output}.")
    if any(each["status"] not in ("passed", "timed", "skipped") for each in results.values()):
        sys.exit(1)


def _describe_machine() -> dict[str, Any]:
    import torch

    installed = {str(each.name).lower().replace("_", "-"): each.version for each in distributions()}
    machine = {"python": platform.python_version(), "cores": os.cpu_count()}
    machine |= {name: installed.get(name) for name in PACKAGES}
    if not torch.cuda.is_available():
        return machine
    gpu = torch.cuda.get_device_properties(0)
    return machine | {"gpu": gpu.name, "gpu_gb": round(gpu.total_memory / 1e9, 1), "cuda": torch.version.cuda}


def _run_apart(name: str, size: "Size", seconds: float) -> "Result":
    # A fork saves the imports, but CUDA does not survive one.
    context: Any = multiprocessing.get_context("fork" if size.device == "cpu" else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    process, started = context.Process(target=_run, args=(name, size, sender)), time.monotonic()
    process.start()
    sender.close()
    result = {"status": "out of time", "reason": f"Run it alone, with --stages {name} and more --minutes."}
    try:
        result = receiver.recv() if receiver.poll(max(seconds, 0)) else result
    except EOFError:
        process.join()
        result = {"status": "crashed", "reason": f"Its process ended with {process.exitcode}."}
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()
    return result | {"seconds": round(time.monotonic() - started, 1)}


def _run(name: str, size: "Size", sender: Connection) -> None:
    os.setsid()  # so that what it starts, such as vLLM's engine, ends with it and frees the GPU
    try:
        sender.send(getattr(import_module(f".{STAGES[name].module}", __name__), name)(size))
    except Exception:  # noqa: BLE001  # it goes into the results
        sender.send({"status": "failed", "reason": traceback.format_exc().strip()})

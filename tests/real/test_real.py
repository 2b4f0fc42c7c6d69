"""The GPU's code on a CPU: counted and interpreted. Each needs a process to itself."""

import json
import os
import sys
from pathlib import Path

import pytest
from support import ROOT, run_command

VLLM = Path(os.environ.get("VLLM_PACKAGES") or Path(sys.prefix, "vllm"))
KERNELS = Path(os.environ.get("KERNEL_PACKAGES") or Path(sys.prefix, "kernels"))
needs_kernels = pytest.mark.skipif(not (KERNELS / "triton").is_dir(), reason="`make install` adds Triton, on Linux")


def run_cases(name, *packages):
    path = os.pathsep.join(map(str, [*packages, ROOT, ROOT / "benchmarks", ROOT / "tests" / "real"]))
    result = run_command("python", "-m", "pytest", f"tests/real/{name}", env={"PYTHONPATH": path}, timeout=1800)
    assert result.returncode == 0, result.stdout[-6000:]


@pytest.mark.release
@needs_kernels
def test_with_real_kernels_under_tritons_interpreter():
    run_cases("on_triton.py")


@pytest.mark.release
@needs_kernels
@pytest.mark.skipif(not VLLM.is_dir(), reason="`make release-check` adds vLLM")
def test_with_real_vllm_on_its_cpu_platform():
    run_cases("on_vllm.py", VLLM)


@pytest.mark.release
@needs_kernels
def test_the_counts_of_the_9b_recipe_meet_their_targets_and_the_dry_run_agrees():
    result = run_command("python", "benchmarks/gpu_counts.py", "--worst", "--json")
    assert result.returncode == 0, result.stderr[-4000:]
    counts = json.loads(result.stdout.splitlines()[-1])
    most = {"launches_per_micro_batch": 25_000, "launches_per_prefill": 8000, "peak_gb": 68, "worst_peak_gb": 68}
    assert [name for name, limit in most.items() if not 0 < counts[name] <= limit] == []
    assert 0 <= counts["decoding_steps"] - 12 * 350 < 12 * 8  # twelve replies in a row, each with part of a burst more
    assert counts["host_syncs_per_decoding_step"] < 0.15
    assert counts["offloaded_gb"] == 0 < counts["worst_offloaded_gb"]
    assert counts["dry_run_gb"] == pytest.approx(counts["peak_gb"], rel=0.15)
    assert counts["worst_dry_run_gb"] == pytest.approx(counts["worst_peak_gb"], rel=0.15)

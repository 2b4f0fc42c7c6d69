"""Training asks the Hub for nothing, and so prints no warning about it."""

import pytest
from support import run_command

# bitsandbytes is told that this CPU has AVX512-BF16, on which it looks for a kernel. No connection is let through.
SCRIPT = """
import importlib, sys

class HasAvx512Bf16:
    def find_spec(self, name, *_):
        if name == "bitsandbytes.backends.cpu.ops":
            importlib.import_module("bitsandbytes.functional").has_avx512bf16 = lambda: print("asked") or True

def no_network(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        sys.exit("It tried to connect.")

sys.meta_path.insert(0, HasAvx512Bf16())
sys.addaudithook(no_network)
import negotiation_trl.training, bitsandbytes, kernels
"""


@pytest.mark.slow
def test_bitsandbytes_fetches_no_kernel_as_it_is_imported():
    pytest.importorskip("kernels")
    result = run_command("python", "-c", SCRIPT, env={"HF_HUB_OFFLINE": "0"})
    assert (result.returncode, "asked" in result.stdout, result.stderr) == (0, True, "")

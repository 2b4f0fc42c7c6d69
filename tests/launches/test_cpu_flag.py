"""`accelerate launch --cpu` drops DeepSpeed and all processes but one, and tells the script nothing of it."""

import pytest
from support import ROOT, run_command

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cpu", "--config_file", ROOT / "accelerate_configs/zero2_offload_cpu.yaml"], "turns DeepSpeed off"),
        (["--config_file", ROOT / "accelerate_configs/cpu.yaml", "--num_processes", 2], "one process and not 2"),
    ],
)
def test_it_is_refused_before_the_model_loads(flags, message, tmp_path):
    result = run_command("accelerate", "launch", *flags, "-m", "negotiation_trl", "train", "--dry_run", cwd=tmp_path)
    assert message in result.stderr
    assert result.returncode

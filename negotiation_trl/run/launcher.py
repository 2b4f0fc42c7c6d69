"""Starts the recipe script: in this process, or through `accelerate launch` if hardware is named."""

import os
import runpy
import sys
from collections.abc import Mapping, Sequence

from ..errors import InputError, require
from ..shipped import ACCELERATE_CONFIGS, RECIPES, find_config
from ..storage.reading import read_yaml_mapping

SCRIPT = RECIPES / "sdpo.py"


def start_training(accelerate_config: str | None, launch: Mapping[str, object], settings: Sequence[str]) -> None:
    """`launch` holds flags of `accelerate launch`, and `settings` are the script's."""
    given = [f"--{flag}={value}" for flag, value in launch.items() if value is not None]
    if accelerate_config is None and given:
        raise InputError(f"{given[0]} needs an --accelerate_config, such as multi_gpu. Name one.")
    if accelerate_config is None:
        sys.argv = [str(SCRIPT), *settings]
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return
    if "LOCAL_RANK" in os.environ:
        raise InputError("A launcher has already started this process. Remove --accelerate_config.")
    path = find_config(accelerate_config, ACCELERATE_CONFIGS)
    if read_yaml_mapping(path).get("distributed_type") == "DEEPSPEED":
        require("deepspeed", path.name, "deepspeed")
    # DeepSpeed looks for ninja on the PATH, and this environment may not be activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    launcher = [sys.executable, "-m", "accelerate.commands.launch", f"--config_file={path}", *given]
    os.execv(sys.executable, [*launcher, str(SCRIPT), *settings])  # so that a signal reaches the launcher itself

"""Checks that the launcher, the installed extras and the servers can do what a config asks of them."""

import os
import re
from pathlib import Path
from urllib.parse import SplitResult, urlsplit
from urllib.request import urlopen

import psutil
from trl import import_utils

from ...errors import InputError, require
from ...storage.formats import Record
from ...storage.reading import read_yaml_mapping
from ..plan import RunPlan
from ..weights.frozen import Copies

_SAVES_WHOLE = "zero_optimization.stage3_gather_16bit_weights_on_model_save"


def check_stack(plan: RunPlan, copies: Copies) -> None:
    _check_launch(plan)
    if plan.use_vllm:
        _check_vllm(plan, copies)
    if "wandb" in plan.report_to:
        require("wandb", "report_to: wandb", "wandb")
    if plan.use_liger_kernel:
        require("liger_kernel", "use_liger_kernel", "liger")
    if plan.sync_ref_model and copies.adapted:
        raise InputError("`sync_ref_model` does not work with adapters. Remove one of them.")
    if plan.is_sharded and not plan.ds3_gather_for_generation and copies.plays_locally:
        raise InputError(
            "`ds3_gather_for_generation: false` needs `use_vllm`, and a seller that does not share the policy's "
            "weights. Change those, or remove it."
        )
    if plan.is_sharded and not plan.deepspeed_plugin.hf_ds_config.is_true(_SAVES_WHOLE):
        raise InputError("Under ZeRO-3 the saved model would hold no weights. Set `zero3_save_16bit_model: true`.")


def _check_launch(plan: RunPlan) -> None:
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        asked = _asked_of_the_launcher()
        if plan.deepspeed_plugin is not None or asked.get("distributed_type") == "DEEPSPEED":
            raise InputError(
                "`--cpu` (or ACCELERATE_USE_CPU) turns DeepSpeed off. Remove it: the accelerate config "
                "`zero2_offload_cpu` runs DeepSpeed on a CPU."
            )
        if (wanted := asked.get("num_processes") or 1) > plan.world_size:
            raise InputError(
                f"With `--cpu` or `use_cpu`, accelerate starts one process and not {wanted}. For several on a CPU, use "
                "the accelerate config `multi_gpu` with `--mixed_precision no`."
            )
    if os.environ.get("ACCELERATE_USE_FSDP", "").lower() in ("1", "true"):
        raise InputError("FSDP is not supported. Launch with an accelerate config from `negotiation-trl configs`.")


def _asked_of_the_launcher() -> Record:
    """With `--cpu`, accelerate passes nothing of its config on, so only its own command line shows what was dropped."""
    from accelerate.commands.launch import launch_command_parser

    try:
        parent = psutil.Process(os.getppid())
        words, folder = parent.cmdline(), parent.cwd()
    except psutil.Error:
        return {}
    for end in range(1, len(words)):
        if re.search(r"accelerate(-| |\.commands\.)launch$", " ".join(words[:end])):
            flags = launch_command_parser().parse_known_args(words[end:])[0]
            config = read_yaml_mapping(Path(folder, flags.config_file)) if flags.config_file else {}
            return config | ({"num_processes": flags.num_processes} if flags.num_processes else {})
    return {}


def _check_vllm(plan: RunPlan, copies: Copies) -> None:
    if plan.vllm_mode == "server":
        policy = urlsplit(_policy_server(plan))
        if _address(policy) in [
            _address(urlsplit(str(spec.name))) for spec in copies.opponents if spec.kind == "server"
        ]:
            raise InputError(
                "`opponent` is the vLLM server that receives the buyer's new weights, so it would not stay frozen. "
                "Serve the seller on another port."
            )
    if not import_utils.is_vllm_available():
        raise InputError('`use_vllm` needs vLLM. Install it with: pip install "negotiation-trl[vllm]"')


def check_vllm_server_answers(plan: RunPlan) -> None:
    """A run waits for it, as TRL does. A dry run says so at once."""
    if plan.use_vllm and plan.vllm_mode == "server":
        try:
            urlopen(f"{_policy_server(plan).rstrip('/')}/health", timeout=10).close()
        except OSError as error:
            raise InputError(
                f"The vLLM server at {_policy_server(plan)} does not answer ({error}). Start it."
            ) from None


def _policy_server(plan: RunPlan) -> str:
    return plan.vllm_server_base_url or f"http://{plan.vllm_server_host}:{plan.vllm_server_port}"


def _address(url: SplitResult) -> tuple[str | None, int | None]:
    return "localhost" if url.hostname in ("0.0.0.0", "127.0.0.1", "::1") else url.hostname, url.port

"""What the package relies on of TRL's, transformers' and DeepSpeed's private side. setup.cfg bounds their versions."""

import ast
import inspect
import re
from configparser import ConfigParser
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import ROOT
from trl import GRPOTrainer

from negotiation_trl import NegotiationTrainer

# By the file that must define or set each name.
RELIED_ON = {
    "trl/trainer/grpo_trainer.py": """_buffered_inputs _calculate_rewards _compute_loss _generate_and_score_completions
        _get_per_token_logps_and_entropies _get_train_sampler _logs _metrics _pending_extra_logs _pending_metrics
        _prepare_inputs _step _generate _generate_single_turn _tokenize_prompts _tool_call_loop _get_tool_suffix_ids""",
    "trl/trainer/base_trainer.py": "_send_telemetry",
    "trl/generation/vllm_generation.py": "_fix_param_name_to_vllm _init_vllm",
    "transformers/trainer.py": """_finalize_training _finish_current_push _load_best_model _load_from_checkpoint
        _load_optimizer_and_scheduler _push_from_checkpoint _run_epoch _save_checkpoint _get_dataloader
        _init_training_state _determine_best_metric _maybe_log_save_evaluate _save""",
    "transformers/training_args.py": "_n_gpu _VALID_DICT_FIELDS",
    "transformers/core_model_loading.py": "_weight_conversions",
    "transformers/configuration_utils.py": "_attn_implementation",
    "transformers/integrations/deepspeed.py": "_hf_deepspeed_config_weak_ref",
    "transformers/integrations/integration_utils.py": "_wandb",
    "asyncio/events.py": "_set_running_loop",
    "torch/optim/lr_scheduler.py": "_last_lr",
    "torch/nn/modules/module.py": "_forward_pre_hooks",
    # DeepSpeed marks none of these as private, and documents none.
    "deepspeed/ops/adam/cpu_adam.py": "ds_opt_adam opt_id",
    "deepspeed/runtime/zero/parameter_offload.py": "fwd_pre_hook",
    "deepspeed/runtime/zero/partition_parameters.py": "ds_id ds_numel",
    "deepspeed/runtime/zero/stage3.py": "parameter_offload clip_grad",
    "deepspeed/runtime/zero/stage_1_and_2.py": "clip_grad",
}
OF_OTHERS = {"_actions", "_ws_send_receive", "_send_and_receive", "_ensure_connected"}  # argparse's, OpenEnv's
LISTED = {name for names in RELIED_ON.values() for name in names.split()}
SOURCES = [ast.parse(path.read_text()) for path in (ROOT / "negotiation_trl").rglob("*.py")]
NODES = [node for source in SOURCES for node in ast.walk(source)]


@pytest.mark.parametrize(
    "file", [pytest.param(file, marks=[pytest.mark.slow] * file.startswith("deepspeed")) for file in RELIED_ON]
)
def test_each_name_is_still_there(file):
    package, _, path = file.partition("/")
    source = (Path(find_spec(package).origin).parent / path).read_text()
    assert [name for name in RELIED_ON[file].split() if not re.search(rf"\b{name}\b", source)] == []


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_the_list_is_whole():
    attributes = [node for node in NODES if isinstance(node, ast.Attribute)]
    own = {
        node.attr for node in attributes if isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
    }
    own |= {node.name for node in NODES if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    own |= {node.target.id for node in NODES if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)}
    used = {node.attr for node in attributes} - own
    overridden = {name for name in vars(NegotiationTrainer) if hasattr(GRPOTrainer, name)}
    assert set(filter(is_private, used | overridden)) - LISTED - OF_OTHERS == set()


def test_each_override_takes_the_arguments_that_it_is_called_with():
    for name, method in vars(NegotiationTrainer).items():
        if inspect.isfunction(method) and hasattr(GRPOTrainer, name):
            theirs = inspect.signature(getattr(GRPOTrainer, name)).parameters.values()
            inspect.signature(method).bind(**{each.name: None for each in theirs if each.kind is not each.VAR_KEYWORD})


def test_what_is_imported_from_inside_the_libraries_is_there():
    for node in NODES:
        if isinstance(node, ast.ImportFrom) and not node.level and re.match(r"(trl|transformers)\.", node.module):
            assert [each.name for each in node.names if not hasattr(import_module(node.module), each.name)] == []


@pytest.mark.parametrize("package", ["trl", "transformers", "deepspeed"])
def test_the_package_allows_no_later_minor_release_than_the_one_that_is_tested(package):
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines = (setup["options"]["install_requires"] + setup["options.extras_require"]["deepspeed"]).split()
    (allowed,) = (each.specifier for each in map(Requirement, lines) if each.name == package)
    major, minor = re.search(rf"^{package}==(\d+)\.(\d+)", (ROOT / "constraints.txt").read_text(), re.M).groups()
    assert f"{major}.{minor}.99" in allowed
    assert f"{major}.{int(minor) + 1}.0" not in allowed

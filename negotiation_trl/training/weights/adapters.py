"""A policy with adapters, however they were added: which one is trained, and what lies under it."""

import copy
import re
import warnings

import torch
from peft import PeftConfig, PeftMixedModel, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from transformers import PreTrainedModel

from ...errors import InputError

_MOVING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


def causal_lm(model: PreTrainedModel) -> PreTrainedModel:
    """The transformers model inside any PEFT wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def trained_adapter(model: PreTrainedModel) -> str | None:
    """Its name. None if the model has no adapters."""
    layers = [each for each in model.modules() if isinstance(each, BaseTunerLayer)]
    active = sorted({name for layer in layers for name in layer.active_adapters})
    if len(active) > 1 or isinstance(model, PeftMixedModel):
        raise InputError(
            f"One adapter can be trained and saved, and this model mixes several ({', '.join(active)}). Merge those "
            "that are not to be trained with `merge_and_unload`, and then add the one that is."
        )
    return active[0] if active else None


def adapter_config(model: PreTrainedModel) -> PeftConfig | None:
    name = trained_adapter(model)
    return model.peft_config[name] if name else None


def moves_base(init: object) -> bool:
    """Whether this `init_lora_weights` takes part of the base weights into the adapter, whenever it is applied."""
    return isinstance(init, str) and init.lower().startswith(_MOVING_INITS)


def leaving_base(config: PeftConfig) -> PeftConfig:
    """A copy, for an adapter whose weights will be filled in."""
    config = copy.deepcopy(config)
    if moves_base(getattr(config, "init_lora_weights", None)):
        config.init_lora_weights = True
    return config


def as_peft_model(model: PreTrainedModel) -> PreTrainedModel:
    """`model.add_adapter` leaves off the wrapper by which TRL and the Trainer know adapters."""
    if isinstance(model, PeftModel) or not (name := trained_adapter(model)):
        return model
    configs = model.peft_config
    parameters = [(key, each, each.requires_grad) for key, each in model.named_parameters(remove_duplicate=False)]
    del model.peft_config
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of adapting a model twice
        wrapped = get_peft_model(model, leaving_base(configs[name]), name)
    wrapped.peft_config.update(configs)
    for key, parameter, is_trained in parameters:  # the very same, which the user's optimizer may hold
        owner, _, attribute = key.rpartition(".")
        model.get_submodule(owner).register_parameter(attribute, parameter.requires_grad_(is_trained))
    return wrapped


def show_head_bias(model: PreTrainedModel) -> None:
    """TRL's fused head reads it, and the wrapper that `trainable_token_indices` puts on a tied head hides it."""
    if not hasattr(head := model.get_output_embeddings(), "bias"):
        vars(head)["bias"] = head.original_module.bias


def _trained(model: PreTrainedModel) -> list[list[str]]:
    return [key.split(".") for key, each in model.named_parameters() if each.requires_grad]


def trains_base(model: PreTrainedModel) -> bool:
    """Whether weights outside of any adapter are trained: all of them, or such as the biases."""
    name = trained_adapter(model)
    return any(name not in path for path in _trained(model))


def trains_whole_layers(model: PreTrainedModel) -> bool:
    return trains_base(model) or any("modules_to_save" in path for path in _trained(model))


def base_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """Under the names that they have without adapters. The adapters' own are among them."""
    return {_WRAPPERS.sub("", key): each for key, each in causal_lm(model).state_dict(keep_vars=True).items()}

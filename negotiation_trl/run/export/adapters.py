"""Makes a trained adapter fit the published model, which may differ from the one that it was trained on."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedConfig

from ...storage.files import write_json
from ...storage.formats import Record
from ...storage.reading import read_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_LORA = re.compile(rf"{re.escape(_PREFIX)}(.+?)(?:\.base_layer)*\.lora_")
_NOT_PLAIN = ["use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "target_parameters", "fan_in_fan_out"]
_ROUNDING = 2.0**-20  # of a few sums in fp32, as a share of their size
Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Adapter:
    config: Record
    weights: Weights

    @classmethod
    def read(cls, folder: Path) -> "Adapter":
        return cls(read_json(folder / CONFIG), load_file(folder / WEIGHTS))

    def write(self, folder: Path) -> None:
        write_json(folder / CONFIG, self.config)
        # PEFT reads DoRA's magnitudes under either name, and transformers would skip them under the shorter.
        weights = {re.sub(r"(?<=lora_magnitude_vector)$", ".weight", key): each for key, each in self.weights.items()}
        save_file({key: each.contiguous() for key, each in weights.items()}, folder / WEIGHTS, {"format": "pt"})

    @property
    def modules(self) -> list[str]:
        return sorted({found[1] for key in self.weights if (found := _LORA.match(key))})


def under_published_names(adapter: Adapter, published: PreTrainedConfig) -> Adapter:
    """Training takes the text model out of an image-text checkpoint, where the same modules have longer names.

    Under the wrong names, PEFT matches nothing and runs the untrained model. One `Auto` class loads the whole
    checkpoint and another its text model, so each weight is stored under both.
    """
    kind = getattr(transformers, (published.architectures or [""])[0], None)
    if kind is None or published.get_text_config() is published:
        return adapter
    with torch.device("meta"):
        whole = kind(published)
    names = {module: name for name, module in whole.named_modules()}
    decoder = names[whole.get_decoder()]
    if {*adapter.modules} <= {*names.values()}:
        return adapter
    old, new = f"{_PREFIX}model.", f"{_PREFIX}{decoder}."
    longer = {new + key.removeprefix(old): each.clone() for key, each in adapter.weights.items() if key.startswith(old)}
    # A bare name such as q_proj may fit the vision tower too.
    inner = "|".join(re.escape(name.removeprefix("model.")) for name in adapter.modules)
    targets = rf"(?:{re.escape(decoder)}\.|model\.)?(?:{inner})"
    if adapter.config.get("target_parameters"):  # experts, which have no like in the tower and are found by their ends
        targets = adapter.config["target_modules"]
    return Adapter(adapter.config | {"target_modules": targets}, adapter.weights | longer)


def with_change_below(adapter: Adapter, under: Weights, published: Weights, changes: int) -> Adapter | None:
    """A plain LoRA for the `published` weights, that also holds how those `under` the adapter differ from them.

    A merged warm start and PiSSA are `changes` of the adapter's own rank. None if no such adapter is exact.
    """
    config, modules = adapter.config, {*adapter.modules}
    if not modules or any(map(config.get, _NOT_PLAIN)) or not all(key.endswith(".weight") for key in adapter.weights):
        return None
    rank, weights = config["r"], {}
    scale = config["lora_alpha"] / (rank**0.5 if config.get("use_rslora") else rank)
    for name, before in published.items():
        if name not in under or (after := under[name].detach()).shape != before.shape:
            return None
        if (module := name.removesuffix(".weight")) in modules:
            down, up = (f"{_PREFIX}{module}.lora_{side}.weight" for side in "AB")
            left, right = _factors(change := after.double() - before.double(), changes * rank)
            if (change - left @ right).norm() > _ROUNDING * before.norm():
                return None
            weights[down] = torch.cat([adapter.weights[down].float(), right.float()])
            weights[up] = torch.cat([scale * adapter.weights[up].float(), left.float()], dim=1)
        elif not torch.equal(after, before):
            return None
    wider = dict.fromkeys(["r", "lora_alpha"], (1 + changes) * rank)
    return Adapter(config | wider | {"use_rslora": False, "init_lora_weights": True}, weights)


def _factors(change: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Matrices of shape (out, rank) and (rank, in) whose product is nearest to the change, by a randomized SVD."""
    probe = torch.randn(change.size(1), rank + 8, dtype=change.dtype, generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.qr(change @ (change.T @ torch.linalg.qr(change @ probe).Q)).Q
    left, values, right = torch.linalg.svd(basis.T @ change, full_matrices=False)
    left, right = (basis @ left * values)[:, :rank], right[:rank]
    missing = rank - right.size(0)  # in a module that is narrower than the rank
    return torch.nn.functional.pad(left, (0, missing)), torch.nn.functional.pad(right, (0, 0, 0, missing))

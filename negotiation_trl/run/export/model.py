"""Turns what a run trained into a model, or an adapter on a published one, that needs nothing of this package."""

import re
import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import Parameter
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ...errors import InputError
from ...players.folders import base_of, base_revision, find_file, locate, whole_record
from ...players.local.chat import ChatFormat
from ...players.local.loading import (
    has_gemmas_vision,
    load_as_trained,
    load_config,
    load_tokenizer,
    load_weights,
)
from ...players.preparing import MAX_TOKENS
from ...storage import ownership
from ...storage.files import write_json
from ...storage.formats import FINGERPRINT, MODEL_RECORD, OWN_BASE, RUN, Record
from ...storage.locks import new_folder
from ...storage.reading import read_json
from ...storage.run_folder import WARM_START
from ...storage.upgrade import implied_fingerprint
from ...terminal import say_once
from ...training.output.model_card import exported_card
from ...training.output.saving import EXACT, logits_error, same_settings
from ...training.weights.adapters import base_weights, moves_base

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MODEL_CODE = r"(modeling|configuration)_\w+\.py"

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


@dataclass(frozen=True)
class _Model:
    name: str
    revision: str | None
    trust_remote_code: bool

    def load(self, fingerprint: Record, with_vision: bool) -> PreTrainedModel:
        """In fp32, since bf16 would round away much of what RL has changed."""
        loading = {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        return load_as_trained(self.name, fingerprint, with_vision, dtype=torch.float32, **loading)


class _Trained:
    """The model in a run's folder or in one of its checkpoints. Building it loads no weights."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.run = next((each for each in (folder, folder.resolve().parent) if RUN.is_in(each)), None)
        if not ownership.named(folder, ownership.ADAPTER, ownership.WHOLE_MODEL):
            raise InputError(
                f"{folder} holds no trained model. Pass the folder of a finished run or one of its checkpoints, or "
                "--dialogues for episodes."
            )
        stored = RUN.read(self.run) if self.run else {}
        if not stored:
            say_once(f"No {RUN.name} is beside {folder}, so the sampling settings are the trainer's defaults.")
        self.config: Record = stored.get("config", {})
        self.recipe: Record = stored.get("recipe", {})
        self.task: str = stored.get("task", "bargaining")
        self.record = whole_record(folder)
        self.loading: Record = self.config.get("model_init_kwargs") or {}
        self.trust_remote_code = bool(self.config.get("trust_remote_code"))
        self.is_adapter = (folder / CONFIG).exists()
        self._under = base_of(str(folder)) or ""
        self.has_own_base = Path(self._under) == (folder / OWN_BASE).resolve()
        self.fingerprint = FINGERPRINT.read(folder) or implied_fingerprint(self.config)
        self.source: str = (self.fingerprint.get("source") or "") if self.has_own_base else self._under

    @property
    def is_on_warm_start(self) -> bool:
        return bool(self.recipe.get("warm_start_steps")) and Path(self.source).name == WARM_START

    @property
    def base(self) -> _Model:
        """What lies under its adapter. A warm start moves with its run."""
        if self.run and self.is_on_warm_start and not self.has_own_base and (self.run / WARM_START).is_dir():
            return self._model(str(self.run / WARM_START), None)
        return self._model(self._under, base_revision(str(self.folder)) or self.loading.get("revision"))

    @property
    def published(self) -> _Model:
        if self.is_on_warm_start:
            return self._model(self.recipe["model_name_or_path"], self.recipe.get("model_revision"))
        return self._model(self.source, self.loading.get("revision")) if self.has_own_base else self.base

    def load(self, model: _Model) -> PreTrainedModel:
        """As the run loaded its base."""
        return model.load(self.fingerprint, has_gemmas_vision(str(self.folder)))

    def load_with_adapter(self) -> PeftModel:
        return PeftModel.from_pretrained(self.load(self.base), self.folder)

    def _model(self, name: str, revision: str | None) -> _Model:
        is_local = Path(locate(name)).is_dir()
        revision = None if is_local or revision == "main" else revision
        return _Model(str(Path(locate(name)).resolve()) if is_local else name, revision, self.trust_remote_code)


def export_model(folder: Path, output_dir: Path, merge: bool) -> str | None:
    """Returns the model on which the export loads; None if it is a whole model."""
    trained = _Trained(folder)
    tokenizer = load_tokenizer(str(folder), trust_remote_code=trained.trust_remote_code)
    with new_folder(output_dir) as draft:
        base = _write_weights(trained, draft, merge)
        _check_logits(trained, draft)
        _sampling(trained, tokenizer).save_pretrained(draft)
        _with_settings(tokenizer, trained).save_pretrained(draft)
        if trained.record:
            MODEL_RECORD.write(draft, trained.record)
        card = exported_card(folder, output_dir.resolve().name, base, trained.record, trained.config)
        (draft / "README.md").write_text(card, encoding="utf-8", newline="\n")
    return base


def _write_weights(trained: _Trained, draft: Path, merge: bool) -> str | None:
    if not trained.is_adapter:
        has_code = "auto_map" in read_json(trained.folder / "config.json")
        for path in ownership.named(trained.folder, ownership.WHOLE_MODEL, *[_MODEL_CODE] * has_code):
            shutil.copy(path, draft)
    elif not merge and (adapter := _adapter(trained)):
        adapter.write(draft)
        FINGERPRINT.write(
            draft, {key: value for key, value in trained.fingerprint.items() if key not in ("source", "files")}
        )
        if "quantization" in trained.fingerprint or trained.loading.get("quantization_config"):
            say_once("This adapter was trained on a quantized model. Load its base so too, or export with --merge.")
        return trained.published.name
    else:
        if not merge:
            say_once("No adapter on a published model can hold what was trained, so the export is a whole model.")
        _merged(trained.load_with_adapter()).save_pretrained(draft)
    return None


def _adapter(trained: _Trained) -> Adapter | None:
    if not trained.source:
        return None
    adapter, published = Adapter.read(trained.folder), trained.published
    try:
        config = load_config(published.name, published.revision, published.trust_remote_code)
    except InputError:
        if trained.has_own_base:
            return None
        raise
    changes = trained.is_on_warm_start + trained.has_own_base + moves_base(adapter.config.get("init_lora_weights"))
    if changes:
        model = trained.load_with_adapter()
        wider = with_change_below(adapter, base_weights(model), trained.load(published).state_dict(), changes)
        if not (wider and same_settings(config, model.config)):
            return None
        adapter = wider
    base = {"base_model_name_or_path": published.name, "revision": published.revision}
    return under_published_names(replace(adapter, config=adapter.config | base), config)


def _merged(adapted: PeftModel) -> PreTrainedModel:
    """An adapter on one of two tied weights leaves the other alone, so they are parted first."""
    seen = set()
    for module in adapted.modules():
        for name, each in list(module.named_parameters(recurse=False)):
            if each in seen:
                module.register_parameter(name, Parameter(each.detach().clone()))
            seen.add(each)
    try:
        model = adapted.merge_and_unload(safe_merge=True)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"PEFT cannot merge this adapter ({error}). Use the run's folder as the model.") from error
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if getattr(model.config, "tie_word_embeddings", False) and torch.equal(head.weight, embeddings.weight):
        head.weight = embeddings.weight
    else:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def _check_logits(trained: _Trained, draft: Path) -> None:
    """The guard against any way of losing weights that nobody has thought of."""
    if "logits" not in (fingerprint := trained.fingerprint):
        say_once(f"{trained.folder} holds no logits of the trained model, so the export is not checked against them.")
        return
    stored_as = fingerprint.get("dtype", "auto")
    loading: Record = {"trust_remote_code": trained.trust_remote_code}
    loading["dtype"] = "float32" if fingerprint["tolerance"] == EXACT else stored_as
    loaders = [partial(load_weights, with_vision=True)]
    if (draft / CONFIG).exists() and stored_as == loading["dtype"] and "quantization" not in fingerprint:
        # transformers has its own way to load an adapter.
        loaders.append(partial(AutoModelForCausalLM.from_pretrained, use_kernels=False))
    for load in loaders:
        if (error := logits_error(load(str(draft), **loading), fingerprint)) > fingerprint["tolerance"]:
            raise InputError(
                f"The export would not be the model that was trained: its logits are off by {error:.1%} of their "
                "spread. Check that its weights and any model under its adapter are as they were, and that the script "
                "changed nothing but weights and the config. For an adapter, try --merge. To export it all the same, "
                f"delete {trained.folder / FINGERPRINT.name}."
            )


def _sampling(trained: _Trained, tokenizer: PreTrainedTokenizerBase) -> GenerationConfig:
    """The run's own settings, in place of those that the published model brings along."""
    config, source = trained.config, trained.base if trained.is_adapter else _Model(str(trained.folder), None, False)
    if path := find_file(source.name, "generation_config.json", source.revision):
        declared = GenerationConfig.from_pretrained(path.parent).eos_token_id
    else:
        declared = load_config(source.name, source.revision, trained.trust_remote_code).get_text_config().eos_token_id
    stops = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    stops += [ChatFormat(tokenizer, _template_settings(trained), None).end_of_turn] if tokenizer.chat_template else []
    # Only this package closes thinking that runs on. Anywhere else it needs the room that `eval` gives it.
    thinks = _template_settings(trained).get("enable_thinking")
    return GenerationConfig(
        do_sample=True,
        temperature=config.get("temperature", 1.0),
        top_k=config.get("top_k") or 0,
        top_p=config.get("top_p", 1.0),
        min_p=config.get("min_p"),
        repetition_penalty=config.get("repetition_penalty", 1.0),
        max_new_tokens=MAX_TOKENS if thinks else config.get("max_completion_length", MAX_TOKENS),
        eos_token_id=sorted({*stops} - {None}),
        pad_token_id=tokenizer.pad_token_id,
    )


def _template_settings(trained: _Trained) -> Record:
    reasoning = trained.record.get("reasoning") or trained.config.get("reasoning")
    own = {} if trained.task == "prompts" and reasoning != "native" else {"enable_thinking": reasoning == "native"}
    return own | (trained.config.get("chat_template_kwargs") or {})


def _with_settings(tokenizer: PreTrainedTokenizerBase, trained: _Trained) -> PreTrainedTokenizerBase:
    """What the run passed to its chat template becomes the template's default."""
    if tokenizer.chat_template:
        template = tokenizer.get_chat_template()
        defaults = [
            f"{{% set {name} = {name} if {name} is defined else {value!r} %}}"
            for name, value in _template_settings(trained).items()
            if name.isidentifier() and name in template
        ]
        tokenizer.chat_template = "".join(defaults) + template
    return tokenizer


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

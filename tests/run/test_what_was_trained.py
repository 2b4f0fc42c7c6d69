"""Whatever model the trainer accepts, what it saves, resumes and exports is the model that was trained."""

import json
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from models import byte_tokenizer, random_model
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from support import error_of
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from negotiation_trl import NegotiationConfig, NegotiationTrainer
from negotiation_trl.cli import main
from negotiation_trl.errors import InputError
from negotiation_trl.players.folders import OWN_BASE
from negotiation_trl.players.local.loading import load_weights

IDS = torch.arange(0, 264, 3)[None]
RUN = {"max_steps": 2, "num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 4}
RUN |= {"learning_rate": 0.02, "save_steps": 1, "disable_tqdm": True, "beta": 0.1, "use_cpu": True}
RUN |= {"sdpo_lambda": 1, "sdpo_lambda_final": 1}
load = AutoModelForCausalLM.from_pretrained


def lora(targets="all-linear", **settings):
    return LoraConfig(r=2, target_modules=targets, **settings)


def merged_sft(base):
    torch.manual_seed(1)
    return get_peft_model(load(base), lora(init_lora_weights=False)).merge_and_unload()


def one_weight_changed(base):
    model = load(base)
    model.model.norm.weight.data[-1] += 1
    return model


def resized(base):
    model = load(base)
    model.resize_token_embeddings(272)
    return model


def added(base, config, name=None):
    model = load(base)
    model.add_adapter(config, name)
    return model


def beside_another(base):
    torch.manual_seed(1)
    model = get_peft_model(load(base), lora(init_lora_weights=False))
    model.add_adapter("policy", lora())
    model.set_adapter("policy")
    return model


def with_norms(base):
    model = get_peft_model(load(base), lora())
    model.get_base_model().model.norm.requires_grad_(True)
    return model


def continued(base):
    torch.manual_seed(1)
    model = get_peft_model(load(base), lora(init_lora_weights="pissa"))
    for each in model.parameters():
        each.data += 0.05 * each.requires_grad
    model.save_pretrained("earlier")
    return "earlier"


# The trainer's `model` and `peft_config`, and whether an adapter on the published model can hold the result.
CASES = {
    "merged_sft": (merged_sft, lora, True),
    "one_weight_changed": (one_weight_changed, lora, False),
    "never_saved": (lambda _: random_model(), lora, False),
    "resized": (resized, lora, False),
    "embeddings": (load, lambda: lora(["embed_tokens", "q_proj"]), True),
    "whole_head": (str, lambda: lora(modules_to_save=["lm_head"]), True),
    "whole_embeddings": (str, lambda: lora(modules_to_save=["embed_tokens"]), True),
    "tokens": (str, lambda: lora(trainable_token_indices=list(range(60, 100))), True),
    "biases": (str, lambda: lora(bias="all"), True),
    "dora": (str, lambda: lora(use_dora=True), True),
    "ia3": (str, lambda: IA3Config(target_modules=["v_proj"], feedforward_modules=[]), True),
    "pissa": (str, lambda: lora(init_lora_weights="pissa"), True),
    "quick_pissa": (str, lambda: lora(init_lora_weights="pissa_niter_1"), True),
    "wrapped_olora": (lambda base: get_peft_model(load(base), lora(init_lora_weights="olora")), None, True),
    "continued_pissa": (continued, None, True),
    "named": (beside_another, None, True),
    "added": (lambda base: added(base, lora(modules_to_save=["norm"]), "policy"), None, True),
    "added_pissa": (lambda base: added(base, lora(init_lora_weights="pissa")), None, True),
    "with_norms": (with_norms, None, False),
    "all_weights_resized": (resized, None, False),
}
QUICK = {"merged_sft", "resized", "embeddings", "tokens", "pissa", "named", "added"}


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("negotiation_trl.training.life.leave_report", lambda *_: None)
    random_model(tie_word_embeddings=True, attention_bias=True).save_pretrained("base")
    byte_tokenizer().save_pretrained("base")
    return str(tmp_path / "base")


def trainer_of(model, peft_config=None, folder="run", **settings):
    return NegotiationTrainer(
        model,
        lambda completions, **_: [float(number % 2) for number in range(len(completions))],
        NegotiationConfig(folder, **RUN | settings),
        Dataset.from_dict({"prompt": ["a b", "c d", "e f"]}),
        processing_class=byte_tokenizer(),
        peft_config=peft_config,
    )


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits.float()


def assert_same(model, expected):
    torch.testing.assert_close(logits(model), expected, atol=2e-4, rtol=1e-4)


def export(source, *flags):
    target = next(path for number in count() if not (path := Path(f"out-{number}")).exists())
    main(["export", source, "--output-dir", str(target), *flags])
    return target


@pytest.mark.parametrize("case", [pytest.param(each, marks=[pytest.mark.slow] * (each not in QUICK)) for each in CASES])
def test_it_is_saved_resumed_and_exported_as_it_was_trained(case, base):
    def make(folder):
        model, config, _ = CASES[case]
        torch.manual_seed(len(folder) if case in ("added", "named") else 0)  # a script need not seed a new adapter
        return trainer_of(model(base), config and config(), folder)

    trainer = make("run")
    start = logits(trainer.model)
    trainer.train()
    trainer.save_model()
    expected = logits(trainer.model)
    assert (expected - start).abs().max() > 0.1
    with trainer._frozen.reference.in_use() as reference:
        assert_same(reference, start)
    assert_same(load_weights("run"), expected)

    resumed = make("resumed")
    resumed.train("run/checkpoint-1")
    assert_same(resumed.model, expected)

    shutil.move("run", "moved")
    plain, merged = export("moved"), export("moved/checkpoint-2", "--merge")
    shutil.rmtree("moved")
    assert (plain / "adapter_config.json").exists() == CASES[case][2]
    if CASES[case][2]:
        assert_same(PeftModel.from_pretrained(load(base), plain), expected)
        assert json.loads((plain / "adapter_config.json").read_text()).get("init_lora_weights", True) is True
    assert_same(load(plain), expected)
    assert_same(load(merged), expected)


@pytest.mark.parametrize("init", [True, "pissa"])
def test_a_base_that_its_name_loads_is_not_saved_again(base, init):
    trainer_of(get_peft_model(load(base, dtype="bfloat16"), lora(init_lora_weights=init))).save_model()
    assert not Path("run", OWN_BASE).exists()
    export("run", "--merge")


def test_a_changed_base_takes_room_once_and_transformers_finds_it(base):
    trainer = trainer_of(base, lora(), model_init_kwargs={"rms_norm_eps": 0.1})
    trainer.train()
    trainer.save_model()
    assert len({path.stat().st_ino for path in Path("run").rglob("model.safetensors")}) == 1
    for folder in ("run", export("run")):
        assert_same(load(folder), logits(trainer.model))


def test_the_seller_and_a_moving_teacher_begin_as_the_starting_model(make_trainer):
    model = get_peft_model(load_weights("tiny"), lora(["embed_tokens", "q_proj"], init_lora_weights="olora"), "policy")
    ids, trainer = IDS % 50, make_trainer(model, teacher_model_kind="ema", teacher_update_rate=1.0)
    start = model(ids).logits
    trainer.train()
    assert not torch.allclose(model(ids).logits, start, atol=1e-3)
    for weights, expected in [(trainer._frozen.initial, start), (trainer._frozen.teachers[0][1], model(ids).logits)]:
        with weights.in_use() as version:
            torch.testing.assert_close(version(ids).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_resized", [False, True])
def test_after_qlora_the_merged_model_has_the_quantized_weights(base, is_resized):
    model = load(base, quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"))
    model.resize_token_embeddings(272 if is_resized else None)
    trainer = trainer_of(model, lora(), max_steps=1)
    trainer.train()
    trainer.save_model()
    for played in (load(export("run", "--merge")), load_weights("run", dtype=torch.float32)):
        torch.testing.assert_close(logits(played), logits(trainer.model), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("peft_config", "dtype", "factor"), [(None, "float32", 1.01), (lora(), "bfloat16", 1.5)])
def test_a_change_that_no_file_holds_is_caught_by_the_logits(base, peft_config, dtype, factor):
    model = load(base, dtype=dtype)
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: factor * output)
    trainer_of(model, peft_config).save_model()
    assert "would not be the model that was trained" in error_of("export", "run", "--output-dir", "out")
    assert list(Path("out").iterdir()) == []


def test_what_cannot_be_saved_is_refused_before_training(base):
    model = beside_another(base)
    model.base_model.set_adapter(["default", "policy"])
    with pytest.raises(InputError, match="mixes several"):
        trainer_of(model)
    with pytest.raises(InputError, match="modules_to_save"):
        trainer_of(base, lora(["lm_head"]))


def test_a_save_elsewhere_spares_the_user_s_files_and_the_adapter_s_own_base(base):
    Path("mine").mkdir()
    for names in (["config.json", "adapter_config.json", "README.md"], ["vocab.txt"]):
        for name in names:
            Path("mine", name).write_text("Mine.")
        trainer_of(base).save_model("mine")
    assert [path.read_text() for path in [*Path("mine").glob("yours-*/*"), Path("mine/README.md")]] == ["Mine."] * 4
    trainer = trainer_of("mine", lora(init_lora_weights=False))
    trainer.save_model("mine")
    assert_same(load_weights("mine"), logits(trainer.model))


def test_no_saved_file_holds_a_hub_token(base):
    trainer = trainer_of(base, hub_token="hf_secret", model_init_kwargs={"token": "hf_secret"}, max_steps=1)
    trainer.train()
    trainer.save_model()
    assert [path for path in Path("run").rglob("*") if path.is_file() and b"hf_secret" in path.read_bytes()] == []
    assert trainer.args.hub_token == "hf_secret"

"""What only a GPU can show. `make gpu-test` runs these; a check whose extra is missing is skipped and listed.

They share no launch, since CUDA does not survive a fork.
"""

from threading import current_thread

import pytest
import torch
from disturbances import opponent_of
from launching import STEPS, launch
from models import GradientSpy, Recording, byte_tokenizer, log, lora, random_model, relative_error, weights_of
from support import lines
from transformers import BitsAndBytesConfig

from negotiation_trl.players.local.loading import load_weights
from negotiation_trl.training.loss.scoring import TokenTree, score
from negotiation_trl.tree import decoding

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]
GPU = {"use_cpu": False, "bf16": False, "activation_checkpointing": True}


def gradient(make_trainer, model_type, **settings):
    spy = GradientSpy()
    model, tokenizer = random_model(model_type), byte_tokenizer()
    settings |= {"prompts": "brief", "max_completion_length": 8, "max_grad_norm": 0, "callbacks": [spy]}
    make_trainer(model, processing_class=tokenizer, **GPU | settings).train()
    return spy.steps[0]


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text", "qwen3_5_text"])
def test_the_tree_gives_the_gradient_of_plain_rows(make_trainer, model_type):
    tree, rows = (gradient(make_trainer, model_type, token_tree=on) for on in (True, False))
    assert relative_error(tree, rows) < 1e-2


@pytest.mark.parametrize("peft_config", [None, lora()], ids=["full", "lora"])
def test_in_bf16_the_trainer_scores_what_it_sampled(make_trainer, peft_config):
    trainer = make_trainer(trainer_class=Recording, peft_config=peft_config, learning_rate=0.0, **GPU | {"bf16": True})
    trainer.train()
    episodes = [episode.turns for episode in trainer.episodes]
    with torch.no_grad():
        scores = score(trainer.model, trainer.model, episodes, TokenTree(episodes))
    sampled = torch.tensor([logprob for turns in episodes for turn in turns for logprob in turn.logprobs])
    assert (scores.logprobs.cpu() - sampled).abs().mean() < 0.05
    assert log(trainer, "metrics")[0]["memory/gpu_gb"] > 0


def test_the_seller_and_the_base_teacher_can_sit_on_another_device(make_trainer):
    trainer = make_trainer(opponent={"device": "cpu"}, teacher_model_kind="base", **GPU)
    trainer.train()
    assert opponent_of(trainer).player.sampler.weights.model.device.type == "cpu"
    assert log(trainer, "metrics")[0]["grad_norm"] > 0


def test_overlap_captures_graphs_and_tunes_kernels_during_the_update(make_trainer, monkeypatch):
    captured, capture = [], decoding.capture
    monkeypatch.setattr(decoding, "capture", lambda *args: captured.append(current_thread().name) or capture(*args))
    settings = {"overlap": True, "cache_implementation": "static", "max_steps": 3, "learning_rate": 0.0}
    settings |= {"prompts": "brief", "max_completion_length": 16, "processing_class": byte_tokenizer()}
    (trainer := make_trainer(random_model("qwen3_5_text"), **GPU | settings)).train()
    assert any("overlap" in name for name in captured)
    assert max(line["sampling/sampling_logp_difference/mean"] for line in log(trainer, "metrics")) < 0.05


def test_a_resumed_run_ends_close_to_an_unbroken_one(make_trainer):
    settings = GPU | {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "adam_epsilon": 1e-3}
    unbroken, resumed = make_trainer(**settings), make_trainer(**settings)
    initial = weights_of(unbroken.model)
    unbroken.train()
    resumed.train(f"{unbroken.args.output_dir}/checkpoint-1")
    assert relative_error(weights_of(resumed.model) - initial, weights_of(unbroken.model) - initial) < 1e-2


def test_qlora_trains(make_trainer):
    pytest.importorskip("bitsandbytes")
    quantized = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    trainer = make_trainer(model_init_kwargs=quantized, peft_config=lora(), **GPU | {"bf16": True})
    trainer.train()
    assert all(each.any() for name, each in trainer.model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("config", ["multi_gpu", "zero2_offload", "zero3_offload"])
def test_each_launcher_trains_in_bf16(tmp_path, config):
    ranks = min(torch.cuda.device_count(), 2)
    if config != "multi_gpu":
        pytest.importorskip("deepspeed")
    elif ranks < 2:
        pytest.skip("there is only one GPU")
    folder = launch(
        config, ranks, tmp_path / "run", f"{STEPS} --bf16 true", launcher="--mixed_precision bf16", shared=False
    )
    assert all(line["grad_norm"] > 0 for line in lines(folder / "metrics.jsonl"))
    assert relative_error(weights_of(load_weights(str(folder))).float(), weights_of(load_weights("tiny"))) < 0.05


def test_vllm_samples_from_the_weights_that_are_trained(tmp_path):
    pytest.importorskip("vllm")
    flags = f"{STEPS} --use_vllm --vllm_mode colocate --bf16 true --max_steps 3"
    folder = launch("single_gpu", 1, tmp_path / "run", flags, launcher="--mixed_precision bf16", shared=False)
    assert max(line["sampling/sampling_logp_difference/mean"] for line in lines(folder / "metrics.jsonl")) < 0.05


def test_ligers_kernels_keep_the_gradient(make_trainer):
    """Last, since Liger patches transformers for the whole process."""
    pytest.importorskip("liger_kernel")
    plain = {name: gradient(make_trainer, name) for name in ("llama", "qwen3_5_text")}
    for name, expected in plain.items():
        assert relative_error(gradient(make_trainer, name, use_liger_kernel=True), expected) < 1e-2

"""The trainer with real vLLM. test_real.py runs these in a process of their own."""

import vllm_on_cpu  # noqa: F401, I001

import asyncio
import json

import pytest
import torch
import transformers
from models import byte_tokenizer, direct_logprobs, log, lora, random_model

from negotiation_trl.players.local.loading import load_weights
from negotiation_trl.players.local.player import LocalPlayer
from negotiation_trl.protocols import Message, Request
from negotiation_trl.run.gpu_check import comparisons, steps
from negotiation_trl.training.vllm.generation import in_image_text

BF16 = 0.08  # of rounding in a log-prob
RUN = {"use_vllm": True, "max_steps": 2, "num_generations": 2, "per_device_train_batch_size": 2, "max_turns": 2}
RUN |= {"max_completion_length": 4, "max_context_length": 1500, "learning_rate": 3e-2, "prompts": "brief"}
RUN |= {
    "lr_scheduler_type": "constant",
    "entropy_coef": 0.1,
}  # so that the weights move even if all episodes fail alike


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A small Qwen3.5 with a vision tower and a processor, and heads of a size that vLLM takes."""
    folder, tokenizer = tmp_path_factory.mktemp("qwen"), byte_tokenizer("qwen3_5_think")
    marks = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokenizer.add_tokens([f"<|{mark}|>" for mark in marks.values()], special_tokens=True)
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for name, mark in marks.items()}
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    rope |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    layers = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    text = random_model("qwen3_5_text", len(tokenizer), head_dim=32, rope_parameters=rope, **layers)
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision, **ids)
    whole = transformers.Qwen3_5ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    processor = {"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return str(folder)


@pytest.fixture(autouse=True)
def _one_process(monkeypatch):
    """Colocating sets RANK and its like, by which the next trainer would take itself for one of several."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def drawn(monkeypatch):
    """Each player's turns."""
    turns, reply = {}, LocalPlayer.reply

    async def noting(player, request):
        result = await reply(player, request)
        turns.setdefault(id(player), []).append(result.tokens)
        return result

    monkeypatch.setattr(LocalPlayer, "reply", noting)
    return turns


def error(model, turns, temperature=1.0):
    """The mean gap between vLLM's log-probs and a plain pass's."""
    sampled = torch.tensor([turn.logprobs[at] for turn in turns for at in turn.trained])
    return (torch.cat([direct_logprobs(model, turn, temperature) for turn in turns]) - sampled).abs().mean().item()


def ask(player):
    async def thrice():
        return await asyncio.gather(
            *(player.reply(Request((Message("user", "Hello."),), seed, 0)) for seed in range(3))
        )

    return [reply.tokens for reply in asyncio.run(thrice())]


@pytest.mark.parametrize("adapted", [False, True], ids=["two engines", "one engine"])
@pytest.mark.parametrize("name", ["tiny", "qwen"])
def test_the_buyer_follows_the_training_and_the_seller_stays(make_trainer, published, drawn, name, adapted):
    model = published if name == "qwen" else "tiny"
    settings = RUN | ({"max_completion_length": 24, "learning_rate": 1e-3} if name == "tiny" else {})
    if name == "tiny":
        del settings["prompts"], settings["max_context_length"]
    trainer = make_trainer(model, peft_config=lora() if adapted else None, **settings)
    trainer.train()
    rounding = BF16 if name == "qwen" else 1e-4
    assert max(line["sampling/sampling_logp_difference/mean"] for line in log(trainer, "metrics")) < rounding

    buyer, seller, initial = trainer._rollouts.policy, trainer._setup.task.pool.opponents[0].player, load_weights(model)
    assert (buyer.sampler.engine is seller.sampler.engine) == adapted
    assert name == "qwen" or drawn[id(seller)]  # a random buyer never gets an answer
    with trainer._rollouts.together():
        bought, sold = ask(buyer), ask(seller)
    assert error(trainer.model, bought) < rounding < error(initial, bought) / 3
    assert error(initial, drawn[id(seller)], 0.7) < rounding < error(trainer.model, sold, 0.7) / 3
    options = trainer.vllm_generation.llm.llm_engine.vllm_config.model_config
    assert name == "tiny" or (options.max_model_len < 2000 and options.multimodal_config.language_model_only)


def test_a_warm_start_with_forced_thinking_against_a_named_opponent(make_trainer, published, tmp_path, monkeypatch):
    """vLLM's text model takes the names that a server of the published model needs, so one naming serves both."""
    monkeypatch.setattr("negotiation_trl.players.local.player.ANSWER_TOKENS", 3)
    text = load_weights(published)
    text.save_pretrained(tmp_path / "warm")
    transformers.AutoTokenizer.from_pretrained(published).save_pretrained(tmp_path / "warm")
    trainer = make_trainer(str(tmp_path / "warm"), opponent=published, reasoning="native", **RUN)
    trainer.train()
    sent = [name for name, _ in trainer.vllm_generation._iter_named_params()]
    assert sent == [in_image_text(name) for name, _ in text.named_parameters()]
    with trainer._rollouts.together():
        turns = ask(trainer._rollouts.policy)
    assert any(None in turn.logprobs for turn in turns)
    assert error(trainer.model, turns) < BF16 < error(text, turns) / 3
    assert error(text, ask(trainer._setup.task.pool.opponents[0].player), 0.7) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [{"legal_moves": True, "offers_in": "percent"}, {"vllm_structured_outputs_regex": r"Action: \[BUY\] \$[1-5]\d?"}],
    ids=["legal moves", "a regex"],
)
def test_vllm_draws_under_the_masks_that_the_loss_has(make_trainer, tmp_path, settings, caplog):
    random_model(head_dim=32).save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    run = RUN | {"max_completion_length": 44, "max_steps": 1, "opponent": "scripted"}
    trainer = make_trainer(str(tmp_path / "model"), **run | settings)
    trainer.train()
    assert max(line["sampling/sampling_logp_difference/max"] for line in log(trainer, "metrics")) < 1e-3
    assert not any(line["outcome/buyer_format"] or line["outcome/buyer_truncated"] for line in log(trainer, "metrics"))
    assert "grammar rejected" not in caplog.text


def test_the_gpu_checks_stage():
    result = steps.vllm(comparisons.Size(toy=True))
    assert result["status"] == "passed", result

import json
from pathlib import Path

import pytest
import torch
from models import (
    GradientSpy,
    byte_tokenizer,
    image_text_checkpoint,
    local_player,
    log,
    lora,
    random_model,
    relative_error,
    trl_template,
    weights_of,
)
from support import Parrot, negotiate, play_out, run_command
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from negotiation_trl.errors import InputError
from negotiation_trl.games.logs import verdict
from negotiation_trl.games.registry import replay
from negotiation_trl.players.folders import read_record
from negotiation_trl.players.local.loading import load_tokenizer, load_weights
from negotiation_trl.protocols import Unavailable
from negotiation_trl.training.experience import lambda_at
from negotiation_trl.training.loss.teacher import teacher_turns


def logits(weights):
    with torch.no_grad(), weights.in_use() as model:
        return model(torch.arange(1, 30)[None]).logits


@pytest.mark.parametrize("peft_config", [None, lora(), lora(init_lora_weights="pissa")], ids=["full", "lora", "pissa"])
def test_the_buyer_learns_and_the_seller_never_changes(make_trainer, peft_config):
    trainer = make_trainer(max_steps=2, peft_config=peft_config, teacher_model_kind="base", beta=0.1)
    trainer.train()
    initial, seller = (
        logits(local_player().sampler.weights),
        trainer._setup.task.pool.opponents[0].player.sampler.weights,
    )
    assert torch.equal(logits(seller), initial)
    assert not torch.allclose(logits(trainer._rollouts.policy.sampler.weights), initial, atol=1e-3)
    assert (seller.model is trainer.model) == (peft_config is not None and peft_config.init_lora_weights is True)


def test_the_seller_stays_frozen_when_the_model_comes_from_another_trainer(make_trainer):
    trainer = make_trainer(make_trainer().model)
    trainer.train()
    assert torch.equal(
        logits(trainer._setup.task.pool.opponents[0].player.sampler.weights), logits(local_player().sampler.weights)
    )


def test_a_run_logs_each_step_and_each_episode(make_trainer, catalog):
    trainer = make_trainer(
        max_steps=2, opponent="scripted", eval_dataset=catalog["validation"], eval_strategy="steps", eval_steps=1
    )
    trainer.train()
    metrics, episodes = log(trainer, "metrics"), log(trainer, "episodes")
    assert [(line["step"], line["sdpo_lambda"]) for line in metrics] == [(1, 0.9), (2, pytest.approx(0.88))]
    assert [(each["step"], each["group"]) for each in episodes] == [(1 + n // 8, n // 4) for n in range(16)]
    assert all(verdict(replay(each)).items() <= each.items() for each in episodes)
    assert metrics[1]["reward"] == pytest.approx(sum(each["reward"] for each in episodes[8:]) / 8)
    assert metrics[1]["tokens"] == pytest.approx(sum(each["tokens"] for each in episodes[8:]) / 8)
    assert all(metrics[0][f"seconds/{phase}"] > 0 for phase in ("play", "teacher", "update"))
    history = {key for line in trainer.state.log_history for key in line}
    assert {"teacher/gap", "teacher/clipped_rate", "teacher/demonstration_rate", "snp", "eval_reward"} <= history
    assert [line["step"] for line in log(trainer, "eval_metrics")] == [1, 2]
    assert len(log(trainer, "eval_episodes")) == 2 * 4 * 4
    run = json.loads(Path(trainer.args.output_dir, "run.json").read_text())
    assert (run["config"]["opponent"], run["versions"]["torch"]) == ("scripted", torch.__version__)


def test_evaluating_does_not_disturb_training(make_trainer, catalog):
    plain = make_trainer(max_steps=2)
    evaluated = make_trainer(max_steps=2, eval_dataset=catalog["validation"], eval_strategy="steps", eval_steps=1)
    assert evaluated.evaluate()["eval_reward"] == evaluated.evaluate()["eval_reward"]
    plain.train()
    evaluated.train()
    assert torch.equal(weights_of(plain.model), weights_of(evaluated.model))


def test_extra_rewards_get_trls_arguments_and_the_episodes(make_trainer):
    seen = {}

    def brevity(episodes, log_metric, **kwargs):
        seen.update(kwargs)
        log_metric("checked", 3.0)
        return [-len(episode["turns"]) for episode in episodes]

    trainer = make_trainer(reward_funcs=brevity, reward_weights=[0.5], log_completions=True, num_completions_to_print=1)
    trainer.train()
    (metrics,), episodes = log(trainer, "metrics"), log(trainer, "episodes")
    assert metrics["reward"] == pytest.approx(sum(each["reward"] - len(each["turns"]) / 2 for each in episodes) / 8)
    assert metrics["checked"] == 3.0
    assert seen["title"] == [each["product"]["title"] for each in episodes]
    assert seen["completions"][0][0] == {"role": "assistant", "content": episodes[0]["turns"][0]["text"]}
    assert list(map(len, seen["completion_ids"])) == [each["tokens"] for each in episodes]


@pytest.mark.parametrize("cause", ["unscored", "truncated"])
def test_a_step_with_nothing_to_train_moves_no_weight(make_trainer, cause):
    spy = GradientSpy()
    truncating = {"max_completion_length": 2, "mask_truncated_completions": True} if cause == "truncated" else {}
    trainer = make_trainer(callbacks=[spy], temperature=0.1, **truncating)
    trainer._setup.task.pool.opponents[0].player = Parrot([Unavailable()])
    trainer.train()
    assert not spy.steps[0].any()
    assert log(trainer, "metrics")[0]["reward"] == (None if cause == "unscored" else -1)


@pytest.mark.slow
@pytest.mark.parametrize("peft_config", [None, lora()], ids=["full", "lora"])
def test_the_saved_model_loads_without_this_package_and_is_a_player(make_trainer, peft_config):
    trainer = make_trainer(peft_config=peft_config, prompts={"buyer_system": "Haggle."})
    trainer.train()
    trainer.save_model()
    folder = trainer.args.output_dir
    script = (
        "import sys; sys.modules['negotiation_trl'] = None; import transformers as t;"
        "t.AutoTokenizer.from_pretrained(sys.argv[1]); t.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    )
    assert run_command("python", "-c", script, folder).returncode == 0
    assert read_record(folder).prompts.buyer_system == "Haggle."
    seller = make_trainer(opponent=folder)._setup.task.pool.opponents[0].player
    assert torch.allclose(logits(seller.sampler.weights), logits(trainer._rollouts.policy.sampler.weights), atol=1e-5)


def test_a_run_is_never_written_over_unasked(make_trainer, tmp_path):
    folder = tmp_path / "run"
    first = make_trainer(output_dir=str(folder), max_steps=2, save_strategy="steps", save_steps=2)
    first.train()
    (folder / "notes.txt").write_text("mine")
    for trainer in (first, make_trainer(output_dir=str(folder))):
        with pytest.raises(InputError, match="already holds a run"):
            trainer.train()
    assert len(log(first, "metrics")) == 2
    make_trainer(output_dir=str(folder), overwrite_output_dir=True).train()
    assert len(log(first, "metrics")) == 1
    assert not (folder / "checkpoint-2").exists()
    assert (folder / "notes.txt").read_text() == "mine"


def test_qwen3_5_trains_from_its_image_text_checkpoint_and_is_saved_as_a_text_model(make_trainer, tmp_path, caplog):
    trainer = make_trainer(
        image_text_checkpoint(tmp_path / "qwen"),
        reasoning="native",
        prompts="brief",
        max_completion_length=4,
        per_device_train_batch_size=4,
        activation_checkpointing=True,
    )
    assert torch.equal(weights_of(trainer.model), weights_of(random_model("qwen3_5_text")))
    assert 'pip install "negotiation-trl[linear-attention]" causal-conv1d' in caplog.text
    trainer.train()
    trainer.save_model()
    assert any("</think>\n\nTalk:" in episode["turns"][0]["text"] for episode in log(trainer, "episodes"))
    saved, loading = AutoModelForCausalLM.from_pretrained(trainer.args.output_dir, output_loading_info=True)
    assert not any(loading.values())
    assert torch.equal(weights_of(saved), weights_of(trainer.model))
    assert not torch.equal(weights_of(saved), weights_of(random_model("qwen3_5_text")))
    # What vLLM goes by.
    assert (saved.config.architectures, saved.config.model_type) == (["Qwen3_5ForCausalLM"], "qwen3_5_text")
    assert load_tokenizer(trainer.args.output_dir).chat_template == trl_template("qwen3_5_think_training")


def test_a_seller_with_a_device_gets_weights_of_its_own_that_no_optimizer_sees(make_trainer):
    trainer = make_trainer(peft_config=lora(), opponent={"device": "cpu"})
    trainer.train()
    seller = trainer._setup.task.pool.opponents[0].player.sampler.weights.model
    assert seller is not trainer.model
    assert {each for group in trainer.optimizer.param_groups for each in group["params"]}.isdisjoint(
        seller.parameters()
    )


def test_a_synced_reference_follows_the_policy(make_trainer):
    trainer = make_trainer(beta=0.1, sync_ref_model=True, ref_model_sync_steps=1, ref_model_mixup_alpha=0.25)
    initial = weights_of(trainer.model)
    trainer.train()
    moved = weights_of(trainer._frozen.reference.model) - initial
    assert relative_error(moved, 0.25 * (weights_of(trainer.model) - initial)) < 1e-3


@pytest.mark.parametrize("adapter", [None, {}, {"modules_to_save": ["norm"]}])
def test_a_model_that_is_loaded_in_bf16_keeps_a_step_that_16_bits_would_round_away(make_trainer, adapter):
    peft_config = None if adapter is None else lora(**adapter)
    trainer = make_trainer(model_init_kwargs={"dtype": "bfloat16"}, peft_config=peft_config, learning_rate=1e-6)
    trained = [each for name, each in trainer.model.named_parameters() if each.requires_grad and "norm" in name]
    trained += [each for name, each in trainer.model.named_parameters() if "lora_B" in name]
    before = [each.detach().clone() for each in trained]
    trainer.train()
    assert min((each != old).float().mean() for each, old in zip(trained, before, strict=True)) > 0.8
    assert trainer.model.dtype == (torch.bfloat16 if adapter == {} else torch.float32)


@pytest.fixture
def quantized(monkeypatch):
    """Whatever this CPU is, bitsandbytes takes it for one on which it repacks weights."""
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    return {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}


def test_4_bit_weights_that_were_repacked_for_inference_are_refused(make_trainer, quantized):
    model = load_weights("tiny", **quantized)
    with torch.no_grad():
        model(torch.tensor([[1, 2]]))
    with pytest.raises(InputError, match="Load it again"):
        make_trainer(model, peft_config=lora())


def test_qlora_trains_fp32_adapters_on_4_bit_weights(make_trainer, quantized):
    trainer = make_trainer(model_init_kwargs=quantized, peft_config=lora(), bf16=True, max_turns=1)
    trainer.train()
    assert trainer.model.is_loaded_in_4bit
    assert {each.dtype for each in trainer.model.parameters() if each.requires_grad} == {torch.float32}
    assert all(each.any() for name, each in trainer.model.named_parameters() if "lora_B" in name)


def test_a_mixture_of_experts_keeps_its_router_loss(make_trainer):
    model = random_model("mixtral")
    trainer = make_trainer(model, processing_class=byte_tokenizer(), prompts="brief", max_completion_length=4)
    trainer.train()
    assert log(trainer, "metrics")[0]["aux_loss"] > 0


def test_the_teacher_shortens_a_demonstration_that_would_overflow_the_window():
    buyer = local_player(random_model(), byte_tokenizer())
    episode = play_out(buyer, Parrot([""]))[0]
    wordy = negotiate(f"Talk: {'🙂' * 600}\nAction: [BUY] $50", "[DEAL] $50")
    window = len(episode.turns[0].context) + 800

    def longest(window):
        (turn,), feedback = teacher_turns(episode, [wordy], buyer.chat, "turn", window)
        assert feedback.has_demonstration
        return len(turn.context + turn.reply)

    assert longest(window) <= window < longest(10**6)


def test_lambda_moves_linearly_and_then_stays():
    assert [lambda_at(step, 0.9, 0.5, 20) for step in (0, 10, 20, 99)] == pytest.approx([0.9, 0.7, 0.5, 0.5])
    assert lambda_at(0, 0.9, 0.5, 0) == 0.5

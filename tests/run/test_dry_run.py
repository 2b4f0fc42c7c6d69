import re

import pytest
import torch
import transformers
from models import byte_tokenizer, lora, random_model
from stand_in import completion, failure
from support import ROOT

from negotiation_trl import NegotiationConfig
from negotiation_trl.run.memory import Shape, estimate


@pytest.fixture
def dry_run(recipe, monkeypatch, capsys, tmp_path):
    """The exit code and the output. It may load no weights and write no file."""
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("loaded"))

    def run(flags):
        before = set(tmp_path.rglob("*"))
        with pytest.raises(SystemExit) as exit_:
            recipe(f"--dry_run {flags}")
        assert set(tmp_path.rglob("*")) == before
        return exit_.value.code, "".join(capsys.readouterr())

    return run


def test_the_9b_recipe_is_sized_from_a_config_alone(dry_run, tmp_path):
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "linear_num_value_heads": 32}
    text = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "vocab_size": 248320, **heads}
    transformers.Qwen3_5Config(text_config=text).save_pretrained(tmp_path / "9b")
    byte_tokenizer("qwen3_5_think").save_pretrained(tmp_path / "9b")
    code, output = dry_run(f"--config {ROOT}/recipes/qwen3_5_9b.yaml --model_name_or_path 9b --catalog demo")
    assert code == 0
    assert re.search(r"the policy +35.8 GB\n +frozen models +35.8 GB", output)  # in fp32, with no DeepSpeed
    assert "it may not fit" in output


def test_it_reaches_a_remote_seller_and_checks_the_warm_start(dry_run, server):
    code, output = dry_run(f"--opponent {server.url} --warm_start_steps 2")
    assert code == 0
    assert f"{server.url} answers" in output
    server.stop()
    code, output = dry_run(f"--opponent {server.url}")
    assert code == 2
    assert server.url in output


@pytest.mark.parametrize(
    ("answer", "role", "code", "shown"),
    [
        (completion("Talk: Never.\nAction: [REJECT]"), "buyer", 0, r"Never\. Action.*\n +which is +valid"),
        (completion("Gladly."), "seller", 0, r"Gladly\.\n +which is +not valid"),
        (completion("Well,", "length"), "buyer", 2, "Raise `max_tokens`"),
        (failure(401), "buyer", 2, "refused the key"),
        (failure(400, "No system role"), "buyer", 2, "No system role"),
    ],
)
def test_it_plays_one_real_turn(dry_run, server, answer, role, code, shown):
    server.answer = lambda body: answer
    ended, output = dry_run(f"--opponent {server.url} --role {role} --output_dir out --resume_from_checkpoint auto")
    assert (ended, len(server.bodies)) == (code, 1)
    assert re.search(shown, output)


def test_openings_past_the_context_limit_are_counted(dry_run, tmp_path):
    random_model().config.save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    rows = [f"Lamp {number},100,40,{'brass ' * 200 * (number < 3)}" for number in range(40)]
    (tmp_path / "lamps.csv").write_text("\n".join(["title,list_price,cost,description", *rows]))
    code, output = dry_run("--model_name_or_path model --catalog lamps.csv --max_context_length 1600")
    assert code == 2
    assert "3 of 40 openings have more than the 1600 tokens" in output


def test_the_estimate_counts_what_a_real_model_and_its_optimizer_hold(make_trainer):
    def size(tensors):
        return sum(each.nbytes for each in tensors)

    for peft_config in (None, lora()):
        trainer = make_trainer(peft_config=peft_config)
        trainer.train()
        shape = Shape.of(trainer._setup.config, torch.float32, None, peft_config)
        kept = estimate(trainer._setup.copies, shape, [], 10, 100).kept
        moments = size(state[name] for state in trainer.optimizer.state.values() for name in ("exp_avg", "exp_avg_sq"))
        assert kept["gradients and optimizer"] == 1.5 * moments
        assert kept["the policy"] == size(each for name, each in trainer.model.named_parameters() if "lora" not in name)
        assert kept["frozen models"] == (0 if peft_config else kept["the policy"])


def test_liger_is_turned_off_with_a_notice_where_there_is_no_gpu(caplog):
    assert not NegotiationConfig(use_liger_kernel=True, use_cpu=True).use_liger_kernel
    assert "need a GPU" in caplog.text

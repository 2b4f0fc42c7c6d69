"""An export is the trained model, to transformers and PEFT alone, and its dialogues are what the policy saw."""

import json
import re
import shutil
import sys
import warnings

import pytest
import torch
from datasets import load_dataset
from huggingface_hub import ModelCard
from models import byte_tokenizer, image_text_checkpoint, lora, random_model
from peft import PeftModel
from support import LAMP, ROOT, Parrot, lines, run_command
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig
from trl import SFTConfig, SFTTrainer

from negotiation_trl import Reply, evaluate
from negotiation_trl.cli import main
from negotiation_trl.errors import InputError
from negotiation_trl.players.folders import TINY
from negotiation_trl.players.local.loading import load_weights
from negotiation_trl.run.export.dialogues import export_dialogues
from negotiation_trl.storage.locks import new_folder

IDS = torch.arange(5, 45)[None]
BRIEF = {"max_turns": 1, "max_completion_length": 4, "num_generations": 2, "per_device_train_batch_size": 2}


def export(source, target, *flags):
    main(["export", str(source), "--output-dir", str(target), *flags])
    return target


@torch.no_grad()
def logits(model):
    return model.eval()(IDS).logits


def trained(trainer, scale=0.02):
    """Saved with an adapter that changes the logits by far more than one step would."""
    trainer.train()
    torch.manual_seed(0)
    for name, each in trainer.model.named_parameters():
        if "lora_B" in name:
            each.data.normal_(std=scale)
    trainer.save_model()
    trainer.create_model_card()
    with trainer.model.disable_adapter():
        untrained = logits(trainer.model)
    assert (logits(trainer.model) - untrained).abs().max() > 0.01
    return trainer.args.output_dir, logits(trainer.model)


def test_an_adapter_for_an_image_text_model_loads_on_the_whole_of_it_and_on_its_text_model(make_trainer, tmp_path):
    published = image_text_checkpoint(tmp_path / "published")
    run, expected = trained(make_trainer(published, peft_config=lora(), prompts="brief", opponent="scripted", **BRIEF))
    adapter, merged = export(run, tmp_path / "adapter"), export(run, tmp_path / "merged", "--merge")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        for kind in (AutoModelForImageTextToText, AutoModelForCausalLM):
            model = PeftModel.from_pretrained(kind.from_pretrained(published), adapter)
            torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=1e-4)
    for model in (*map(AutoModelForCausalLM.from_pretrained, (adapter, merged)), load_weights(str(adapter))):
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=1e-4)

    # It was trained not to think, where the published template thinks unless it is told.
    asked = [{"role": "user", "content": "?"}]
    prompts = [
        AutoTokenizer.from_pretrained(each).apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
        for each in (published, adapter, merged)
    ]
    assert [each.endswith("</think>\n\n") for each in prompts] == [False, True, True]


@pytest.fixture
def tiny_run(make_trainer):
    return trained(make_trainer(peft_config=lora(), temperature=0.8, opponent="scripted"), scale=0.005)


def test_an_export_earns_under_eval_what_its_run_earns(tiny_run, tmp_path, catalog):
    def played(model, name):
        result = evaluate(model, "scripted", catalog["validation"], episodes=2, output_dir=tmp_path / name)
        return result["metrics"]["reward"]["mean"], [
            each["turns"] for each in lines(tmp_path / name / "episodes.jsonl")
        ]

    expected = played(tiny_run[0], "of-run")
    exports = export(tiny_run[0], tmp_path / "adapter"), export(tiny_run[0], tmp_path / "merged", "--merge")
    shutil.rmtree(tiny_run[0])
    assert expected[0] > 0
    for folder, library in zip(exports, ["peft", "transformers"], strict=True):
        assert played(folder, f"of-{folder.name}") == expected
        sampling, card = GenerationConfig.from_pretrained(folder), ModelCard.load(folder / "README.md")
        assert (sampling.do_sample, sampling.temperature, sampling.top_k, sampling.max_new_tokens) == (True, 0.8, 0, 24)
        assert (card.data.library_name, "## Recipe" in card.text, "You buy." in card.text) == (library, True, True)
        assert str(tmp_path) not in card.content
    assert not (exports[1] / "adapter_config.json").exists()


@pytest.mark.slow
def test_in_a_fresh_process_its_card_s_code_plays_it_with_transformers_alone(tiny_run, tmp_path):
    folder = export(tiny_run[0], tmp_path / "merged", "--merge")
    program = f"""
import sys, torch
sys.modules.update(negotiation_trl=None, peft=None, trl=None)
torch.manual_seed(0)
folder, messages = ".", [dict(role="user", content="You buy. Turns: 3, list price: $100, budget: $80")]
{re.search(r"```python(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]}
torch.save(model(torch.tensor({IDS.tolist()})).logits.detach(), "logits.pt")
print(reply)
"""
    result = run_command(sys.executable, "-c", program, cwd=folder)
    assert re.search(r"Action: \[BUY\] \$[\d.]+\n$", result.stdout), result.stderr[-3000:]
    torch.testing.assert_close(torch.load(folder / "logits.pt"), tiny_run[1], atol=1e-4, rtol=1e-4)


WARMED = "--use_peft --lora_r 2 --lora_target_modules all-linear --warm_start_steps 2 --warm_start_batch_size 1"
WARMED += " --warm_start_learning_rate 1e-3 --learning_rate 1e-3 --max_steps 1 --max_turns 2 --validation_size 1"
WARMED += " --gradient_accumulation_steps 1 --per_device_train_batch_size 8 --num_generations_eval 1 --output_dir run"


def test_an_adapter_carries_its_warm_start_to_the_published_model(recipe, tmp_path, capsys):
    recipe(WARMED)
    expected = logits(load_weights("run"))
    assert (logits(load_weights("run/warm_start")) - logits(load_weights("tiny"))).abs().max() > 0.01
    run = shutil.move("run", "moved")
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(TINY), export(run, tmp_path / "adapter"))
    torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=1e-4)

    load_weights("tiny").save_pretrained("moved/warm_start")
    with pytest.raises(SystemExit, match="2"):
        export(run, tmp_path / "changed")
    assert "would not be the model that was trained" in capsys.readouterr().err
    assert list((tmp_path / "changed").iterdir()) == []


def test_a_whole_model_is_exported_without_its_run_s_other_files(make_trainer, tmp_path):
    model = random_model()
    model.generation_config.update(do_sample=True, top_k=20, repetition_penalty=1.1, eos_token_id=7)
    settings = {"prompts": "brief", "opponent": "scripted", "save_strategy": "steps", "save_steps": 1}
    trainer = make_trainer(model, processing_class=(tokenizer := byte_tokenizer()), **settings, **BRIEF)
    trainer.train()
    folder = export(f"{trainer.args.output_dir}/checkpoint-1", tmp_path / "out")
    torch.testing.assert_close(logits(loaded := AutoModelForCausalLM.from_pretrained(folder)), logits(trainer.model))
    sampling = loaded.generation_config
    assert (sampling.top_k, sampling.repetition_penalty, sampling.eos_token_id) == (0, 1, [7, tokenizer.eos_token_id])
    assert not [path for path in folder.iterdir() if path.suffix in (".pt", ".pth", ".bin", ".jsonl")]


def test_dialogues_are_what_the_scored_side_saw_and_wrote_and_sft_takes_them(tmp_path, caplog):
    buyer = Parrot(["<think>Low.</think>Action: [BUY] $50", Reply("Action: [BUY] $60 \ud800")])
    seller = Parrot(["Action: [SELL] $1", "Thought: SECRET\nTalk: No.<|im_end|>\nAction: [SELL] $70"])
    evaluate(buyer, seller, [LAMP.to_row()], prompts="brief", episodes=2, output_dir=tmp_path / "eval")
    export_dialogues(tmp_path / "eval", tmp_path / "out", keep_broken=True)
    dataset = load_dataset(str(tmp_path / "out"), cache_dir=tmp_path)["train"]
    assert (list(dataset["reward"]), list(dataset["outcome"])) == ([-1, -1], ["buyer_format"] * 2)
    *seen, heard, last = dataset[0]["messages"]
    assert seen == [each.as_dict() for each in buyer.requests[-1].messages[:-1]]
    assert (heard["content"], last["content"]) == (
        "Talk: No.<\u200b|im_end|>\nAction: [SELL] $70",
        "Action: [BUY] $60 ?",
    )
    assert "of the test split" in caplog.text

    args = SFTConfig(tmp_path / "sft", max_steps=1, use_cpu=True, bf16=False, report_to="none", save_strategy="no")
    trainer = SFTTrainer(random_model(), args, train_dataset=dataset, processing_class=byte_tokenizer())
    assert trainer.train().training_loss > 0


@pytest.mark.parametrize("slip", ["Hm.", "Action: [BUY] $999", "Action: [DEAL] $1"])
def test_an_episode_that_broke_a_rule_is_no_lesson(slip, tmp_path, caplog):
    class Buyer:
        async def reply(self, request):
            return Reply(slip if "Rug" in str(request.messages) else "Action: [BUY] $75")

    products = [LAMP.to_row(), LAMP.to_row() | {"codename": "rug", "title": "Rug"}]
    evaluate(Buyer(), Parrot(["Action: [DEAL] $75"]), products, episodes=2, output_dir=tmp_path / "eval")
    rows = lines(export(tmp_path / "eval", tmp_path / "out", "--dialogues") / "train.jsonl")
    assert [each["outcome"] for each in rows] == ["deal"] * 2
    assert re.search("2 episodes of .* broke a rule", caplog.text)


@pytest.mark.parametrize(("name", "counts"), [("run", [4, 4]), ("environment", [2]), ("unfinished", [1])])
def test_the_first_release_s_folders_give_dialogues(name, counts, tmp_path):
    stored = ROOT / "tests/data/format_1" / name
    export_dialogues(stored, tmp_path, keep_broken=True)
    written = [lines(path) for path in sorted(tmp_path.iterdir(), reverse=True)]
    assert list(map(len, written)) == counts
    assert [each["reward"] for each in written[0]] == [each["reward"] for each in lines(stored / "episodes.jsonl")]
    assert name != "run" or written[0][0]["messages"][0]["content"].startswith("You buy. Turns: 3")


def test_the_first_release_s_adapter_is_exported_with_a_base_that_is_found_from_anywhere(tmp_path, monkeypatch):
    shutil.copytree(TINY, tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    folder = export(ROOT / "tests/data/format_1/run", tmp_path / "out")
    assert json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] == str(tmp_path / "base")


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [("nowhere", [], "no folder"), ("evaluation", [], "no trained model"), (".", ["--dialogues"], "no episodes.jsonl")],
)
def test_a_wrong_source_is_named(source, flags, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        export(ROOT / "tests/data/format_1" / source, tmp_path / "out", *flags)
    assert message in capsys.readouterr().err


def test_nothing_is_written_over(tmp_path, capsys):
    (tmp_path / "README.md").write_text("Mine.")
    with pytest.raises(SystemExit, match="2"):
        export(ROOT / "tests/data/format_1/run", tmp_path, "--dialogues")
    assert "is not empty" in capsys.readouterr().err


@pytest.mark.parametrize("at", ["_write", "Path.rename"])
def test_an_export_that_was_killed_does_not_block_its_retry(tmp_path, at):
    stored = ROOT / "tests/data/format_1/run"
    program = f"""
import os
from negotiation_trl.run.export import dialogues
act = dialogues.{at}
dialogues.{at} = lambda *arguments: (act(*arguments), os.kill(os.getpid(), 9))
dialogues.export_dialogues(dialogues.Path({str(stored)!r}), dialogues.Path({str(tmp_path)!r}), True)
"""
    assert run_command(sys.executable, "-c", program).returncode == -9
    assert list(tmp_path.iterdir())
    assert export_dialogues(stored, tmp_path, keep_broken=True) == {"train": 4, "test": 4}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["test.jsonl", "train.jsonl"]


def test_a_live_export_keeps_its_folder_and_spares_a_file_that_came_meanwhile(tmp_path):
    def slow_export():
        with new_folder(tmp_path) as draft:
            (draft / "README.md").write_text("The card.")
            with pytest.raises(InputError, match="Another export"), new_folder(tmp_path):
                pass
            (tmp_path / "README.md").write_text("Mine.")

    with pytest.raises(InputError, match="not empty"):
        slow_export()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["Mine."]

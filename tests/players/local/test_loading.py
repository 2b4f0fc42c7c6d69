import shutil

import pytest
import torch
import transformers
from models import byte_tokenizer, lora, random_model
from peft import get_peft_model
from support import price_game

from negotiation_trl import NegotiationConfig
from negotiation_trl.players.folders import BUNDLED
from negotiation_trl.players.local.loading import load_tokenizer, load_weights
from negotiation_trl.players.preparing import Side, prepare_player
from negotiation_trl.players.spec import PlayerSpec
from negotiation_trl.protocols import Message
from negotiation_trl.training.weights.policy import load_policy

IDS = torch.arange(10, 30)[None]


@pytest.fixture
def gemma(tmp_path):
    """Gemma 3 as it is published from 4B up, and the folder that holds it."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = random_model("gemma3_text").config.to_dict()
    config = transformers.Gemma3Config(text_config=text, vision_config=vision | {"image_size": 32})
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "gemma")
    return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "gemma"), str(tmp_path / "gemma")


def test_gemma_is_loaded_without_its_vision_tower_and_saved_as_it_can_be_loaded(gemma, tmp_path):
    whole, folder = gemma
    text = load_weights(folder)
    assert type(text) is transformers.Gemma3ForCausalLM
    text.save_pretrained(tmp_path / "trained")
    assert torch.allclose(text(IDS).logits, whole(IDS).logits, atol=1e-5)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trained")
    assert torch.equal(again(IDS).logits, text(IDS).logits)
    assert text.name_or_path == folder


def test_what_was_trained_with_the_vision_tower_still_opens_and_resumes(gemma, tmp_path):
    whole, folder = gemma
    adapted, checkpoint = get_peft_model(whole, lora(init_lora_weights=False)), tmp_path / "run" / "checkpoint-1"
    adapted.save_pretrained(checkpoint)
    assert torch.allclose(load_weights(str(checkpoint))(IDS).logits, adapted(IDS).logits, atol=1e-5)
    for output, kind in {"run": "gemma3", "fresh": "gemma3_text"}.items():
        assert load_policy(folder, NegotiationConfig(str(tmp_path / output)), None).config.model_type == kind


def test_mistrals_own_tokenizer_class_is_never_chosen(tmp_path, monkeypatch):
    asked = []
    byte_tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _, **given: asked.append(given))
    load_tokenizer(str(tmp_path))
    assert asked[0]["mistral_format"] is False


def test_an_adapter_loads_on_the_revision_that_it_was_trained_on(make_trainer, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--someone--buyer"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, model in [("main", "a" * 40, "tiny-coachable"), ("old", "b" * 40, "tiny")]:
        shutil.copytree(BUNDLED[model], repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    trainer = make_trainer("someone/buyer", peft_config=lora(), model_init_kwargs={"revision": "old"})
    trainer.save_model(str(tmp_path / "adapter"))
    loaded = load_weights(str(tmp_path / "adapter")).get_input_embeddings().weight
    assert torch.equal(loaded, load_weights("tiny").get_input_embeddings().weight)


def test_a_saved_model_is_asked_with_the_template_settings_that_it_was_trained_with(make_trainer, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ mood | default('calm') }}" + tokenizer.chat_template
    settings = {"processing_class": tokenizer, "chat_template_kwargs": {"mood": "brisk"}, "opponent": "scripted"}
    make_trainer(random_model(), **settings).save_model(str(tmp_path / "buyer"))
    load, _ = prepare_player(PlayerSpec.parse(str(tmp_path / "buyer")), Side("buyer", 1.0, 8, 4096), price_game())
    chat = load().chat
    assert chat.decode(chat.context([Message("user", "Hi")])).startswith("brisk")

"""Small random models of real architectures, and slow, direct computations to check the trainer against."""

from importlib.resources import files
from pathlib import Path

import torch
import transformers
from peft import LoraConfig
from support import lines
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from negotiation_trl import NegotiationTrainer
from negotiation_trl.players.local.chat import ChatFormat
from negotiation_trl.players.local.drawing import local_sampler
from negotiation_trl.players.local.loading import context_window, load_tokenizer, load_weights
from negotiation_trl.players.local.player import LocalPlayer, stop_ids_of
from negotiation_trl.players.local.sampler import Sampling, Weights

HYBRID = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ARCHITECTURES = {
    "llama": ("LlamaConfig", {}),
    "qwen3": ("Qwen3Config", {"head_dim": 8}),
    "gemma3_text": (
        "Gemma3TextConfig",
        {"head_dim": 8, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "qwen3_5_text": ("Qwen3_5TextConfig", HYBRID),
    "granite": ("GraniteConfig", {"logits_scaling": 2.0, "attention_multiplier": 0.5}),
    "mistral": ("MistralConfig", {"sliding_window": 12}),
    "mixtral": ("MixtralConfig", {"num_local_experts": 4, "sliding_window": 12}),
    "olmo2": ("Olmo2Config", {}),
    "phi3": ("Phi3Config", {"sliding_window": 12}),
    "qwen2": ("Qwen2Config", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}),
    "qwen3_moe": ("Qwen3MoeConfig", EXPERTS),
    "qwen3_5_moe_text": ("Qwen3_5MoeTextConfig", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 16}),
    "qwen3_next": ("Qwen3NextConfig", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 16}),
    "smollm3": ("SmolLM3Config", {"no_rope_layer_interval": 2}),
}


def trl_template(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def byte_tokenizer(template="smollm2"):
    """A token for each byte, with Qwen's markers and one of the real templates that TRL ships."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        bos_token="<bos>",
        extra_special_tokens=["<|im_start|>", "<start_of_turn>", "<end_of_turn>"],
        chat_template=trl_template(template),
    )
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def random_model(architecture="llama", vocab_size=264, **overrides):
    name, extras = ARCHITECTURES.get(architecture, (architecture, {}))
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    shared = {"num_key_value_heads": 2, "max_position_embeddings": 8192, "initializer_range": 0.2}
    tokens = {"vocab_size": vocab_size, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    torch.manual_seed(0)
    config = getattr(transformers, name)(**sizes | shared | tokens | extras | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # as initialised, the recurrent state decays too fast to show a wrong one
            parameter.data.fill_(-3)
    return model


def image_text_checkpoint(folder):
    """A small Qwen3.5 as it is published: with a vision tower, and a template that opens and drops thinking."""
    text = random_model("qwen3_5_text")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.Qwen3_5ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(folder)
    byte_tokenizer("qwen3_5_think").save_pretrained(folder)
    return str(folder)


def lora(**settings):
    return LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **settings)


def log(trainer, name):
    return lines(Path(trainer.args.output_dir, f"{name}.jsonl"))


def count_tokens(model):
    """A list that gains the number of tokens in each pass through the model."""
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    return counts


def local_player(model=None, tokenizer=None, temperature=1.0, max_tokens=24, max_context_length=4096, **settings):
    """`tiny`, unless given another model."""
    chat = ChatFormat(tokenizer or load_tokenizer("tiny"), thinking=settings.get("native_thinking", False))
    model = model or load_weights("tiny")
    sampler = local_sampler(Weights(model), Sampling(temperature), settings.pop("token_tree", True))
    limits = context_window(model.config), max_tokens, max_context_length
    return LocalPlayer(sampler, chat, stop_ids_of(model, chat), *limits, **settings)


def direct_logprobs(model, turn, temperature=1.0, context=None):
    """One plain row for one turn, with logits at every position."""
    context = turn.context if context is None else tuple(context)
    logits = model(torch.tensor([context + turn.reply])).logits[0, len(context) - 1 : -1]
    logprobs = (logits / temperature).log_softmax(-1).gather(1, torch.tensor(turn.reply)[:, None])[:, 0]
    return logprobs[turn.trained]


class GradientSpy(transformers.TrainerCallback):
    """Keeps the gradient of each optimizer step. Set max_grad_norm to 0 to see it unclipped."""

    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.steps.append(gradient_of(model))


def gradient_of(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


def weights_of(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def relative_error(actual, expected):
    assert expected.norm() > 0
    return ((actual - expected).norm() / expected.norm()).item()


class Recording(NegotiationTrainer):
    """Keeps the episodes that it played."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        play = self._rollouts.play

        def keeping(*arguments):
            self.episodes = play(*arguments)
            return self.episodes

        self._rollouts.play = keeping


class At(transformers.TrainerCallback):
    """Acts as a step begins."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step + 1 == self.step:
            self.action()

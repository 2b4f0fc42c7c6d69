"""The sampler without the tree, on a small random model of every kind of cache."""

import random

import pytest
import torch
import transformers
from models import byte_tokenizer

from negotiation_trl import evaluate
from negotiation_trl.errors import InputError
from negotiation_trl.players.local.drawing import extend
from negotiation_trl.players.local.plain import can_share_a_cache
from negotiation_trl.players.local.sampler import Draft, Sampling

# A config takes those that it has. Every window, chunk and budget is shorter than the longer contexts.
SIZES = {
    2: "num_hidden_layers n_layer n_layers decoder_layers num_experts_per_tok index_topk_blocks linear_num_key_heads",
    4: "num_attention_heads num_key_value_heads n_head n_heads decoder_attention_heads swa_num_attention_heads "
    "swa_num_key_value_heads num_experts n_routed_experts num_local_experts index_block_size linear_num_value_heads",
    8: "head_dim swa_head_dim global_head_dim sliding_window sliding_window_size attention_window_size chunk_size "
    "attention_chunk_size kv_lora_rank q_lora_rank o_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim index_topk "
    "index_n_heads mamba_n_heads mamba_d_head mamba_d_state mamba_chunk_size state_size linear_key_head_dim "
    "linear_value_head_dim hidden_size_per_layer_input rotary_dim",
    16: "index_head_dim moe_intermediate_size dense_intermediate_size shared_intermediate_size intermediate_size_mlp",
    32: "hidden_size d_model n_embd emb_dim lru_width intermediate_size decoder_ffn_dim",
    64: "vocab_size vocab_size_per_layer_input mamba_d_ssm",
    1: "n_group topk_group n_groups bos_token_id",
    0: "pad_token_id",
    0.2: "initializer_range init_std",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()} | {"is_decoder": True}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def layers(*kinds):
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds)}


KINDS = {
    "full": ("llama", {}),
    "sliding": ("mistral", {}),
    "sliding and full": ("gemma3_text", layers("sliding_attention", "full_attention")),
    "chunked": ("llama4_text", {"no_rope_layers": [1, 0]}),
    "shared keys": ("gemma4_text", layers(*["sliding_attention", "full_attention"] * 2) | {"num_kv_shared_layers": 2}),
    "latent": ("deepseek_v3", {}),
    "indexed": ("deepseek_v32", {"index_n_heads": 64}),  # with few, scores tie at 0 and any of them may be picked
    "indexed by blocks": ("minimax_m3_vl_text", layers("indexed_attention", "full_attention") | {"index_n_heads": 4}),
    "compressed": (
        "deepseek_v4",
        layers("compressed_sparse_attention", "heavily_compressed_attention")
        | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}, "o_groups": 2}
        | {"head_dim": 16, "partial_rotary_factor": 0.5, "num_key_value_heads": 1},
    ),
    "linear": ("qwen3_5_text", layers("linear_attention", "full_attention")),
    "convolution": ("lfm2", layers("conv", "full_attention")),
    "biased convolution": ("lfm2", layers("conv", "full_attention") | {"conv_bias": True}),
    "hybrid": ("falcon_h1", {}),
    "biased hybrid": ("falcon_h1", {"mamba_proj_bias": True}),
    "biased, with rotary positions": ("bamba", {"mamba_proj_bias": True, "attn_layer_indices": [1]}),
    "sliding hybrid": ("inkling_text", layers("hybrid_sliding", "hybrid")),
    "mamba": ("mamba", {}),
    "biased mamba": ("mamba", {"use_bias": True}),
    "falcon mamba": ("falcon_mamba", {}),
    "mamba 2": ("mamba2", {"num_heads": 8}),
    "lightning": ("minimax", {}),
    "rwkv": ("rwkv", {}),
    "xlstm": ("xlstm", {"hidden_size": 128, "num_heads": 2, "num_blocks": 2}),
    "state in the modules": ("recurrent_gemma", {"num_hidden_layers": 3}),
    "no cache": ("openai-gpt", {}),
    "absolute positions": ("gpt2", {}),
    "positions by column": ("bart", {"is_encoder_decoder": False}),
    "positions by column, with images": ("git", {"vision_config": VISION}),
    "alibi": ("bloom", {}),
    "queries scaled by column": ("llama4_text", {"no_rope_layers": [1, 0], "floor_scale": 30, "attn_scale": 1.0}),
    "queries scaled by column, hybrid": ("inkling_text", layers("hybrid", "hybrid") | {"log_scaling_n_floor": 10}),
    "positions by id": ("roberta", {}),
    "a window that is not applied": ("llama", {"sliding_window": 8}),
    "moshi": ("moshi", {"ffn_dim": 32}),
    "longrope": (
        "phi3",
        {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16, "sliding_window": None},
    ),
}
CONTEXTS = [tuple(range(3, 30)), (5, 6, 7), tuple(range(40, 54)), (5, 6, 7), (9,)]
LIMITS = [6, 2, 5, 10, 1]


def small_config(model_type, settings):
    kind = transformers.CONFIG_MAPPING[model_type]
    known = kind().to_dict()
    return kind(**{name: size for name, size in SMALL.items() if name in known} | settings)


@torch.no_grad()
def small_model(model_type, settings):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(small_config(model_type, settings)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # as initialised, a state decays too fast to show a wrong one
            parameter.fill_(-3)
        elif not parameter.any():
            parameter.normal_(0, 0.1)
    return model


def drawn(model, temperature):
    drafts = [Draft(context, random.Random(seed), LIMITS[seed]) for seed, context in enumerate(CONTEXTS)]
    extend(model, drafts, Sampling(temperature), stop_ids=[])
    assert [len(draft.ids) for draft in drafts] == LIMITS
    return drafts


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_each_token_is_drawn_as_a_plain_pass_over_what_came_before_it_says(kind):
    model = small_model(*KINDS[kind])
    for draft in drawn(model, 1.0):
        passes = (model(torch.tensor([draft.sequence[:-left]]), use_cache=False) for left in range(draft.limit, 0, -1))
        expected = [each.logits[0, -1].log_softmax(0)[id_].item() for each, id_ in zip(passes, draft.ids, strict=True)]
        assert draft.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["full", "compressed", "hybrid", "mamba"])
def test_rows_that_can_share_a_batch_take_one_pass_for_each_token(kind):
    model, passes = small_model(*KINDS[kind]), []
    drawn(model, 1.0)  # the first use tries the cache
    model.register_forward_hook(lambda *_: passes.append(1))
    drawn(model, 1.0)
    assert len(passes) == max(LIMITS)


def test_in_bf16_rounding_does_not_cost_a_model_its_cache():
    assert can_share_a_cache(small_model(*KINDS["latent"]).bfloat16())
    assert not can_share_a_cache(small_model(*KINDS["positions by column"]).bfloat16())


def test_a_model_that_looks_ahead_though_its_config_does_not_say_so_is_refused_before_it_writes():
    with pytest.raises(InputError, match="tokens after it"):
        drawn(small_model("xlnet", {"d_head": 8, "d_inner": 32}), 1.0)


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("t5", {}, "encoder-decoder"),
        ("bart", {}, "encoder-decoder"),
        ("bert", {}, "`is_decoder`"),
        ("llama", {"is_causal": False}, "`is_causal`"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "`use_bidirectional_attention`"),
    ],
)
def test_what_cannot_be_sampled_is_refused_from_its_config_in_every_seat(
    make_trainer, tmp_path, model_type, settings, cause
):
    folder = str(tmp_path / "model")  # with no weights
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    for seat in (
        lambda: make_trainer(model=folder),
        lambda: make_trainer(opponent=folder),
        lambda: evaluate(folder, "scripted", "demo", output_dir=tmp_path / "buyer"),
        lambda: evaluate("scripted", folder, "demo", output_dir=tmp_path / "seller"),
    ):
        with pytest.raises(InputError, match=f"{model_type} model cannot be sampled.*{cause}.*Use a decoder-only"):
            seat()

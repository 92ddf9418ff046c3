import json
import math

import gguf
import pytest
import torch
from checkpoints import TOKENS, logits, rewrite, tensors
from gguf_models import (
    DELTA,
    EXPORTABLE,
    GPT_OSS,
    IGNORED_WINDOWS,
    STATE,
    held,
    needs_llama_cpp,
    read,
    split_by,
    trained,
)
from tiny import FAMILIES, MIXTURES, TEMPLATE, VARIANTS, save_tiny
from tokenizers import pre_tokenizers
from transformers import AutoModelForCausalLM

from quantkit import QuantkitError

DOWN, STORED_DOWN = "model.layers.1.mlp.down_proj", "blk.1.ffn_down.weight"
IRREGULAR = {"layer_types": ["full_attention", "sliding_attention"]}  # as pruning can leave them
SHARED_OUT_OF_TURN = {
    "num_hidden_layers": 3,
    "num_kv_shared_layers": 1,
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
}
DENSE_LAST = {"mlp_layer_types": ["sparse", "dense"]}


@pytest.fixture(scope="module")
def bf16(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("bf16"), dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("recipe", "kind", "moved"),
    [
        ("int4-sym", "Q4_0", 0),
        ("int8", "Q8_0", 0),
        ("int4", "Q4_1", 0.008),
        ("int4-64", "Q4_1", 0.008),
    ],
)
def test_codes_are_kept(quantized, export, bf16, recipe, kind, moved):
    result = export(quantized(bf16, recipe), "gguf")
    expected = tensors(export(quantized(bf16, recipe), "dense").out)[f"{DOWN}.weight"]
    step = tensors(quantized(bf16, recipe))[f"{DOWN}.weight_scale"].abs().max()
    found_kind, found = read(result.out)[STORED_DOWN]
    assert found_kind == kind
    assert (found - expected).abs().max() <= moved * step
    assert any("fp16" in note for note in result.approximations) == bool(moved)


def test_the_codes_of_experts_are_kept(quantized, export, tmp_path):
    folder = quantized(save_tiny(tmp_path / "source", "granitemoe", torch.bfloat16), "int4")
    found, dense = read(export(folder, "gguf").out), tensors(export(folder, "dense").out)
    gate, up = dense["model.layers.1.block_sparse_moe.input_linear.weight"].chunk(2, 1)
    down = dense["model.layers.1.block_sparse_moe.output_linear.weight"]
    for name, expected in (("gate", gate), ("up", up), ("down", down)):
        kind, values = found[f"blk.1.ffn_{name}_exps.weight"]
        assert kind == "Q4_0"
        assert torch.equal(values, expected)
    assert (found["blk.1.attn_q.weight"][0], found["blk.1.ffn_gate_inp.weight"][0]) == (
        "Q4_1",
        "F32",
    )


def test_value_heads_keep_their_codes_when_they_leave_their_groups(quantized, export, tmp_path):
    source = save_tiny(tmp_path / "source", "qwen3_5", torch.bfloat16, **DELTA)
    folder = quantized(source, "int4-sym-64")  # two heads to a group
    kind, found = read(export(folder, "gguf").out)["blk.0.ssm_out.weight"]
    dense = tensors(export(folder, "dense").out)["model.layers.0.linear_attn.out_proj.weight"]
    assert kind == "Q4_0"
    assert torch.equal(found, dense.view(64, 8, 32)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))


def test_value_heads_that_would_split_blocks_are_refused(quantized, export, tmp_path):
    source = save_tiny(tmp_path / "source", "qwen3_5", linear_value_head_dim=16)
    with pytest.raises(QuantkitError, match=r"out_proj, since it moves heads of 16 inputs"):
        export(quantized(source), "gguf")


def test_latent_attention_keeps_the_codes_of_values_and_not_of_keys(quantized, export, tmp_path):
    folder = quantized(save_tiny(tmp_path / "source", "deepseek_v3", torch.bfloat16), "int8")
    result, dense = export(folder, "gguf"), tensors(export(folder, "dense").out)
    up = dense["model.layers.1.self_attn.kv_b_proj.weight"].view(4, 56, 64)
    (key_type, keys), (value_type, values) = (
        read(result.out)[f"blk.1.attn_{side}_b.weight"] for side in "kv"
    )
    assert (key_type, value_type) == ("F16", "Q8_0")
    assert torch.equal(keys, up[:, :24].mT.half().float())
    assert torch.equal(values, up[:, 24:])
    assert "kv_b_proj and 1 more: llama.cpp wants" in " ".join(result.approximations)


def test_layers_that_follow_no_period_are_listed(export, tmp_path):
    kinds = ["full_attention", "linear_attention", "linear_attention"]
    result = export(save_tiny(tmp_path / "source", "qwen3_5", **DELTA, layer_types=kinds), "gguf")
    fields = gguf.GGUFReader(result.out).fields
    assert fields["qwen35.attention.recurrent_layers"].contents() == [False, True, True]
    assert "later than build 9222" in " ".join(result.approximations)


@pytest.mark.parametrize("recipe", ["fp8", "int8-zeros"])
def test_codes_with_no_block_type_are_reported(quantized, export, recipe):
    result = export(quantized("llama", recipe), "gguf")
    expected = tensors(export(quantized("llama", recipe), "dense").out)[f"{DOWN}.weight"]
    assert torch.equal(read(result.out)[STORED_DOWN][1], expected.half().float())
    assert "q_proj and 13 more: no block type holds" in " ".join(result.approximations)


def test_beside_q4_0_wide_tables_get_6_bits(quantized, export, tmp_path):
    def edit(model):
        model.lm_head.weight[5] = 0

    source = save_tiny(tmp_path / "source", hidden_size=256, num_hidden_layers=1, edit=edit)
    kind, found = read(export(quantized(source, "int4-sym"), "gguf").out)["output.weight"]
    expected = tensors(source)["lm_head.weight"]
    assert kind == "Q6_K"
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("variant", ["llama", "llama-mha-tied"])
def test_transformers_reads_the_file_back(quantized, export, variant):
    path = export(quantized(variant), "gguf").out
    path = path.rename(path.with_suffix(".gguf"))
    model = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype="float32")
    expected = logits(export(quantized(variant), "dense").out)
    assert (model(torch.tensor([TOKENS])).logits[0] - expected).norm() < 0.02 * expected.norm()


def test_the_tokenizer_and_chat_template_go_with_it(tiny, export, copy):
    folder = copy(tiny())
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2]}))
    fields = gguf.GGUFReader(export(folder, "gguf").out).fields
    stated = {key.rpartition(".")[2]: field.contents() for key, field in fields.items()}
    assert stated["chat_template"] == TEMPLATE
    assert (stated["eos_token_id"], stated["eot_token_id"]) == (2, 1)
    assert stated["add_bos_token"] is False
    assert len(stated["tokens"]) == 272
    assert [stated["token_type"][i] for i in (1, 3, 271)] == [3, 1, 5]


@pytest.mark.parametrize(
    ("variant", "settings", "named"),
    [
        ("llama", {"hidden_act": "relu"}, "activation relu"),
        ("qwen3", {"attention_bias": True}, "bias of .*q_proj"),
        ("qwen2", {"head_dim": 32}, "head_dim of 32"),
        ("qwen3", {"rope_parameters": VARIANTS["llama-3"]["rope_parameters"]}, "'llama3'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "attention scale"),
        ("gemma2", {"query_pre_attn_scalar": 24}, "attention scale"),
        ("gemma2", {"final_logit_softcapping": None}, "both soft caps"),
        ("gemma2", IRREGULAR, "follow no period"),
        ("smollm3", {"no_rope_layer_interval": 2}, "layers without RoPE"),
        ("qwen3_moe", {"norm_topk_prob": False}, "not renormalised"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "without experts, as layer 1"),
        ("mixtral", {"hidden_act": "relu"}, "activation relu"),
        ("glm4_moe", {"n_shared_experts": 0}, "without a shared expert"),
        ("gpt_oss", {}, "swiglu_limit of 1.0"),
        ("mixtral", {"num_local_experts": 1, "num_experts_per_tok": 1}, "one expert"),
        ("gemma4", SHARED_OUT_OF_TURN, "shared KV caches"),
        ("qwen3_5", {}, "linear_key_head_dim that differs"),
        ("qwen3_5", {"layer_types": ["full_attention"] * 3}, "no recurrent layer"),
        ("qwen3_next", held("qwen3_next") | {"mlp_only_layers": [1]}, "without experts"),
        ("lfm2", {"conv_bias": True}, "bias of .*conv.in_proj"),
        ("lfm2_moe", {"conv_bias": False}, "routed_scaling_factor of 1.5"),
        ("granitemoehybrid-no-attention", {"mamba_proj_bias": False}, "no attention layer"),
        ("granitemoehybrid-mamba", {"mamba_expand": 1}, "mamba_expand other than 2"),
        ("nemotron_h", {"time_step_limit": (0.0, 0.1)}, "time_step_limit"),
        ("nemotron_h-experts", {"hybrid_override_pattern": "ME*-"}, "as layer 3 is"),
        ("nemotron_h-latent", {}, "bias of .*shared_experts"),
        ("deepseek_v3-plain", {}, "bias of .*kv_a_proj_with_mqa"),
        ("deepseek_v3", {"rope_parameters": VARIANTS["llama-linear"]["rope_parameters"]}, "linear"),
        ("deepseek_v3", {"num_hidden_layers": 26, "first_k_dense_replace": 25}, "q_lora_rank"),
        ("glm4_moe_lite", held("glm4_moe_lite") | DENSE_LAST, "as layer 1 is"),
    ],
)
def test_what_llama_cpp_cannot_compute_is_refused(export, tmp_path, variant, settings, named):
    with pytest.raises(QuantkitError, match=named):
        export(save_tiny(tmp_path / "source", variant, **settings), "gguf")


def test_a_window_that_llama_cpp_ignores_is_reported(tiny, export):
    [note] = export(tiny("mistral"), "gguf").approximations
    assert "sliding window, so beyond 8 tokens" in note


def test_a_yarn_ramp_that_llama_cpp_rounds_is_reported(export, tmp_path):
    [note] = export(save_tiny(tmp_path / "source", "gpt_oss", **GPT_OSS), "gguf").approximations
    assert "truncate is false" in note


def test_a_scale_beyond_fp16_leaves_no_file(quantized, export, copy, tmp_path):
    folder = copy(quantized())
    rewrite(folder, lambda stored: stored[f"{DOWN}.weight_scale"].mul_(1e8))
    with pytest.raises(QuantkitError, match=f"{DOWN} overflow fp16"):
        export(folder, "gguf")
    assert list(tmp_path.iterdir()) == [folder]


def yarn(**settings):
    return {"rope_parameters": VARIANTS["llama-yarn"]["rope_parameters"] | settings}


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        *((name, held(name)) for name in EXPORTABLE),
        ("glm4_moe", {"norm_topk_prob": False, "topk_group": 3}),
        ("gemma4", {"attention_k_eq_v": False, "final_logit_softcapping": None}),
        ("minimax_m2", {"tie_word_embeddings": True}),
        ("granitemoehybrid", {"position_embedding_type": "nope"}),
        ("olmo3", {"tie_word_embeddings": True}),
        ("llama", yarn(beta_fast=8.0, attention_factor=1.3)),
        ("qwen3", yarn(attention_factor=1.3)),
        # Three value heads to a key head, and sections that leave llama.cpp's third axis short.
        ("qwen3_5", DELTA | {"linear_num_value_heads": 12} | yarn(mrope_section=[2, 2, 0])),
        ("lfm2_moe", held("lfm2_moe") | {"use_expert_bias": False, "tie_word_embeddings": False}),
        ("granitemoehybrid-mamba", {"position_embedding_type": "rope", "mamba_conv_bias": False}),
        ("granitemoehybrid-mamba", {"num_local_experts": 0, "logits_scaling": 1.5}),
        ("nemotron_h", STATE | {"mlp_bias": True}),
        ("deepseek_v3", yarn(mscale=1.0, mscale_all_dim=1.0)),  # as the published ones have it
        ("deepseek_v3", yarn() | {"rope_interleave": False, "tie_word_embeddings": True}),
        # The magnitude equals the factor on whole keys, which llama.cpp then needs no setting for.
        ("deepseek_v3", yarn(mscale_all_dim=1.0, attention_factor=1 + 0.1 * math.log(4))),
        ("nemotron_h-experts", STATE | {"n_group": 3, "topk_group": 2, "norm_topk_prob": False}),
    ],
)
def test_llama_cpp_gives_our_logits(export, tmp_path, variant, settings):
    settings = settings | ({"max_window_layers": 2} if variant == "qwen2" else {})
    source = save_tiny(tmp_path / variant, variant, **settings)
    assert export(source, "gguf", compared=True).comparison.kl < 1e-5


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("variant", "recipe"),
    [
        *((name, "int4") for name in FAMILIES),
        ("gemma4-experts", "int4"),
        ("granitemoe", "int4-sym"),
        ("llama-mqa-bias", "int4-sym"),
        ("llama", "mixed"),
    ],
)
def test_llama_cpp_runs_the_codes(quantized, export, tmp_path, variant, recipe):
    settings = {"sliding_window": 512} if variant in IGNORED_WINDOWS else held(variant)
    folder = quantized(save_tiny(tmp_path / "source", variant, **settings), recipe)
    # Activations are rounded there, which sends a token or two to other experts.
    limit = 5e-3 if variant in MIXTURES else 1e-3
    assert export(folder, "gguf", compared=True).comparison.kl < limit


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["bytes", "digits", "sentencepiece"])
def test_llama_cpp_gives_the_same_ids(export, tmp_path, caplog, kind):
    plain = pre_tokenizers.ByteLevel(add_prefix_space=False)
    digits = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), plain])
    source = trained(tmp_path / "source", {"bytes": plain, "digits": digits}.get(kind))
    assert export(source, "gguf", compared=True).comparison.kl < 1e-5
    assert "other ids" not in caplog.text


def test_an_unknown_way_of_splitting_is_refused(export, tmp_path):
    with pytest.raises(QuantkitError, match=r"pre-tokenizer \[aeiou\]"):
        export(trained(tmp_path / "source", split_by("[aeiou]")), "gguf")

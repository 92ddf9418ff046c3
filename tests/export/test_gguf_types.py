"""The block types beyond 4 and 8 bits, against the gguf package's decoders and llama.cpp."""

import pytest
import torch
from checkpoints import tensors
from gguf_models import held, needs_llama_cpp, read
from tiny import save_tiny

from quantkit import QuantkitError
from quantkit.formats.weight import QuantizedWeight
from quantkit.models.model import Model

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
NAMES = {"attn_v": "self_attn.v_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
TABLES = {"token_embd": "model.embed_tokens", "output": "lm_head"}
EXACT = {
    **{f"Q{bits}_K": f"Q{bits}_K" for bits in range(2, 7)},
    "q4_k": "Q4_K",
    "plain-mxfp4": "MXFP4",
    "int3-row": "Q3_K",
    "int6-row": "Q6_K",
    "int2": "Q4_0",
    "int2-sym": "Q4_0",
    "int3": "Q4_0",
    "int3-sym": "Q4_0",
    "int5-sym": "Q5_0",
    "int6": "Q8_0",
    "int6-sym": "Q8_0",
}


def weight_of(folder, module) -> QuantizedWeight:
    model = Model(folder)
    [layer] = [each for each in model.spec.site_projections if each.name.endswith(module)]
    return model.linear(layer).weight


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("wide"), dtype=torch.bfloat16, **WIDE)


@pytest.mark.parametrize(("recipe", "kind"), EXACT.items())
def test_the_file_holds_exactly_the_weights(quantized, export, wide, recipe, kind):
    result = export(folder := quantized(wide, recipe), "gguf")
    found, notes = read(result.out), " ".join(result.approximations)
    for name, module in NAMES.items():  # in q4_k, channel scales are folded into v and up
        assert found[f"blk.0.{name}.weight"][0] == kind
        assert torch.equal(found[f"blk.0.{name}.weight"][1], weight_of(folder, module).dequantize())
    assert "moves a weight" not in notes
    assert ("takes more bits" in notes) == (kind in ("Q4_0", "Q8_0"))


@pytest.mark.parametrize(
    ("variant", "width", "recipe", "kinds"),
    [
        ("llama", 256, "q4_k", {"token_embd": "Q4_K", "output": "Q6_K"}),
        ("llama-mha-tied", 256, "q4_k", {"token_embd": "Q6_K"}),
        ("llama-mha-tied", 64, "q4_k", {"token_embd": "Q8_0"}),
        ("llama", 64, "tables", {"token_embd": "Q4_0", "output": "Q5_0"}),
    ],
)
def test_quantized_tables_keep_their_codes(
    quantized, export, tmp_path, variant, width, recipe, kinds
):
    source = save_tiny(tmp_path / "x", variant, torch.bfloat16, **WIDE | {"hidden_size": width})
    result = export(folder := quantized(source, recipe), "gguf")
    found, dense = read(result.out), tensors(export(folder, "dense").out)
    assert {x: found[f"{x}.weight"][0] for x in TABLES if f"{x}.weight" in found} == kinds
    for name in kinds:
        assert torch.equal(found[f"{name}.weight"][1], dense[f"{TABLES[name]}.weight"])
    assert not result.approximations


def test_5_bits_with_zero_points_move_only_by_their_offsets(quantized, export, wide):
    result = export(folder := quantized(wide, "int5"), "gguf")
    kind, found = read(result.out)["blk.0.ffn_down.weight"]
    weight = weight_of(folder, "down_proj")
    assert kind == "Q5_1"
    assert (found - weight.dequantize()).abs().max() <= 0.016 * weight.scales.max()
    assert "moves a weight" in " ".join(result.approximations)


def test_nvfp4_has_its_global_scale_beside_it(quantized, export, wide):
    found = read(export(folder := quantized(wide, "plain-nvfp4"), "gguf").out)
    (kind, values), (_, scale) = (found[f"blk.0.ffn_down.{key}"] for key in ("weight", "scale"))
    assert kind == "NVFP4"
    assert torch.equal(values * scale, weight_of(folder, "down_proj").dequantize())


def test_nvfp4_is_widened_where_llama_cpp_would_drop_its_scale(quantized, export):
    result = export(quantized("granite", "plain-nvfp4"), "gguf")
    assert read(result.out)["blk.0.ffn_down.weight"][0] == "F16"
    assert "no place for its NVFP4 scale" in " ".join(result.approximations)


def test_a_k_quant_whose_heads_move_takes_blocks_of_32(quantized, export, tmp_path):
    source = save_tiny(tmp_path / "source", "qwen3_5", torch.bfloat16, linear_key_head_dim=32)
    result = export(folder := quantized(source, "Q4_K"), "gguf")
    kind, found = read(result.out)["blk.0.ssm_out.weight"]
    dense = tensors(export(folder, "dense").out)["model.layers.0.linear_attn.out_proj.weight"]
    moved = dense.view(64, 8, 32)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1)
    assert kind == "Q4_1"
    assert (found - moved).norm() < 2e-3 * moved.norm()
    assert "so it becomes Q4_1" in " ".join(result.approximations)


def test_k_quants_are_not_passed_off_as_compressed_tensors(quantized, export, wide):
    with pytest.raises(QuantkitError, match=r"cannot hold .* K-quants"):
        export(quantized(wide, "Q4_K"), "compressed-tensors")


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["Q2_K", "Q3_K", "q4_k", "Q5_K", "Q6_K", "int5", "int3", "plain-mxfp4", "plain-nvfp4"]
)
def test_llama_cpp_runs_them(quantized, export, wide, recipe):
    """Most of the difference is the rounding of the head."""
    assert export(quantized(wide, recipe), "gguf", compared=True).comparison.kl < 0.01


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", ["mixtral", "qwen3", "qwen3_moe", "gemma4", "nemotron_h-experts"]
)
def test_llama_cpp_applies_the_scales_of_nvfp4(quantized, export, tmp_path, variant):
    source = save_tiny(tmp_path / "source", variant, **held(variant))
    result = export(quantized(source, "plain-nvfp4"), "gguf", compared=True)
    assert "NVFP4" in {kind for kind, _ in read(result.out).values()}
    assert result.comparison.kl < 5e-3

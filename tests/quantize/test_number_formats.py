"""Integers of every width, FP4 and FP8 by block, from a recipe to another tool's reader."""

import pytest
import torch
from checkpoints import TOKENS, config, kl, logits, reference_logits, restate, rewrite, tensors
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from tiny import load_in_transformers, save_tiny

from quantkit import QuantkitError, Recipe
from quantkit.formats.layouts import stored_bytes
from quantkit.formats.weight import MXFP4, NVFP4, Scheme
from quantkit.models.model import Model
from quantkit.passes.clip import search_grid
from quantkit.passes.grid import Grid
from quantkit.passes.problem import Problem
from quantkit.training.ops import TrainingOps

PASSES = ["compensate", "equalize", "clip", "gptq"]
INTEGERS = {
    f"int{bits}": Recipe(scheme={"bits": bits, "symmetric": bits == 6}, passes=PASSES)
    for bits in (2, 3, 5, 6)
}
BLOCKS = {"bits": 8, "type": "float", "group_size": "block"}
RECIPES = INTEGERS | {
    "nvfp4": "nvfp4",
    "mxfp4": "mxfp4",
    "blocks": Recipe(scheme=BLOCKS, passes=PASSES),
}
BLOCK = Scheme(8, "float", group_size=32, block_rows=16)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    def uneven(model):
        for name, weight in model.named_parameters():
            if "proj.weight" in name:
                weight[::5] *= 3

    return save_tiny(tmp_path_factory.mktemp("source"), "qwen2", torch.bfloat16, uneven)


def module_tensors(stored, module):
    prefix = f"{module}."
    return {key.removeprefix(prefix): x for key, x in stored.items() if key.startswith(prefix)}


def unpacked_by_compressed_tensors(folder, module):
    (group,) = config(folder)["quantization_config"]["config_groups"].values()
    state = module_tensors(tensors(folder), module)
    if state["weight_scale"].dtype == torch.bfloat16:  # or it would multiply in 16 bits
        state["weight_scale"] = state["weight_scale"].float()
    compressor = BaseCompressor.get_value_from_registry(group["format"])
    return compressor.decompress(state, QuantizationScheme.model_validate(group))["weight"]


@pytest.mark.parametrize("name", RECIPES)
def test_compressed_tensors_and_transformers_unpack_exactly_our_weights(convert, source, name):
    out = convert(source, RECIPES[name], samples=2)
    model, stored = Model(out), tensors(out)
    for layer in model.spec.site_projections:
        theirs = unpacked_by_compressed_tensors(out, layer.name)
        assert torch.equal(theirs.float(), model.linear(layer).dense), layer.name
        own = module_tensors(stored, layer.name)
        size = sum(x.nbytes for key, x in own.items() if key != "bias")
        scheme = model.scheme(layer)
        assert size == stored_bytes(scheme, layer.outputs, layer.inputs, torch.bfloat16)
    # transformers unpacks on the first call, and FP4 always to bfloat16.
    loaded = load_in_transformers(out, dtype=torch.bfloat16 if "fp4" in name else torch.float32)
    assert kl(reference_logits(out), loaded(torch.tensor([TOKENS])).logits[0].float()) < 0.01
    for layer in model.spec.site_projections:
        theirs = loaded.get_submodule(layer.name).weight
        assert torch.equal(theirs.float(), model.linear(layer).dense), layer.name


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_fp4_takes_channel_scales_without_rounding_its_rows_again(convert, source, name):
    scheme = {"bits": 4, "type": "float", "group_size": 16 if name == "nvfp4" else 32}
    passes = [{"smoothquant": {"strength": 1}}]
    scaled, unscaled = (
        Model(convert(source, Recipe(scheme=scheme, passes=passes, ignore=ignore), samples=2))
        for ignore in ([], ["down_proj"])
    )
    up = scaled.spec.sites[2].projections[1]
    before, after = (model.linear(up).weight for model in (unscaled, scaled))
    assert torch.equal(before.codes.float(), after.codes.float())
    divisors = (before.scales.float() / after.scales.float()).log2()
    assert torch.equal(divisors, divisors[:, :1].round().expand_as(divisors))
    assert divisors.max() > 0 > divisors.min()


def test_fused_layers_share_one_global_scale(convert, source):
    stored = tensors(convert(source, "nvfp4", samples=2))
    for names in (("q", "k", "v"), ("gate", "up")):
        block = "self_attn" if "q" in names else "mlp"
        keys = (f"model.layers.0.{block}.{name}_proj.weight_global_scale" for name in names)
        assert len({stored[key].item() for key in keys}) == 1


@pytest.mark.parametrize(
    ("scheme", "gain"),
    [
        (Scheme(2, symmetric=False, group_size=32), 0.75),
        (Scheme(3, symmetric=False, group_size=32), 0.9),
        (Scheme(6, group_size=32), 0.97),
        (NVFP4, 0.8),
        (MXFP4, 0.999),
        (BLOCK, 0.999),
    ],
    ids=str,
)
def test_the_search_beats_plain_rounding(scheme, gain):
    weight = torch.randn(24, 256, generator=torch.Generator().manual_seed(0))
    options = {"is_last": False, "damping": 0.01, "act_order": True}
    problem = Problem("site", weight, scheme, torch.bfloat16, None, None, **options)
    plain = problem.final_grid()
    search_grid(problem, None, torch.square)
    assert problem.grid.error(weight).square().sum() < gain * plain.error(weight).square().sum()
    if scheme.block_rows:
        assert len(problem.grid.scales.unique(dim=0)) == 2  # 16 rows, and a ragged 8


@pytest.mark.parametrize("scheme", [NVFP4, MXFP4, BLOCK], ids=str)
@pytest.mark.parametrize("size", [0, 1e-8, 1.0, 1e4])
def test_float_grids_hold_weights_of_any_size(scheme, size):
    weight = size * torch.randn(20, 64, generator=torch.Generator().manual_seed(0))
    weight[2] = 0
    grid = Grid.covering(weight, scheme, torch.bfloat16)
    result = grid.encode(grid.steps(weight))
    assert (result.scales > 0).all()
    assert result.dequantize().dist(weight) <= 0.13 * weight.norm()


def test_blocks_never_lie_across_two_layers(convert, tiny):
    out = convert(tiny("llama"), "fp8-block", samples=2)  # k_proj has 32 rows
    (group,) = config(out)["quantization_config"]["config_groups"].values()
    assert group["weights"]["block_structure"] == [32, 64]
    assert group["input_activations"]["group_size"] == 64


def test_inputs_are_rounded_by_group_as_transformers_rounds_them(convert, tmp_path):
    out = convert(save_tiny(tmp_path / "source", intermediate_size=256), "fp8-block", samples=2)
    model, expected = Model(out), logits(out)
    trained = TrainingOps(model)
    hidden = trained.hidden([TOKENS])
    for found in reference_logits(out), trained.linear(hidden, model.spec.head.projection):
        assert kl(expected, found) < 1e-4


def edit_group(folder, **changes):
    (group,) = config(folder)["quantization_config"]["config_groups"].values()
    restate(folder, config_groups={"group_0": group | changes})
    return group


def test_ragged_blocks_are_read_as_compressed_tensors_reads_them(convert, tmp_path):
    source = save_tiny(tmp_path / "source", hidden_size=96, intermediate_size=160)
    out = convert(source, Recipe(scheme=BLOCKS, passes="rtn"))
    edit_group(out, weights=edit_group(out)["weights"] | {"block_structure": [128, 128]})

    def coarsen(stored):
        random = torch.Generator().manual_seed(0)
        for key in [key for key in stored if key.endswith("weight_scale")]:
            blocks = [-(-size // 128) for size in stored[key.removesuffix("_scale")].shape]
            stored[key] = torch.rand(blocks, generator=random)

    rewrite(out, coarsen)
    model = Model(out)
    for layer in model.spec.site_projections:
        theirs = unpacked_by_compressed_tensors(out, layer.name)
        assert torch.equal(theirs, model.linear(layer).dense), layer.name


def test_w4a4_is_served_weight_only_and_says_so(convert, source):
    out = convert(source, Recipe(scheme={"bits": 4, "type": "float"}, passes="rtn"))
    expected = reference_logits(out)
    edit_group(out, input_activations=edit_group(out)["weights"] | {"dynamic": "local"})

    def calibrate(stored):
        for key in [key for key in stored if key.endswith("weight_global_scale")]:
            stored[key.replace("weight_", "input_")] = torch.tensor([100.0])

    rewrite(out, calibrate)
    assert torch.equal(reference_logits(out), expected)
    assert "FP4 activations" in Model(out).quantization.notes[0]


@pytest.mark.parametrize(
    ("group_size", "key", "value"),
    [
        (16, "weight_global_scale", 0),
        (16, "weight_global_scale", torch.inf),
        (32, "weight_scale", 255),
    ],
)
def test_a_damaged_fp4_scale_is_refused(convert, source, group_size, key, value):
    scheme = {"bits": 4, "type": "float", "group_size": group_size}
    out = convert(source, Recipe(scheme=scheme, passes="rtn"))
    rewrite(out, lambda stored: stored[f"model.layers.1.mlp.up_proj.{key}"].fill_(value))
    with pytest.raises(QuantkitError, match=r"layers\.1\.mlp\.up_proj\.weight_scale.*not finite"):
        reference_logits(out)


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"bits": 4, "type": "float", "group_size": 64}, "FP4 is symmetric.*Set group_size: 16"),
        ({"bits": 4, "type": "float", "activations": "dynamic"}, "Set activations: null"),
        ({"bits": 6, "type": "float"}, "Set bits: 8"),
        ({"bits": 8, "group_size": "block"}, "Blocks are for.*Set type: float"),
        ({"bits": 3, "group_size": 16}, "not one that the kernels take"),
    ],
)
def test_a_scheme_that_no_format_stores_is_refused(scheme, message):
    with pytest.raises(QuantkitError, match=message):
        Recipe(scheme=scheme)

import pytest
import torch
from checkpoints import INT4, TOKENS, config, divergence, logits, tensors
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny import FAMILIES, SMOL, save_tiny, transformers_logits

from quantkit import Recipe
from quantkit.calibration.statistics import Statistics, StatsLevel
from quantkit.formats import compressed
from quantkit.formats.weight import Scheme
from quantkit.models.model import Model
from quantkit.models.tokenizer import Tokenizer
from quantkit.passes import Clip, Compensate, Gptq
from quantkit.passes.grid import Grid
from quantkit.passes.problem import Problem

SCHEME = Scheme(4, symmetric=False, group_size=32)
SCALING = ["smoothquant", "awq", "equalize"]
METHODS = ["rtn", "gptq", "awq", "int4", "mixed", "smoothquant", "smoothquant-static", "fp8"]


def random_problem(act_order=True, width=224):
    """Correlated inputs of uneven sizes, and targets that the weight does not quite reach."""
    generator = torch.Generator().manual_seed(0)
    x, mixing, weight, miss = (
        torch.randn(shape, generator=generator)
        for shape in ((900, width), (width, width), (24, width), (900, 24))
    )
    x = (x + x @ mixing / 8) * torch.linspace(0.3, 3, width)[torch.arange(width) * 5 % width]
    target = x @ weight.T + 5 * miss
    statistics = Statistics(width, 24, len(x), StatsLevel.FLOAT_OUTPUTS, x.device)
    for rows in zip(x.split(250), target.split(250), strict=True):
        statistics.add(*rows)
    options = {"is_last": True, "damping": 0.01, "act_order": act_order}
    problem = Problem("site", weight, SCHEME, torch.float32, statistics, None, **options)
    hessian = x.double().T @ x.double()
    return problem, x, target, hessian + 0.01 * hessian.diagonal().mean() * torch.eye(width)


@pytest.mark.parametrize("act_order", [False, True])
def test_gptq_gives_the_codes_of_the_papers_update_rule(act_order):
    problem, _, _, hessian = random_problem(act_order)
    problem.scales = torch.linspace(0.5, 2, len(hessian))
    Gptq().apply(problem)

    scales, zeros = problem.result.scales.double(), problem.result.zeros
    weight = (problem.weight * problem.scales).double()
    hessian = hessian / problem.scales / problem.scales[:, None]
    energy = problem.statistics.hessian().diagonal() / problem.scales**2
    inverse, expected = hessian.inverse(), torch.empty_like(problem.result.codes)
    for j in energy.argsort(descending=True) if act_order else range(len(hessian)):
        scale, zero = scales[:, j // 32], zeros[:, j // 32]
        expected[:, j] = ((weight[:, j] / scale).round() + zero).clamp(-8, 7)
        error = weight[:, j] - (expected[:, j] - zero) * scale
        weight -= torch.outer(error / inverse[j, j], inverse[j])
        inverse -= torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    # A tie in float32 sends the rest of its row another way.
    assert (expected == problem.result.codes).all(1).sum() >= len(expected) - 1


def test_compensation_goes_half_way_to_the_least_squares_weight():
    problem, x, target, hessian = random_problem()
    weight = problem.weight.double()
    miss = target.double() - x.double() @ weight.T
    Compensate().apply(problem)
    expected = 0.5 * miss.T @ x.double() @ hessian.inverse()
    torch.testing.assert_close(problem.weight - weight, expected, atol=1e-4, rtol=0)


def test_clipping_lowers_the_error_of_the_outputs():
    def output_error(*passes):
        problem, x, _, _ = random_problem()
        problem.scheme = Scheme(4)  # long groups have the rare extremes that clipping gives up
        for step in passes:
            step.apply(problem)
        return (x @ (problem.result.dequantize() - problem.weight).T).norm()

    assert output_error(Clip(), Gptq()) < 0.97 * output_error(Gptq())


@given(
    st.integers(0, 1000),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([SCHEME, Scheme(4, group_size=32), Scheme(8, symmetric=False), Scheme(8)]),
    st.sampled_from([1e-8, 1e-3, 1.0, 1e3]),
)
def test_rounding_errs_by_half_a_step_at_most(seed, dtype, scheme, size):
    weight = size * torch.randn(8, 64, generator=torch.Generator().manual_seed(seed))
    weight[0], weight[1], weight[2] = weight[0].abs(), -weight[1].abs(), 0
    grid = Grid.covering(weight, scheme, dtype)
    result = grid.encode(grid.steps(weight))
    assert (result.scales > 0).all()
    error = (result.dequantize() - weight).view(*result.scales.shape, -1).abs().amax(-1)
    assert (error <= 0.5001 * result.scales.float()).all()


def test_one_sided_groups_reach_both_end_codes_in_compressed_tensors():
    weight = torch.linspace(0.01, 1, 32).repeat(8, 1) * torch.tensor([[1.0], [-1.0]] * 4)
    grid = Grid.covering(weight, SCHEME, torch.bfloat16)
    result = grid.encode(grid.steps(weight))
    stored = compressed.encode(result)
    zeros = unpack_from_int32(stored["weight_zero_point"], 4, torch.Size([8, 1]), packed_dim=0)
    codes = unpack_from_int32(stored["weight_packed"], 4, weight.shape)
    assert zeros.flatten().tolist() == [-8, 7] * 4
    assert torch.equal(codes, result.codes)
    assert (codes.min(), codes.max()) == (-8, 7)


def add_outliers(model):
    """Uneven channels at all four sites, so that every search finds something to move."""
    for name, weight in model.named_parameters():
        if "embed" not in name and "wte" not in name and "wpe" not in name:
            weight[..., ::7] *= 4
            weight[::5] *= 2


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    variants = [*FAMILIES, "llama-mqa-bias"]
    return {
        name: save_tiny(tmp_path_factory.mktemp(name), name, edit=add_outliers) for name in variants
    }


def channel_scales(folder):
    return load_file(folder / "quantkit.scales")


@pytest.mark.slow
@pytest.mark.parametrize("step", SCALING)
@pytest.mark.parametrize("variant", [*FAMILIES, "llama-mqa-bias"])
def test_scaling_alone_keeps_the_logits(convert, uneven, variant, step):
    source = uneven[variant]
    out = convert(source, Recipe(passes=[step]))
    assert "quantization_config" not in config(out)
    # In float32, the outliers magnify transformers' own rounding beyond the tolerance.
    exactly = {"dtype": torch.float64, "experts_implementation": "eager"}
    found, expected = (transformers_logits(x, TOKENS, **exactly) for x in (out, source))
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)
    scales, sites = channel_scales(out), Model(source).spec.sites
    scaled = {
        site.name.rpartition(".")[2]
        for site in sites
        if site.projections[0].name in scales or (site.unit in scales and "gate_up" in site.name)
    }
    nowhere_to_fold = {"gpt2": {"down"}, "gpt_oss": {"down"}, "olmo3": {"qkv", "gate_up"}}
    nowhere_to_fold |= {name: {"o"} for name in FAMILIES if name.startswith("gemma4")}
    if variant.startswith(("qwen3_5", "qwen3_next", "lfm2_moe")):  # the last's has a bias
        nowhere_to_fold[variant] = {"out_proj"}
    if variant.startswith("nemotron_h"):
        nowhere_to_fold[variant] = {"down"}
    every = {site.name.rpartition(".")[2] for site in sites} - {"shared_expert_gate"}
    assert scaled == every - nowhere_to_fold.get(variant, set())


def test_query_heads_of_one_kv_head_share_their_scales(convert, uneven):
    out = convert(uneven["llama"], Recipe(passes=["smoothquant"]))
    heads = channel_scales(out)["model.layers.0.self_attn.o_proj"].view(2, 2, 16)
    assert torch.equal(heads[:, 0], heads[:, 1])
    assert not torch.equal(heads[0], heads[1])


def test_a_site_that_cannot_be_scaled_is_reported(convert, tiny, caplog):
    caplog.set_level("INFO", "quantkit")
    convert(tiny("gpt2"), "awq")
    assert "layers.0.down, layers.1.down get no channel scales" in caplog.text


def test_an_offset_norm_stores_its_divided_gain_exactly_in_16_bits(convert, tmp_path):
    source = save_tiny(tmp_path / "source", "gemma3", torch.bfloat16, edit=add_outliers)
    out = convert(source, "smoothquant")
    name = "model.layers.0.pre_feedforward_layernorm.weight"
    scales = channel_scales(out)["model.layers.0.mlp.up_proj"]
    assert scales.max() > 2 * scales.min()
    torch.testing.assert_close(
        (1 + tensors(out)[name].float()) * scales, 1 + tensors(source)[name].float()
    )


@pytest.mark.parametrize("ignored", ["k_proj", "v_proj"])
def test_scales_reach_biases_and_layers_left_in_float(convert, tiny, ignored):
    source, passes = tiny("qwen2"), [{"smoothquant": {"strength": 0.9}}]
    out = convert(source, Recipe(scheme={"bits": 8}, ignore=[ignored], passes=passes))
    name = "model.layers.1.self_attn.v_proj.bias"
    assert not torch.allclose(tensors(out)[name], tensors(source)[name], rtol=0.1)
    assert divergence(source, out) < 5e-4  # what 8 bits lose in any case


@pytest.mark.slow
def test_each_method_loses_less_than_the_one_before(convert, uneven, text):
    source = uneven["llama"]
    tokens = Tokenizer(source).encode(text.read_text())[10:250]
    loss = {
        name: divergence(source, convert(source, name, seq_len=256), tokens)
        for name in ("rtn", "awq", "gptq", "int4", "mixed")
    }
    assert loss["mixed"] < loss["int4"] < loss["gptq"] < loss["rtn"]
    assert loss["awq"] < loss["rtn"]


def test_mixed_spends_its_bits_on_the_site_that_loses_most(convert, tmp_path):
    def edit(model):
        model.model.layers[1].self_attn.o_proj.weight *= 30

    source = save_tiny(tmp_path / "source", edit=edit, num_hidden_layers=3)
    recipe = Recipe(scheme={"bits": 4, "symmetric": False}, mean_bits=4.16)  # for one o_proj
    model = Model(convert(source, recipe))
    wide = [site.name for site in model.spec.sites if model.scheme(site.projections[0]).bits == 8]
    assert wide == ["layers.1.o"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", METHODS)
def test_dead_channels_give_sound_scales_and_stay_dead(convert, tmp_path, recipe):
    def edit(model):
        layer = model.model.layers[0]
        layer.input_layernorm.weight[3] = 0
        layer.self_attn.v_proj.weight[7] = 0
        layer.mlp.gate_proj.weight[:, 5] = layer.mlp.up_proj.weight[:, 5] = 0
        layer.mlp.down_proj.weight[2, 32:64] = 0
        model.model.layers[1].post_attention_layernorm.weight[:] = 0

    out = convert(save_tiny(tmp_path / "source", edit=edit), recipe, group_size=32)
    scales = torch.cat([t.flatten() for name, t in tensors(out).items() if name.endswith("_scale")])
    assert scales.isfinite().all()
    assert (scales > 0).all()
    assert logits(out).isfinite().all()
    model = Model(out)
    assert not model.linear(model.spec.sites[3].projections[0]).dense[2, 32:64].any()


def huge_and_minute(model):
    mlp = model.model.layers[0].mlp
    mlp.gate_proj.weight[0] *= 1000
    mlp.up_proj.weight[0] *= 1000
    mlp.down_proj.weight[1, :32] *= 1e-7


@pytest.mark.slow
@pytest.mark.parametrize("recipe", METHODS)
def test_extreme_values_keep_the_dtype_and_sound_scales(convert, tmp_path, recipe):
    source = save_tiny(tmp_path / "source", dtype=torch.bfloat16, edit=huge_and_minute)
    out = convert(source, recipe, group_size=32, kv="fp8")
    for name, tensor in tensors(out).items():
        if name.endswith("_scale"):
            assert tensor.dtype == torch.bfloat16
            assert ((tensor > 0) & tensor.isfinite()).all(), name
    assert logits(out).isfinite().all()


def test_activations_beyond_float16_are_named(convert, tmp_path, caplog):
    convert(save_tiny(tmp_path / "source", dtype=torch.float16, edit=huge_and_minute))
    assert "inputs of layers.0.down reach" in caplog.text
    assert "overflows float16" in caplog.text


def test_static_activations_name_the_site_that_loses_most(convert, tmp_path, caplog):
    def edit(model):
        """Only the rare token "(" has channel 0, and it alone drives one MLP."""
        model.model.embed_tokens.weight[:, 0] = 0
        model.model.embed_tokens.weight[10, 0] = 5
        model.model.layers[0].self_attn.o_proj.weight[0] = 0
        mlp = model.model.layers[0].mlp
        mlp.gate_proj.weight[:, 0] = mlp.up_proj.weight[:, 0] = 5

    source = save_tiny(tmp_path / "source", edit=edit)
    dynamic = convert(source, "smoothquant")
    assert "Static" not in caplog.text
    static = convert(source, "smoothquant-static")
    assert "Static activation scales lose most at layers.0.down" in caplog.text
    assert divergence(source, dynamic) < divergence(source, static)


def singular_run(convert, source, caplog):
    recipe = Recipe(scheme=INT4, passes=[{"gptq": {"damping": 0}}])
    out = convert(source, recipe, samples=1, seq_len=8)
    assert "Hessian of layers.0.qkv is singular at damping 0, so it got 0.01" in caplog.text
    assert transformers_logits(out, [5, 6, 7]).isfinite().all()


def test_a_singular_hessian_gets_more_damping(convert, tiny, caplog):
    singular_run(convert, tiny(), caplog)


@pytest.mark.slow
@pytest.mark.real
def test_a_singular_hessian_of_a_real_model_gets_more_damping(convert, caplog):
    singular_run(convert, SMOL, caplog)

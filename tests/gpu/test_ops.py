import re
from dataclasses import replace

import pytest
import torch
from gpu_table import AMPERE, HERE, Compiled, check_on_gpu
from op_table import (
    BLOCKS,
    CASES,
    FORMS,
    OUT_OF_RANGE,
    Case,
    Source,
    add_linears,
    attention_in_layers_of_two_shapes,
    grid_inputs,
    make_case,
    row_steps,
)

from quantkit.formats.weight import Scheme
from quantkit.kernels.gpu import program
from quantkit.kernels.gpu.step import Shape
from quantkit.kernels.gpu.tasks import Planner, Span
from quantkit.models.layers import Activation, Attention
from quantkit.models.ops import Chunk

pytestmark = pytest.mark.slow


def shortened(chunk):
    """A long chunk keeps a seventh of its tokens, which still take several tiles."""

    def cut(count):
        return count if count < 14 else count // 7

    saves = {chunk.start + cut(at - chunk.start): to for at, to in chunk.state.saves.items()}
    tokens = chunk.tokens[: cut(len(chunk.tokens))]
    return replace(chunk, tokens=tokens, state=replace(chunk.state, saves=saves))


def short(name):
    """The table's row counts suit the CPU's tiles. The GPU's have tests of their own below."""
    case = make_case(name)
    if case.stateful:
        return replace(case, steps=[[*map(shortened, chunks)] for chunks in case.steps])
    if case.adapters:
        return case
    if name.startswith("latent"):  # the interpreter takes long over each head's products
        return replace(case, steps=case.steps[: 3 if name.startswith("latent_attention-") else 1])
    return case if name.startswith("attention") else replace(case, steps=row_steps(1, 7))


def layer(form, inputs, outputs, *rows):
    """A gated layer, then a residual."""
    torch.manual_seed(0)
    weights = Source()
    projections = add_linears(weights, inputs, True, *[(form, outputs)] * 2)

    def run(ops, x, _):
        x, residual = ops.split(x, [inputs, outputs])
        h = ops.concat([ops.linear(x, projection) for projection in projections])
        return ops.add(residual, ops.activate(h, Activation("silu", True)))

    return Case(inputs + outputs, run, weights, row_steps(*rows), inputs=grid_inputs)


def settings(compiled, shape, name):
    return [
        launch.arguments[name]
        for launch in compiled.program.launches(shape)
        if name in launch.arguments
    ]


# The GPU reads a row's scales like a group's, and no table from the head.
FOR_THE_CPU = re.compile(r"lookup_in_a_tied_head-\('int[2-6]|(linear|experts)-int./row-sym")


@pytest.mark.parametrize("name", [name for name in CASES if not FOR_THE_CPU.match(name)])
def test_op_matches_the_reference(name):
    check_on_gpu(short(name), dtype=torch.float32 if "f32" in name else torch.float16)


@pytest.mark.parametrize(
    "name", ["linear-fp8-77", "linear-fp8-static-192", "attention-fp8-(3,1,256,256,300)"]
)
def test_ampere_decodes_fp8_in_the_kernels(name):
    compiled = check_on_gpu(case := short(name), AMPERE)
    shape = compiled.step.load(case.steps[0], BLOCKS)
    assert torch.float8_e4m3fn not in {
        getattr(x, "dtype", None) for x in settings(compiled, shape, "x")
    }


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", FORMS)
def test_linear_layers_as_a_gpu_is_given_them(as_on_a_gpu, form, dtype):
    check_on_gpu(layer(form, 384, 40, 3), as_on_a_gpu, dtype)


@pytest.mark.parametrize("form", ["f16", "int4/64", "w8a8"])
@pytest.mark.parametrize(
    ("multiprocessors", "rows", "tile"),
    [(1, 19, 32), (1, 33, 64), (1, 65, 128), (1, 129, 256), (9, 129, 64)],
)
def test_every_tile_height(form, multiprocessors, rows, tile):
    target = replace(HERE, multiprocessors=multiprocessors)
    compiled = check_on_gpu(layer(form, 192, 70, rows), target)
    if target.hopper:
        assert settings(compiled, Shape(256 if rows > 128 else tile), "ROWS") == [tile]


@pytest.mark.parametrize("form", ["f16", "int4/128", "w8a8"])
def test_few_rows_split_their_inputs_and_repeat_to_the_bit(form):
    case = layer(form, 2048, 40, 1, 3)
    compiled = check_on_gpu(case)
    assert settings(compiled, Shape(4), "SPLITS")[0] > 1
    x, chunks = grid_inputs(3, case.width), case.steps[1]
    assert torch.equal(compiled(x, chunks), compiled(x, chunks))


@pytest.mark.skipif(not HERE.hopper, reason="only Hopper's FP8 sums are handed over to float32")
def test_a_long_fp8_sum_of_one_sign_does_not_fall_short():
    weights = Source()
    (projection,) = add_linears(weights, 4096, False, ("fp8", 8))
    weights.linears["p0"].weight.codes.view(torch.uint8).bitwise_and_(0x7F)

    def run(ops, x, _):
        return ops.linear(x, projection)

    check_on_gpu(Case(4096, run, weights, row_steps(65), inputs=torch.rand, tolerance=5e-3))


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme(8, group_size=64, activations="dynamic"),
        Scheme(4, group_size=32, activations="static"),
        Scheme(4, symmetric=False, group_size=16),
    ],
)
def test_schemes_that_only_other_tools_write(monkeypatch, scheme):
    monkeypatch.setitem(FORMS, "foreign", scheme)
    check_on_gpu(layer("foreign", 192, 40, 3))


@pytest.mark.parametrize("form", ["bf16", "int4/64"])
def test_a_bfloat16_model_may_exceed_the_float16_range(as_on_a_gpu, form):
    case = replace(layer(form, 64, 40, 2), inputs=lambda *shape: torch.randn(shape) * 1e5)
    check_on_gpu(case, as_on_a_gpu, torch.bfloat16)


@pytest.mark.parametrize(
    "name",
    [
        "attention-float-(7,1,24,18,None)",
        "attention_with_sinks-float-None",
        "latent_attention-int8-(5,72,18,20,7)",
    ],
)
def test_a_long_context_is_split_between_programs(name):
    case = make_case(name)
    blocks = range(BLOCKS)
    steps = [[Chunk([0] * n, start, blocks)] for start, n in [(0, 500), (500, 1), (501, 5)]]
    compiled = check_on_gpu(replace(case, steps=steps))
    tasks = compiled.step.short_tasks[0].cpu()
    assert tasks[6] > 1  # the first task's count of splits


def test_many_heads_on_a_latent_split_their_keys_for_drafts_too():
    planner = Planner.of(HERE, Attention("latent", 0, 128, 1, 576, 1.0, latent=512))
    short_tiles, long_tiles = planner.tiles([Span(4, 0, 9000, 0), Span(40, 4, 0, 0)])
    assert (len(short_tiles), len(long_tiles)) == (4 * 128 // 16, 40 * 128 // 32)


def test_heads_may_have_512_channels():
    torch.manual_seed(0)
    case = attention_in_layers_of_two_shapes("float", 512)
    check_on_gpu(replace(case, steps=case.steps[:3]))


def test_keys_older_than_the_window_need_not_exist():
    """A draft head's cache is filled only as far back as it attends."""
    case = make_case("attention-float-(4,2,6,6,21)")
    x, blocks, results = torch.randn(91, case.width), range(BLOCKS), []
    for first in 0, 70:
        compiled = Compiled(case)
        compiled(x[first:90], [Chunk([0] * (90 - first), first, blocks)])
        results.append(compiled(x[90:], [Chunk([0], 90, blocks)]))
    assert torch.equal(*results)


def test_padding_rows_write_to_no_block():
    case = make_case("attention-int8-(2,2,64,64,None)")
    compiled = Compiled(case)
    compiled(torch.randn(8, case.width), [Chunk([0] * 8, 0, [3])])
    compiled.cache.pool.fill_(0xFF)
    compiled(torch.randn(5, case.width), [Chunk([0] * 5, 0, [9])])  # replayed, with 3 stale rows
    assert (compiled.cache.pool != 0xFF).any(1).nonzero().flatten().tolist() == [9]


@pytest.mark.parametrize("chunk", OUT_OF_RANGE)
def test_a_chunk_out_of_range_is_refused(chunk):
    with pytest.raises(ValueError, match="out of range"):
        Compiled(make_case("lookup_affine_and_add-f32-3"))(torch.zeros(1, 3), [chunk])


def test_a_node_with_no_kernel_runs_in_torch_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(program, "_LOWERED", {*program._LOWERED} - {"soft_cap"})
    check_on_gpu(short("soft_cap-30"))
    assert "no Triton kernel for soft_cap" in caplog.text

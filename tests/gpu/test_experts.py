"""Mixtures of experts. test_ops.py runs the table's on few rows, which are not sorted."""

from dataclasses import replace

import pytest
import torch
from checkpoints import read_logits, with_pool
from gpu_table import AMPERE, HERE, Compiled, check_on_gpu
from op_table import (
    BLOCKS,
    FORMS,
    Case,
    Source,
    add_linears,
    experts_case,
    make_case,
    mixture_case,
    row_steps,
)
from tiny import MIXTURES, random_tokens, transformers_logits

from quantkit import QuantkitError
from quantkit.formats.weight import Scheme
from quantkit.kernels.gpu.dispatch import TILE_WORDS, sort_choices
from quantkit.kernels.gpu.linear import linear
from quantkit.kernels.select import open_backend
from quantkit.models.layers import Routing
from quantkit.models.model import Model

pytestmark = pytest.mark.slow


def on_rows(case, *counts):
    return replace(case, steps=row_steps(*counts))


def small(form, inputs=64, inner=64):
    torch.manual_seed(0)
    return experts_case([(form, form)] * 4, inputs, inner, 2, bias=True)


def launches(compiled, rows, kernel):
    """The arguments of each, in a step of so many rows."""
    shape = compiled.step.load(row_steps(rows)[0], BLOCKS)
    return [x.arguments for x in compiled.program.launches(shape) if x.kernel is kernel]


@pytest.mark.parametrize(
    "name",
    [
        "experts-int4/32",
        "experts-w8a8",
        "experts-fp8-static",
        "experts-fp8-weights",
        "experts_whose_sites_differ-('f32','w8a8-static')",
        "experts_with_every_row_on_one-f16",
        "mixture_with_nan_logits-groups",
    ],
)
def test_sorted_rows_match_the_reference(name):
    """The second step is replayed, over the tiles that the first has left."""
    dtype = torch.float32 if "f32" in name else torch.float16
    check_on_gpu(on_rows(make_case(name), 31, 17), dtype=dtype)


@pytest.mark.parametrize(("rows", "height"), [(17, 32), (33, 64), (150, 128)])
def test_every_tile_height(rows, height):
    target = replace(HERE, multiprocessors=1)
    compiled = check_on_gpu(on_rows(small("int4/64"), rows), target)
    assert [x["ROWS"] for x in launches(compiled, rows, linear)] == [height] * 2


@pytest.mark.parametrize(("rows", "top_k", "sorts"), [(16, 2, 0), (2, 15, 0), (2, 16, 1)])
def test_only_few_rows_with_few_choices_go_unsorted(rows, top_k, sorts):
    torch.manual_seed(0)
    case = on_rows(experts_case([("f16", "f16")] * (top_k + 2), 16, 16, top_k), rows)
    assert len(launches(check_on_gpu(case), rows, sort_choices)) == sorts


def test_tiles_hold_each_live_choice_once_among_512_experts():
    """More choices than a sorting program reads at once, and padding that must get no tile."""
    torch.manual_seed(0)
    rows, top_k = 130, 10
    compiled = Compiled(mixture_case(Routing(512, top_k)))
    (sort,) = launches(compiled, rows, sort_choices)
    merit = torch.rand(len(sort["routes"]), 512)
    merit[:, 300] = 2
    chosen = merit.topk(top_k).indices
    sort["routes"][:, :top_k] = chosen
    sort["tiles"].fill_(7)
    sort_choices[(512,)](**sort)
    (product, _) = (
        x
        for x in compiled.program.launches(compiled.step.load(row_steps(rows)[0], BLOCKS))
        if x.kernel is linear
    )
    tiles, order = (
        sort["tiles"].view(-1, TILE_WORDS)[: product.grid[0]].tolist(),
        sort["order"].cpu(),
    )
    found = [(int(i), expert) for expert, first, n in tiles for i in order[first : first + n]]
    assert sorted(found) == list(enumerate(chosen[:rows].flatten().tolist()))
    fewest = (chosen[:rows].flatten().bincount() / sort["ROWS"]).ceil().sum()
    assert sum(n > 0 for *_, n in tiles) == fewest
    assert max(n for *_, n in tiles) == sort["ROWS"]


@pytest.mark.parametrize("rows", [5, 19])
def test_padding_rows_go_to_no_expert(rows):
    case = small("w8a8-static")
    compiled, (chunks,) = Compiled(case), row_steps(rows)
    (buffer,) = compiled.program.inputs
    buffer.normal_(0, 1e9)[rows] = 1  # routes that are out of range, and one that is not
    buffer[:rows] = case.inputs(rows, case.width)
    compiled.program.run(compiled.step.load(chunks, BLOCKS))
    results = launches(compiled, rows, linear)[1]["out"]
    assert results.any(1).nonzero().flatten().tolist() == list(range(2 * rows))


@pytest.mark.parametrize("rows", [2, 17])
def test_few_tiles_split_their_inputs_and_repeat_to_the_bit(rows):
    case = on_rows(small("int4/128", 1024, 128), rows)
    compiled = check_on_gpu(case, replace(HERE, multiprocessors=16))
    assert launches(compiled, rows, linear)[0]["SPLITS"] > 1
    x, (chunks,) = case.inputs(rows, case.width), case.steps
    assert torch.equal(compiled(x, chunks), compiled(x, chunks))


@pytest.mark.parametrize("form", ["bf16", "int4/64", "int8/64"])
def test_experts_as_a_gpu_is_given_them(as_on_a_gpu, form):
    check_on_gpu(on_rows(small(form), 2), as_on_a_gpu, torch.bfloat16)


@pytest.mark.parametrize("form", ["fp8", "fp8-static"])
def test_ampere_multiplies_fp8_experts_in_16_bits(form):
    compiled = check_on_gpu(on_rows(small(form), 2), AMPERE)
    assert {x["x"].dtype for x in launches(compiled, 2, linear)} == {torch.float16}


def test_8_bit_inputs_with_grouped_weights(monkeypatch):
    monkeypatch.setitem(FORMS, "foreign", Scheme(4, group_size=32, activations="static"))
    check_on_gpu(replace(on_rows(small("foreign"), 2), tolerance=1e-2))


def test_a_router_tells_apart_inputs_that_16_bits_would_not():
    weights = Source()
    (router,) = add_linears(weights, 2, False, ("f16", 2))
    weights.linears[router.name].weight.copy_(torch.eye(2))

    def run(ops, x, _):
        return ops.route(ops.linear(x, router), Routing(2, 1))

    x = torch.tensor([[1.0, 1.0001], [1.0001, 1.0]])
    routes = Compiled(Case(2, run, weights))(x, row_steps(2)[0])
    assert routes[:, 0].tolist() == [1, 0]


def test_experts_of_different_schemes_are_refused():
    case = experts_case([("int4/32", "int4/32")] * 2 + [("int4/32", "f16")], 32, 32, 1)
    with pytest.raises(QuantkitError, match=r"0\.down is int4.* and experts\.2\.down is float"):
        Compiled(case)


# These have other names or sizes for the ops of a variant that is run.
ALIKE = {"granitemoehybrid-experts", "mixtral", "qwen3_moe", "qwen3_vl_moe", "nemotron_h-experts"}
ALIKE |= {"qwen3_5_moe", "qwen3_5_moe-multimodal", "glm4_moe_lite", "kimi_k25"}


@pytest.mark.parametrize("variant", [x for x in MIXTURES if x not in ALIKE])
def test_logits_match_transformers(tiny, variant, caplog):
    """A prompt whose choices are sorted, then two steps of decoding."""
    tokens, backend = random_tokens(20), open_backend(Model(tiny(variant)))
    assert "Triton" in backend.name
    assert "no Triton kernel" not in caplog.text
    actual = read_logits(with_pool(backend), tokens, (18, 1, 1))
    torch.testing.assert_close(
        actual, transformers_logits(tiny(variant), tokens), atol=1e-2, rtol=0
    )

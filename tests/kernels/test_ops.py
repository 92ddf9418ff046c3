from dataclasses import replace
from functools import partial

import pytest
import torch
from op_table import (
    CPU_CASES,
    OUT_OF_RANGE,
    Case,
    attend,
    attention_steps,
    check,
    check_case,
    compile_for_cpu,
    make_case,
    random_linear,
    run_program,
)

from quantkit.kernels.cpu import library, packing, program
from quantkit.kernels.cpu.memory import Arena
from quantkit.models.layers import Attention
from quantkit.models.ops import Chunk


def test_the_kernels_were_built():
    assert "portable" in library.available()


@pytest.mark.slow
@pytest.mark.parametrize("name", CPU_CASES)
@pytest.mark.parametrize("build", library.available())
def test_op_matches_the_reference(build, name):
    kernels = library.load(build)
    check_case(name, lambda case: partial(run_program, compile_for_cpu(case, kernels)))


@pytest.mark.parametrize(
    ("form", "bits"),
    [
        *[("int2/64", 2.5), ("int3/128", 3.25), ("int5/64", 5.5), ("int6/128", 6.25)],
        *[("nvfp4", 4.5), ("mxfp4", 4.25), ("fp8-blocks", 8.25), ("fp8", 8)],
    ],
)
def test_weights_are_held_at_their_true_width(form, bits):
    layer = random_linear(form, 64, 256, bias=False)
    assert 8 * packing.pack([layer], False, Arena()).weights.nbytes == bits * 64 * 256
    assert 8 * packing.packed_bytes(layer.scheme, 256) == bits


@pytest.mark.parametrize("chunk", OUT_OF_RANGE)
def test_a_chunk_out_of_range_is_refused(chunk):
    case = make_case("lookup_affine_and_add-f32-3")
    program = compile_for_cpu(case, library.load("portable"))
    with pytest.raises(ValueError, match="out of range"):
        run_program(program, torch.zeros(1, 3), [chunk], threads=1)


def test_a_node_with_no_kernel_runs_in_torch_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(program, "KERNELS", {*program.KERNELS} - {"affine"})
    kernels = library.load("portable")
    name = "lookup_affine_and_add-f32-75"
    check_case(name, lambda case: partial(run_program, compile_for_cpu(case, kernels)))
    assert "no C++ kernel for affine" in caplog.text


def test_a_query_of_nan_shows_through_a_cache_in_int16():
    case = replace(make_case("attention-float-(2,2,64,64,None)"), stored="int16")
    program, x = compile_for_cpu(case, library.load(library.available()[0])), torch.randn(40, 384)
    x[37, 3] = torch.nan
    y = run_program(program, x, [Chunk([0] * 40, 0, range(3))], threads=1)
    assert y.isnan().any(1).nonzero().flatten().tolist() == [37]


def test_layers_may_differ_in_the_shape_of_their_heads():
    first, second = Attention("a", 0, 6, 2, 24, 0.2), Attention("b", 1, 2, 1, 512, 0.04, window=30)

    def run(ops, x, batch):
        parts = ops.split(x, [sum(first.widths), sum(second.widths)])
        return ops.concat(
            [attend(ops, parts[0], batch, first), attend(ops, parts[1], batch, second)]
        )

    torch.manual_seed(0)
    case = Case(2288, run, steps=attention_steps(), attentions=[first, second], tolerance=1e-4)
    kernels = library.load(library.available()[0])
    check(case, lambda case: partial(run_program, compile_for_cpu(case, kernels)))

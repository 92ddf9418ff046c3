from functools import partial

import pytest
import torch
from op_table import (
    CASES,
    OUT_OF_RANGE,
    Case,
    attend,
    attention_steps,
    check,
    check_case,
    compile_for_cpu,
    make_case,
    run_program,
)

from quantkit.kernels.cpu import library, program
from quantkit.models.layers import Attention


def test_the_kernels_were_built():
    assert "portable" in library.available()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("build", library.available())
def test_op_matches_the_reference(build, name):
    kernels = library.load(build)
    check_case(name, lambda case: partial(run_program, compile_for_cpu(case, kernels)))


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

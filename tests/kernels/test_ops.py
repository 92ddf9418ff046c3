from functools import partial

import pytest
import torch
from op_table import (
    CASES,
    OUT_OF_RANGE,
    check_case,
    compile_for_cpu,
    make_case,
    run_program,
)

from quantkit.kernels.cpu import library


def test_the_kernels_were_built():
    assert "portable" in library.available()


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

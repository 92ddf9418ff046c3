"""What the op table leaves out of the convolution and the recurrence, and the gates around them."""

from dataclasses import replace

import pytest
import torch
from gpu_table import HERE, Compiled, check_on_gpu
from op_table import BLOCKS, Case, Source, add_norm, add_vectors, make_case, row_steps

from quantkit.errors import QuantkitError
from quantkit.kernels.gpu.cache import PagedCache
from quantkit.kernels.gpu.step import Step
from quantkit.models.layers import Activation, Convolution, Norm, Recurrence
from quantkit.models.ops import Chunk, StateBlocks, normalize

pytestmark = pytest.mark.slow


def chunk(start, count, source, saves):
    saves = {start + after: blocks for after, blocks in saves.items()}
    return Chunk([0] * count, start, range(BLOCKS), state=StateBlocks(source, saves))


def convolution(taps):
    """With no attention layer, so that the state alone sets the size of a block."""
    torch.manual_seed(0)
    weights = Source()
    layer = add_vectors(weights, Convolution("conv", 70, taps))
    return Case(70, lambda ops, x, batch: ops.convolve(x, layer, batch), weights, stateful=[layer])


@pytest.mark.parametrize("taps", [2, 4, 9])
def test_a_convolution_saves_over_its_source_at_any_token(taps):
    """Its later saves and its other tiles still need what the source held."""
    a, b, c = [5, 1], [0, 7], [3, 2]
    steps = [
        [chunk(0, 9, (), {9: a})],
        [chunk(9, 19, a, {1: a, 2: b, 17: c})],
        [chunk(10, 1, a, {}), chunk(11, 9, b, {9: b}), chunk(26, 1, c, {})],
        [chunk(20, 1, b, {})],
    ]
    check_on_gpu(replace(convolution(taps), steps=steps))


def test_a_prompt_with_few_heads_takes_half_pieces():
    case, held = make_case("recur-(2,2,128,64)-True"), range(8)
    steps = [[chunk(0, 9, (), {9: held})], [chunk(9, 1, held, {})]]
    compiled = check_on_gpu(replace(case, steps=steps))
    launches = (compiled.program.launches(compiled.step.load(each, BLOCKS)) for each in steps)
    assert [each[-1].arguments["COLUMNS"] for each in launches] == [8, 16]


def test_a_replayed_step_writes_only_the_states_that_it_saves():
    case = make_case("convolve_then_recur")
    compiled = Compiled(case)
    size = compiled.cache.states.blocks
    states = [range(i * size, (i + 1) * size) for i in range(4)]
    compiled(torch.randn(4, case.width), [chunk(0, 1, (), {1: state}) for state in states])
    before = compiled.cache.pool.clone()
    compiled.step.load([], 0)  # as warming up does
    compiled.program.run(compiled.step.usual_shapes()[0])
    chunks = [chunk(1, 1, state, {1: state} if state.start else {}) for state in states[:3]]
    compiled(torch.randn(3, case.width), chunks)  # with a stale row, which is NaN
    changed = (compiled.cache.pool != before).any(1).nonzero().flatten().tolist()
    assert changed == [*states[1], *states[2]]


@pytest.mark.parametrize(
    "state",
    [
        StateBlocks([0, BLOCKS], {4: [0, 1]}),
        StateBlocks([0, 1], {4: [2, -1]}),
        StateBlocks([0], {4: [0, 1]}),
        StateBlocks([0, 1], {5: [0, 1]}),
    ],
)
def test_a_state_out_of_range_is_refused(state):
    with pytest.raises(ValueError, match="out of range"):
        Compiled(convolution(4)).step.load([Chunk([0], 3, state=state)], BLOCKS)


def test_a_full_step_has_room_for_every_source_and_save():
    layers = [Recurrence(str(i), 32, 16, 128, 128, True) for i in range(4)]
    states = PagedCache(HERE, [], "float", [], stateful=layers).states
    step, size = Step(HERE, [], 512, 1, 2, states=states), states.blocks
    held = [range(i * size, (i + 1) * size) for i in range(1024)]
    chunks = [chunk(1, 1, held[i], {1: held[512 + i]}) for i in range(512)]
    assert step.load(chunks, 1024 * size).chunks == 512
    *_, saves, count = step.scans.view(512, -1)[0].tolist()
    after, listed = step.tables[saves : saves + 2].tolist()
    assert (count, after, step.tables[listed : listed + size].tolist()) == (1, 1, [*held[-1]])


@pytest.mark.parametrize("layer", [Convolution("c", 8, 10), Recurrence("r", 1, 1, 513, 8, True)])
def test_a_layer_beyond_the_kernels_is_refused(layer):
    with pytest.raises(QuantkitError, match=r"take up to .* QUANTKIT_KERNELS=reference"):
        PagedCache(HERE, [], "float", [], stateful=[layer])


@pytest.mark.parametrize(("order", "kernels"), [("gn", 1), ("ng", 1), ("gng", 2), ("ngn", 2)])
def test_a_gate_joins_the_norm_beside_it(order, kernels):
    torch.manual_seed(0)
    weights = Source()
    norm = add_norm(weights, Norm("norm", 42, 1e-5, groups=2))

    def run(ops, x, _):
        x, *gates = ops.split(x, [42] * 4)
        for op, z in zip(order, gates, strict=False):
            gate = ops.activate(z, Activation("sigmoid", gated=False))
            x = ops.multiply(x, gate) if op == "g" else normalize(ops, norm, x)
        return x

    case = Case(4 * 42, run, weights, row_steps(3))
    compiled = check_on_gpu(case)
    assert len(compiled.program.launches(compiled.step.load(case.steps[0], BLOCKS))) == kernels

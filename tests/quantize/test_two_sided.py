"""Rounding with feedback between rows, and the beam along each row."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from checkpoints import divergence
from tiny import byte_tokenizer, random_tokens
from torch import Tensor

from quantkit.calibration.fisher import OutputHessian
from quantkit.calibration.statistics import Statistics, StatsLevel
from quantkit.formats.numbers.fp4 import FP4
from quantkit.formats.numbers.fp8 import FP8
from quantkit.formats.numbers.integer import INT2, INT4
from quantkit.formats.weight import Scheme
from quantkit.kernels import rounding
from quantkit.kernels.cpu import library
from quantkit.passes import Equalize, Gptq, TwoSided
from quantkit.passes.problem import Problem

BUILDS = library.available()


def correlated(tokens, width, generator):
    x, mixing = (torch.randn(n, width, generator=generator) for n in (tokens, width))
    return x + x @ mixing * 2 / width**0.5


def random_site(rows, columns, blocks=1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, g = correlated(4 * columns, columns, generator), correlated(4 * rows, rows, generator)
    weight = torch.randn(rows, columns, generator=generator) * torch.linspace(1, 3, rows)[:, None]
    statistics = Statistics(columns, 0, len(x), StatsLevel.HESSIAN, x.device)
    statistics.add(x)
    scheme = Scheme(4, symmetric=False, group_size=32)
    problem = Problem("site", weight, scheme, torch.float32, statistics, None, False, 0.01, True)
    parts = (torch.arange(start, rows, blocks) for start in range(blocks))
    problem.output_hessians = [OutputHessian(some, g[:, some].T @ g[:, some]) for some in parts]
    return problem, x, g


def loss(step, **sizes):
    problem, x, g = random_site(**sizes)
    step.apply(problem)
    return (g @ (problem.result.dequantize() - problem.weight) @ x.T).square().sum().item()


@pytest.fixture(params=[*BUILDS, None])
def build(request, monkeypatch):
    monkeypatch.setattr(rounding, "native_build", lambda: request.param)


@pytest.mark.usefixtures("build")
def test_it_is_optimal_brain_surgeon_on_the_kronecker_product(monkeypatch):
    monkeypatch.setattr("quantkit.passes.rounding.TILE_COLUMNS", 24)
    monkeypatch.setattr("quantkit.passes.rounding._MOST_ERROR_TAKEN", 100)
    problem, x, g = random_site(6, 64)
    TwoSided(beam=1, output_damping=0.5).apply(problem)
    scales, zeros = (
        each.double().repeat_interleave(32, 1).flatten()
        for each in (problem.result.scales, problem.result.zeros)
    )
    x, g, steps = x.double(), g.double(), problem.result.scales.double().square().mean(1).sqrt()
    inputs, outputs = x.T @ x, g.T @ g
    inputs += 0.01 * inputs.diagonal().mean() * torch.eye(64)
    energy = outputs.diagonal() * steps**2
    outputs += (0.5 * (energy + 0.1 * energy.mean()) / steps**2).diag()
    inverse, weight = torch.kron(outputs, inputs).inverse(), problem.weight.double().flatten()
    expected = torch.empty_like(weight)
    for row in energy.argsort(descending=True):
        for i in 64 * row + inputs.diagonal().argsort(descending=True):
            expected[i] = ((weight[i] / scales[i]).round() + zeros[i]).clamp(-8, 7)
            weight -= (
                (weight[i] - (expected[i] - zeros[i]) * scales[i]) / inverse[i, i] * inverse[i]
            )
            inverse -= torch.outer(inverse[i], inverse[i]) / inverse[i, i]
    assert problem.result.codes.flatten().tolist() == expected.tolist()


@pytest.mark.usefixtures("build")
@pytest.mark.parametrize("blocks", [1, 2])
def test_feedback_between_rows_lowers_the_loss(blocks):
    sizes = {"rows": 48, "columns": 288, "blocks": blocks}
    assert loss(TwoSided(beam=1, output_damping=0.1), **sizes) < 0.93 * loss(Gptq(), **sizes)


@pytest.mark.skipif(not BUILDS, reason="the beam is in the C++ kernels")
def test_the_beam_lowers_it_further():
    sizes = {"rows": 96, "columns": 288}
    assert loss(TwoSided(beam=8), **sizes) < 0.97 * loss(TwoSided(beam=1), **sizes)


def random_tile(number, rows, columns, seed):
    generator = torch.Generator().manual_seed(seed)
    targets = number.high / 2 * torch.randn(rows, columns, generator=generator)
    feedback = 0.4 * torch.randn(columns, columns, generator=generator).tril(-1) + torch.eye(
        columns
    )
    scales, low, high = (torch.full_like(targets, x) for x in (0.75, number.low, number.high))
    costs = 1 + torch.rand(columns, generator=generator)
    return rounding.Tile(targets, scales, low, high, costs, feedback, None)


@pytest.mark.parametrize("native", BUILDS)
@pytest.mark.parametrize("number", [INT4, FP4, FP8], ids=lambda number: number.name)
def test_the_kernel_rounds_as_the_number_format_does(native, number, monkeypatch):
    monkeypatch.setattr(rounding, "native_build", lambda: native)
    tile = random_tile(number, 500, 1, seed=0)
    tile.targets.mul_(2.0 ** -torch.arange(500.0).remainder(14)[:, None])
    expected = number.round_((tile.targets / 0.75).clamp(number.low, number.high))
    assert torch.equal(rounding.round_tiles([tile], number, 1)[0], expected)


@pytest.mark.parametrize("native", BUILDS)
@pytest.mark.parametrize("number", [INT2, FP4], ids=lambda number: number.name)
def test_a_wide_beam_finds_the_best_of_all_roundings(native, number, monkeypatch):
    monkeypatch.setattr(rounding, "native_build", lambda: native)
    tile = random_tile(number, 40, 3, seed=1)
    targets = tile.targets.clone()

    def losses(steps):
        return (targets - 0.75 * steps @ tile.column_feedback).square() @ tile.costs

    every = torch.tensor(list(itertools.product(number.levels.tolist(), repeat=3)))
    found = losses(rounding.round_tiles([tile], number, 16)[0])
    # It tries only the two nearest codes, and now and then a third is better.
    assert torch.isclose(found, losses(every[:, None]).amin(0)).sum() >= 38


@pytest.mark.skipif(not BUILDS, reason="the beam is in the C++ kernels")
def test_independent_rows_are_shared_among_threads(monkeypatch):
    def rounded(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        return rounding.round_tiles([random_tile(INT4, 10, 20, seed=0)], INT4, 8)[0]

    assert torch.equal(rounded(3), rounded(1))


@pytest.mark.usefixtures("build")
def test_zero_weights_stay_zero_and_dead_rows_do_no_harm():
    site, _, _ = random_site(16, 64)
    site.weight[3], site.weight[:, ::5] = 0, 0
    site.__post_init__()
    site.output_hessians[0].matrix[7], site.output_hessians[0].matrix[:, 7] = 0, 0
    TwoSided().apply(site)
    rounded = site.result.dequantize()
    assert not rounded[site.weight == 0].any()
    assert rounded.dist(site.weight) < 0.2 * site.weight.norm()


@pytest.mark.usefixtures("build")
def test_no_row_becomes_the_dump_for_anothers_error():
    """Like a rare neuron's gate and up, two rows have one gradient, far weaker in the first."""
    plain, (site, _, g) = random_site(512, 64)[0], random_site(512, 64)
    g[:, 1] *= 1000
    g[:, 0] = g[:, 1] / 50
    site.output_hessians = [OutputHessian(torch.arange(512), g.T @ g)]
    Gptq().apply(plain)
    TwoSided().apply(site)
    alone, shared = ((x.result.dequantize() - x.weight).norm(dim=1) for x in (plain, site))
    assert (shared / alone).max() < 3  # 15 with no bound


def test_with_no_gradients_it_is_gptq():
    plain, dead = (random_site(16, 64)[0] for _ in range(2))
    dead.output_hessians[0].matrix.zero_()
    Gptq().apply(plain)
    TwoSided(beam=1).apply(dead)
    assert torch.equal(dead.result.codes, plain.result.codes)


def test_stressed_first_tokens_count_as_if_they_were_repeated():
    generator = torch.Generator().manual_seed(0)
    x, target = (torch.randn(40, 8, generator=generator) for _ in range(2))
    stressed = Statistics(8, 8, 40, StatsLevel.FLOAT_OUTPUTS, x.device)
    stressed.add(x, target)
    stressed.keep_first(x, target, slice(None, None, 10))
    stressed.stress_first_tokens(5)
    rows = [*range(40), *[0, 10, 20, 30] * 4]
    torch.testing.assert_close(stressed.hessian(), x[rows].T @ x[rows])
    torch.testing.assert_close(stressed.cross, target[rows].T @ x[rows])
    unstressed = stressed.hessian().diagonal().mean() - stressed.added_energy
    torch.testing.assert_close(unstressed, x.square().sum(0).mean())


@pytest.mark.slow
def test_int4_loses_less_than_one_sided_rounding(convert, tiny, tmp_path):
    data, tokens = tmp_path / "text.txt", [x % 26 + 97 for x in random_tokens(9000)]
    data.write_bytes(bytes(tokens))
    held_out = byte_tokenizer().encode(bytes(tokens[::-1][:250]).decode())
    two, one = (
        divergence(tiny(), convert(tiny(), recipe, data=data, samples=128), held_out)
        for recipe in ("int4", "int4-quick")
    )
    assert two < 0.9 * one


def test_refined_channel_scales_lose_less_than_any_powers():
    def rounding_loss(refine):
        problem, x, _ = random_site(256, 64)
        problem.weight[1::2, 3::7] *= 4
        problem.weight[::2, ::7] *= 20  # large only in rows that hardly count
        problem.output_hessians[0].matrix.diagonal()[::2] *= 1e-4
        problem.fold = SimpleNamespace(tie=Tensor.clone, snap=Tensor.clone, coarse=False)
        for step in Equalize(refine=refine), Gptq():
            step.apply(problem)
        error = problem.result.dequantize() / problem.scales - problem.weight
        return problem.row_costs @ (error @ x.T).square().sum(1)

    assert rounding_loss(True) < 0.9 * rounding_loss(False)

"""Calibration's products in int16, against float64."""

import pytest
import torch

from quantkit.kernels import products
from quantkit.kernels.cpu import library


@pytest.fixture(params=[*library.available(), None], autouse=True)
def build(request, monkeypatch):
    monkeypatch.setattr(products, "_build", lambda: request.param)
    for limit in "_LEAST_SIDE", "_LEAST_WORK":
        monkeypatch.setattr(products, limit, 0)
    torch.manual_seed(0)


def assert_near(actual, a, b, before=0):
    """As a share of the lengths of the two vectors behind each result."""
    lengths = a.norm(dim=1, keepdim=True) * b.norm(dim=0) + 1e-30
    assert ((actual - before - a.double() @ b.double()) / lengths).abs().max() < 2e-4


@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 5, 2), (97, 257, 193), (200, 700, 50)])
def test_a_product_takes_any_sizes_and_strides(sizes):
    rows, depth, columns = sizes
    a, b = torch.randn(rows, depth), torch.randn(depth, columns)
    spread = torch.randn(2 * rows, 2 * depth)
    for x in a, a.T.contiguous().T, spread[::2, ::2], spread[:rows, depth:]:
        for y in b, b.T.contiguous().T:
            assert_near(products.product(x, y), x, y)
    products.add_product_(total := torch.ones(rows, columns), a, b)
    assert_near(total, a, b, before=1)


@pytest.mark.parametrize("width", [7, 96, 401])
def test_a_gram_matrix_is_summed_by_its_lower_half(width):
    x, total = torch.randn(600, width), torch.zeros(width, width)
    for part in x.split(333):
        products.add_gram_(total, part)
    assert_near(products.mirror_(total), x.T, x)
    assert torch.equal(total, total.T)


def test_no_sum_overflows_whatever_the_sizes_of_the_values():
    x = torch.ones(6, 512) * torch.tensor([0, 1e-12, 1, -1, 1e12, 1])[:, None]
    x[-1, 3] = 1e6
    assert_near(products.product(x, x.T), x.double(), x.double().T)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_its_results_alone(bad):
    a, b = torch.randn(20, 300), torch.randn(300, 20)
    a[4, 280] = bad
    for x in a, a.T.contiguous().T:
        finite = products.product(x, b).isfinite()
        assert (finite.all(1).sum(), finite[4].sum()) == (19, 0)

import numpy as np
import pytest
import torch
from transformers import TopPLogitsWarper

from quantkit import SamplingParams
from quantkit.kernels.cpu import library
from quantkit.runtime.sampling import filters


@pytest.fixture(params=[*library.available(), "numpy"], autouse=True)
def build(request, monkeypatch):
    kernels = None if request.param == "numpy" else library.load(request.param)
    monkeypatch.setattr(filters, "_kernels", lambda: kernels)


def weigh(row, temperature, top_p):
    params = SamplingParams(top_p=top_p)
    return filters.candidates(row, float(row.max()), temperature, params).weights


@pytest.mark.parametrize("size", [1, 7, 100, 49_157])
@pytest.mark.parametrize("spread", [0.1, 2, 9])
def test_the_nucleus_is_that_of_transformers(size, spread):
    row = np.random.default_rng(size).normal(0, spread, size).astype(np.float32)
    row[3::50] = -np.inf
    for top_p in (1e-9, 0.3, 0.9, 0.999, 1.0):
        logits = torch.from_numpy(row).double()[None] / 0.7
        expected = TopPLogitsWarper(top_p)(None, logits).softmax(1)[0].numpy()
        weights = weigh(row, 0.7, top_p)
        # Rounding may let in the one token at the edge.
        assert np.abs(weights / weights.sum() - expected).sum() < 2e-4


def test_tokens_that_tie_at_the_edge_all_stay():
    row = np.log(np.array([0.2, 0.4, 0.2, 0.1, 0.1], np.float32))
    assert (weigh(row, 1.0, 0.5) > 0).tolist() == [True, True, True, False, False]


def test_each_token_takes_its_share_of_the_noise():
    weights = np.zeros(1000, np.float32)
    weights[[3, 255, 256, 700]] = 1, 2, 4, 1
    noises = [0, *(np.arange(8) + 0.5) / 8, np.nextafter(1, 0)]
    drawn = [filters.Candidates(None, weights).draw(noise) for noise in noises]
    assert drawn == [3, 3, 255, 255, 256, 256, 256, 256, 700, 700]

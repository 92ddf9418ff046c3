"""Sampling against transformers' logits processors and against plain torch."""

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as hf

from quantkit import QuantkitError, SamplingParams
from quantkit.runtime.sampling import sampler as sampling
from quantkit.runtime.sampling.sampler import Sampler

FILTERS = [
    {"temperature": 0.7},
    {"top_k": 5},
    {"top_k": 300},
    {"top_p": 0.6},
    {"top_p": 0.97, "temperature": 2.0},
    {"top_p": 0.999},
    {"min_p": 0.1},
    {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.05},
]
WARPERS = {
    "temperature": hf.TemperatureLogitsWarper,
    "top_k": hf.TopKLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "min_p": hf.MinPLogitsWarper,
}


def logits(size, seed=0):
    return 3 * np.random.default_rng(seed).standard_normal(size, np.float32)


def sample(row, tokens=(0,), **options):
    return sampling.sample(
        row, Sampler(SamplingParams(**options), list(tokens)).input_at(len(tokens) - 1)
    )


@pytest.mark.parametrize("size", [100, 1000])
@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_tokens_are_drawn_with_the_probabilities_of_transformers(monkeypatch, options, size):
    row = logits(size)
    scores = torch.from_numpy(row)[None]
    for name, warper in WARPERS.items():
        scores = warper(options[name])(None, scores) if name in options else scores
    expected = scores.softmax(-1)[0].numpy()
    # Evenly spaced noise gives each token its share of the draws, to within one.
    draws = 1000
    noise = iter((np.arange(draws) + 0.5) / draws)
    monkeypatch.setattr(sampling, "uniform", lambda *key: next(noise))
    sampler = Sampler(SamplingParams(**options), [0])
    tokens = [sampling.sample(row, sampler.input_at(0)).token for _ in range(draws)]
    counts = np.bincount(tokens, minlength=size)
    assert np.abs(counts - draws * expected).max() < 1.01
    assert not counts[expected == 0].any()


@pytest.mark.parametrize("noise", [0.0, 1 - 2**-53])
def test_extreme_noise_never_draws_a_token_of_no_weight(monkeypatch, noise):
    row = np.full(1000, -1e4, np.float32)
    row[[300, 700]] = 0
    monkeypatch.setattr(sampling, "uniform", lambda *key: noise)
    assert sample(row).token == (700 if noise else 300)


@pytest.mark.parametrize("part", range(3))
def test_noise_is_uniform_along_seed_choice_and_position(part):
    values = [sampling.uniform(*np.roll([i, 0, 0], part).tolist()) for i in range(4000)]
    counts = np.histogram(values, 20, (0, 1))[0]
    assert ((counts - 200) ** 2 / 200).sum() < 43.8  # chi-square, 19 degrees, p = 0.001


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e-30}, {"temperature": 1e-5}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}],
    ids=str,
)
def test_extreme_settings_give_the_likeliest_token(options):
    row = logits(1000)
    assert {sample(row, seed=seed, **options).token for seed in range(20)} == {row.argmax()}


def test_penalties_and_bias_follow_their_formulas():
    options = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3}
    tokens = [1, 1, 2, 3]
    sampler = Sampler(SamplingParams(temperature=0, logit_bias={5: 1.5}, **options), tokens)
    for step in range(100):
        row = logits(12, step) / 3
        scores = torch.tensor(row)[None]
        scores[0, 5] += 1.5
        scores = hf.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([tokens]), scores)[0]
        counts = torch.tensor(tokens[4:], dtype=torch.long).bincount(minlength=12)
        tokens.append(sampling.sample(row, sampler.input_at(len(tokens) - 1)).token)
        assert tokens[-1] == (scores - 0.3 * counts - 0.4 * (counts > 0)).argmax()


@pytest.mark.parametrize("size", [8, 300, 5000])
def test_logprobs_are_the_models_own(size):
    row = logits(size)
    expected = torch.from_numpy(row).log_softmax(-1)
    token, score = sample(row, temperature=0.3, logit_bias={3: 100}, logprobs=20)
    assert token == score.token_id == 3
    assert score.logprob == pytest.approx(expected[3].item(), abs=1e-5)
    values, ids = expected.topk(min(20, size))
    assert list(score.top) == ids.tolist()
    assert list(score.top.values()) == pytest.approx(values.tolist(), abs=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_are_noticed(bad):
    row = logits(100)
    row[50] = bad
    assert sample(row) is None


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"max_tokens": -1},
        {"n": 0},
        {"n": None},
        {"logprobs": 21},
        {"repetition_penalty": 0},
        {"logit_bias": {1: float("inf")}},
        {"logit_bias": [1]},
        {"stop": [1]},
        {"stop": 1},
        {"stop_token_ids": 2},
        {"seed": "1"},
    ],
    ids=str,
)
def test_a_setting_out_of_range_is_refused_by_name(options):
    with pytest.raises(QuantkitError, match=next(iter(options))):
        SamplingParams(**options)

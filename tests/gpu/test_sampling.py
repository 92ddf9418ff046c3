import random

import numpy as np
import pytest
import torch
from gpu_table import HERE

from quantkit import SamplingParams
from quantkit.runtime.sampling import device
from quantkit.runtime.sampling.device import sample_on_device
from quantkit.runtime.sampling.sampler import Sampler, sample

SIZE = 700
CHOICES = {
    "temperature": [0, 1e-30, 0.01, 0.7, 1, 5, 1e200],
    "top_k": [None, -1, 1, 5, 300, 10**7],
    "top_p": [None, 0, 0.3, 0.9, 1],
    "min_p": [None, None, 0.05, 1],
    "repetition_penalty": [None, None, 1.7],
    "presence_penalty": [0, 0, 1.5],
    "frequency_penalty": [0, 0, -0.8],
    "logit_bias": [{}, {}, {3: 6.0, 699: -100.0}],
    "logprobs": [None, 0, 4],
    "prompt_logprobs": [0, 3],
}


def random_input(chance):
    settings = {name: chance.choice(values) for name, values in CHOICES.items()}
    tokens = chance.choices(range(20), k=5)
    sampler = Sampler(SamplingParams(seed=chance.randrange(99), **settings), tokens)
    tokens += chance.choices(range(20), k=6)
    inputs = sampler.input_at(chance.choice([2, 10, 10, 10, 10]))
    if inputs.known is None and (count := chance.choice([0, 0, 1, 4, 400])):  # as a grammar does
        return inputs._replace(allowed=np.array(sorted(chance.sample(range(SIZE), count))))
    return inputs


@pytest.mark.parametrize("rows", [1, 3, 64])
def test_the_device_picks_as_the_host_does(rows, monkeypatch):
    monkeypatch.setattr(device, "_DRAWN_LOGITS", 25 * SIZE)
    chance = random.Random(rows)
    for _ in range(320 // rows):
        logits = torch.randn(rows, SIZE, generator=torch.manual_seed(chance.randrange(9999))) * 3
        logits[:, :20] += 4  # so that the penalised tokens matter
        batch, given = (
            [random_input(chance) for _ in range(rows)],
            logits.to(HERE.device, copy=True),
        )
        for row, inputs, actual in zip(logits, batch, sample_on_device(given, batch), strict=True):
            expected = sample(row.numpy(), inputs)
            assert actual.token == expected.token, inputs
            assert (actual.score is None) == (expected.score is None)
            if expected.score:
                assert actual.score.token_id == expected.score.token_id
                assert actual.score.logprob == pytest.approx(expected.score.logprob, abs=1e-5)
                assert actual.score.top == pytest.approx(expected.score.top, abs=1e-5)
                assert list(actual.score.top) == list(expected.score.top)
        assert torch.equal(given.cpu(), logits)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_is_not_finite_spoils_no_other(fault, temperature):
    logits = torch.randn(2, SIZE, generator=torch.manual_seed(0))
    logits[0, 5] = fault
    inputs = Sampler(SamplingParams(temperature=temperature, top_p=0.5, logprobs=2), [1]).input_at(
        0
    )
    broken, sound = sample_on_device(logits.to(HERE.device), [inputs, inputs])
    assert broken is None
    assert sound.token == sample(logits[1].numpy(), inputs).token


@pytest.mark.parametrize(("noise", "token"), [(0.0, 7), (np.nextafter(1, 0), 600)])
def test_the_ends_of_the_noise_fall_on_tokens_that_were_kept(noise, token):
    logits = torch.zeros(1, SIZE, device=HERE.device)
    logits[0, [7, 600]] = 1
    inputs = Sampler(SamplingParams(top_k=2), [1]).input_at(0)._replace(noise=noise)
    assert sample_on_device(logits, [inputs])[0].token == token


@pytest.mark.skipif(HERE.interpreted, reason="needs a GPU")
def test_sampling_stays_within_the_memory_that_the_pool_leaves_it():
    logits = torch.randn(64, 262144, device=HERE.device)
    params = SamplingParams(temperature=1, top_p=0.9, logprobs=5, logit_bias={3: 1.0})
    batch = [Sampler(params, [1]).input_at(1)._replace(allowed=np.arange(9999))] * len(logits)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sample_on_device(logits, batch)
    reserved = device.sampling_bytes(*logits.shape)
    assert reserved / 2 < torch.cuda.max_memory_allocated() - before < reserved

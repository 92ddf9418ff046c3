"""Unseeded speculation draws from the model's own distribution."""

import itertools
import random

import numpy as np
import pytest
import torch
from drafting import counts_of, engine_of, load, save_proposer
from tiny import save_tiny
from transformers import AutoModelForCausalLM, TopPLogitsWarper

from quantkit import SamplingParams
from quantkit.runtime import worker
from quantkit.runtime.sampling import rejection
from quantkit.runtime.sampling import sampler as sampling
from quantkit.runtime.sampling.filters import Candidates

PROMPT, TOP_P, ANSWERS = [3, 4, 3, 5, 6, 7, 0, 1, 2, 3, 4], 0.85, 3072


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("eight"), vocab_size=8)


@pytest.fixture(scope="module")
@torch.no_grad()
def expected(target):
    """By transformers, the probability of each pair of second and third tokens."""
    model = AutoModelForCausalLM.from_pretrained(target)
    answers = torch.tensor([*itertools.product(range(8), repeat=3)])
    logits = model(torch.cat([torch.tensor(PROMPT).expand(512, -1), answers], 1)).logits[:, -4:-1]
    steps = TopPLogitsWarper(TOP_P)(None, logits.flatten(0, 1)).softmax(-1)
    return steps.gather(1, answers.view(-1, 1)).view(8, 64, 3).prod(-1).sum(0).double()


def p_value(llm, expected, monkeypatch):
    """Of the chi-square test."""
    monkeypatch.setattr(sampling.secrets, "randbits", random.Random(0).getrandbits)
    params = SamplingParams(max_tokens=4, top_p=TOP_P, ignore_eos=True, n=128)
    answers = llm.generate([PROMPT] * (ANSWERS // 128), params)
    pairs = torch.tensor([8 * each.token_ids[1] + each.token_ids[2] for each in answers])
    seen, due = pairs.bincount(minlength=64), ANSWERS * expected
    assert not seen[due == 0].any()
    common = due >= 5  # the test holds only for such cells, so the others join the rarest of them
    rarest = due[common].argmin()[None]
    seen, due = (x[common].index_add(0, rarest, x[~common].sum()[None]) for x in (seen, due))
    statistic = ((seen - due) ** 2 / due).sum()
    return torch.special.gammaincc(torch.tensor((len(due) - 1) / 2), statistic / 2).item()


def speculating(tmp_path, target, kind, lengths):
    proposer = save_proposer(tmp_path, kind, target, draft_vocabulary=range(1, 7), vocab_size=8)
    return load(target, proposer, lengths, max_requests=100)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ngram", "itself", "unrelated", "eagle", "medusa"])
def test_answers_pass_a_chi_square_test(tmp_path, target, expected, monkeypatch, kind):
    llm = speculating(tmp_path, target, kind, (2,))
    assert p_value(llm, expected, monkeypatch) > 0.001
    assert counts_of(llm).accepted_tokens > ANSWERS / 20


def test_choosing_rows_by_what_was_drafted_adds_no_bias(tmp_path, target, expected, monkeypatch):
    llm = speculating(tmp_path, target, "unrelated", (2,))
    (policy,) = engine_of(llm).speculator.policies.values()
    policy.chance = lambda kind, confidence: confidence
    policy.keep = lambda rows, depth, chances, rooms: [
        (room - depth) * (chance > 0.2) for chance, room in zip(chances, rooms, strict=True)
    ]
    engine_of(llm).worker._row_sampler = worker._on_device
    assert p_value(llm, expected, monkeypatch) > 0.001
    assert ANSWERS / 5 < counts_of(llm).drafted_tokens < 2 * ANSWERS


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["unrelated", "eagle", "medusa"])
def test_the_test_fails_without_the_residual(tmp_path, target, expected, monkeypatch, kind):
    monkeypatch.setattr(rejection, "residual", lambda p, q: p)
    assert p_value(speculating(tmp_path, target, kind, (2,)), expected, monkeypatch) < 0.001


@pytest.mark.parametrize("p_ids", [None, [0, 2, 3, 5]])
@pytest.mark.parametrize("q_ids", [None, [1, 2, 5], [4]])
def test_a_draft_token_is_accepted_as_often_as_it_can_be_and_the_rest_makes_up_p(p_ids, q_ids):
    def distribution(ids, seed):
        weights = np.random.default_rng(seed).random(len(ids or range(6)), np.float32)
        dense = np.zeros(6)
        dense[ids or slice(None)] = weights / weights.sum()
        return Candidates(ids and np.array(ids), 3 * weights), dense

    (p, dense_p), (q, dense_q) = distribution(p_ids, 0), distribution(q_ids, 1)
    joint, draws = np.zeros((6, 6)), 500
    for token in np.flatnonzero(dense_q):
        for noise in (np.arange(draws) + 0.5) / draws:
            joint[token, rejection.verify(token, p, q, noise)] += dense_q[token] / draws
    assert joint.sum(0) == pytest.approx(dense_p, abs=2 / draws)
    assert joint.diagonal() == pytest.approx(np.minimum(dense_p, dense_q), abs=1 / draws)

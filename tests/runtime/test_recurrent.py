"""Models with recurrent state answer the same, to the bit, however their requests are run."""

import logging
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from drafting import counts_of, engine_of, load, save_proposer
from tiny import VOCABULARY, random_tokens, transformers_logits

from quantkit import QuantkitError, SamplingParams
from quantkit.kernels.backend import OneSequence
from quantkit.kernels.select import open_backend
from quantkit.models.draft import with_draft_vocabulary
from quantkit.models.model import Model
from quantkit.runtime.sampling.sampler import Sampler
from quantkit.runtime.server.metrics import make_registry

# The gated delta rule, the short convolution, Mamba2, and Mamba2 with no attention.
DELTA, NO_ATTENTION = "qwen3_5", "granitemoehybrid-no-attention"
each_kind = pytest.mark.parametrize("variant", [DELTA, "lfm2", "nemotron_h", NO_ATTENTION])
# With few tokens to choose from, even an untrained proposer is often right.
FEW = dict.fromkeys([10, 20, 30], 9)
GREEDY = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True, logprobs=2, logit_bias=FEW)
SHARED = random_tokens(50)
PROMPTS = [*(SHARED + random_tokens(n, n) for n in (20, 14, 31)), [5], SHARED[:17], SHARED[:32]]
REQUESTS = [
    GREEDY,
    replace(GREEDY, temperature=1, seed=0, n=2),
    replace(GREEDY, prompt_logprobs=1, priority=-1),
    replace(GREEDY, logit_bias={}),
    replace(GREEDY, temperature=1, seed=2, stop_token_ids=[30]),
    replace(GREEDY, priority=-1),
]


def answers_of(llm):
    answers, cache = llm.generate(PROMPTS, REQUESTS), engine_of(llm).scheduler.cache
    assert cache.pool.held == cache.swap.held == 0
    return [replace(each, index=0) for each in answers]


def check_preemption(llm, expected):
    """The requests arrive while one that is less urgent is being answered."""
    pieces = llm.stream(PROMPTS[0], replace(GREEDY, priority=1))
    begun = [next(pieces) for _ in range(15)]
    assert [replace(each, index=0) for each in llm.generate(PROMPTS, REQUESTS)] == expected
    assert [each.logprobs[0] for each in (*begun, *pieces)] == expected[0].logprobs


@pytest.fixture(scope="module")
def alone(tiny):
    """The answers with no other request, and nothing cached."""

    @cache
    def answer(variant):
        llm, answers = load(tiny(variant)), []
        for pair in zip(PROMPTS, REQUESTS, strict=True):
            engine_of(llm).reset()
            answers += [replace(each, index=0) for each in llm.generate(*pair)]
        return answers

    return answer


@each_kind
def test_answers_are_those_of_transformers(tiny, alone, variant):
    answer = alone(variant)[3]
    logits = transformers_logits(tiny(variant), answer.prompt_token_ids + answer.token_ids[:-1])
    scores = logits.log_softmax(-1)
    found = answer.prompt_logprobs + answer.logprobs
    expected = [float(row[each.token_id]) for row, each in zip(scores, found, strict=True)]
    assert [each.logprob for each in found] == pytest.approx(expected, abs=0.03)


@each_kind
@pytest.mark.parametrize("budget", [512, 13])
def test_batches_chunks_and_the_prefix_cache_change_no_answer(tiny, alone, variant, budget):
    llm = load(tiny(variant), kv_memory="8MB")
    engine_of(llm).worker.pool.fill_(0xFF)
    engine_of(llm).scheduler.budget = budget
    assert answers_of(llm) == alone(variant)
    first = counts_of(llm).cached_tokens
    assert answers_of(llm) == alone(variant)
    assert first
    assert counts_of(llm).cached_tokens - first == 64 + 2 * 48 + 16 + 16


@each_kind
@pytest.mark.parametrize("swap", [True, False])
def test_preemption_changes_no_answer(tiny, alone, variant, swap):
    llm = load(tiny(variant), blocks=8, states=4, max_requests=3)
    engine_of(llm).scheduler.cache.swap.size *= swap
    check_preemption(llm, alone(variant))
    assert counts_of(llm).swapped if swap else counts_of(llm).dropped


@each_kind
def test_later_turns_hit_with_or_without_the_last_answer(tiny, variant):
    llm, cold = load(tiny(variant)), load(tiny(variant))

    def hit(prompt):
        before, answers = counts_of(llm).cached_tokens, llm.generate(prompt, GREEDY)
        engine_of(cold).reset()
        assert answers == cold.generate(prompt, GREEDY)
        return counts_of(llm).cached_tokens - before, prompt + answers[0].token_ids

    _, chat = hit(SHARED)
    assert hit(chat + random_tokens(20, 1))[0] == 80
    assert hit(SHARED[:-4] + random_tokens(20, 2))[0] == 32


@pytest.mark.parametrize(
    ("variant", "kind"),
    [
        *((DELTA, kind) for kind in ("ngram", "itself", "llama", "eagle", "medusa")),
        *((NO_ATTENTION, kind) for kind in ("ngram", "itself", "eagle")),
        ("nemotron_h", "lfm2"),
        ("llama", DELTA),
        ("gemma3", NO_ATTENTION),
    ],
)
def test_speculation_changes_no_answer(tiny, alone, tmp_path, variant, kind):
    own = kind in ("ngram", "itself", "eagle", "medusa")
    proposer = save_proposer(tmp_path, kind, tiny(variant)) if own else tiny(kind)
    llm = load(tiny(variant), proposer, (4, 1, 0, 16), max_requests=3)
    check_preemption(llm, alone(variant))
    assert answers_of(llm) == alone(variant)  # from snapshots that were saved among draft tokens
    counts = counts_of(llm)
    assert counts.swapped
    assert 0.8 * (kind == "itself") < counts.acceptance_rate < 1


@pytest.mark.parametrize("kind", ["ngram", "itself"])
@pytest.mark.parametrize("states", [4, 6])
def test_drafts_make_do_with_the_room_that_there_is(tiny, alone, tmp_path, kind, states):
    proposer = save_proposer(tmp_path, kind, tiny(DELTA))
    llm = load(tiny(DELTA), proposer, (16,), blocks=12, states=states)
    assert answers_of(llm) == alone(DELTA)
    assert counts_of(llm).drafted_tokens


@pytest.mark.parametrize("variant", ["llama", DELTA])
@pytest.mark.parametrize("pool", [{}, {"blocks": 14, "states": 6}], ids=str)
def test_a_recurrent_draft_model_sees_its_whole_context(tiny, monkeypatch, variant, pool):
    llm, seen = load(tiny(variant), tiny(DELTA), (3, 2, 3, *[0] * 5), **pool), []
    sample_draft = Sampler.sample_draft

    def record(sampler, row, draft_vocabulary, draft):
        seen.append((sampler._tokens + [each.token for each in draft], row.copy()))
        return sample_draft(sampler, row, draft_vocabulary, draft)

    monkeypatch.setattr(Sampler, "sample_draft", record)
    for _ in range(2):
        answers_of(llm)
    backend = open_backend(with_draft_vocabulary(Model(tiny(DELTA)), torch.arange(VOCABULARY)))
    whole = OneSequence(backend, 128)
    assert len(seen) > 30
    for tokens, row in seen:
        assert np.array_equal(row, backend.logits(backend.forward([whole.chunk(tokens, 0, 1)]))[0])


def test_a_recurrent_draft_model_reads_a_chats_earlier_prompts_once(tiny, monkeypatch):
    llm, starts = load(tiny(), tiny(DELTA), (2,)), []
    backend = engine_of(llm).speculator.proposer._backend
    forward = backend.forward
    monkeypatch.setattr(backend, "forward", lambda x: starts.append(x[0].start) or forward(x))
    (answer,) = llm.generate(random_tokens(100), GREEDY)
    assert starts[0] == 0 < 100 <= min(starts[1:])
    starts.clear()
    llm.generate(answer.prompt_token_ids + answer.token_ids + [7] * 9, GREEDY)
    assert starts[0] == 80 < 149 <= min(starts[1:])


def test_each_timed_row_saves_a_state_of_its_own(tiny, monkeypatch):
    backend_type, timed = type(engine_of(load(tiny(DELTA))).worker.backend), []
    forward = backend_type.forward
    monkeypatch.setattr(backend_type, "forward", lambda *x: timed.append(x[1]) or forward(*x))
    load(tiny(DELTA), "ngram")
    assert max(len(chunks[0].tokens) for chunks in timed) >= 8
    for (chunk,) in timed:
        assert len({*chunk.state.saves.values()}) == len(chunk.tokens)


@pytest.mark.parametrize("speculate", [None, "ngram"])
def test_whatever_is_accepted_finishes(tiny, speculate):
    llm, params = load(tiny(DELTA), speculate, blocks=3, states=1), replace(GREEDY, n=2)
    prompts = [SHARED[:length] for length in (47, 33, 32, 17, 1)]
    expected = load(tiny(DELTA), max_model_len=48).generate(prompts, params)
    assert llm.generate(prompts, params) == expected
    with pytest.raises(QuantkitError, match="maximum context length is 48"):
        llm.generate(SHARED[:48], params)


@pytest.mark.parametrize(
    ("variant", "draft"), [(DELTA, None), (NO_ATTENTION, None), ("llama", DELTA)]
)
def test_the_least_pool_is_what_the_error_says(tiny, variant, draft):
    folders = tiny(variant), draft and tiny(draft)
    with pytest.raises(QuantkitError, match="and their recurrent state take") as error:
        load(*folders, kv_memory=1000)
    least = int(re.search(r"take ([\d,]+)", str(error.value))[1].replace(",", ""))
    assert len(load(*folders, kv_memory=least).generate([5], GREEDY)[0].token_ids) == 15
    with pytest.raises(QuantkitError, match="too small"):
        load(*folders, kv_memory=least - 1)


def test_start_up_and_the_metrics_tell_of_states(tiny, caplog):
    caplog.set_level(logging.INFO, "quantkit")
    llm = load(tiny(DELTA), blocks=6, states=4)
    assert "The pool holds up to 4 of them" in caplog.text
    metric, stream = make_registry(engine_of(llm)).get_sample_value, llm.stream(SHARED[:44], GREEDY)
    next(stream)
    state = engine_of(llm).worker.backend.state_blocks
    names = "state_blocks", "state_snapshots", "kv_blocks_used", "kv_blocks_cached"
    assert [metric(f"quantkit_{name}") for name in names] == [state, 1, state + 3, state]
    stream.close()
    engine_of(llm).step()
    assert metric("quantkit_kv_blocks_used") == 0


@pytest.mark.slow
@pytest.mark.parametrize("variant", [DELTA, NO_ATTENTION])
def test_the_reference_back_end_rolls_back_and_hits(tiny, alone, monkeypatch, variant):
    expected = alone(variant)[0].token_ids
    monkeypatch.setenv("QUANTKIT_KERNELS", "reference")
    llm = load(tiny(variant), "ngram")
    assert [llm.generate(PROMPTS[0], GREEDY)[0].token_ids for _ in range(2)] == [expected] * 2
    assert counts_of(llm).cached_tokens == 64
    assert 0 < counts_of(llm).accepted_tokens < counts_of(llm).drafted_tokens

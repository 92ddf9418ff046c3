"""Models with recurrent state on several ranks, against one process."""

from dataclasses import replace

import pytest
import torch
from drafting import counts_of, engine_of, load
from ranks import alone, logits_of, on_threads
from tiny import random_tokens

from quantkit import SamplingParams
from quantkit.models.model import Model
from quantkit.runtime.parallel.estimate import estimate_rank
from quantkit.runtime.parallel.layout import Layout

NO_ATTENTION = "granitemoehybrid-no-attention"
FEW = dict.fromkeys([10, 20, 30], 9)  # so that drafts are accepted
GREEDY = SamplingParams(max_tokens=30, temperature=0, ignore_eos=True, logprobs=1, logit_bias=FEW)
PROMPTS = [random_tokens(length) for length in (200, 3, 40, 70, 33)]


# The four stages of Nemotron-H have a state, nothing at all, attention, and a state.
@pytest.mark.parametrize("build", ["portable", "reference"])
@pytest.mark.parametrize(
    ("variant", "layout"),
    [("nemotron_h", Layout(pp=4)), ("qwen3_5", Layout(tp=2)), (NO_ATTENTION, Layout(pp=2))],
    ids=str,
)
def test_ranks_may_differ_in_what_they_keep(tiny, monkeypatch, variant, layout, build):
    monkeypatch.setenv("QUANTKIT_KERNELS", build)
    model = Model(tiny(variant))
    with on_threads(model, layout) as executor:
        found = logits_of(executor)
    torch.testing.assert_close(found, logits_of(alone(model)), atol=5e-3 * (layout.tp > 1), rtol=0)


def test_the_states_of_the_stages_add_up_to_the_models(tiny):
    model = Model(tiny("nemotron_h"))
    sizes = [estimate_rank(model, Layout(pp=4), i)["state_bytes_per_sequence"] for i in range(4)]
    half = 4 * (8 * 16 * 24 + 3 * 256)  # the heads' matrices, and the convolution's padded inputs
    assert sizes == [half, half, 0, 0]


@pytest.mark.slow
@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(
    ("variant", "layout"), [("nemotron_h", {"pp": 3}), ("qwen3_5", {"tp": 2})], ids=str
)
def test_swaps_snapshots_and_drafts_change_no_answer(tiny, variant, layout):
    expected = load(tiny(variant)).generate(PROMPTS, GREEDY)
    with load(tiny(variant), tiny(variant), (3, 0, 5), max_requests=3, **layout) as llm:
        waiting = llm.stream(PROMPTS[3], replace(GREEDY, priority=1))
        begun = next(waiting)
        answers = llm.generate(PROMPTS, GREEDY)
        assert [each.logprobs[0] for each in (begun, *waiting)] == answers[3].logprobs
        assert llm.generate(PROMPTS, GREEDY) == answers
        counts = counts_of(llm)
        assert counts.swapped
        assert counts.cached_tokens
        assert counts.acceptance_rate > 0.7
        assert engine_of(llm).scheduler.cache.pool.held == 0
    assert [each.token_ids for each in answers] == [each.token_ids for each in expected]
    assert answers == expected or "tp" in layout


@pytest.mark.slow
@pytest.mark.usefixtures("forked_ranks")
def test_a_request_may_be_cancelled_while_its_drafts_are_in_a_pipeline(tiny):
    folder = tiny("qwen3_5")
    with load(folder, folder, pp=2) as llm:
        engine, pairs = engine_of(llm), [[(prompt, GREEDY)] for prompt in PROMPTS[1:3]]
        cancelled, kept = map(engine.make_request, pairs)
        for request in cancelled, kept:
            engine.add_request(request)
        while not any(cancelled.sequences[0] in plan.drafts for plan in engine._in_flight):
            engine.step()
        engine.abort_request(cancelled)
        while not kept.outputs:
            engine.step()
        assert engine.scheduler.cache.pool.held == 0
    assert [kept.next_output()] == load(folder).generate(PROMPTS[2], GREEDY)

"""Engines on real processes, against one process. Each test starts its ranks once."""

import signal
from dataclasses import replace
from multiprocessing import active_children

import psutil
import pytest
import torch
from checkpoints import kl, rewrite, with_kv_scales
from drafting import counts_of, engine_of, load, save_proposer
from ranks import alone, logits_of
from tiny import random_tokens, save_tiny

from quantkit import LLM, QuantkitError, SamplingParams
from quantkit.models.model import Model

pytestmark = pytest.mark.slow

PROMPTS = [random_tokens(length, seed) for seed, length in enumerate((150, 3, 40, 17, 64, 33))]
PROMPTS += [PROMPTS[0][:100], [5, 6, 7] * 9]
GREEDY = SamplingParams(max_tokens=48, temperature=0, ignore_eos=True, logprobs=2)
PARAMS = [GREEDY, replace(GREEDY, temperature=1, seed=3, n=2), replace(GREEDY, prompt_logprobs=1)]
PARAMS = [replace(PARAMS[i % 3], priority=i % 2) for i in range(len(PROMPTS))]
BLOCKS = 16
LAYOUTS = {
    "tp": {"tp": 2},
    "pp": {"pp": 2},
    "sp": {"tp": 2, "sp": True},
    "tp-pp": {"tp": 2, "pp": 2},
}


def crowded(folder, speculate, **layout):
    """With a pool so small that requests are preempted, and drafts of scripted lengths."""
    ranks = layout.get("tp", 1) * layout.get("pp", 1)
    single = engine_of(load(folder, speculate))
    beside = getattr(single.speculator.proposer, "block_bytes", 0)
    size = BLOCKS * (single.worker.backend.block_bytes // ranks + beside)
    return load(folder, speculate, (3, 0, 5, 1), kv_memory=size, **layout)


def run_crowded(llm):
    answers, counts = llm.generate(PROMPTS, PARAMS), counts_of(llm)
    assert counts.swapped
    assert counts.drafted_tokens
    assert counts.cached_tokens
    assert engine_of(llm).scheduler.cache.pool.held == 0
    return answers


def scores(answers):
    listed = (each for one in answers for each in (*(one.prompt_logprobs or ()), *one.logprobs))
    return torch.tensor([each.logprob for each in listed])


def worker_processes():
    children = psutil.Process().children()
    return [child for child in children if "quantkit.runtime.parallel" in child.cmdline()]


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_float_model_answers_as_in_one_process(tiny, name):
    expected = LLM(tiny(), threads=1).generate(PROMPTS, PARAMS)
    with crowded(tiny(), "ngram", **LAYOUTS[name]) as llm:
        answers = run_crowded(llm)
        assert len(active_children()) == (3 if name == "tp-pp" else 1)
    assert not active_children()
    assert [each.token_ids for each in answers] == [each.token_ids for each in expected]
    torch.testing.assert_close(
        scores(answers), scores(expected), atol=5e-3 * (name != "pp"), rtol=0
    )


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(
    ("name", "proposer"), [("tp", "medusa"), ("pp", "eagle"), ("sp", "ngram"), ("tp-pp", "itself")]
)
def test_a_quantized_model_answers_as_in_one_process(quantized, tmp_path, name, proposer):
    folder = quantized("llama-mha-tied")
    with crowded(folder, save_proposer(tmp_path, proposer, folder), **LAYOUTS[name]) as llm:
        answers, engine = run_crowded(llm), engine_of(llm)
        if proposer == "itself":
            assert counts_of(llm).acceptance_rate > 0.7
        logits = logits_of(engine.worker.backend)
        engine.reset()
        engine.speculator = None
        one_by_one = [a for pair in zip(PROMPTS, PARAMS, strict=True) for a in llm.generate(*pair)]
    assert [replace(each, index=0) for each in answers] == [
        replace(each, index=0) for each in one_by_one
    ]
    assert kl(logits_of(alone(Model(folder))), logits) < 0.01
    if name == "pp":
        assert answers == LLM(folder, threads=1).generate(PROMPTS, PARAMS)


@pytest.fixture
def interruptible():
    """A shell's background jobs ignore SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
def test_a_pipeline_overlaps_its_steps_and_outlives_interruptions(tiny, monkeypatch):
    folder = tiny("gpt2")
    expected = LLM(folder, threads=1).generate(PROMPTS, GREEDY)
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    earlier = psutil.Process().net_connections()
    with LLM(folder, threads=1, pp=2) as llm:
        assert handlers == [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))]
        for process in psutil.Process(), *worker_processes():
            opened = {*process.net_connections()} - {*earlier}
            assert {each.laddr.ip for each in opened} == {"127.0.0.1"}
        executor, in_flight = engine_of(llm).worker.backend, []
        forward = executor.forward

        def watched(chunks):
            in_flight.append(executor._started)
            if len(in_flight) == 9:
                signal.raise_signal(signal.SIGINT)
            return forward(chunks)

        monkeypatch.setattr(executor, "forward", watched)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPTS, GREEDY)
        assert llm.generate(PROMPTS, GREEDY) == expected
        assert in_flight.count(2) > 0.9 * len(in_flight)

        stream = llm.stream(PROMPTS[1], GREEDY)
        next(stream)
        worker_processes()[0].kill()
        for call in lambda: list(stream), lambda: llm.generate(PROMPTS[1], GREEDY):
            with pytest.raises(QuantkitError, match="Rank 1 was killed"):
                call()


def test_a_mistake_that_another_rank_finds_is_reported_by_the_first(tiny, tmp_path):
    folder = with_kv_scales(tiny(), tmp_path / "scaled", 0.01)
    rewrite(folder, lambda stored: stored["model.layers.0.self_attn.k_scale"].zero_())
    with pytest.raises(QuantkitError, match=r"Rank 1 .* model.layers.0.self_attn.k_scale .* is 0"):
        LLM(folder, pp=2)
    assert not worker_processes()


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(("variant", "groups"), [("llama-mha-tied", 1), ("gpt_oss", 2)])
def test_the_gpu_kernels_run_with_the_librarys_collectives(tiny, monkeypatch, variant, groups):
    pytest.importorskip("triton", reason="Triton runs only on Linux")
    if torch.cuda.is_available():
        pytest.skip("Triton interprets only where there is no GPU")
    pytest.importorskip("interpreter").hasten(monkeypatch)
    pieces, folder = (6, 1), tiny(variant)
    expected = logits_of(alone(Model(folder)), pieces)
    monkeypatch.setenv("QUANTKIT_KERNELS", "triton")
    with LLM(folder, tp=2, pp=2, sp=True, kv_memory="100kB") as llm:
        backend = engine_of(llm).worker.backend
        assert "Triton" in backend.name
        torch.testing.assert_close(logits_of(backend, pieces, groups), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 5}, "has 4 attention heads"),
        ({"pp": 3}, "has 2 layers"),
        ({"pp": 2, "sp": True}, "Give --tp 2 or more"),
        ({"sp": True}, "Give --tp 2 or more"),
        ({"tp": 0}, "tp"),
        ({"pp": 1.5}, "pp"),
        ({"tp": 2, "kv_cache": "fp4"}, "no KV cache type"),
        ({"tp": 2, "speculate": "/no/such/folder"}, "no folder"),
    ],
)
def test_mistakes_show_before_any_rank_starts(tiny, monkeypatch, options, message):
    monkeypatch.setattr("quantkit.distributed.worker_group.LocalRanks", None)
    with pytest.raises(QuantkitError, match=message):
        LLM(tiny(), **options)


def test_a_cut_that_the_kernels_cannot_take_is_refused(quantized, tmp_path):
    folder = quantized(save_tiny(tmp_path, head_dim=48))
    with pytest.raises(QuantkitError, match=r"o_proj at its inputs 0 and 48.* another --tp"):
        LLM(folder, tp=4)


def test_options_must_call_for_as_many_ranks_as_torchrun_started(tiny, monkeypatch):
    given = {"RANK": 0, "WORLD_SIZE": 3, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 3, "MASTER_PORT": 0}
    for name, value in given.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(QuantkitError, match="started 3 ranks, and the options call for 2"):
        LLM(tiny(), tp=2)
    assert LLM(tiny()).generate([5], SamplingParams(max_tokens=1))

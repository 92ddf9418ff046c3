"""Models that have no kernels, served by transformers behind the same engine."""

import logging
import shutil
from dataclasses import replace

import pytest
import torch
from any_tiny import EXAMPLES, save_any
from checkpoints import edit_json
from click.testing import CliRunner
from tiny import load_in_transformers, random_tokens

from quantkit import LLM, QuantkitError, SamplingParams, evaluate
from quantkit.cli import main
from quantkit.kernels.backend import OneSequence
from quantkit.kernels.general.decoder import Decoder, cache_sizes
from quantkit.kernels.select import open_any, open_backend

GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logprobs=1)


@pytest.fixture(scope="module")
def opt(tmp_path_factory):
    return save_any(tmp_path_factory.mktemp("opt"), "opt", num_hidden_layers=2)


@torch.no_grad()
def assert_greedy(model, answer):
    """Each token is the likeliest in one whole forward pass of transformers, with no cache."""
    tokens, count = answer.prompt_token_ids + answer.token_ids, len(answer.token_ids)
    rows = model(torch.tensor([tokens[:-1]]), use_cache=False).logits[0, -count:].log_softmax(-1)
    chosen = rows[range(count), answer.token_ids]
    torch.testing.assert_close(chosen, rows.amax(-1), atol=1e-4, rtol=0)
    assert [each.logprob for each in answer.logprobs] == pytest.approx(chosen.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    "kind",
    [
        "cohere2",  # sliding windows
        "mamba",  # a cache that takes one token at a time
        "bamba",  # which must be told the positions
        "recurrent_gemma",  # with a state in its modules, which another sequence would overwrite
    ],
)
def test_answers_are_those_of_transformers_however_they_are_run(tmp_path, kind):
    folder = save_any(tmp_path, kind)
    model, shared = load_in_transformers(folder), random_tokens(40)
    # More than a step's tokens, so that a prompt is cut into chunks.
    prompts = [[*shared, 7], [*shared, 8, 9], [5], random_tokens(230, 1), random_tokens(230, 2)]
    with LLM(folder, threads=1) as llm:
        for answer in llm.generate(prompts, GREEDY) + llm.generate(shared, replace(GREEDY, n=2)):
            assert_greedy(model, answer)


def test_preempted_requests_go_on_where_they_were(opt):
    block_bytes = open_backend(open_any(opt)).block_bytes
    model, prompts = load_in_transformers(opt), [random_tokens(14, seed) for seed in range(4)]
    with LLM(opt, threads=1, kv_memory=5 * block_bytes) as llm:
        for answer in llm.generate(prompts, replace(GREEDY, max_tokens=30)):
            assert_greedy(model, answer)
        counts = llm._sync.engine.scheduler.counts
        assert counts.swapped + counts.dropped


@pytest.mark.parametrize("kind", ["opt", "mamba"])
def test_the_pool_bounds_the_caches_of_transformers(tmp_path, kind):
    token, state = cache_sizes(open_any(folder := save_any(tmp_path, kind)))
    prompts, each = [[*random_tokens(60), last] for last in range(8)], 80 * token + state
    with LLM(folder, threads=1, kv_memory=5 * each // 2) as llm:
        llm.generate(prompts, GREEDY)
        counts = llm._sync.engine.scheduler.counts
    assert counts.cached_tokens == 0
    assert counts.steps >= len(prompts) / 3 * GREEDY.max_tokens  # no more than three ran at once


def test_tensors_that_the_config_leaves_out_are_named(opt, tmp_path, caplog):
    edit_json(shutil.copytree(opt, tmp_path / "cut") / "config.json", num_hidden_layers=1)
    with LLM(tmp_path / "cut", threads=1):
        assert "also hold model.decoder.layers.1." in caplog.text


def test_a_decoded_token_is_computed_once(opt, monkeypatch):
    with LLM(opt, threads=1) as llm:
        run, lengths = Decoder.run, []

        def counted(decoder, tokens, *rest):
            lengths.append(tokens.numel())
            return run(decoder, tokens, *rest)

        monkeypatch.setattr(Decoder, "run", counted)
        llm.generate([random_tokens(20), random_tokens(9, 1)], GREEDY)
    assert sum(lengths) == 20 + 9 + 2 * (GREEDY.max_tokens - 1)


def test_weights_that_do_not_fit_in_memory_give_the_same_logits(opt):
    def logits(budget):
        backend = open_backend(open_any(opt), "cpu", 1, budget=budget)
        chunk = OneSequence(backend, 20).chunk(random_tokens(20), 0, 20)
        return backend.logits(backend.forward([chunk]))

    assert logits(0).equal(logits(None))


def test_it_says_so_once(opt, caplog):
    caplog.set_level(logging.INFO)
    with LLM(opt, threads=1) as llm:
        llm.generate(["a", "b"], GREEDY)
    assert caplog.text.count("runs on transformers, slowly") == 1


def test_eval_agrees_with_the_kernels(tiny, monkeypatch):
    options = {"data": EXAMPLES / "held-out.txt", "seq_len": 64, "windows": 3, "threads": 1}
    native = evaluate(tiny("gemma2"), **options)  # whose head has a soft cap
    monkeypatch.setenv("QUANTKIT_KERNELS", "transformers")
    general = evaluate(tiny("gemma2"), base=tiny("gemma2"), **options)
    assert "transformers" in general.kernels
    assert general.perplexity == pytest.approx(native.perplexity, rel=1e-3)
    assert general.kl == 0


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"kv_cache": "int8"}, "--kv-cache int8"),
        ({"speculate": "ngram"}, "--speculate"),
        ({"tp": 2}, "--tp"),
        ({"adapter": "any"}, "adapter"),
    ],
)
def test_options_that_need_kernels_are_refused(opt, options, named):
    with pytest.raises(QuantkitError, match=named):
        LLM(opt, **options)


@pytest.mark.parametrize(
    "words",
    [
        ["export", "--format", "dense"],
        ["finetune", "--method", "qlora", "--data", str(EXAMPLES / "answers.jsonl")],
        ["train-draft"],
    ],
    ids=lambda words: words[0],
)
def test_commands_that_need_a_family_are_refused(opt, tmp_path, words):
    result = CliRunner().invoke(main, [words[0], str(opt), *words[1:], "-o", str(tmp_path / "out")])
    assert result.exit_code == 2
    assert "has no family" in " ".join(result.stderr.split())
    assert not list(tmp_path.iterdir())

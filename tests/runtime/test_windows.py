"""Layers with a sliding window free their old blocks, and no answer changes."""

import json
import logging
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner
from drafting import counts_of, engine_of, load, save_proposer
from tiny import random_tokens, save_tiny, transformers_logits
from windows import read_in_windows

from quantkit import QuantkitError, SamplingParams
from quantkit.cli import main
from quantkit.kernels.cpu import library
from quantkit.kernels.layer_groups import ONE_GROUP, LayerGroups
from quantkit.kernels.select import open_backend
from quantkit.models.layers import Attention
from quantkit.models.model import Model
from quantkit.models.ops import BlockTable, Chunk

GREEDY = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True, logprobs=1)
NARROW = replace(GREEDY, logit_bias=dict.fromkeys([10, 20, 30], 9))  # so that drafts are accepted
LONG = {"max_position_embeddings": 4096, "sliding_window": 40}
MODELS = {"mistral": LONG, "gemma3": LONG | {"num_hidden_layers": 4, "sliding_window_pattern": 4}}


@pytest.fixture(scope="module", params=MODELS)
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def folder(variant, tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp(variant), variant, **MODELS[variant])


@pytest.fixture(scope="module")
def whole(folder):
    """An engine that frees nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LayerGroups, "by_window", lambda *_: ONE_GROUP)
        return load(folder)


def groups_of(model):
    return LayerGroups.by_window(model.spec.attentions, model.spec.context)


@pytest.mark.parametrize(
    ("layers", "context", "windows"),
    [
        ([(None, 8)] * 3, 999, (None,)),
        ([(64, 8)] * 3, 999, (64,)),
        ([(64, 8), (None, 8)] * 3, 64, (None,)),
        ([(64, 8), (None, 8)] * 12, 999, (None, 64)),
        ([*[(64, 8)] * 29, *[(None, 8)] * 5], 999, (None, *[64] * 6)),
        ([*[(64, 8)] * 10, *[(None, 4)] * 4], 999, (None, *[64] * 5)),
        ([(16, 8), (None, 8), (64, 8)], 999, (None, 64, 16)),
    ],
)
def test_groups_are_few_and_nearly_equal(layers, context, windows):
    layers = [Attention(str(i), i, 8, kv, 16, 1, window=w) for i, (w, kv) in enumerate(layers)]
    groups, sizes = LayerGroups.by_window(layers, context), [each.kv_width for each in layers]
    assert groups.windows == windows
    assert groups.lay_out(layers, sizes)[1] * len(groups) < 1.05 * sum(sizes)


@pytest.mark.slow
@pytest.mark.parametrize("build", [*library.available(), "reference"])
@pytest.mark.parametrize("kv_cache", ["float", "int8"])
def test_kernels_need_no_block_outside_the_window(folder, monkeypatch, build, kv_cache):
    monkeypatch.setenv("QUANTKIT_KERNELS", build)
    model, tokens, pieces = Model(folder), random_tokens(330), (54, 1, 1, 31, 200, 8, 1, 34)

    def logits(groups):
        backend = open_backend(model, "cpu", 1, kv_cache, groups)
        return read_in_windows(backend, groups, tokens, pieces)

    assert torch.equal(logits(groups_of(model)), logits(ONE_GROUP))


@pytest.mark.parametrize("build", ["portable", "reference"])
def test_a_chunk_that_lacks_a_table_or_part_of_its_window_is_refused(tiny, monkeypatch, build):
    monkeypatch.setenv("QUANTKIT_KERNELS", build)
    model = Model(tiny("gemma3"))  # its window is 8
    backend = open_backend(model, "cpu", 1, groups=groups_of(model))
    backend.allocate(3)
    tables = [BlockTable(0, [0, 1]), BlockTable(1, [2])]
    backend.forward([Chunk([5], 23, tables=tables)])
    with pytest.raises(ValueError, match="out of range"):
        backend.forward([Chunk([5], 22, tables=tables)])
    with pytest.raises(ValueError, match="1 block tables for 2 groups"):
        backend.forward([Chunk([5], 0, [0])])


def test_a_sequence_far_longer_than_the_pool_answers_as_transformers_does(folder, whole):
    llm, prompt = load(folder, blocks=55), random_tokens(1700)  # for 880 tokens of every layer
    engine_of(llm).worker.pool.fill_(0xFF)
    (answer,) = llm.generate(prompt, GREEDY)
    assert [answer] == whole.generate(prompt, GREEDY)
    logits = transformers_logits(folder, prompt + answer.token_ids[:-1])[len(prompt) - 1 :]
    assert answer.token_ids == logits.argmax(-1).tolist()


def test_layers_may_differ_in_their_heads_and_read_an_earlier_layers_cache(tmp_path):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    layers = {"layer_types": kinds, "num_hidden_layers": 6, "num_kv_shared_layers": 2}
    folder = save_tiny(tmp_path, "gemma4", **LONG, **layers)
    llm, prompt = load(folder, blocks=42), random_tokens(900)  # for 672 tokens of every layer
    (answer,) = llm.generate(prompt, GREEDY)
    logits = transformers_logits(folder, prompt + answer.token_ids[:-1])[len(prompt) - 1 :]
    expected = logits.log_softmax(-1).amax(-1).tolist()
    assert [each.logprob for each in answer.logprobs] == pytest.approx(expected, abs=0.03)


def test_the_context_is_the_longest_that_fits(folder, variant, caplog):
    caplog.set_level(logging.INFO, "quantkit")
    llm = load(folder, blocks=45)
    # A window of 40 and a step of 512 take 36 blocks.
    context = {"mistral": 4096, "gemma3": (4 * 45 - 3 * 36) * 16}[variant]
    assert f"for 720 tokens. Context: {context:,} tokens" in caplog.text
    assert "holds 1 of the whole context" in caplog.text
    (answer,) = llm.generate(random_tokens(context - 3), GREEDY)
    assert (len(answer.token_ids), counts_of(llm).swapped + counts_of(llm).dropped) == (3, 0)
    with pytest.raises(QuantkitError, match="maximum context length"):
        llm.generate(random_tokens(context), GREEDY)


def test_later_turns_and_shared_system_prompts_hit(folder, whole):
    llm, system = load(folder, blocks=60), random_tokens(900)

    def hit(prompt):
        before, answers = counts_of(llm).cached_tokens, llm.generate(prompt, GREEDY)
        assert answers == whole.generate(prompt, GREEDY)
        return counts_of(llm).cached_tokens - before, prompt + answers[0].token_ids

    _, chat = hit(system + random_tokens(30, 1))
    assert hit(chat + random_tokens(200, 2))[0] == 960
    assert hit(system + random_tokens(30, 3))[0] == 896


PROMPTS = [random_tokens(length, length) for length in (90, 17, 64, 100, 70, 1)]


@pytest.mark.parametrize("swap", [True, False])
def test_preemption_changes_no_answer(folder, whole, swap):
    llm, params = load(folder, blocks=12), replace(GREEDY, max_tokens=70, n=2)
    engine_of(llm).scheduler.cache.swap.size *= swap
    assert llm.generate(PROMPTS, params) == whole.generate(PROMPTS, params)
    assert counts_of(llm).swapped if swap else counts_of(llm).dropped


@pytest.mark.parametrize(
    "kind",
    ["ngram", "itself", *(pytest.param(x, marks=pytest.mark.slow) for x in ("eagle", "medusa"))],
)
def test_speculation_changes_no_answer(folder, whole, tmp_path, kind):
    llm = load(folder, save_proposer(tmp_path, kind, folder), (16, 0, 3), blocks=12)
    params = replace(NARROW, max_tokens=70, n=2)
    assert llm.generate(PROMPTS, params) == whole.generate(PROMPTS, params)
    counts = counts_of(llm)
    assert counts.swapped
    assert counts.acceptance_rate > (0.9 if kind == "itself" else 0)
    assert kind == "itself" or counts.acceptance_rate < 1


@pytest.mark.slow
@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}], ids=str)
def test_ranks_free_blocks_together(folder, variant, whole, layout):
    prompts = [random_tokens(1100), *PROMPTS]
    # Room for 800 tokens. A stage's blocks are no smaller where each layer is a group.
    share = 1 if "pp" in layout and variant == "gemma3" else 2
    size = engine_of(whole).worker.backend.block_bytes * 50 // share
    with load(folder, "ngram", kv_memory=size, **layout) as llm:
        answers = llm.generate(prompts, NARROW)
    assert [x.token_ids for x in answers] == [x.token_ids for x in whole.generate(prompts, NARROW)]


def test_inspect_tells_the_least_pool_that_holds_the_context(folder, variant):
    facts = json.loads(CliRunner().invoke(main, ["inspect", str(folder), "--json"]).stdout)
    window, share = facts["window"], {"mistral": 0, "gemma3": 1 / 4}[variant]
    assert window["kv_bytes_per_token_beyond"] == facts["kv_bytes_per_token"] * share
    size = window["kv_bytes_per_context"]
    assert engine_of(load(folder, kv_memory=size)).context == 4096
    assert engine_of(load(folder, kv_memory=size - 1)).context < 4096
    assert "40 tokens, in" in CliRunner().invoke(main, ["inspect", str(folder)]).stdout


def test_inspect_counts_the_padding_of_large_blocks(tmp_path):
    folder = save_tiny(tmp_path, "gemma3", head_dim=256, **MODELS["gemma3"])
    facts = json.loads(CliRunner().invoke(main, ["inspect", str(folder), "--json"]).stdout)
    engine = engine_of(load(folder, kv_memory=facts["window"]["kv_bytes_per_context"]))
    assert (engine.context, engine.worker.backend.block_bytes % 32768) == (4096, 4096)

"""Speculation changes no answer, and each proposer sees the context that it should."""

import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from checkpoints import with_kv_scales
from drafting import counts_of, engine_of, load, save_proposer
from hypothesis import given
from hypothesis import strategies as st
from tiny import VOCABULARY, random_tokens, save_tiny
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import quantkit
from quantkit import LLM, QuantkitError, SamplingParams
from quantkit.kernels.select import open_backend
from quantkit.models.draft import open_heads, with_draft_vocabulary
from quantkit.models.model import Model
from quantkit.models.ops import Chunk
from quantkit.runtime import worker
from quantkit.runtime.cache.sequence import CachedSequence
from quantkit.runtime.sampling.sampler import Sampler
from quantkit.runtime.speculation import lookup
from quantkit.runtime.speculation.lookup import Lookup, longest_match

KINDS = ["ngram", "itself", "similar", "unrelated", "eagle", "medusa", "eagle3"]
GREEDY = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)
# With few tokens to choose from, even an untrained proposer is often right.
NARROW = replace(GREEDY, logit_bias=dict.fromkeys([10, 20, 30], 9), logprobs=2)
PENALISED = replace(NARROW, repetition_penalty=1.2, frequency_penalty=0.3, presence_penalty=0.5)
REQUESTS = [
    GREEDY,
    NARROW,
    PENALISED,
    replace(NARROW, temperature=1, seed=0, n=2),
    replace(PENALISED, temperature=0.8, seed=1, top_k=5, top_p=0.9, prompt_logprobs=1),
    replace(NARROW, stop_token_ids=[30], temperature=1, seed=2),
    replace(GREEDY, max_tokens=0, prompt_logprobs=0),
]
PROMPTS = [random_tokens(length, length) for length in (33, 17, 16, 15, 70, 1, 2)]


@pytest.fixture(scope="module")
def proposer(tiny, tmp_path_factory):
    return cache(lambda kind: save_proposer(tmp_path_factory.mktemp(kind), kind, tiny()))


@pytest.fixture(scope="module")
def plain(tiny):
    return load(tiny())


@pytest.fixture(scope="module")
def expected(plain):
    return plain.generate(PROMPTS, REQUESTS)


def assert_drafts_accepted_and_rejected(llm):
    counts, scheduler = counts_of(llm), engine_of(llm).scheduler
    assert 0 < counts.accepted_tokens < counts.drafted_tokens
    assert scheduler.cache.pool.held == scheduler.cache.swap.held == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_greedy_and_seeded_answers_are_those_of_plain_decoding(tiny, proposer, expected, kind):
    llm = load(tiny(), proposer(kind), lengths=(4, 1, 0, 16))
    for _ in range(2):  # the second time, from blocks that were filled beside rejected drafts
        assert llm.generate(PROMPTS, REQUESTS) == expected
    assert counts_of(llm).cached_tokens
    assert_drafts_accepted_and_rejected(llm)
    assert load(tiny(), proposer(kind), lengths=None).generate(PROMPTS, REQUESTS) == expected


@pytest.mark.parametrize("kind", ["ngram", "similar", "eagle", "medusa"])
def test_preemption_changes_no_answer(tiny, proposer, expected, kind):
    llm = load(tiny(), proposer(kind), blocks=9)
    assert llm.generate(PROMPTS, REQUESTS) == expected
    assert counts_of(llm).swapped
    assert counts_of(llm).dropped
    assert_drafts_accepted_and_rejected(llm)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ngram", "similar", "eagle", "medusa"])
@pytest.mark.parametrize("kv_cache", ["int8", "fp8"])
def test_8_bit_caches_change_no_answer(tiny, proposer, int4, kind, kv_cache):
    llm = load(int4, proposer(kind), kv_cache=kv_cache)
    answers = load(int4, kv_cache=kv_cache).generate(PROMPTS, REQUESTS)
    assert llm.generate(PROMPTS, REQUESTS) == answers
    assert_drafts_accepted_and_rejected(llm)


@pytest.fixture(scope="module")
def int4(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("int4")
    return with_kv_scales(quantkit.quantize(tiny(), "rtn", out=root / "rtn").out, root / "kv", 0.02)


@pytest.mark.parametrize("variant", ["mistral", "gpt2", "gemma3"])
def test_other_families_draft_for_themselves(tiny, variant):
    llm = load(tiny(variant), tiny(variant))
    assert llm.generate(PROMPTS, REQUESTS) == load(tiny(variant)).generate(PROMPTS, REQUESTS)
    assert counts_of(llm).acceptance_rate > 0.7


@pytest.mark.parametrize("wrong", [14, 15, 16, 17])
def test_a_rejection_at_a_block_edge_leaves_no_trace(tiny, plain, monkeypatch, wrong):
    prompt = random_tokens(12)
    (answer,) = plain.generate(prompt, NARROW)
    truth, sample_draft = prompt + answer.token_ids, Sampler.sample_draft

    def rigged(sampler, row, draft_vocabulary, draft):
        position = len(sampler._tokens) + len(draft)
        return sample_draft(sampler, row, draft_vocabulary, draft)._replace(
            token=truth[position] + (position == wrong)
        )

    llm = load(tiny(), tiny(), lengths=(8,))
    monkeypatch.setattr(Sampler, "sample_draft", rigged)
    assert llm.generate(prompt, NARROW) == [answer]
    assert counts_of(llm).drafted_tokens - counts_of(llm).accepted_tokens == 13 + 8 - wrong
    monkeypatch.undo()
    rejected = [*truth[:wrong], truth[wrong] + 1, *truth[wrong + 1 : 20]]
    for again in (truth[:20], rejected):
        assert llm.generate(again, NARROW) == plain.generate(again, NARROW)


@pytest.mark.parametrize("ending", ["stop", "stop_token_ids", "eos", "max_tokens"])
def test_nothing_is_reported_past_the_end_of_an_answer(tiny, tmp_path, plain, ending):
    letters = dict.fromkeys(range(67, 93), 20)
    params = SamplingParams(max_tokens=7, temperature=0, logit_bias=letters, logprobs=1)
    params = replace(params, frequency_penalty=2)
    (whole,) = plain.generate([5], params)
    folder = shutil.copytree(tiny(), tmp_path / "model")
    if ending == "eos":
        config = {"eos_token_id": whole.token_ids[1]}
        (folder / "generation_config.json").write_text(json.dumps(config))
    else:
        ends = {"stop": whole.text[1], "stop_token_ids": whole.token_ids[1:2], "max_tokens": 2}
        params = replace(params, **{ending: ends[ending]})
    llm = load(folder, folder, lengths=(5,))
    (answer,) = llm.generate([5], params)
    by_length = ending == "max_tokens"
    assert (answer.token_ids, answer.logprobs) == (whole.token_ids[:2], whole.logprobs[:2])
    assert answer.text == whole.text[: 1 + by_length]
    assert answer.finish_reason == ("length" if by_length else "stop")
    counts = counts_of(llm)
    assert (counts.steps, counts.generated_tokens) == (1, 2)
    assert (counts.drafted_tokens, counts.accepted_tokens) == (1 if by_length else 5, 1)
    assert list(llm.stream([5], params)) == list(load(folder).stream([5], params))


@pytest.mark.parametrize("kind", ["itself", "eagle"])
@pytest.mark.parametrize("options", [{"blocks": 4}, {"max_model_len": 64}, {"max_model_len": 2}])
def test_drafts_stop_at_the_end_of_the_context(tiny, proposer, kind, options):
    llm, params = load(tiny(), proposer(kind), (16,), **options), replace(NARROW, max_tokens=None)
    prompts = [random_tokens(n) for n in (1, 47, 61, 62, 63) if n < engine_of(llm).context]
    assert llm.generate(prompts, params) == load(tiny(), **options).generate(prompts, params)


def test_a_draft_with_a_shorter_context_drafts_as_far_as_it_reaches(tiny, tmp_path, expected):
    llm = load(tiny(), save_tiny(tmp_path, "gpt2", n_positions=24))
    assert llm.generate(PROMPTS, REQUESTS) == expected
    assert_drafts_accepted_and_rejected(llm)


def test_nan_in_a_draft_or_after_a_rejected_token_fails_no_request(tiny, tmp_path, monkeypatch):
    def poison(model):
        model.model.embed_tokens.weight[20] = torch.nan

    poisoned = save_tiny(tmp_path, edit=poison)
    llm = load(tiny(), poisoned)
    assert llm.generate(PROMPTS, NARROW) == load(tiny()).generate(PROMPTS, NARROW)
    llm, sample_draft = load(poisoned, tiny()), Sampler.sample_draft
    always, never = (replace(GREEDY, logit_bias={20: bias}) for bias in (100, -100))
    params = [replace(always, stop_token_ids=[20]), never]
    monkeypatch.setattr(
        Sampler, "sample_draft", lambda *args: sample_draft(*args)._replace(token=20)
    )
    assert llm.generate([[5], [6]], params) == load(poisoned).generate([[5], [6]], params)
    with pytest.raises(QuantkitError, match="NaN"):
        llm.generate([5], always)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["similar", "eagle", "medusa"])
def test_the_reference_back_end_speculates_too(tiny, proposer, monkeypatch, kind):
    monkeypatch.setenv("QUANTKIT_KERNELS", "reference")
    llm, params = load(tiny(), proposer(kind), blocks=8), replace(NARROW, logprobs=None)
    assert llm.generate(PROMPTS[0], params) == load(tiny(), blocks=8).generate(PROMPTS[0], params)
    assert_drafts_accepted_and_rejected(llm)


def test_sampling_on_a_device_gives_the_same_tokens(tiny, proposer, expected):
    llm = load(tiny(), proposer("similar"))
    engine_of(llm).worker._row_sampler = worker._on_device
    answers = llm.generate(PROMPTS, REQUESTS)
    assert [each.token_ids for each in answers] == [each.token_ids for each in expected]


def test_a_seeded_draft_shares_the_noise_of_the_model(tiny):
    llm = load(tiny(), tiny(), lengths=(1,))
    llm.generate(PROMPTS, replace(GREEDY, temperature=1, seed=0, top_k=10))
    assert counts_of(llm).acceptance_rate > 0.8  # with noise of its own, about one in nine


def from_scratch(kind, folder, target):
    """A function from known tokens and a draft to the proposer's logits, with no cache reused."""
    model, blocks = Model(target), list(range(8))

    def opened(model):
        backend = open_backend(model, threads=1)
        backend.allocate(len(blocks))
        return backend

    def run(backend, tokens, hidden_states=None):
        return backend.forward([Chunk(tokens, 0, blocks, len(tokens))], hidden_states).clone()

    if kind == "similar":
        draft = opened(with_draft_vocabulary(Model(folder), torch.arange(VOCABULARY)))
        return lambda known, drafted: draft.logits(run(draft, known + drafted)[-1:])
    body, heads = opened(model), [*map(opened, open_heads(folder, model).models)]

    def logits(known, drafted):
        hidden_states = torch.cat([torch.zeros(1, 64), run(body, known)[:-1]])
        if kind == "medusa":
            head = heads[len(drafted)]
            return head.logits(run(head, known[-1:], hidden_states[-1:]))
        for depth in range(len(drafted) + 1):
            hidden = run(heads[0], known + drafted[:depth], hidden_states)[-1:]
            hidden_states = torch.cat([hidden_states, hidden])
        return heads[0].logits(hidden)

    return logits


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["similar", "eagle", "medusa"])
@pytest.mark.parametrize("blocks", [9, 60])
def test_a_proposer_sees_its_whole_context_however_a_request_is_run(
    tiny, proposer, monkeypatch, kind, blocks
):
    llm = load(tiny(), proposer(kind), lengths=(3, 2, 3, *[0] * 5), blocks=blocks)
    seen, sample_draft = [], Sampler.sample_draft

    def record(sampler, row, draft_vocabulary, draft):
        seen.append((sampler._tokens[:], [each.token for each in draft], row.copy()))
        return sample_draft(sampler, row, draft_vocabulary, draft)

    monkeypatch.setattr(Sampler, "sample_draft", record)
    for _ in range(2):
        llm.generate([*PROMPTS, PROMPTS[0]], [*REQUESTS, GREEDY])
    counts = counts_of(llm)
    assert counts.cached_tokens
    assert blocks > 9 or (counts.swapped and counts.dropped)
    oracle = from_scratch(kind, proposer(kind), tiny())
    assert len(seen) > 200
    for known, drafted, row in seen:
        assert np.array_equal(row, oracle(known, drafted)[0].numpy())


def test_a_draft_reads_a_prompt_once_and_only_when_it_is_asked(tiny, monkeypatch):
    llm, rows = load(tiny(), tiny(), lengths=(1,)), []
    backend = engine_of(llm).speculator.proposer._backend
    forward = backend.forward

    def count(chunks):
        rows.append(sum(len(chunk.tokens) for chunk in chunks))
        return forward(chunks)

    monkeypatch.setattr(backend, "forward", count)
    prompts = [random_tokens(400, seed) for seed in range(2)]
    llm.generate(prompts, replace(GREEDY, max_tokens=1))
    assert not rows
    llm.generate(prompts, replace(GREEDY, max_tokens=12, n=2))
    assert max(rows) == 512
    assert 800 < sum(rows) < 800 + 4 * (16 + 12)


@given(st.text("abc", min_size=1, max_size=40))
def test_lookup_finds_the_last_of_the_longest_matches(text):
    matches = [
        (length, end)
        for end in range(1, len(text))
        for length in range(1, min(end, 24) + 1)
        if text.endswith(text[end - length : end])
    ]
    assert longest_match(text)[::-1] == max(matches, default=(0, 0))


def test_lookup_is_on_unless_it_is_turned_off(tiny):
    params = replace(GREEDY, logit_bias={10: 50})
    for options, drafts in ({}, True), ({"speculate": "off"}, False):
        llm = LLM(tiny(), threads=1, **options)
        assert llm.generate([1, 2, 3], params)[0].token_ids == [10] * 40
        assert bool(counts_of(llm).accepted_tokens) == drafts


@pytest.mark.parametrize(("salt", "shared"), [("ours", True), ("theirs", False)])
def test_lookup_copies_an_earlier_answer_with_the_same_salt(tiny, salt, shared):
    llm, varied = load(tiny(), "ngram", lengths=(16,)), replace(GREEDY, temperature=5, seed=0)
    (first,) = llm.generate([1, 2, 3], replace(varied, cache_salt="ours"))
    before = counts_of(llm).accepted_tokens
    (again,) = llm.generate([1, 2, 3], replace(varied, cache_salt=salt))
    assert again.token_ids == first.token_ids
    assert (counts_of(llm).accepted_tokens - before > 30) == shared


def test_lookup_keeps_only_the_latest_answers(monkeypatch):
    monkeypatch.setattr(lookup, "_REMEMBERED", 10)
    answers = lookup._Answers()
    for first in 0, 100, 200:
        answers.add(b"", [*range(first, first + 10)])
    texts = ("".join(map(chr, range(first, first + 5))) for first in (0, 100, 200))
    assert [answers.follow(b"", text)[1] for text in texts] == [0, 5, 5]


def test_lookup_continues_a_repetition(tiny):
    llm = load(tiny(), "ngram", lengths=(16,))
    llm.generate([7, 7], replace(GREEDY, max_tokens=35, logit_bias={7: 100}))
    assert (counts_of(llm).steps, counts_of(llm).acceptance_rate) == (3, 1)


@pytest.mark.parametrize("kind", ["eagle", "medusa"])
def test_lookup_copies_a_token_that_heads_cannot_draft(tiny, tmp_path, kind):
    llm = load(tiny(), save_proposer(tmp_path, kind, tiny(), draft_vocabulary=range(8)))
    llm.generate([9], replace(GREEDY, logit_bias={9: 100}))
    assert counts_of(llm).accepted_tokens > 12


def test_lookup_goes_on_copying_after_a_replaced_token():
    sequence, lookup = CachedSequence([1, 2, 3, 4, 5, 6, 7, 9, 8, 1, 2, 3, 4]), Lookup()
    assert lookup.propose([sequence], {}, 0)[0].token == 5
    sequence.tokens.append(9)
    assert [lookup.propose([sequence], {}, depth)[0].token for depth in range(2)] == [6, 7]


@pytest.mark.parametrize("swapped", [False, True])
def test_tables_may_be_padded_differently(tiny, tmp_path, swapped):
    def pad(model):
        model.resize_token_embeddings(VOCABULARY + 48, mean_resizing=False)
        model.lm_head.weight[VOCABULARY:].normal_(0, 0.1)

    target, draft = tiny(), save_tiny(tmp_path, edit=pad)
    prompts = PROMPTS
    if swapped:
        target, draft, prompts = draft, target, [[VOCABULARY + 5, *each] for each in PROMPTS]
    llm = load(target, draft)
    answers = load(target).generate(prompts, REQUESTS)
    assert llm.generate(prompts, REQUESTS) == answers
    assert swapped == any(token >= VOCABULARY for each in answers for token in each.token_ids)
    assert counts_of(llm).acceptance_rate > 0.3


def test_a_draft_scores_the_first_tokens_and_the_basic_ones_wherever_they_are(tmp_path):
    last = ["▁", ".", "7", "é", "▁▁▁", "</s>", "語", "rare"]
    names = [*(f"word{i}" for i in range(9000)), *last]
    folder = save_tiny(tmp_path, vocab_size=len(names))
    core = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "word0"))
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    draft_vocabulary = engine_of(load(folder, folder)).speculator.proposer.draft_vocabulary
    assert [names[i] for i in draft_vocabulary] == names[:8192] + last[:-2]


def test_a_draft_with_another_token_map_is_refused_before_weights_are_read(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    draft = shutil.copytree(tiny(), tmp_path / "draft")
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(QuantkitError, match="tokenizers differ: id 67 is 'b' in the draft and 'a'"):
        load(folder, draft)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("eagle", "train-draft .* --method eagle"),
        ("/no/such/folder", "takes ngram, .* There is no folder"),
        ("", "Give ngram"),
        (True, "Give ngram"),
    ],
)
def test_a_wrong_value_is_explained(tiny, value, message):
    with pytest.raises(QuantkitError, match=message):
        load(tiny(), value)

"""Requests for different adapters, and for none, in one batch."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from adapters import adapted
from drafting import counts_of, engine_of, load, save_proposer
from tiny import load_in_transformers, random_tokens, save_tiny

from quantkit import LLM, QuantkitError, SamplingParams, quantize

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SETTINGS = {
    "wide": {"r": 20, "lora_alpha": 30},
    "biased": {"r": 3, "lora_alpha": 9, "lora_bias": True},
    "partial": {
        "r": 8,
        "lora_alpha": 32,
        "target_modules": r".*\.(v_proj|c_fc|kv_b_proj|in_proj)",
    },
}
# Rows of one adapter are apart, and the prompts begin alike, as a prefix cache would like.
CHOSEN = ["wide", None, "biased", "partial", "wide"]
PROMPTS = [random_tokens(33) + random_tokens(1 + 2 * i, i + 1) for i in range(len(CHOSEN))]
SCORED = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True, logprobs=5, prompt_logprobs=5)
PLAIN = replace(SCORED, max_tokens=20, prompt_logprobs=None)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A model's folder, its adapters' folders, and what peft makes of each."""

    @cache
    def make(variant):
        folder = tmp_path_factory.mktemp(variant)
        base = save_tiny(folder / "base", variant)
        oracles = {None: load_in_transformers(base)}
        for name, settings in SETTINGS.items():
            oracles[name] = adapted(load_in_transformers(base), **settings)
            oracles[name].save_pretrained(folder / name)
        return base, {name: folder / name for name in SETTINGS}, oracles

    return make


def mixed(llm, params=SCORED, prompts=PROMPTS):
    return llm.generate(prompts, [replace(params, adapter=name) for name in CHOSEN])


def essence(answers):
    return [(each.token_ids, each.logprobs, each.prompt_logprobs) for each in answers]


@torch.no_grad()
def error(answer, oracle):
    ids = torch.tensor([answer.prompt_token_ids + answer.token_ids[:-1]])
    rows = oracle(input_ids=ids).logits[0].log_softmax(-1)
    scored = zip(rows, answer.prompt_logprobs + answer.logprobs, strict=True)
    gaps = [row[token] - score for row, each in scored for token, score in each.top.items()]
    return torch.stack(gaps).square().mean().sqrt().item()


def assert_each_matches_its_own(answers, oracles):
    for name, answer in zip(CHOSEN, answers, strict=True):
        errors = {other: error(answer, oracle) for other, oracle in oracles.items()}
        assert errors.pop(name) < 0.015
        assert min(errors.values()) > 0.05


@pytest.mark.parametrize("kernels", ["", "reference"], ids=["C++", "reference"])
@pytest.mark.parametrize(
    "variant",
    ["qwen2", "gpt2", "gemma4-per-layer", "deepseek_v3", "qwen3_next", "lfm2", "nemotron_h-latent"],
)
def test_each_request_of_a_batch_matches_peft(family, variant, kernels, monkeypatch):
    base, folders, oracles = family(variant)
    monkeypatch.setenv("QUANTKIT_KERNELS", kernels)
    assert_each_matches_its_own(mixed(load(base, adapter=folders)), oracles)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen2", "deepseek_v3"])
def test_triton_matches_peft(family, variant, monkeypatch):
    pytest.importorskip("triton", reason="Triton runs only on Linux")
    base, folders, oracles = family(variant)
    if not torch.cuda.is_available():
        monkeypatch.setenv("QUANTKIT_KERNELS", "triton")
        pytest.importorskip("interpreter").hasten(monkeypatch)
    llm = load(base, adapter=folders, kv_memory="1MB")
    assert "Triton" in engine_of(llm).worker.backend.name
    answers = mixed(llm, replace(SCORED, max_tokens=2), [each[-6:] for each in PROMPTS])
    assert_each_matches_its_own(answers, oracles)


@pytest.mark.slow
@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(
    ("variant", "ranks"),
    [("qwen2", {"tp": 2, "sp": True}), ("deepseek_v3", {"tp": 2}), ("qwen3_next", {"pp": 2})],
)
def test_several_ranks_match_peft(family, variant, ranks):
    base, folders, oracles = family(variant)
    with load(base, adapter=folders, **ranks) as llm:
        assert_each_matches_its_own(mixed(llm), oracles)


@pytest.mark.parametrize("recipe", [None, "rtn"])
def test_an_answer_is_to_the_bit_that_of_an_engine_with_only_its_adapter(family, recipe, tmp_path):
    model, folders, _ = family("qwen2")
    if recipe:
        quantize(model, recipe, out=(model := tmp_path / "out"), group_size=32)
    alone = [
        load(model, adapter=folders.get(name)).generate(prompt, SCORED)[0]
        for name, prompt in zip(CHOSEN, PROMPTS, strict=True)
    ]
    assert essence(mixed(load(model, adapter=folders, threads=2))) == essence(alone)


@pytest.mark.parametrize("variant", ["qwen2", "qwen3_next"])
def test_prefixes_are_shared_only_under_one_adapter_and_one_salt(family, variant):
    base, folders, _ = family(variant)
    llm, first = load(base, adapter=folders), {}
    requests = [
        replace(PLAIN, adapter=a, cache_salt=s) for a in (None, *folders) for s in (None, "0")
    ]
    for again in False, True:
        for i, params in enumerate(requests):
            answers = llm.generate(PROMPTS[0], params)
            assert bool(answers[0].cached_tokens) == again
            assert first.setdefault(i, essence(answers)) == essence(answers)


def test_preempted_requests_keep_their_adapters(family):
    base, folders, _ = family("qwen2")
    starved = load(base, adapter=folders, blocks=9)
    long = replace(PLAIN, max_tokens=60)
    assert essence(mixed(starved, long)) == essence(mixed(load(base, adapter=folders), long))
    assert counts_of(starved).swapped + counts_of(starved).dropped


@pytest.mark.parametrize(
    ("variant", "kind"),
    [("qwen2", "itself"), ("qwen2", "eagle"), ("qwen2", "medusa"), ("qwen3_next", "itself")],
)
def test_drafts_are_verified_under_their_requests_adapters(family, variant, kind, tmp_path):
    base, folders, _ = family(variant)
    llm = load(base, save_proposer(tmp_path / "draft", kind, base), (2, 3), adapter=folders)
    assert essence(mixed(llm, PLAIN)) == essence(mixed(load(base, adapter=folders), PLAIN))
    assert counts_of(llm).drafted_tokens


def test_an_unknown_name_is_refused_with_the_known_ones(family):
    base, folders, _ = family("qwen2")
    with pytest.raises(QuantkitError, match=r"named 'tall'\. Use one of: biased, partial, wide"):
        load(base, adapter=folders).generate([1], SamplingParams(adapter="tall"))
    with pytest.raises(QuantkitError, match="Load it by name"):
        load(base, adapter=folders["wide"]).generate([1], SamplingParams(adapter="wide"))
    with pytest.raises(QuantkitError, match="must be the name of one"):
        SamplingParams(adapter=folders["wide"])


@pytest.mark.parametrize("adapter", [["a", "b"], {"": "a"}, {1: "a"}, {"a": None}, {"a\n": "a"}])
def test_a_bad_dict_of_adapters_is_refused_before_the_model_is_read(adapter):
    with pytest.raises(QuantkitError, match=r"Give a (name|folder)"):
        LLM("no/model", adapter=adapter)

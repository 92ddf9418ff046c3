"""Whole requests through the engine, on the C++ kernels."""

import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from checkpoints import edit_json, with_kv_scales, without_report
from drafting import engine_of, load
from tiny import VOCABULARY, random_tokens, save_tiny, transformers_logits
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantkit
from quantkit import QuantkitError, SamplingParams
from quantkit.kernels.backend import MAX_LOGIT_ROWS
from quantkit.kernels.free_memory import free_memory
from quantkit.runtime import memory, startup, worker

GREEDY = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
SEEDED = SamplingParams(max_tokens=40, seed=0, ignore_eos=True, frequency_penalty=0.5, logprobs=2)
PROMPTS = [random_tokens(length, length) for length in (33, 17, 16, 15, 70, 1)]


@pytest.fixture(scope="module")
def llm(tiny):
    return load(tiny())


@pytest.fixture(scope="module", params=["float", "gemma3-int8", "int4-fp8", "latent-int4"])
def setting(request, tiny, tmp_path_factory):
    """A folder and the options to load it with: each kind of weight, cache and attention."""
    if request.param == "float":
        return tiny(), {}
    if request.param == "gemma3-int8":
        return tiny("gemma3"), {"kv_cache": "int8"}
    root = tmp_path_factory.mktemp("int4")
    latent = request.param == "latent-int4"
    with without_report():
        quantkit.quantize(tiny("deepseek_v3" if latent else "llama"), "rtn", out=root / "rtn")
    if latent:
        return root / "rtn", {}
    return with_kv_scales(root / "rtn", root / "scaled", 0.02), {}


@pytest.mark.parametrize("variant", ["llama", "gpt2", "mistral"])
def test_greedy_answers_match_transformers(tiny, variant):
    model = AutoModelForCausalLM.from_pretrained(tiny(variant), dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(tiny(variant))
    messages = [{"role": "user", "content": "Hello"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)
    (answer,) = load(tiny(variant)).chat(messages, replace(GREEDY, ignore_eos=False))
    assert answer.prompt_token_ids + answer.token_ids == expected[0].tolist()
    assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)


@pytest.mark.slow
def test_logits_are_bit_identical_however_a_request_is_run(setting, monkeypatch):
    folder, options = setting
    rows, sample = {}, worker.sample

    def record(row, inputs):
        # The noise names the position, and the counts the sequence.
        rows.setdefault((inputs.noise, inputs.seen[0].tobytes()), set()).add(row.tobytes())
        return sample(row, inputs)

    monkeypatch.setattr(worker, "sample", record)
    alone = [load(folder, **options).generate(prompt, SEEDED)[0] for prompt in PROMPTS]
    expected = [replace(answer, index=i) for i, answer in enumerate(alone)]

    def run(llm):
        assert llm.generate(PROMPTS, SEEDED) == expected
        assert (
            engine_of(llm).scheduler.cache.pool.held
            == engine_of(llm).scheduler.cache.swap.held
            == 0
        )
        return engine_of(llm).scheduler.counts

    batched = load(folder, **options)
    assert run(batched).cached_tokens == 0
    assert run(batched).cached_tokens == 32 + 16 + 64
    chunked = load(folder, max_requests=3, **options)
    engine_of(chunked).scheduler.budget = 7
    run(chunked)
    swapping, recomputing = (load(folder, blocks=8, **options) for _ in range(2))
    engine_of(recomputing).scheduler.cache.swap.size = 0
    assert run(swapping).swapped
    assert run(recomputing).dropped
    run(load(folder, threads=2, **options))
    assert [len(versions) for versions in rows.values()] == [1] * 40 * len(PROMPTS)


def test_stale_blocks_full_of_nan_change_nothing(setting):
    folder, options = setting
    clean, dirty = (load(folder, blocks=40, **options) for _ in range(2))
    engine_of(dirty).worker.pool.fill_(255)  # NaN in every float type
    assert dirty.generate(PROMPTS, SEEDED) == clean.generate(PROMPTS, SEEDED)


def test_keys_beyond_the_fp8_range_saturate(tiny, tmp_path, monkeypatch):
    folder = with_kv_scales(tiny(), tmp_path / "scaled", 0.3 / 448)  # keys reach about 3
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)

    def scores(**options):
        (answer,) = load(folder, blocks=8, **options).generate(PROMPTS[0], params)
        return [score.logprob for score in answer.prompt_logprobs]

    served, unclamped = scores(), scores(kv_cache="float")
    monkeypatch.setenv("QUANTKIT_KERNELS", "reference")
    assert served == pytest.approx(scores(), abs=0.02)
    assert served != pytest.approx(unclamped, abs=0.2)


def test_a_preempted_stream_loses_and_repeats_no_token(tiny, llm):
    small = load(tiny(), blocks=5)
    params = replace(SEEDED, n=3)
    pieces = list(small.stream(PROMPTS[1], params))
    assert engine_of(small).scheduler.counts.swapped
    for answer in llm.generate(PROMPTS[1], params):
        own = [piece for piece in pieces if piece.index == answer.index]
        assert [token for piece in own for token in piece.token_ids] == answer.token_ids
        assert "".join(piece.text for piece in own) == answer.text


@pytest.mark.parametrize("length", [31, 32, 33])
def test_cached_prompts_give_the_answers_and_scores_of_cold_ones(tiny, length):
    prompt, llm = random_tokens(length), load(tiny())
    requests = [SEEDED, replace(SEEDED, prompt_logprobs=1)]
    cold = [load(tiny()).generate(prompt, params) for params in requests]
    llm.generate(random_tokens(16, 1) + prompt[16:] + [5], GREEDY)  # the same second block
    assert [llm.generate(prompt, params) for params in requests * 2] == cold * 2
    assert engine_of(llm).scheduler.counts.cached_tokens == (length - 1) // 16 * 16


def test_long_prompts_are_scored_in_slices_as_transformers_scores_them(tiny, monkeypatch):
    llm, sizes = load(tiny(), blocks=40), []
    backend = engine_of(llm).worker.backend
    logits = backend.logits
    monkeypatch.setattr(backend, "logits", lambda rows: sizes.append(len(rows)) or logits(rows))
    prompts = [random_tokens(length, length) for length in (200, 400, 512, 1)]
    answers = llm.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert max(sizes) == MAX_LOGIT_ROWS
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = transformers_logits(tiny(), prompt).log_softmax(-1)
        expected = expected[range(len(prompt) - 1), prompt[1:]].tolist()
        assert [s.logprob for s in answer.prompt_logprobs] == pytest.approx(expected, abs=0.01)
        assert (answer.token_ids, answer.finish_reason) == ([], "length")


@pytest.mark.parametrize("options", [{"blocks": 4}, {"max_model_len": 64}], ids=str)
def test_whatever_is_accepted_near_the_context_limit_finishes(tiny, options):
    llm = load(tiny(), **options)
    for max_tokens in (None, 1, 10**9):
        params = replace(GREEDY, max_tokens=max_tokens, n=2)
        for length in (64, 65, 80):
            with pytest.raises(QuantkitError, match=f"has {length} tokens.* is 64 tokens"):
                llm.generate(random_tokens(length), params)
        for answer in llm.generate([random_tokens(n) for n in (47, 48, 49, 62, 63)], params):
            room = 64 - len(answer.prompt_token_ids)
            assert len(answer.token_ids) == min(room, max_tokens or room)
            assert answer.finish_reason == "length"


def test_a_seed_repeats_beside_other_requests_and_choices_differ(llm):
    three, unseeded = replace(SEEDED, n=3), replace(SEEDED, seed=None)
    alone = [answer.token_ids for answer in llm.generate("Hi", three)]
    others = [unseeded, unseeded, GREEDY, replace(SEEDED, seed=1)]
    beside = [answer.token_ids for answer in llm.generate(["Hi"] * 5, [*others, three])]
    assert beside[4:] == alone
    assert len(set(map(tuple, beside))) == 7


def test_every_listed_end_token_ends_an_answer_unseen(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[40, 41])
    edit_json(folder / "config.json", eos_token_id=40)
    llm = load(folder)
    for token in (40, 41, 2, 42):
        params = SamplingParams(max_tokens=3, logit_bias={token: 100}, stop_token_ids=[42])
        (answer,) = llm.generate("Hi", params)
        assert (answer.text, answer.token_ids, answer.finish_reason) == ("", [token], "stop")
    (answer,) = llm.generate("Hi", replace(GREEDY, logit_bias={40: 100}))
    assert answer.token_ids == [40] * 20


def test_defaults_come_from_the_generation_config(tiny, tmp_path, llm):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    settings = {"temperature": 0.6, "top_k": 9, "top_p": 0.8, "repetition_penalty": 1.5}
    edit_json(folder / "generation_config.json", max_new_tokens=30, **settings)
    tuned, params = load(folder), SamplingParams(seed=0, ignore_eos=True)
    spelled_out = replace(params, max_tokens=30, **settings)
    assert tuned.generate("Hi", params) == llm.generate("Hi", spelled_out)
    overridden = replace(spelled_out, top_k=0, temperature=2)
    assert tuned.generate("Hi", overridden) == llm.generate("Hi", overridden)


def test_nan_logits_fail_only_their_own_request(tmp_path):
    def poison(model):
        model.model.embed_tokens.weight[VOCABULARY - 1] = torch.nan

    engine = engine_of(load(save_tiny(tmp_path, edit=poison)))
    params = replace(GREEDY, n=2, logit_bias={VOCABULARY - 1: -100})
    bad, good = (engine.make_request([(ids, params)]) for ids in ([VOCABULARY - 1], [5]))
    for request in (bad, good):
        engine.add_request(request)
    for _ in range(20):
        engine.step()
    assert "NaN" in str(*bad.outputs)
    assert [answer.token_ids for answer in good.outputs] == [
        answer.token_ids for answer in load(tmp_path).generate([5], params)
    ]
    assert engine.scheduler.cache.pool.held == 0


def test_an_llm_outlives_ctrl_c_and_abandoned_streams(tiny, llm, monkeypatch):
    def interrupt(chunks):
        raise KeyboardInterrupt

    used = load(tiny())
    with monkeypatch.context() as patch:
        patch.setattr(engine_of(used).worker.backend, "forward", interrupt)
        with pytest.raises(KeyboardInterrupt):
            used.generate(PROMPTS, GREEDY)
    next(used.stream("Hi", replace(GREEDY, max_tokens=400)))
    assert used.generate(PROMPTS, GREEDY) == llm.generate(PROMPTS, GREEDY)
    assert engine_of(used).scheduler.cache.pool.held == 0


def test_threads_can_share_an_llm(llm):
    expected = [llm.generate(prompt, SEEDED) for prompt in PROMPTS]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, SEEDED), PROMPTS)) == expected


def test_closing_frees_the_model(tiny):
    with load(tiny()) as llm:
        llm.generate("Hi", GREEDY)
        backend = weakref.ref(engine_of(llm).worker.backend)
    assert backend() is None
    with pytest.raises(QuantkitError, match="closed"):
        llm.generate("Hi")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_memory": "lots"}, "not a size"),
        ({"kv_memory": "1kB"}, "too small"),
        ({"kv_memory": "900000TB"}, "--kv-memory"),
        ({"max_requests": 1000}, "max_requests must be .* 1 to 256"),
    ],
    ids=str,
)
def test_bad_options_are_explained(tiny, options, message):
    with pytest.raises(QuantkitError, match=message):
        load(tiny(), **options)


def test_calls_in_the_style_of_other_libraries_work_or_are_explained(llm):
    params = SamplingParams(max_tokens=3, temperature=0, logit_bias=None, stop_token_ids=None)
    assert llm.generate(torch.tensor([[5, 6]]), params) == llm.generate([5, 6], params)
    with pytest.raises(QuantkitError, match="list of messages"):
        llm.chat({"role": "user", "content": "Hi"})
    with pytest.raises(QuantkitError, match="must be a SamplingParams"):
        llm.generate("a", {"max_tokens": 1})


def test_sizes_are_decimal_unless_they_say_otherwise():
    sizes = ["64MB", "1.5 gb", "2GiB", "4k", "100", 100]
    assert [*map(memory.parse_size, sizes)] == [64e6, 1.5e9, 2 * 2**30, 4000, 100, 100]


def test_idle_prefixes_may_fill_the_default_pool(tiny, monkeypatch):
    monkeypatch.setattr(startup, "_IDLE_BYTES", 0)
    llm, params = quantkit.LLM(tiny(), threads=1, max_requests=2), SamplingParams(max_tokens=1)
    chats = [random_tokens(200, seed) for seed in range(12)]
    for expected in 0, 192:
        assert [llm.generate(chat, params)[0].cached_tokens for chat in chats] == [expected] * 12


def test_prefixes_are_shared_only_within_a_salt(tiny):
    llm, prompt = quantkit.LLM(tiny(), threads=1), random_tokens(40)
    salts = None, "a", "a", "b", None, "\ud800"
    answers = [llm.generate(prompt, replace(GREEDY, cache_salt=salt))[0] for salt in salts]
    assert [each.cached_tokens for each in answers] == [0, 0, 32, 0, 32, 0]
    assert len({each.text for each in answers}) == 1
    with pytest.raises(QuantkitError, match="cache_salt must be text"):
        SamplingParams(cache_salt="")


def test_free_memory_respects_the_limit_of_a_parent_cgroup(tmp_path):
    for group, limit in (("a", "5000"), ("a/b", "max")):
        (tmp_path / group).mkdir()
        files = {"max": limit, "current": "3000", "stat": "anon 1\ninactive_file 400\n"}
        for name, content in files.items():
            (tmp_path / group / f"memory.{name}").write_text(content)
    (tmp_path / "membership").write_text("0::/a/b\n")
    assert free_memory(tmp_path, tmp_path / "membership") == 2400


@pytest.mark.slow
def test_one_process_on_the_cpu_needs_no_server_triton_or_ranks(tiny):
    absent = ["datasets", "pydantic", "fastapi", "uvicorn", "prometheus_client", "triton"]
    absent += ["quantkit.runtime.parallel"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); import quantkit;"
        f"quantkit.LLM({str(tiny())!r}).generate('Hi', quantkit.SamplingParams(max_tokens=2))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

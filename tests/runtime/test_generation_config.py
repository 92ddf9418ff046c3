"""generation_config.json, and what an adapter's folder brings with it."""

import shutil
from dataclasses import replace

import pytest
import torch
from adapters import save_adapter
from checkpoints import edit_json
from drafting import counts_of, load
from safetensors.torch import load_file, save_file
from serving import ASK, running
from tiny import byte_tokenizer, load_in_transformers, random_tokens
from transformers import GenerationConfig

from quantkit import QuantkitError, SamplingParams

PROMPT, GREEDY = random_tokens(6), SamplingParams(max_tokens=24, temperature=0)
SHOUTING = "{% for m in messages %}{{ m.content | upper }}!{% endfor %}"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.fixture(scope="module")
def usual(tiny):
    return load(tiny()).generate(PROMPT, GREEDY)[0].token_ids


@pytest.fixture
def adapter(tiny, tmp_path):
    save_adapter(tiny(), tmp_path / "adapter")
    return tmp_path / "adapter"


def letter(text):
    return byte_tokenizer().encode(text, add_special_tokens=False)[0]


SETTINGS = {
    "suppress": lambda ids: {"suppress_tokens": ids[2:5]},
    "begin": lambda ids: {"begin_suppress_tokens": ids[:3]},
    "bad-words": lambda ids: {"bad_words_ids": [ids[3:6], ids[9:10], [2]]},
    "bias": lambda ids: {"sequence_bias": [[[ids[1], 50], 9.0], [[ids[0]], 0.5]]},
    "min-new": lambda ids: {"min_new_tokens": 7, "sequence_bias": [[[2], 50.0]]},
    "min-length": lambda ids: {"min_length": 9, "sequence_bias": [[[2], 50.0]]},
    "1-gram": lambda ids: {"no_repeat_ngram_size": 1, "sequence_bias": [[[50], 20.0]]},
    "3-gram": lambda ids: {"no_repeat_ngram_size": 3, "sequence_bias": [[[50], 20.0]]},
    "stop": lambda ids: {"stop_strings": ["aaa"], "sequence_bias": [[[letter("a")], 20.0]]},
}


@pytest.mark.parametrize("case", SETTINGS)
def test_answers_are_those_of_transformers(folder, usual, case, caplog, monkeypatch):
    monkeypatch.setenv("QUANTKIT_KERNELS", "reference")
    edit_json(folder / "generation_config.json", **SETTINGS[case](usual))
    options = {"max_new_tokens": 24, "tokenizer": byte_tokenizer()}
    wanted = load_in_transformers(folder).generate(torch.tensor([PROMPT]), **options)
    caplog.clear()
    assert load(folder).generate(PROMPT, GREEDY)[0].token_ids == wanted[0, 6:].tolist() != usual
    assert not caplog.text


def test_drafts_obey_the_same_rules(folder, usual):
    settings = SETTINGS["3-gram"](usual) | {"bad_words_ids": [[50, 50, usual[0]]]}
    edit_json(folder / "generation_config.json", **settings)
    plain, drafting = load(folder), load(folder, folder)
    for params in GREEDY, replace(GREEDY, temperature=1, top_p=0.9, seed=0):
        assert drafting.generate(PROMPT, params) == plain.generate(PROMPT, params)
    assert counts_of(drafting).accepted_tokens


def test_a_grammar_wins_over_a_ban_and_a_stop_string(folder):
    edit_json(folder / "generation_config.json", suppress_tokens=[letter("b")], stop_strings="c")
    params = replace(GREEDY, structured_outputs={"regex": "[ab]{3}bcd"})
    assert load(folder).generate(PROMPT, params)[0].text == "aaabcd"


def test_what_is_not_followed_is_named(folder, caplog):
    settings = {"num_beams": 4, "typical_p": 0.5, "forced_bos_token_id": 0, "novel": 1}
    settings |= {"max_length": 30, "suppress_tokens": [10**6], "min_new_tokens": "few"}
    edit_json(folder / "generation_config.json", **settings)
    load(folder)
    assert all(f"{key}=" in caplog.text for key in settings)


def test_a_file_that_spells_out_every_default_needs_no_word(folder, caplog):
    settings = GenerationConfig().to_dict() | GenerationConfig._get_default_generation_params()
    edit_json(folder / "generation_config.json", **settings)
    load(folder)
    assert not caplog.text


def bring(adapter):
    """A template, and a generation config under which the answer is one end token of its own."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = SHOUTING
    tokenizer.save_pretrained(adapter)
    GenerationConfig(eos_token_id=70, sequence_bias=[[[70], 50.0]]).save_pretrained(adapter)
    return tokenizer.encode("HELLO!", add_special_tokens=False)


def test_an_adapter_runs_with_its_template_and_generation_config(tiny, adapter, caplog):
    prompt = bring(adapter)
    (answer,) = load(tiny(), adapter=adapter).chat(ASK, GREEDY)
    assert (answer.prompt_token_ids, answer.token_ids) == (prompt, [70])
    assert not caplog.text


def test_a_named_adapter_keeps_them_to_its_own_requests(tiny, adapter):
    prompt, (plain,) = bring(adapter), load(tiny()).chat(ASK, GREEDY)
    with running(tiny(), adapter={"loud": adapter}) as served:
        for model, tokens in (
            ("loud", [prompt, [70]]),
            ("tiny", [plain.prompt_token_ids, plain.token_ids]),
        ):
            body = {"model": model, "messages": ASK, "max_tokens": 24, "temperature": 0}
            usage = served.http.post("/v1/chat/completions", json=body).json()["usage"]
            assert [usage["prompt_tokens"], usage["completion_tokens"]] == [*map(len, tokens)]


def test_an_adapter_with_tokens_of_its_own(tiny, adapter, caplog):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<plan>"])
    tokenizer.save_pretrained(adapter)
    (answer,) = load(tiny(), adapter=adapter).generate("<plan>", GREEDY)
    assert answer.prompt_token_ids == tokenizer.encode("<plan>")
    load(tiny(), adapter={"planner": adapter})
    assert "named adapters all use the model's" in caplog.text


def test_unknown_settings_and_dtypes_of_an_adapter(tiny, adapter, caplog):
    edit_json(adapter / "adapter_config.json", use_novel=True, use_other=False)
    load(tiny(), adapter=adapter)
    assert "sets use_novel, which" in caplog.text
    path = adapter / "adapter_model.safetensors"
    save_file({name: (x * 99).char() for name, x in load_file(path).items()}, path)
    with pytest.raises(QuantkitError, match="as I8"):
        load(tiny(), adapter=adapter)

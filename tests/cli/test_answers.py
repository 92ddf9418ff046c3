"""`quantkit generate`, `chat` and `bench`."""

import json
import shutil

import pytest
from click.testing import CliRunner
from tiny import SMOL

from quantkit import LLM, SamplingParams
from quantkit.cli import main

GREEDY = SamplingParams(max_tokens=8, temperature=0)


def run(command, model, *arguments, status=0, stdin=None):
    line = [command, str(model), *arguments, "--threads", "1"]
    result = CliRunner().invoke(main, line, input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def user(content):
    return {"role": "user", "content": content}


def test_generate_prints_only_the_answer_or_one_json_object(tiny):
    llm = LLM(tiny(), threads=1)
    result = run("generate", tiny(), "Hi", "--max-tokens", "8")
    assert result.stdout_bytes.decode() == llm.generate("Hi", GREEDY)[0].text + "\n"
    assert "C++" in result.stderr
    result = run("generate", tiny(), "Hi", "--max-tokens", "8", "--chat", "--seed", "3", "--json")
    report = json.loads(result.stdout)
    (expected,) = llm.chat([user("Hi")], SamplingParams(max_tokens=8, seed=3))
    assert (report["text"], report["token_ids"]) == (expected.text, expected.token_ids)
    assert report["tokens_per_second"] > 0


def test_generate_takes_a_schema_from_a_file_or_written_out(tiny, tmp_path):
    schema = json.dumps({"type": "array", "items": {"enum": ["é"]}, "minItems": 2, "maxItems": 2})
    (path := tmp_path / "schema.json").write_text(schema, encoding="utf-8-sig")
    for given in str(path), schema:
        result = run("generate", tiny(), "Hi", "--chat", "--json-schema", given)
        assert json.loads(result.stdout) == ["é", "é"]
    refusal = run("generate", tiny(), "Hi", "--json-schema", '{"uniqueItems": true}', status=2)
    assert "uniqueItems" in refusal.stderr
    assert "Kernels" not in refusal.stderr, "the weights were loaded first"


def test_generate_reports_how_its_drafts_fared(tiny):
    line = ("generate", tiny(), "Hi", "--max-tokens", "20", "--json")
    plain = json.loads(run(*line, "--speculate", "off").stdout)
    result = run(*line, "--speculate", str(tiny()))
    report = json.loads(result.stdout)
    assert "Speculating with the draft model" in result.stderr
    assert (report["token_ids"], plain["drafted_tokens"]) == (plain["token_ids"], 0)
    assert 0 < report["acceptance_rate"] == report["accepted_tokens"] / report["drafted_tokens"]


def test_chat_remembers_until_it_is_cleared(tiny):
    llm, system = LLM(tiny(), threads=1), {"role": "system", "content": "Be brief"}
    first = llm.chat([system, user("Hi")], GREEDY)[0].text
    history = [system, user("Hi"), {"role": "assistant", "content": first}]
    second = llm.chat([*history, user("More")], GREEDY)[0].text
    typed = "Hi\n\nMore\n/clear\nHi\n/exit\nUnread\n"
    result = run("chat", tiny(), "--max-tokens", "8", "--system", "Be brief", stdin=typed)
    assert result.stdout_bytes.decode() == f"{first}\n{second}\n{first}\n"


def test_chat_says_when_it_forgets_old_messages(tiny):
    result = run("chat", tiny(), "--max-tokens", "8", "--max-model-len", "64", stdin="Hello\n" * 4)
    assert "no longer sees" in result.stderr


@pytest.mark.parametrize("arguments", [["chat"], ["generate", "Hi", "--chat"]], ids=str)
def test_a_missing_chat_template_is_reported_before_weights_are_read(tiny, tmp_path, arguments):
    dropped = shutil.ignore_patterns("*.jinja", "*.safetensors")
    folder = shutil.copytree(tiny(), tmp_path / "model", ignore=dropped)
    assert "no chat template" in run(arguments[0], folder, *arguments[1:], status=2).stderr


def test_bench_reports_the_load_that_it_was_given(tiny):
    load = ["--concurrency", "3", "--requests", "5", "--input-len", "14", "--output-len", "4"]
    report = json.loads(run("bench", tiny(), *load, "--json").stdout)
    assert (report["prompt_tokens"], report["output_tokens"]) == (70, 20)
    assert report["kv_utilization"] == pytest.approx((14 + 15 + 16 + 17) / (16 + 16 + 16 + 32))
    assert report["time_to_first_token_ms"]["p99"] < report["request_latency_ms"]["p99"]
    assert "Between tokens" in run("bench", tiny(), "--output-len", "2-9").stdout
    assert "do not fit" in run("bench", tiny(), "--output-len", "9-500", status=2).stderr


@pytest.mark.real
def test_a_real_model_answers_and_stops():
    result = run("generate", SMOL, "What is the capital of France?", "--chat", "--json")
    report = json.loads(result.stdout)
    assert "Paris" in report["text"]
    assert report["finish_reason"] == "stop"


def test_a_prompt_that_cannot_fit_is_refused_before_weights_are_read(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    assert "has 600 tokens" in run("generate", folder, "a" * 600, status=2).stderr


def test_start_up_says_which_longrope_factors_it_takes(tiny):
    line = ("generate", tiny("phi3-longrope"), "Hi", "--max-tokens", "1")
    assert "give --max-model-len 16" in run(*line).stderr
    assert "LongRoPE" not in run(*line, "--max-model-len", "16").stderr


def test_an_empty_key_in_the_environment_does_not_open_the_server(tiny, monkeypatch):
    monkeypatch.setenv("QUANTKIT_API_KEY", "")
    assert "not empty" in run("serve", tiny(), "--port", "0", status=2).stderr

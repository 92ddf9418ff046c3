"""The engine's features, and the commands that run it, on mixtures of experts."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner
from drafting import counts_of, load, save_proposer
from export.conftest import quantized  # noqa: F401
from tiny import random_tokens

from quantkit import SamplingParams
from quantkit.cli import main
from quantkit.training.draft import samples

# With few tokens to choose from, even an untrained proposer is often right.
NARROW = SamplingParams(
    max_tokens=24, temperature=0, logit_bias=dict.fromkeys([10, 20, 30], 9), logprobs=2
)
REQUESTS = [NARROW, replace(NARROW, temperature=1, seed=0), NARROW]
PROMPTS = [random_tokens(length, length) for length in (40, 17, 2)]


@pytest.mark.parametrize(
    "kind",
    ["ngram", *(pytest.param(x, marks=pytest.mark.slow) for x in ("itself", "eagle", "medusa"))],
)
@pytest.mark.parametrize("variant", ["glm4_moe", "gpt_oss", "glm4_moe_lite"])
def test_drafts_and_cached_prefixes_change_no_bit(tiny, quantized, tmp_path, variant, kind):  # noqa: F811
    folder = quantized(variant)
    expected = load(folder).generate(PROMPTS, REQUESTS)
    llm = load(folder, save_proposer(tmp_path, kind, tiny(variant)), lengths=(4, 1, 0, 8))
    for _ in range(2):
        assert llm.generate(PROMPTS, REQUESTS) == expected
    counts = counts_of(llm)
    assert counts.cached_tokens
    assert 0 < counts.accepted_tokens < counts.drafted_tokens


def run(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--threads", "1", "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.slow
def test_the_commands_take_a_mixture(tiny, quantized, tmp_path, monkeypatch):  # noqa: F811
    base, folder = tiny("glm4_moe"), quantized("glm4_moe")
    (text := tmp_path / "text.txt").write_text(
        "".join(chr(32 + t % 95) for t in random_tokens(600))
    )
    data = "--data", text, "--seq-len", 64
    scored = run("eval", folder, "--base", base, *data)
    assert run("eval", base, "--base", base, *data)["kl"] == 0 < scored["kl"] < 0.2

    check = "check", folder, *data, "--baseline", tmp_path / "baseline.json"
    run(*check, "--update")
    assert run(*check)["status"] == "held"

    monkeypatch.setattr(samples, "SAMPLE_TOKENS", 48)
    run("train-draft", folder, "--steps", 2, "-o", heads := tmp_path / "heads")
    report = run("bench", folder, "--speculate", heads, "--input-len", 8, "--output-len", 5)
    assert report["output_tokens"] == 4 * 5

"""What only a real GPU can show: the engine under CUDA graphs, and the commands on the device."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner
from drafting import counts_of, load, save_proposer
from gpu_table import HERE
from peft import PeftModel
from tiny import random_tokens, save_tiny, transformers_logits
from transformers import AutoModelForCausalLM

from quantkit import LLM, SamplingParams
from quantkit.cli import main

pytestmark = pytest.mark.skipif(HERE.interpreted, reason="needs a GPU")

# With few tokens to choose from, even an untrained proposer is often right.
FAVOURED, BIAS = [10, 20, 30], 9
GREEDY = SamplingParams(
    max_tokens=40,
    temperature=0,
    ignore_eos=True,
    logit_bias=dict.fromkeys(FAVOURED, BIAS),
    logprobs=0,
)
REQUESTS = [GREEDY, GREEDY, GREEDY, replace(GREEDY, temperature=1, top_p=0.9)]
PROMPTS = [random_tokens(length, length) for length in (70, 17, 1, 33)]
SHORT = ["--seq-len", 64]
MODEL = {"dtype": torch.float16, "intermediate_size": 256}  # with whole groups to prune


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), **MODEL)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text("".join(f"Row {i} rounds to {i * 37 % 101} codes.\n\n" for i in range(200)))
    return path


@pytest.fixture(scope="module")
def rounded(base, text, tmp_path_factory):
    return quantize(base, "rtn", text, tmp_path_factory.mktemp("rtn"))["out"]


def command(*words, device=HERE.device):
    arguments = [*map(str, words), "--device", str(device), "--json"]
    done = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def quantize(base, recipe, text, out, **options):
    pytest.importorskip("pydantic")  # recipes need it
    data = ["--data", text] if text else []
    return command(
        "quantize", base, "-r", recipe, "-o", out, *data, "--samples", 8, *SHORT, **options
    )


def check_answers(llm, oracle, tolerance=2e-2):
    """Against the oracle's logits for the same tokens, since a near tie may go either way."""
    for answer, params in zip(llm.generate(PROMPTS, REQUESTS), REQUESTS, strict=True):
        tokens = torch.tensor(answer.token_ids)[:, None]
        logits = oracle(answer.prompt_token_ids + answer.token_ids[:-1])[-params.max_tokens :]
        expected = logits.log_softmax(1).gather(1, tokens).flatten().tolist()
        assert [x.logprob for x in answer.logprobs] == pytest.approx(expected, abs=tolerance)
        if not params.temperature:
            logits[:, FAVOURED] += BIAS
            assert (logits.amax(1, keepdim=True) - logits.gather(1, tokens)).max() < 2 * tolerance


@pytest.mark.parametrize("kind", ["ngram", "similar", "eagle", "medusa"])
def test_speculation_with_swapping_changes_no_answer(base, tmp_path, kind):
    proposer = save_proposer(tmp_path, kind, base, **MODEL)
    with load(base, proposer, lengths=(4, 1, 0, 16), blocks=14, kv_memory="1MB") as llm:
        check_answers(llm, lambda tokens: transformers_logits(base, tokens))
        counts = counts_of(llm)
    assert 0 < counts.accepted_tokens < counts.drafted_tokens
    assert counts.swapped


def test_an_int8_cache_stays_near_the_float_model(base):
    with LLM(base, kv_cache="int8", kv_memory="1MB") as llm:
        check_answers(llm, lambda tokens: transformers_logits(base, tokens), tolerance=0.1)


def test_closing_gives_the_pool_back(base):
    before = torch.cuda.memory_reserved()
    with LLM(base, kv_memory="2GB") as llm:
        check_answers(llm, lambda tokens: transformers_logits(base, tokens))
        assert torch.cuda.memory_reserved() > before + 1e9
    assert torch.cuda.memory_reserved() < before + 1e8


def test_models_in_several_threads_leave_each_others_captures_alone(base):
    def answer(_):
        with LLM(base, kv_memory="1MB", device="cuda") as llm:
            return [each.token_ids for each in llm.generate(PROMPTS, GREEDY)]

    expected = answer(None)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, range(6))) == [expected] * 6


@pytest.mark.parametrize("recipe", ["int4", "awq", "smoothquant-static", "fp8", "mixed", "prune"])
def test_a_recipe_loses_as_much_as_on_the_cpu(base, text, tmp_path, monkeypatch, recipe):
    result = quantize(base, recipe, text, tmp_path / "gpu")
    monkeypatch.setenv("QUANTKIT_KERNELS", "reference")
    expected = quantize(base, recipe, text, tmp_path / "cpu", device="cpu")
    assert result["kl"] == pytest.approx(expected["kl"], rel=0.25)


def test_a_model_writes_its_own_calibration_text(base, tmp_path):
    assert 0 < quantize(base, "gptq", None, tmp_path)["kl"] < 0.5


def test_eval_scores_as_the_reference_does(base, rounded, text, monkeypatch):
    words = "eval", rounded, "--base", base, "--data", text, "--windows", 4, *SHORT
    result = command(*words)
    monkeypatch.setenv("QUANTKIT_KERNELS", "reference")
    expected = command(*words, device="cpu")
    for score in "perplexity", "base_perplexity", "kl":
        assert result[score] == pytest.approx(expected[score], rel=0.03)


def test_qat_moves_towards_the_original(rounded, text, tmp_path):
    options = "--method", "qat", "--data", text, "-o", tmp_path, "--steps", 12, *SHORT
    result = command("finetune", rounded, *options)
    assert result["loss_after"] < 0.9 * result["loss_before"]


def test_an_adapter_learns_and_is_served_as_peft_runs_it(base, text, tmp_path):
    options = "--data", text, "-o", tmp_path, "--steps", 12, "--learning-rate", 0.01, *SHORT
    result = command("finetune", base, "--method", "qlora", *options)
    assert result["loss_after"] < 0.9 * result["loss_before"]
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tuned = PeftModel.from_pretrained(model, tmp_path, torch_device="cpu")
    with LLM(base, adapter=tmp_path, kv_memory="1MB") as llm, torch.no_grad():
        check_answers(llm, lambda tokens: tuned(torch.tensor([tokens])).logits[0], tolerance=0.05)


def test_an_adapter_learns_on_4_bit_weights(rounded, text, tmp_path):
    options = "--data", text, "-o", tmp_path, "--steps", 12, "--learning-rate", 0.01, *SHORT
    result = command("finetune", rounded, "--method", "qlora", *options)
    assert result["loss_after"] < 0.9 * result["loss_before"]


@pytest.mark.parametrize("method", ["eagle", "medusa"])
def test_heads_learn_and_are_served(base, tmp_path, method):
    result = command("train-draft", base, "--method", method, "-o", tmp_path, "--steps", 16)
    assert result["acceptance_rate"] > 0.05
    with LLM(base, speculate=tmp_path, kv_memory="1MB") as llm:
        check_answers(llm, lambda tokens: transformers_logits(base, tokens))

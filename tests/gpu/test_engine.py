"""Whole models on the Triton kernels."""

import gc
import subprocess
import sys
from pathlib import Path
from unittest.mock import create_autospec

import pytest
import torch
from adapters import save_adapter
from checkpoints import read_logits, with_pool, without_report
from gpu_table import HERE
from heads import save_untrained
from tiny import random_tokens, save_tiny, transformers_logits
from windows import read_in_windows

from quantkit import LLM, SamplingParams
from quantkit.kernels.gpu import program, replay
from quantkit.kernels.gpu.backend import GpuBackend
from quantkit.kernels.layer_groups import LayerGroups
from quantkit.kernels.select import open_backend
from quantkit.models.adapter import open_model
from quantkit.models.draft import open_heads
from quantkit.models.model import Model
from quantkit.models.ops import Chunk
from quantkit.runtime import worker

pytestmark = pytest.mark.slow

TOKENS = random_tokens(16)
ROOT = Path(__file__).parents[2]


def served(backend, features=None):
    return read_logits(with_pool(backend), TOKENS, (15, 1), features)


def on_the_reference(monkeypatch, work):
    with monkeypatch.context() as patch:
        patch.setenv("QUANTKIT_KERNELS", "reference")
        return work()


@pytest.fixture
def convert(tmp_path):
    """A float16 checkpoint, with no quality report: that would take minutes in the interpreter."""
    pytest.importorskip("pydantic")  # recipes need it, and the kernels do not
    from quantkit import quantize

    (text := tmp_path / "text.txt").write_text(
        "Weights round to their nearest codes, 42 a row. " * 9
    )
    base = save_tiny(tmp_path / "base", dtype=torch.float16)
    settings = {"out": tmp_path / "out", "data": text, "samples": 4, "seq_len": 64}
    with without_report():
        yield lambda recipe, **options: quantize(base, recipe, **settings, **options).out


@pytest.mark.parametrize(
    "variant",
    [
        "llama-mqa-bias",
        "qwen3",
        "gpt2",
        "phi3",
        "gemma3",
        "gemma4-per-layer",
        "granitemoehybrid-no-attention",
    ],
)
def test_logits_match_transformers(tiny, variant):
    backend = open_backend(Model(tiny(variant)))
    assert "Triton" in backend.name
    expected = transformers_logits(tiny(variant), TOKENS)
    torch.testing.assert_close(served(backend), expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("recipe", "kv_cache", "tolerance"), [("smoothquant", "int8", 0.04), ("fp8", "fp8", 0.06)]
)
def test_8_bit_models_match_the_reference(convert, monkeypatch, recipe, kv_cache, tolerance):
    """Not to the token: an input near a tie can round the other way, and that spreads."""
    model = Model(convert(recipe, kv="fp8" if kv_cache == "fp8" else None))

    def logits():
        return served(open_backend(model, kv_cache=kv_cache))

    expected = on_the_reference(monkeypatch, logits)
    assert (logits() - expected).norm() < tolerance * expected.norm()


def test_a_packed_embedding_and_head_match_the_reference(convert, monkeypatch):
    from quantkit import Recipe

    def grid(bits):
        return {"bits": bits, "symmetric": False, "group_size": 32}

    model = Model(convert(Recipe(scheme=grid(3), embedding=grid(5), head=grid(6))))
    expected = on_the_reference(monkeypatch, lambda: served(open_backend(model)))
    torch.testing.assert_close(served(open_backend(model)), expected, atol=2e-2, rtol=0)


def test_the_engine_generates_the_references_tokens(convert, monkeypatch):
    folder = convert("rtn")
    prompts = [random_tokens(26, 1), random_tokens(4, 2)]
    params = [
        SamplingParams(max_tokens=5, temperature=0, ignore_eos=True),
        SamplingParams(max_tokens=4, temperature=0.05, top_p=0.8, seed=1, ignore_eos=True),
    ]

    def generate():
        with LLM(folder, kv_memory="1MB") as llm:
            return [answer.token_ids for answer in llm.generate(prompts, params)]

    expected = on_the_reference(monkeypatch, generate)
    monkeypatch.setattr(worker, "_on_host", worker._on_device)  # as a GPU samples
    assert generate() == expected


def test_tokens_survive_swapping(tiny, monkeypatch):
    prompts = [random_tokens(15, seed) for seed in (1, 2)]
    params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
    expected = on_the_reference(monkeypatch, lambda: LLM(tiny()).generate(prompts, params))
    llm = LLM(tiny(), kv_memory=3 * GpuBackend(Model(tiny()), "float", [], HERE).block_bytes)
    assert [x.token_ids for x in llm.generate(prompts, params)] == [x.token_ids for x in expected]
    assert llm._sync.engine.scheduler.counts.swapped


@pytest.mark.parametrize(("variant", "kv_cache"), [("mistral", "float"), ("gemma3", "int8")])
def test_layers_with_a_window_read_only_the_blocks_that_they_keep(tiny, variant, kv_cache):
    model, tokens = Model(tiny(variant)), random_tokens(36)
    groups = LayerGroups.by_window(model.spec.attentions, model.spec.context)
    logits = read_in_windows(
        open_backend(model, kv_cache=kv_cache, groups=groups), groups, tokens, (33, 1, 2)
    )
    expected = transformers_logits(tiny(variant), tokens)
    torch.testing.assert_close(logits, expected, atol=1e-2 if kv_cache == "float" else 0.06, rtol=0)


def test_a_rejected_draft_leaves_no_trace_in_a_mixed_batch(tiny):
    backend = open_backend(Model(tiny()))
    backend.allocate(3).fill_(0xFF)
    backend.forward([Chunk([*TOKENS[:2], 9, 9, 9, 9], 0, [1], 0)])
    hidden = backend.forward([Chunk(TOKENS[:5], 0, [2], 1), Chunk(TOKENS[2:5], 2, [1], 3)])
    expected = transformers_logits(tiny(), TOKENS[:5])[[4, 2, 3, 4]]
    torch.testing.assert_close(backend.logits(hidden).cpu(), expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize("method", ["eagle", "medusa"])
def test_draft_heads_match_the_reference(tiny, tmp_path, monkeypatch, method):
    model = Model(save_tiny(tmp_path / "model", dtype=torch.float16))
    head = open_heads(
        save_untrained(tmp_path / "heads", model.source.folder, method), model
    ).models[-1]
    features = torch.randn(16, 64, generator=torch.manual_seed(0))
    expected = on_the_reference(monkeypatch, lambda: served(open_backend(head), features))
    backends = [open_backend(each) for each in (model, head)]
    torch.testing.assert_close(served(backends[1], features), expected, atol=1e-2, rtol=0)
    assert len({x.data_ptr() for each in backends for x in each._body._tables.values()}) == 1


def test_an_adapter_matches_peft(tmp_path):
    base = save_tiny(tmp_path / "base", dtype=torch.float16)
    expected = save_adapter(base, tmp_path / "adapter")[: len(TOKENS)]
    backend = open_backend(open_model(base, adapter=tmp_path / "adapter"))
    torch.testing.assert_close(served(backend), expected, atol=2e-2, rtol=0)


def test_steps_of_one_shape_share_a_recording_until_the_pool_moves(tiny, monkeypatch):
    """On the CPU a recording is its launches, with their arguments as frozen as in a CUDA graph."""
    backend, recordings = GpuBackend(Model(tiny()), "float", [], HERE), []
    expected = transformers_logits(tiny(), TOKENS[:7])

    def record(launches, device):
        recordings.append(launches)
        return replay.record(launches, device)

    monkeypatch.setattr(program, "record", record)
    for _ in range(2):
        backend.allocate(3)
        recordings.clear()
        hidden = backend.forward([Chunk(TOKENS[:4], 0, [1], 4)])
        hidden = [hidden, backend.forward([Chunk(TOKENS[4:7], 4, [1], 3)])]
        assert len(recordings) == 1
        actual = backend.logits(torch.cat(hidden).cpu()).cpu()
        torch.testing.assert_close(actual, expected, atol=1e-2, rtol=0)


def test_warming_up_records_decoding_and_leaves_the_pool_alone(tmp_path, monkeypatch):
    for limit in "MAX_STEP_TOKENS", "MAX_LOGIT_ROWS":
        monkeypatch.setattr(f"quantkit.kernels.gpu.backend.{limit}", 4)
    backend = GpuBackend(Model(save_tiny(tmp_path, num_hidden_layers=1)), "int8", [], HERE)
    pool = backend.allocate(3)
    backend.forward([Chunk(TOKENS[:4], 0, [0])])
    pool.fill_(7)
    backend.warm_up()
    assert (pool == 7).all()
    monkeypatch.setattr(program, "record", None)  # a call would fail
    backend.logits(backend.forward([Chunk([5], 0, [block]) for block in range(3)]))


def test_a_graph_is_captured_once_with_the_collector_off(monkeypatch):
    for name in "CUDAGraph", "graph", "Stream":
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name)))
    capture, states = torch.cuda.graph.return_value, []

    def launch():
        states.append((capture.__enter__.called, capture.__exit__.called, gc.isenabled()))

    replay.record([launch], torch.device("cuda"))()
    assert states == [(True, False, False)]
    assert gc.isenabled()
    torch.cuda.CUDAGraph.return_value.replay.assert_called_once_with()


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run the benchmark itself")
def test_the_benchmark_runs_dry_from_a_bare_checkout(tmp_path):
    """Without the install's import hook, and the server's and the data reader's packages."""
    script = f"""
import runpy, sys
sys.meta_path[:] = [x for x in sys.meta_path if "_editable_" not in type(x).__module__]
sys.path[:] = [{str(ROOT / "benchmarks")!r}, *(x for x in sys.path if x != {str(ROOT)!r})]
sys.modules.update(dict.fromkeys(["datasets", "pydantic", "fastapi"]))
sys.argv = ["gpu.py", "--device", "cpu", "--only", "decode"]
runpy.run_path({str(ROOT / "benchmarks/gpu.py")!r}, run_name="__main__")
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "checks passed" in done.stdout


def check_gpu(out, *options):
    command = [sys.executable, ROOT / "benchmarks/check_gpu.py", "-o", out, *options]
    status = subprocess.run(command, capture_output=True, text=True).returncode
    rows = (out / "summary.md").read_text().splitlines()[2:]
    return status, {
        name.strip(): result.strip() for _, name, result, *_ in (x.split("|") for x in rows)
    }


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run the command itself")
def test_the_whole_check_of_a_gpu_runs_dry(tmp_path):
    status, results = check_gpu(tmp_path, "--device", "cpu", "--minutes", "60")
    logs = "".join((tmp_path / f"{name}.log").read_text() for name in results)
    assert (status, len(results), {*results.values()}) == (0, 10, {"passed"}), logs
    assert all(peer in logs for peer in ("cuBLAS", "SDPA", "transformers", "dry run", "PASSED"))
    assert "Targets" not in logs


def test_a_part_that_runs_out_of_time_is_ended_and_hides_no_other(tmp_path):
    options = "--device", "cpu", "--minutes", "0.002", "--only", "engine", "rows"
    assert check_gpu(tmp_path, *options) == (1, dict.fromkeys(["engine", "rows"], "out of time"))

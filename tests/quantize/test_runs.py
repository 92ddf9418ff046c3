import errno
import json
import os
import random
import shutil
import signal
import tempfile
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from checkpoints import INT4, config, logits, rewrite
from click.testing import CliRunner
from forked_ranks import on_ranks
from tiny import save_tiny
from torch.profiler import ProfilerActivity, profile

from quantkit import QuantkitError, Recipe, quantize
from quantkit.calibration import self_written
from quantkit.cli import main
from quantkit.formats import writer
from quantkit.kernels.eager import torch_threads
from quantkit.models.model import Model
from quantkit.pipeline import duration, estimate, fit
from quantkit.pipeline.plan import make_plan
from quantkit.recipe import resolve

LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
LLAMA_70B |= {"vocab_size": 128256, "dtype": "bfloat16"}


class Stop(Exception):
    pass


def stop_at(sublayer):
    def progress(stage, done, total):
        if (stage, done) == ("Quantizing", sublayer):
            raise Stop

    return progress


def steps_of(convert, *args, **options):
    """The sublayers that a run works on, and its output."""
    seen = []
    out = convert(*args, **options, progress=lambda *report: seen.append(report))
    return [done for stage, done, total in seen if stage == "Quantizing" and done < total], out


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def command(*words):
    return CliRunner().invoke(main, ["quantize", *map(str, words)], catch_exceptions=False)


@pytest.fixture
def config_only(tiny, tmp_path):
    """No weights, so a check that ever moves after loading fails with another message."""
    ignore = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(tiny(), tmp_path / "config-only", ignore=ignore)


def test_the_command_writes_its_own_data_a_quality_report_and_a_card(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = json.loads(command(tiny(), "--samples", 4, "--seq-len", 48, "--json").stdout)
    out = tmp_path / f"{tiny().name}-int4"
    assert list(tmp_path.iterdir()) == [out]
    assert result["calibration_tokens"] == 4 * 48
    assert result["output_bytes"] == (out / "model.safetensors").stat().st_size
    assert 0 < result["kl"] < 0.2 < result["top1"] < 1
    card, side = (out / "README.md").read_text(), json.loads((out / "quantkit.json").read_text())
    assert f"{result['kl']:.4f}" in card
    assert side["data"]["sha256"] in card
    assert str(tiny().parent) not in card
    assert (out / "error-by-sublayer.png").exists()


def test_the_model_writes_on_the_device_that_was_asked_for(convert, tiny, monkeypatch):
    """Where there is a GPU, the engine would otherwise take it."""
    engine = mock.Mock(wraps=self_written._RoundedConfig)
    monkeypatch.setattr(self_written, "_RoundedConfig", engine)
    convert(tiny(), "kv-fp8", data=None, samples=1, device="cpu")
    assert engine.call_args.kwargs["device"] == "cpu"


def test_torch_keeps_to_a_cpu_quota_and_is_then_put_back(convert, tiny, monkeypatch):
    monkeypatch.setattr("quantkit.kernels.cpu.threads.cgroup_cores", lambda: 1.0)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    counts = set()
    with torch_threads(3):
        convert(tiny(), "rtn", progress=lambda *report: counts.add(torch.get_num_threads()))
        assert (counts, torch.get_num_threads()) == ({1}, 3)


def test_the_recorded_recipe_repeats_the_run(convert, tiny):
    first = convert(tiny(), "mixed", bits=5, group_size=32, kv="fp8")
    recipe = Recipe(**json.loads((first / "quantkit.json").read_text())["recipe"])
    with torch.inference_mode():  # the caller's business
        assert contents(convert(tiny(), recipe)) == contents(first)


@pytest.mark.slow
def test_a_seed_decides_the_output_and_no_random_state_is_touched(tiny, tmp_path):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    def weights(name, seed):
        out = quantize(tiny(), "mixed", out=tmp_path / name, samples=2, seq_len=32, seed=seed).out
        return (out / "model.safetensors").read_bytes()

    tiny()
    before = states()
    assert weights("first", 0) == weights("again", 0) != weights("other", 2**64 + 1)
    assert states() == before


@pytest.mark.parametrize("recipe", ["rtn", "mixed", "smoothquant-static"])
def test_a_stopped_run_resumes_to_the_same_bytes(convert, tiny, tmp_path, recipe):
    out = tmp_path / "out"
    with pytest.raises(Stop):
        convert(tiny(), recipe, out=out, progress=stop_at(2))
    assert not out.exists()
    with pytest.raises(QuantkitError, match="has no config"):
        Model(tmp_path / "out.partial")
    assert steps_of(convert, tiny(), recipe, out=out)[0] == [2, 3]
    assert contents(out) == contents(convert(tiny(), recipe))
    assert not (tmp_path / "out.partial").exists()


def killed_at_the_last_sublayer(rank, model):
    def progress(*report):
        if report[:2] == ("Quantizing", 3):
            os.kill(os.getpid(), signal.SIGKILL)

    return quantize(model, out="out", samples=8, seq_len=64, threads=1, progress=progress)


def test_a_killed_process_resumes_without_writing_its_text_again(
    convert, tiny, tmp_path, monkeypatch
):
    assert on_ranks([tmp_path], killed_at_the_last_sublayer, tiny()) == [None]
    unbroken = convert(tiny(), data=None, threads=1)
    monkeypatch.setattr(self_written, "_RoundedConfig", None)
    steps, out = steps_of(convert, tiny(), data=None, threads=1, out=tmp_path / "out")
    assert steps == [3]
    assert contents(out) == contents(unbroken)


def test_a_full_disk_during_the_save_loses_no_work(convert, tiny, tmp_path, monkeypatch):
    def write_part(path, *args):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    out = tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(writer, "_write_shard", write_part)
        with pytest.raises(QuantkitError, match=r"No space left.*repeat the command"):
            convert(tiny(), out=out)
    assert not list(tmp_path.rglob("config.json"))
    assert steps_of(convert, tiny(), out=out)[0] == []
    assert contents(out) == contents(convert(tiny()))


@pytest.mark.slow
@pytest.mark.parametrize("change", ["options", "data", "weights", "damage"])
def test_stale_or_damaged_work_is_never_reused(convert, tmp_path, text, change):
    source, out = save_tiny(tmp_path / "source"), tmp_path / "out"
    options = {"data": shutil.copy(text, tmp_path)}
    with pytest.raises(Stop):
        convert(source, out=out, progress=stop_at(2), **options)
    if change == "options":
        options["group_size"] = 32
    elif change == "data":
        (tmp_path / text.name).write_text(text.read_text().replace("model", "layer"))
    elif change == "weights":
        rewrite(source, lambda stored: stored["model.layers.0.mlp.up_proj.weight"].neg_())
    else:
        os.truncate(next(tmp_path.rglob("*.activations")), 100)
    assert steps_of(convert, source, out=out, **options)[0] == [0, 1, 2, 3]
    assert contents(out) == contents(convert(source, **options))


def test_two_runs_cannot_share_an_output(convert, tiny, tmp_path):
    def start_another(*report):
        with pytest.raises(QuantkitError, match="Another run is writing"):
            convert(tiny(), "rtn", out=tmp_path / "out")

    assert logits(convert(tiny(), out=tmp_path / "out", progress=start_another)).isfinite().all()


def test_an_empty_folder_is_filled_where_it_is(convert, tiny, tmp_path, monkeypatch):
    expected = contents(convert(tiny(), "rtn"))
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(Stop):
        convert(tiny(), "rtn", out=".", progress=stop_at(1))
    assert steps_of(convert, tiny(), "rtn", out=".")[0] == [1, 2, 3]
    assert contents(tmp_path / "here") == expected


def peak_memory(convert, source, *args, **options):
    """The most bytes that torch held at once."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        convert(source, *args, **options)
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    # A tensor is read by mapping its file up to its end, which takes address space, not memory.
    mappings = {entry.span.stop for entry in Model(source).files.entries.values()}
    return np.cumsum([size for size in sizes if abs(size) not in mappings]).max()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["int4", "rtn"])
def test_memory_does_not_grow_with_depth(convert, tmp_path, recipe):
    def peak(layers):
        source = save_tiny(tmp_path / f"source-{layers}", num_hidden_layers=layers)
        return peak_memory(convert, source, recipe, samples=2, bits=4.5)

    assert peak(12) < 1.1 * peak(2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--group-size", 128], "128 does not divide the 64 inputs of layers.0.qkv, layers.0.o"),
        (["--group-size", 128], "Set --group-size to 64 or 32"),
        (["--group-size", 16], "Use a multiple of 32"),
        (["--group-size", 0], "Use a multiple of 32"),
        (["--bits", 1], "should be greater than or equal to 2"),
        (["-r", "fp8", "--bits", 5], "only for a scheme of weight-only integers"),
        (["-r", "absent.yaml"], "neither a built-in recipe nor a file"),
        (["--samples", 0], "whole number of 1 or more"),
        (["--data", "./absent.txt"], "absent.txt"),
        (["--column", "text"], "Give --data too"),
        (["--device", "tpu"], "There is no device 'tpu'"),
        (["-o", "config-only"], "already exists and is not an empty folder"),
        (["-o", "config-only/config.json"], "already exists and is not an empty folder"),
        (["-o", "config-only/config.json/out"], "Cannot write to"),
        (["--samples", 10**10], "Free some space"),
        ([], "has no model.safetensors"),
    ],
)
def test_mistakes_stop_the_command_before_any_work(config_only, monkeypatch, words, message):
    monkeypatch.chdir(config_only.parent)
    before = contents(config_only)
    result = command(config_only, *words)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert list(config_only.parent.iterdir()) == [config_only]
    assert contents(config_only) == before


def test_an_unwritable_output_fails_at_the_start(convert, config_only, monkeypatch):
    def refuse(**options):  # permission bits do not stop root, who often runs the tests
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    with pytest.raises(QuantkitError, match=r"Cannot write to .*: Permission denied"):
        convert(config_only)


def test_someone_elses_folder_is_not_taken_for_work(convert, tiny, tmp_path):
    (tmp_path / "out.partial").mkdir()
    (tmp_path / "out.partial/notes").write_text("mine")
    with pytest.raises(QuantkitError, match="holds other files"):
        convert(tiny(), out=tmp_path / "out")
    assert contents(tmp_path / "out.partial") == {"notes": b"mine"}


def test_bad_sources_are_refused(convert, tiny, tmp_path):
    with pytest.raises(QuantkitError, match="already quantized"):
        convert(convert(tiny(), "rtn"))
    source, name = save_tiny(tmp_path / "source"), "model.layers.0.mlp.up_proj.weight"
    rewrite(source, lambda stored: stored[name][3, 3].fill_(torch.nan))
    with pytest.raises(QuantkitError, match=f"{name} in .* holds NaN"):
        convert(source, "rtn")
    os.truncate(source / "model.safetensors", 100_000)
    with pytest.raises(QuantkitError, match="truncated"):
        convert(source, "rtn")


def test_patterns_are_checked_before_the_weights_load(convert, config_only, caplog):
    with pytest.raises(QuantkitError, match=r"'donw_proj' .* no linear layer.* is down_proj"):
        convert(config_only, Recipe(scheme=INT4, ignore=["donw_proj"]))
    with pytest.raises(QuantkitError, match="has no model"):
        convert(config_only, Recipe(scheme=INT4, ignore=["k_proj"]))
    assert "only part of layers.0.qkv, layers.1.qkv in float" in caplog.text


@pytest.mark.parametrize("recipe", ["int4", "mixed", "smoothquant-static", "kv-fp8"])
def test_a_dry_run_predicts_the_size_from_the_config(convert, tiny, config_only, tmp_path, recipe):
    words = [config_only, "-r", recipe, "-o", tmp_path / "new", "--dry-run"]
    assert "Peak memory" in command(*words).stdout
    plan = json.loads(command(*words, "--json").stdout)
    assert sum(entry["count"] for entry in plan["sites"]) == 8
    assert list(tmp_path.iterdir()) == [config_only]
    size = (convert(tiny(), recipe) / "model.safetensors").stat().st_size
    assert plan["output_bytes"] == pytest.approx(size, rel=0.06)


@pytest.mark.slow
def test_a_dry_run_predicts_the_memory_of_the_widest_sublayer(convert, tmp_path):
    source = save_tiny(tmp_path / "source", intermediate_size=2048, num_hidden_layers=1)
    words = [source, "--samples", 2, "--seq-len", 64, "--data", "any", "--dry-run", "--json"]
    predicted = json.loads(command(*words).stdout)["peak_memory_bytes"] - estimate.LIBRARY_BYTES
    assert predicted == pytest.approx(peak_memory(convert, source, samples=2), rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("general", [False, True])
def test_a_dry_run_predicts_the_memory_of_the_backward_pass(
    convert, tmp_path, monkeypatch, general
):
    if general:
        monkeypatch.setenv("QUANTKIT_KERNELS", "transformers")
    source = save_tiny(tmp_path / "source", vocab_size=8192, num_hidden_layers=1)
    words = [source, "--samples", 8, "--seq-len", 64, "--data", "any", "--dry-run", "--json"]
    predicted = json.loads(command(*words).stdout)["peak_memory_bytes"] - estimate.LIBRARY_BYTES
    assert predicted == pytest.approx(peak_memory(convert, source), rel=0.3)


def test_a_run_that_cannot_fit_is_stopped_and_told_what_would(config_only, tmp_path, monkeypatch):
    (config_only / "config.json").write_text(json.dumps(LLAMA_70B))
    monkeypatch.setattr(fit, "free_memory", lambda: 23 * 10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**13))
    words = [config_only, "-o", tmp_path / "new", "--dry-run", "--json"]
    alone, with_data = command(*words), json.loads(command(*words, "--data", "any").stdout)
    assert "Give --data, which needs" in alone.stderr
    assert (json.loads(alone.stdout)["fits"], with_data["fits"]) == (False, True)
    assert with_data["peak_memory_bytes"] < 24e9
    with pytest.raises(QuantkitError, match=r"GB is free\. Give --data"):
        quantize(config_only, out=tmp_path / "new")
    assert not (tmp_path / "new.partial").exists()


def test_the_estimate_of_time_follows_the_work(config_only):
    (config_only / "config.json").write_text(json.dumps(LLAMA_70B))
    rates = duration.Rates(product=1e11, torch=1e18, attention=1e18, sweep=1e18)

    def seconds(recipe, tokens, writes=False):
        plan = make_plan(Model(config_only), resolve(recipe, None, None, None))
        return duration.estimate_seconds(plan, tokens, 512, writes, rates)

    # A token passes 68.45G weights, and adds to the lower halves of 80 layers' four Hessians.
    each = (68.45e9 + 80 * (3 * 8192**2 + 28672**2) / 2) / 1e11
    assert seconds("gptq", 2000) - seconds("gptq", 1000) == pytest.approx(1000 * each, rel=0.01)
    slower = [
        ("rtn", 0),
        ("gptq", 9999),
        ("int4-quick", 9999),
        ("int4", 9999),
        ("int4", 9999, True),
    ]
    assert all(seconds(*a) < seconds(*b) for a, b in pairwise(slower))


def test_a_download_counts_towards_the_disk(config_only, monkeypatch):
    model = Model(config_only)
    plan = make_plan(model, resolve("rtn", None, None, None))
    assert estimate.estimate(model, plan, 1, 8, writes=False).download == 0
    monkeypatch.setattr(model.source, "revision", "0" * 40)  # as on the Hub
    needs = estimate.estimate(model, plan, 1, 8, writes=False)
    assert needs.download == needs.source > 0
    request = SimpleNamespace(model=model, out=config_only.parent / "new")
    assert fit.disk_beside_output(request, needs) == needs.disk + needs.source
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needs.source - 1))
    assert "set HF_HOME" in fit.download_shortage(request, needs)


def test_the_disk_check_counts_the_tokens_that_the_data_has(convert, tiny):
    assert convert(tiny(), "kv-fp8", samples=10**10).exists()


@pytest.mark.parametrize("existed", [False, True])
def test_files_that_appear_in_the_output_cost_no_work(convert, tiny, tmp_path, existed):
    out = tmp_path / "out"

    def intrude(*report):
        out.mkdir(exist_ok=True)
        (out / "notes").write_text("mine")
        (out / "tokenizer.json").write_text("mine too")

    if existed:
        out.mkdir()
    with pytest.raises(QuantkitError, match=r"tokenizer\.json has appeared"):
        convert(tiny(), "rtn", out=out, progress=intrude)
    (out / "tokenizer.json").rename(out / "moved")
    assert steps_of(convert, tiny(), "rtn", out=out)[0] == []
    assert contents(out) == contents(convert(tiny(), "rtn")) | {
        "notes": b"mine",
        "moved": b"mine too",
    }


def test_kernels_that_the_quality_report_lacks_fail_at_the_start(convert, config_only, monkeypatch):
    monkeypatch.setenv("QUANTKIT_KERNELS", "abacus")
    with pytest.raises(QuantkitError, match="QUANTKIT_KERNELS is 'abacus'"):
        convert(config_only)


@pytest.mark.parametrize(("bits", "message"), [(None, "unscored checkpoint is in"), (4.5, "NaN")])
def test_a_model_that_predicts_nan_is_not_published(tmp_path, text, bits, message):
    source = save_tiny(tmp_path / "source", edit=lambda m: m.model.norm.weight.fill_(torch.nan))
    with pytest.raises(QuantkitError, match=message):
        quantize(source, "rtn", out=tmp_path / "out", data=text, samples=1, bits=bits)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("recipe", "size", "message"),
    [
        ("gptq", 1e22, "squares overflow float32"),
        ("rtn", 1e9, "weight_scale overflows torch.float16"),
    ],
)
def test_overflows_are_named(convert, tmp_path, recipe, size, message):
    def edit(model):
        model.model.layers[0].mlp.up_proj.weight *= size

    source = save_tiny(tmp_path / "source", edit=edit)
    if recipe == "rtn":
        (source / "config.json").write_text(json.dumps(config(source) | {"dtype": "float16"}))
    with pytest.raises(QuantkitError, match=message):
        convert(source, recipe)

"""The command, the dense format, and the closing comparison."""

import errno
import json
import shutil

import pytest
import torch
from checkpoints import config, divergence, edit_json, logits, reference_logits, rewrite, tensors
from click.testing import CliRunner
from tiny import DENSE_FAMILIES, MIXTURES

from quantkit import QuantkitError
from quantkit.cli import main
from quantkit.export.folders import Dense
from quantkit.export.gguf import blocks
from quantkit.formats.workspace import Workspace


def command(model, kind, out, *options):
    return CliRunner().invoke(
        main, ["export", str(model), "--format", kind, "-o", str(out), *options]
    )


@pytest.mark.slow
@pytest.mark.parametrize("variant", [name for name in DENSE_FAMILIES if name != "gpt2"])
def test_dense_weights_are_those_that_transformers_unpacks(quantized, export, variant):
    result = export(quantized(variant), "dense")
    assert "quantization_config" not in config(result.out)
    assert torch.equal(logits(result.out), logits(quantized(variant)))
    assert result.approximations == []


@pytest.mark.parametrize(
    "variant",
    [
        name if name == "gpt_oss" else pytest.param(name, marks=pytest.mark.slow)
        for name in MIXTURES
    ],
)
def test_a_dense_mixture_is_stored_as_its_original_and_gives_our_logits(
    tiny, quantized, export, variant
):
    out = export(quantized(variant), "dense").out
    published = {name.replace("model.blocks.", "model.layers.") for name in tensors(tiny(variant))}
    assert tensors(out).keys() == published  # transformers saves Kimi K2.5's layers as blocks
    expected = reference_logits(quantized(variant))
    torch.testing.assert_close(logits(out), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", ["mixtral", "gpt_oss"])
def test_a_converted_mixture_keeps_its_tensors(quantized, export, variant):
    result = export(quantized(variant), "compressed-tensors")
    torch.testing.assert_close(tensors(result.out), tensors(quantized(variant)), atol=0, rtol=0)
    assert torch.equal(reference_logits(result.out), reference_logits(quantized(variant)))
    assert any("random weights" in note for note in result.approximations) == (variant == "gpt_oss")


@pytest.mark.parametrize("variant", ["qwen3_5-multimodal", "qwen3_5_moe-multimodal"])
def test_qwen3_5_loads_with_and_without_its_vision_tower(quantized, export, variant):
    result = export(quantized(variant), "compressed-tensors", compared=True)
    assert result.comparison.kl < 1e-6
    expected = reference_logits(quantized(variant))
    torch.testing.assert_close(logits(result.out), expected, atol=1e-4, rtol=1e-4)


def test_a_dense_gpt2_loads_in_transformers(tiny, quantized, export):
    out = export(quantized("gpt2", "int8"), "dense").out
    assert tensors(out).keys() == tensors(tiny("gpt2")).keys()
    assert 0 < divergence(tiny("gpt2"), out) < 1e-3


def test_a_vision_tower_and_the_side_files_come_along(quantized, export):
    source = quantized("gemma3-multimodal")
    out = export(source, "compressed-tensors").out
    assert tensors(out).keys() == tensors(source).keys()
    assert torch.equal(logits(out), logits(source))
    for name in ("tokenizer.json", "chat_template.jinja", "quantkit.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert "Only the language model" in " ".join(export(source, "onnx").approximations)


@pytest.mark.parametrize(
    ("recipe", "kind", "options", "said"),
    [
        ("int4", "dense", {"dtype": "bfloat16"}, "rounded to bfloat16"),
        ("w8a8", "dense", {}, "dynamic rounding of activations"),
        ("w8a8-static", "gguf", {}, "static rounding of activations"),
        ("fp8", "onnx", {}, "runs in float32"),
        *(("kv", kind, {}, "FP8 KV cache") for kind in ("dense", "gguf", "onnx")),
    ],
)
def test_approximations_are_reported(quantized, export, caplog, recipe, kind, options, said):
    result = export(quantized("llama", recipe), kind, **options)
    assert said in " ".join(result.approximations)
    assert said in caplog.text


@pytest.mark.parametrize("kind", ["onnx", "dense", "compressed-tensors"])
def test_the_command_ends_by_comparing_logits(quantized, tmp_path, kind):
    result = command(quantized("llama", "pruned"), kind, tmp_path / "out", "--json")
    found = json.loads(result.stdout)
    assert found["output_bytes"] == sum(
        each.stat().st_size for each in (tmp_path / "out").iterdir()
    )
    assert found["comparison"]["tokens"] > 100
    assert found["comparison"]["kl"] < 1e-3
    assert [each.name for each in tmp_path.iterdir()] == ["out"]


def test_the_comparison_notices_a_wrong_export(quantized, export, monkeypatch, caplog):
    monkeypatch.setattr(Dense, "_encode", lambda *given: {"weight": -given[2].dequantize()})
    assert export(quantized(), "dense", compared=True).comparison.kl > 0.05
    assert "more than rounding explains" in caplog.text


def test_without_the_runtime_or_a_tokenizer_it_still_exports(
    quantized, copy, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", "")
    result = command(quantized(), "gguf", tmp_path / "new" / "model.gguf")
    assert result.exit_code == 0
    assert "llama-perplexity is not on the PATH" in result.stderr
    assert [each.name for each in (tmp_path / "new").iterdir()] == ["model.gguf"]
    ((folder := copy(quantized())) / "tokenizer.json").unlink()
    assert "ONNX Runtime" in command(folder, "onnx", tmp_path / "out").stdout


@pytest.mark.parametrize(
    ("kind", "options", "said"),
    [
        ("gguf", [], "already exists"),
        ("onnx", [], "already exists"),
        ("gguf", ["--dtype", "float16"], "only to --format dense"),
    ],
)
def test_nothing_is_overwritten(quantized, tmp_path, kind, options, said):
    (out := tmp_path / "out").write_text("mine")
    result = command(quantized(), kind, out, *options)
    assert (result.exit_code, out.read_text()) == (2, "mine")
    assert said in result.stderr


@pytest.mark.parametrize(
    ("fault", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "Disk full"), 2)]
)
def test_a_stopped_export_leaves_nothing(quantized, tmp_path, monkeypatch, fault, status):
    def fail(*_):
        raise fault

    monkeypatch.setattr(blocks, "from_codes", fail)
    assert command(quantized(), "gguf", tmp_path / "model.gguf").exit_code == status
    assert not any(tmp_path.iterdir())


def test_codes_that_cannot_be_converted_are_named(tiny, quantized, export, copy):
    with pytest.raises(QuantkitError, match="is not quantized"):
        export(tiny(), "compressed-tensors")
    rewrite(
        folder := copy(quantized()), lambda stored: stored.update({"mtp.qweight": torch.ones(2)})
    )
    with pytest.raises(QuantkitError, match=r"mtp\.qweight is quantized"):
        export(folder, "dense")


@pytest.mark.parametrize("kind", ["gguf", "dense"])
def test_a_model_with_no_family_is_refused(quantized, copy, tmp_path, kind):
    edit_json((folder := copy(quantized())) / "config.json", model_type="arcee")
    result = command(folder, kind, tmp_path / "out")
    assert result.exit_code == 2
    assert "'arcee') is not supported" in " ".join(result.stderr.split())
    assert list(tmp_path.iterdir()) == [folder]


def test_signed_scales_lose_less_than_positive_ones(tiny, quantized, tmp_path):
    errors = {}
    for signed in (True, False):
        recipe = tmp_path / f"{signed}.yaml"
        recipe.write_text(
            f"scheme: {{bits: 4, group_size: 32}}\npasses: [clip: {{signed: {signed}}}]"
        )
        errors[signed] = (logits(quantized("llama", recipe)) - logits(tiny())).norm()
    assert errors[True] < errors[False]
    # Channel scales are folded into the signed scales of v and up.
    assert (logits(quantized("llama", "int4-sym")) - logits(tiny())).norm() < 1.5 * errors[True]


def test_another_commands_work_is_never_emptied(quantized, tmp_path):
    workspace = Workspace(tmp_path / "out")
    with workspace.claim({"recipe": "rtn"}):
        shutil.copytree(quantized(), workspace.staged)
    for model, message in ((workspace.staged, "would empty"), (quantized(), "unfinished work")):
        result = command(model, "dense", workspace.out)
        assert (result.exit_code, message in result.stderr) == (2, True)
        assert (workspace.staged / "config.json").exists()

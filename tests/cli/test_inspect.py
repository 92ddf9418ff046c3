"""What `inspect` and `quantize --dry-run` say from a config alone."""

import json

import pytest
import torch
from any_tiny import save_any
from checkpoints import edit_json, without_report
from click.testing import CliRunner
from tiny import VARIANTS
from transformers import AutoConfig, AutoModelForCausalLM

from quantkit import quantize
from quantkit.cli import main


def answer(*words):
    result = CliRunner().invoke(main, [*map(str, words), "--json"])
    assert result.exit_code == 0, result.output
    assert CliRunner().invoke(main, list(map(str, words))).exit_code == 0
    return json.loads(result.stdout)


def config_only(folder, kind, **settings):
    AutoConfig.for_model(kind, dtype="bfloat16", **settings).save_pretrained(folder)
    (folder / "README.md").write_text("There are no weights here.")
    return folder


def test_a_family_is_quantized_and_served_on_the_kernels(tmp_path):
    facts = answer("inspect", config_only(tmp_path, "llama"))  # Llama 2 7B
    assert (facts["quantize"]["on"], facts["serve"]["on"]) == ("quantkit", "kernels")
    serve = facts["serve"]
    assert serve["weight_bytes"] == pytest.approx(2 * 6.74e9, rel=0.01)
    assert serve["memory_bytes"] > serve["weight_bytes"] + 2048 * facts["kv_bytes_per_token"]
    saved = serve["memory_bytes"] - serve["memory_bytes_in_int4"]
    assert saved == pytest.approx(1.5 * 6.48e9, rel=0.02)
    plan = answer("quantize", tmp_path, "--dry-run")
    assert facts["quantize"]["memory_bytes_without_data"] == plan["peak_memory_bytes"]


def test_a_large_model_with_no_family_needs_no_weights(tmp_path):
    facts = answer("inspect", config_only(tmp_path, "olmoe", num_hidden_layers=4))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    assert facts["parameters"] == model.num_parameters()
    assert facts["kv_bytes_per_token"] == 4 * 2 * 2048 * 4
    assert facts["quantize"]["on"] == facts["serve"]["on"] == "transformers"
    assert "no family for olmoe" in facts["serve"]["reason"]
    assert set(facts["quantize"]["left_in_float"]) == {
        f"model.layers.{i}.mlp.gate" for i in range(4)
    }


def test_the_planned_size_is_that_of_the_checkpoint(tmp_path):
    source = save_any(tmp_path / "source", "phimoe", torch.bfloat16, num_hidden_layers=1)
    plan = answer("quantize", source, "-r", "rtn", "--dry-run")
    with without_report():
        result = quantize(source, "rtn", out=tmp_path / "out")
    assert plan["output_bytes"] == pytest.approx(result.output_bytes, rel=0.12)  # with its header
    facts = answer("inspect", result.out)
    assert "already quantized" in facts["quantize"]["reason"]
    assert facts["serve"]["on"] == "transformers"
    assert all(scheme.startswith("int4") for scheme in facts["linear_layers"])


@pytest.mark.parametrize("kind", ["llama", "opt"])
def test_a_format_that_is_not_read_is_an_answer(tmp_path, kind):
    config_only(tmp_path, kind)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    facts = answer("inspect", tmp_path)
    assert not facts["quantize"]["supported"]
    assert not facts["serve"]["supported"]
    assert "W4A8_AWQ" in facts["serve"]["reason"]
    assert facts["serve"]["memory_bytes"] is None
    assert facts["serve"]["memory_bytes_in_int4"] > 0
    assert facts["linear_layers"] == {}


@pytest.mark.parametrize("name", ["pytorch_model.bin", "consolidated.safetensors"])
def test_weights_that_are_not_read_are_an_answer(tmp_path, name):
    (config_only(tmp_path, "llama") / "training_args.bin").touch()
    assert answer("inspect", tmp_path)["quantize"]["supported"]
    (tmp_path / name).touch()
    facts = answer("inspect", tmp_path)
    for each in facts["quantize"], facts["serve"]:
        assert not each["supported"]
        assert f"has {name}, but no model.safetensors" in each["reason"]
    assert name in CliRunner().invoke(main, ["quantize", str(tmp_path), "--dry-run"]).stderr


@pytest.mark.parametrize("kind", ["llama", "opt"])
@pytest.mark.parametrize("classes", ["LlamaForCausalLM", [3]])
def test_architectures_must_list_names(tmp_path, kind, classes):
    edit_json(config_only(tmp_path, kind) / "config.json", architectures=classes)
    result = CliRunner().invoke(main, ["inspect", str(tmp_path)])
    assert result.exit_code == 2
    assert "architectures must be a list" in " ".join(result.stderr.split())


def test_a_config_must_name_its_type(tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_size": 64}')
    result = CliRunner().invoke(main, ["inspect", str(tmp_path)])
    assert result.exit_code == 2
    assert "has no model_type" in " ".join(result.stderr.split())


def test_a_size_that_transformers_would_ignore_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama4", "num_local_experts": 4}')
    assert "ignore this config.json's num_local" in answer("inspect", tmp_path)["serve"]["reason"]


@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v2"])
def test_latent_attention_is_named(tmp_path, kind):
    config_only(tmp_path, kind, num_hidden_layers=1, first_k_dense_replace=1)
    assert "share a latent of 512" in CliRunner().invoke(main, ["inspect", str(tmp_path)]).stdout


def test_a_recurrent_model_has_a_state_and_no_cache(tmp_path):
    facts = answer("inspect", config_only(tmp_path, "mamba", num_hidden_layers=2))
    assert facts["kv_bytes_per_token"] == 0
    assert facts["state_bytes_per_sequence"] == pytest.approx(2 * 4 * 1536 * (16 + 4), rel=0.06)
    assert (
        "uses the weight" in facts["quantize"]["left_in_float"]["backbone.layers.0.mixer.dt_proj"]
    )


def test_a_family_may_have_no_attention(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(VARIANTS["granitemoehybrid-no-attention"]))
    facts = answer("inspect", tmp_path)
    assert (facts["heads"], facts["kv_bytes_per_token"]) == (None, 0)
    assert facts["state_bytes_per_sequence"] > 0
    assert answer("quantize", tmp_path, "--dry-run")["peak_memory_bytes"] > 0

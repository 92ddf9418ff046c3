"""Adapters that peft made, served by us, against peft itself."""

import json
import re
import shutil

import pytest
import torch
from adapters import save_adapter
from checkpoints import logits, served_logits
from safetensors.torch import load_file, save_file
from tiny import FAMILIES, save_tiny

from quantkit import QuantkitError, Recipe, evaluate
from quantkit.formats.lora import Lora, write_adapter
from quantkit.models.adapter import open_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def edit_config(folder, **settings):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def assert_agrees(model, adapter, expected, within=0.01):
    """Relative to what the adapter changes, so that ignoring it cannot pass."""
    error = (served_logits(model, adapter) - expected).norm() / (logits(model) - expected).norm()
    assert error < within


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "granitemoehybrid-experts", "gemma4-experts"])
def test_every_family_agrees_with_peft(tiny, tmp_path, family):
    assert_agrees(tiny(family), tmp_path, save_adapter(tiny(family), tmp_path))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True},
        {"target_modules": ["q_proj", "v_proj"], "r": 1},
        {"target_modules": ["up_proj"], "layers_to_transform": [1]},
        {"rank_pattern": {"k_proj": 7, r"0\.mlp.down_proj": 70}, "alpha_pattern": {"k_proj": 20}},
        {"lora_bias": True, "target_modules": ["k_proj", "down_proj"]},
    ],
)
@pytest.mark.parametrize("reference", [False, True])
def test_settings_agree_with_peft(tiny, tmp_path, monkeypatch, settings, reference):
    if reference:
        monkeypatch.setenv("QUANTKIT_KERNELS", "reference")
    assert_agrees(tiny(), tmp_path, save_adapter(tiny(), tmp_path, **settings))


@pytest.mark.parametrize("family", ["llama-mqa-bias", "phi3", "gemma3", "gpt2", "glm4_moe"])
def test_an_adapter_of_the_original_follows_the_channel_scales(tiny, convert, tmp_path, family):
    smoothed = convert(tiny(family), Recipe(passes=[{"smoothquant": {"strength": 0.8}}]))
    expected = save_adapter(tiny(family), tmp_path / "adapter", lora_bias=True)
    assert_agrees(smoothed, tmp_path / "adapter", expected)
    edit_config(tmp_path / "adapter", base_model_name_or_path=str(smoothed))  # so, not rescaled
    with pytest.raises(AssertionError):
        assert_agrees(smoothed, tmp_path / "adapter", expected, 0.1)


def test_an_adapter_of_a_scaled_checkpoint_runs_on_its_relatives(tiny, convert, tmp_path):
    smoothed = convert(tiny(), Recipe(passes=[{"smoothquant": {"strength": 0.8}}]))
    expected = save_adapter(smoothed, tmp_path / "adapter")
    twice = convert(smoothed, Recipe(passes=["awq"]))
    for model in (smoothed, tiny(), twice):
        assert_agrees(model, tmp_path / "adapter", expected)


@pytest.mark.parametrize("recipe", ["smoothquant", Recipe(scheme={"bits": 8}, passes=["awq"])])
def test_it_runs_beside_quantized_weights(tiny, convert, tmp_path, recipe):
    expected = save_adapter(tiny(), tmp_path / "adapter")
    assert_agrees(convert(tiny(), recipe), tmp_path / "adapter", expected, 0.1)


def test_eval_scores_the_adapter_against_the_plain_base(tiny, text, tmp_path):
    save_adapter(tiny(), tmp_path)
    assert evaluate(tiny(), text, base=tiny(), adapter=tmp_path, seq_len=64, windows=2).kl > 0.01


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"bias": "all"}, r"\.bias"),
    ],
)
def test_what_is_more_than_a_low_rank_term_is_refused_by_name(tiny, tmp_path, settings, named):
    save_adapter(tiny("qwen2"), tmp_path, **settings)
    with pytest.raises(QuantkitError, match=f"{named}.*Merge it"):
        open_model(tiny("qwen2"), adapter=tmp_path)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"intermediate_size": 96}, "has the shape"),
        ({"num_hidden_layers": 3}, "has the layer model.layers.2"),
        ({"edit": lambda model: model.model.embed_tokens.weight.mul_(1.05)}, "another model"),
    ],
)
def test_an_adapter_of_another_model_is_refused(tiny, tmp_path, other, message):
    save_adapter(save_tiny(tmp_path / "other", **other), tmp_path / "adapter")
    with pytest.raises(QuantkitError, match=message):
        open_model(tiny(), adapter=tmp_path / "adapter")


def test_terms_on_keys_and_values_that_a_layer_borrows_change_nothing(tiny, tmp_path):
    model, file = tiny("gemma4-per-layer"), tmp_path / "adapter_model.safetensors"
    expected = save_adapter(model, tmp_path)
    tensors = load_file(file)
    own = [name for name in tensors if re.search(r"layers\.2\.self_attn\.[kv]_proj", name)]
    assert len(own) == 4
    save_file(tensors | {name.replace(".2.", ".4."): tensors[name] + 1 for name in own}, file)
    assert_agrees(model, tmp_path, expected)


def test_a_base_that_is_not_here_is_judged_by_its_name(tiny, convert, tmp_path, caplog):
    checkpoint = convert(shutil.copytree(tiny(), tmp_path / "Tiny-Instruct"), "rtn")
    save_adapter(tiny(), adapter := tmp_path / "adapter")

    def warnings(name):
        edit_config(adapter, base_model_name_or_path=name)
        caplog.clear()
        open_model(checkpoint, adapter=adapter)
        return caplog.text

    assert not warnings("someone/tiny-instruct-bnb-4bit")
    assert not warnings("/cache/models--someone--Tiny-Instruct/snapshots/0123")
    assert not warnings("D:\\models\\Tiny-Instruct\\")
    assert "not here to compare" in warnings("/elsewhere/model")
    with pytest.raises(QuantkitError, match="someone/Tiny, another model"):
        warnings("someone/Tiny")


def test_an_adapter_of_the_whole_model_is_refused_on_a_pruned_one(tiny, convert, tmp_path):
    save_adapter(tiny(), tmp_path / "adapter", target_modules=["q_proj"], layers_to_transform=[0])
    pruned = convert(tiny(), Recipe(passes=[{"prune": {"layers": 1}}]))
    with pytest.raises(QuantkitError, match="not pruned as"):
        open_model(pruned, adapter=tmp_path / "adapter")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "adapter_config.json").unlink(), "There is no"),
        (lambda f: (f / "adapter_model.safetensors").unlink(), "only safetensors"),
        (lambda f: (f / "adapter_model.safetensors").write_bytes(b"12"), "damaged"),
        (lambda f: edit_config(f, r=5), "the rank 5"),
        (lambda f: edit_config(f, lora_alpha=None), "not sound"),
        (lambda f: edit_config(f, peft_type="IA3"), "IA3"),
    ],
)
def test_a_damaged_adapter_is_named(tiny, tmp_path, damage, message):
    save_adapter(tiny(), tmp_path)
    damage(tmp_path)
    with pytest.raises(QuantkitError, match=message):
        open_model(tiny(), adapter=tmp_path)


def test_peft_s_adapter_on_experts_is_refused_by_name(tiny, tmp_path):
    save_adapter(tiny("qwen3_moe"), tmp_path, target_modules="all-linear")
    with pytest.raises(QuantkitError, match=r"target_parameters .* routed experts"):
        open_model(tiny("qwen3_moe"), adapter=tmp_path)


@pytest.mark.parametrize(("module", "outputs"), [("mlp.experts.4.up_proj", 64), ("mlp.gate", 6)])
def test_so_is_one_from_when_experts_and_routers_were_linear_layers(
    tiny, tmp_path, module, outputs
):
    modules = {f"model.layers.1.{module}": Lora(torch.ones(2, 64), torch.ones(outputs, 2))}
    write_adapter(tmp_path, modules, str(tiny("qwen3_moe")), None, transposed=False)
    with pytest.raises(QuantkitError, match=rf"{module}, and .* routed experts or routers"):
        open_model(tiny("qwen3_moe"), adapter=tmp_path)

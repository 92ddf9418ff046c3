"""Mixtures of experts as they are published: their settings, sizes and ways of storing experts."""

import copy
import json
import shutil

import pytest
import torch
from checkpoints import config, logits, rewrite, served_logits, tensors, without_report
from click.testing import CliRunner
from tiny import VARIANTS, auto_class, save_tiny
from transformers import AutoConfig

from quantkit import QuantkitError, quantize
from quantkit.cli import main
from quantkit.models.families import read_family
from quantkit.models.model import Model

SHARED = "granitemoehybrid-experts"


def spec_of(variant, **settings):
    stated = copy.deepcopy(VARIANTS[variant])
    stated.get("text_config", stated).update(settings)
    return read_family(stated).spec()


@pytest.mark.parametrize(
    ("variant", "setting", "usual", "other"),
    [
        ("qwen3_moe", "qkv_bias", False, True),
        ("qwen3_moe", "use_qk_norm", True, False),
        ("qwen3_moe", "shared_expert_intermediate_size", 0, 64),
        ("qwen3_vl_moe", "norm_topk_prob", True, False),
        ("glm4_moe", "scoring_func", "sigmoid", "softmax"),
        ("glm4_moe", "topk_method", "noaux_tc", "greedy"),
        ("minimax_m2", "attn_type_list", [1, 1], [1, 0]),
        ("minimax_m2", "qk_norm_type", "per_layer", "per_head"),
        ("minimax_m2", "scoring_func", "sigmoid", "softmax"),
        ("minimax_m2", "shared_intermediate_size", 0, 64),
        ("minimax_m2", "sliding_window", None, 8),
        ("minimax_m2", "use_qk_norm", True, False),
        ("minimax_m2", "use_routing_bias", True, False),
    ],
)
def test_a_setting_that_transformers_would_ignore_is_refused(variant, setting, usual, other):
    assert spec_of(variant, **{setting: usual}) == spec_of(variant)
    with pytest.raises(QuantkitError, match=setting):
        spec_of(variant, **{setting: other})


def test_minimax_may_state_its_rotary_channels_as_a_count():
    stated = VARIANTS["minimax_m2"] | {"rotary_dim": 8}
    del stated["partial_rotary_factor"]
    assert len(read_family(stated).spec().attentions[0].rope.frequencies) == 4


def test_modelopt_s_settings_are_noticed_in_their_own_file(tiny, tmp_path):
    shutil.copy(tiny("qwen3_moe") / "config.json", tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    model = Model(tmp_path)
    assert model.checkpoint.stated_scheme(model.spec.site_projections[0].name).is_nvfp4


@pytest.mark.parametrize("variant", ["glm4_moe", "qwen3_moe-mixed", SHARED])
def test_inspect_counts_the_weights_that_a_token_reads(tiny, variant):
    stated = AutoConfig.from_pretrained(tiny(variant))
    with torch.device("meta"):
        weights = [w for w in auto_class(stated).from_config(stated).parameters() if w.dim() > 1]
    top_k = stated.num_experts_per_tok
    result = CliRunner().invoke(main, ["inspect", str(tiny(variant)), "--json"])
    facts = json.loads(result.stdout)
    assert facts["parameters"] == sum(w.numel() for w in weights)
    active = sum((w[:top_k] if w.dim() == 3 else w).numel() for w in weights)
    assert (facts["active_parameters"], facts["experts"]["per_token"]) == (active, top_k)
    table = CliRunner().invoke(main, ["inspect", str(tiny(variant))]).stdout
    assert f"{active:,} active" in table
    assert f"{top_k} of {stated.num_local_experts} a token" in table


def test_a_config_is_enough_to_inspect(tiny, tmp_path):
    shutil.copy(tiny("gpt_oss") / "config.json", tmp_path)
    bare, whole = (
        json.loads(CliRunner().invoke(main, ["inspect", str(folder), "--json"]).stdout)
        for folder in (tmp_path, tiny("gpt_oss"))
    )
    assert bare == whole | {"model": str(tmp_path), "weight_bytes": None}


def stack_experts(stored):
    def take(prefix, part):
        return torch.stack([stored.pop(f"{prefix}.{i}.{part}_proj.weight") for i in range(6)])

    for prefix in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
        stored[f"{prefix}.gate_up_proj"] = torch.cat([take(prefix, "gate"), take(prefix, "up")], 1)
        stored[f"{prefix}.down_proj"] = take(prefix, "down")


def transpose_experts(stored):
    """To [experts, inputs, outputs], whichever way transformers has saved them."""
    for name, tensor in stored.items():
        inputs = {"gate_up_proj": 64, "down_proj": 96}.get(name.rpartition(".")[2])
        if inputs and tensor.shape[1] != inputs:
            stored[name] = tensor.mT.contiguous()


@pytest.mark.parametrize(
    ("variant", "change"), [("qwen3_moe", stack_experts), ("qwen3_vl_moe", transpose_experts)]
)
def test_other_layouts_of_experts_give_the_same_model(tiny, tmp_path, variant, change):
    folder = shutil.copytree(tiny(variant), tmp_path / "source")
    rewrite(folder, change)
    layouts = [{k: v.shape for k, v in tensors(x).items()} for x in (folder, tiny(variant))]
    assert layouts[0] != layouts[1]
    torch.testing.assert_close(served_logits(folder, None), logits(folder), atol=0.02, rtol=0)
    with without_report():
        ours, usual = (
            tensors(quantize(source, "rtn", out=tmp_path / str(i)).out)
            for i, source in enumerate((folder, tiny(variant)))
        )
    torch.testing.assert_close(ours, usual, rtol=0, atol=0)


@pytest.mark.parametrize("variant", ["glm4_moe", "minimax_m2", "deepseek_v3"])
def test_layers_that_predict_further_tokens_are_passed_by_and_copied(tiny, tmp_path, variant):
    """They are stored as if they were more layers of the model."""
    longer = tensors(save_tiny(tmp_path / "longer", variant, num_hidden_layers=3))
    extra = {name: tensor for name, tensor in longer.items() if ".layers.2." in name}
    extra["model.layers.2.eh_proj.weight"] = torch.ones(64, 128)
    extra["model.layers.2.embed_tokens.weight"] = longer["model.embed_tokens.weight"]
    folder = shutil.copytree(tiny(variant), tmp_path / "source")
    rewrite(folder, lambda stored: stored.update(extra))
    assert torch.equal(served_logits(folder, None), served_logits(tiny(variant), None))
    with without_report():
        out = quantize(folder, "rtn", out=tmp_path / "out").out
    written, ignored = tensors(out), config(out)["quantization_config"]["ignore"]
    assert all(torch.equal(written[name], tensor) for name, tensor in extra.items())
    assert {"model.layers.2.eh_proj", "model.layers.2.self_attn.o_proj"} <= set(ignored)
    assert Model(out).is_quantized

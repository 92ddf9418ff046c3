"""Configs as they are published, and the settings that a family must refuse."""

import copy
import json

import pytest
import torch
from checkpoints import config, edit_json, logits, served_logits, without_report
from tiny import VARIANTS, save_tiny

from quantkit import QuantkitError, quantize
from quantkit.kernels.select import open_any
from quantkit.models.families import FAMILIES, read_family
from quantkit.models.gguf.architecture import ARCHITECTURES

YARN = VARIANTS["llama-yarn"]["rope_parameters"]


def spec_of(variant, **settings):
    return read_family(copy.deepcopy(VARIANTS[variant]) | settings).spec()


def test_every_family_has_a_tiny_model_and_an_export_name():
    tested = {each["model_type"] for each in VARIANTS.values()}
    assert set(FAMILIES) == set(ARCHITECTURES) == {*tested, "kimi_k2"}  # transformers makes none


@pytest.mark.parametrize(
    ("variant", "settings", "named"),
    [
        ("granitemoehybrid", {"layer_types": ["attention", "sliding_attention"]}, "layer_types"),
        ("granitemoehybrid-mamba", {"mamba_n_groups": 3}, "mamba_n_groups"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"hidden_act": "gelu"}, "hidden_act"),
        ("nemotron_h", {"time_step_limit": [1.0, 0.5]}, "time_step_limit"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache"),
        ("nemotron_h", {"sliding_window": 8}, "sliding_window"),
        ("olmo3", {"rope_scaling": None, "rope_parameters": YARN}, "for which layers"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-per-layer", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("gemma4-per-layer", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        ("mistral3", {"text_config": VARIANTS["qwen2"]}, "text_config.model_type"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(variant, settings, named):
    with pytest.raises(QuantkitError, match=named):
        spec_of(variant, **settings)


@pytest.mark.parametrize(
    ("variant", "setting"),
    [("gemma3", "attn_logit_softcapping"), ("gemma2", "use_bidirectional_attention")],
)
def test_a_setting_that_transformers_reads_and_never_applies_is_refused(tmp_path, variant, setting):
    stated = VARIANTS[variant] | {setting: 0.05 if "cap" in setting else True}
    (tmp_path / "config.json").write_text(json.dumps(stated))
    with pytest.raises(QuantkitError, match=setting):
        open_any(tmp_path)


def test_a_model_with_no_attention_has_no_cache_to_calibrate(tiny, tmp_path):
    with pytest.raises(QuantkitError, match="no KV cache"):
        quantize(tiny("granitemoehybrid-no-attention"), "rtn", kv="fp8", out=tmp_path / "out")


@pytest.mark.parametrize("tied", [False, True])
def test_mistral3_is_tied_as_its_text_config_says(tied):
    stated = {"model_type": "mistral3", "text_config": VARIANTS["mistral"].copy()}
    stated["text_config"]["tie_word_embeddings"] = tied
    spec = read_family(stated).spec()
    assert (spec.tied, spec.attentions[0].query_scaling) == (tied, None)


@pytest.mark.parametrize(("stored_head", "shard"), [(False, "1GB"), (True, "1GB"), (True, "60kB")])
def test_where_the_two_flags_disagree_a_stored_head_unties(tmp_path, stored_head, shard):
    save_tiny(tmp_path, "mistral3", shard=shard, tie_word_embeddings=not stored_head)
    expected = logits(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert config(tmp_path)["text_config"]["tie_word_embeddings"] is False
    torch.testing.assert_close(served_logits(tmp_path, None), expected, atol=0.02, rtol=0)


def test_a_quantization_config_may_use_the_older_names_of_modules(tiny, tmp_path):
    with without_report():
        out = quantize(tiny("mistral3"), "rtn", out=tmp_path / "out").out
    expected, stated = served_logits(out, None), config(out)["quantization_config"]
    stated["ignore"][stated["ignore"].index("lm_head")] = "language_model.lm_head"
    edit_json(out / "config.json", quantization_config=stated)
    assert torch.equal(served_logits(out, None), expected)

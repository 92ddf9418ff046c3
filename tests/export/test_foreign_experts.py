"""Mixtures of experts as llm-compressor and transformers save them."""

import re

import pytest
import torch
from checkpoints import config, logits, reference_logits, restate, rewrite, tensors
from tiny import MIXTURES, load_in_transformers

from quantkit import QuantkitError
from quantkit.models.model import Model

pytestmark = pytest.mark.slow
LAYER = r"(model\.|backbone\.|language_model\.)+layers\.(.*)"
IN_MEMORY = {".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."}


def in_layers(folder):
    """The tensors of the language model's layers, without the prefix, which each folder keeps."""
    found = ((re.match(LAYER, name), tensor) for name, tensor in tensors(folder).items())
    return {match[2]: tensor for match, tensor in found if match}


def rename(stored):
    for old, new in IN_MEMORY.items():
        for name in list(stored):
            stored[name.replace(old, new)] = stored.pop(name)


@pytest.mark.parametrize("variant", MIXTURES)
def test_the_names_that_transformers_has_in_memory_are_read(tiny, quantized, copy, variant):
    folder = copy(tiny(variant))
    load_in_transformers(tiny(variant)).save_pretrained(folder, save_original_format=False)
    assert torch.equal(reference_logits(folder), reference_logits(tiny(variant)))
    torch.testing.assert_close(in_layers(quantized(folder)), in_layers(quantized(variant)))


@pytest.mark.parametrize(
    ("variant", "ignored"),
    [
        ("qwen3_moe", ["re:.*mlp.gate$"]),
        ("granitemoe", ["re:.*block_sparse_moe.router"]),
        ("mixtral", ["model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]),
        ("mixtral", ["re:.*gate"]),
        # A router is no Linear to transformers, so llm-compressor need not name it.
        ("glm4_moe", []),
        ("gpt_oss", []),
    ],
)
def test_routers_stay_in_float_however_the_config_puts_it(quantized, copy, variant, ignored):
    folder = copy(quantized(variant, "fp8"))
    restate(folder, ignore=["lm_head", *ignored])
    assert torch.equal(reference_logits(folder), reference_logits(quantized(variant, "fp8")))


def test_mixtral_s_experts_may_have_llama_s_names(quantized, export, copy):
    folder, expected = copy(quantized("mixtral", "fp8")), quantized("mixtral", "fp8")
    rewrite(folder, rename)
    (group,) = config(folder)["quantization_config"]["config_groups"].values()
    restate(folder, config_groups={"all": group | {"targets": ["re:.*_proj$"]}})
    assert torch.equal(reference_logits(folder), reference_logits(expected))
    assert torch.equal(logits(export(folder, "dense").out), logits(export(expected, "dense").out))


def test_experts_that_a_tool_passed_by_are_floats(quantized, copy):
    folder = copy(quantized("granitemoe", "float-experts"))
    restate(folder, ignore=["lm_head"])
    expected = reference_logits(quantized("granitemoe", "float-experts"))
    assert torch.equal(reference_logits(folder), expected)


def test_an_expert_that_lost_its_scale_is_not_taken_for_floats(quantized, copy):
    folder = copy(quantized("qwen3_moe", "fp8"))
    name = "model.layers.1.mlp.experts.2.up_proj.weight_scale"
    rewrite(folder, lambda stored: stored.pop(name))
    with pytest.raises(QuantkitError, match=f"lacks {name}"):
        _ = Model(folder).files


def test_experts_that_are_quantized_in_a_stack_are_refused(quantized, copy):
    folder = copy(quantized("granitemoe", "float-experts"))
    name = "model.layers.0.block_sparse_moe.input_linear.weight_scale"
    rewrite(folder, lambda stored: stored.update({name: torch.ones(6, 128, 1)}))
    with pytest.raises(QuantkitError, match="quantized as one 3-D tensor"):
        _ = Model(folder).files

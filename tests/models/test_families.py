"""Configs as they are published, and the settings that a family must refuse."""

import copy

import pytest
from tiny import VARIANTS

from quantkit import QuantkitError
from quantkit.export.gguf.architecture import ARCHITECTURES
from quantkit.models.families import FAMILIES, read_family


def spec_of(variant, **settings):
    return read_family(copy.deepcopy(VARIANTS[variant]) | settings).spec()


def test_every_family_has_a_tiny_model_and_an_export_name():
    assert set(FAMILIES) == set(ARCHITECTURES) == {each["model_type"] for each in VARIANTS.values()}


@pytest.mark.parametrize(
    ("variant", "settings", "named"),
    [
        ("granitemoehybrid", {"num_local_experts": 8}, "num_local_experts"),
        ("granitemoehybrid", {"layer_types": ["attention", "mamba"]}, "'mamba'"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("mistral3", {"text_config": VARIANTS["qwen2"]}, "text_config.model_type"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(variant, settings, named):
    with pytest.raises(QuantkitError, match=named):
        spec_of(variant, **settings)


@pytest.mark.parametrize("tied", [False, True])
def test_mistral3_is_tied_as_its_text_config_says(tied):
    stated = {"model_type": "mistral3", "text_config": VARIANTS["mistral"].copy()}
    stated["text_config"]["tie_word_embeddings"] = tied
    spec = read_family(stated).spec()
    assert (spec.tied, spec.attentions[0].query_scaling) == (tied, None)

"""Quantizing latent attention, and serving the result in its absorbed form."""

from pathlib import Path

import pytest
import torch
from checkpoints import TOKENS, kl, logits, reference_logits, served_logits, tensors
from tiny import load_in_transformers, save_tiny

from quantkit import Recipe
from quantkit.models.model import Model

RECIPES = sorted(each.stem for each in (Path(__file__).parents[2] / "recipes").glob("*.yaml"))
RECIPES.remove("q4_k")  # transformers cannot load K-quants
QUICK = ["int4", "smoothquant-static"]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """With no experts, it can be pruned, and transformers loads it under every scheme."""
    settings = {"first_k_dense_replace": 2, "intermediate_size": 256, "attention_bias": True}
    return save_tiny(tmp_path_factory.mktemp("dense"), "deepseek_v3", **settings)


@pytest.mark.parametrize(
    "recipe", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in RECIPES]
)
def test_every_recipe_is_served_as_transformers_runs_it(dense, convert, recipe):
    out = convert(dense, recipe)
    theirs = logits(out)
    loss = kl(logits(dense), theirs)
    assert 0 < loss < (0.1 if recipe == "prune" else 0.05)
    # Only with rounded activations or cache do two runtimes differ by about what is lost.
    model = Model(out)
    scheme = model.scheme(model.spec.site_projections[0])
    weights_only = scheme and not scheme.activations
    assert kl(theirs, served_logits(out, None)) < (0.05 if weights_only else 2) * loss


def test_scales_fold_exactly_into_the_values_of_a_quantized_layer(dense, convert):
    """Those of o go into the scales of kv_b, whose rows for keys must stay as they are."""
    passes = [{"smoothquant": {"strength": 0.9}}]
    out = convert(dense, Recipe(scheme={"bits": 8}, passes=passes))
    assert kl(logits(dense), reference_logits(out)) < 1e-3


def test_the_kv_scales_cover_what_transformers_caches(dense, convert):
    out = convert(dense, "awq", kv="fp8")
    stored, theirs = tensors(out), load_in_transformers(out)
    for name, module in theirs.named_modules():
        if name.endswith("self_attn"):
            module.quantization_enabled = False
    with torch.no_grad():
        cache = theirs(torch.tensor([TOKENS])).past_key_values
    for index, layer in enumerate(cache.layers):
        k_scale, v_scale = (stored[f"model.layers.{index}.self_attn.{x}_scale"] for x in "kv")
        latent, key = layer.keys.abs().max(), layer.values.abs().max()
        assert k_scale >= v_scale
        assert 0.6 < max(latent, key) / (448 * k_scale) < 1.4
        assert 0.6 < key / (448 * v_scale) < 1.4

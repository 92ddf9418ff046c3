"""Mixtures of experts on several ranks."""

from itertools import combinations, pairwise

import pytest
import torch
from adapters import save_adapter
from checkpoints import INT4, config, kl, restate, rewrite, tensors, without_report
from ranks import alone, logits_of, on_threads
from tiny import VARIANTS, save_tiny

from quantkit import Recipe, quantize
from quantkit.models.adapter import open_model
from quantkit.models.families import read_family
from quantkit.models.model import Model
from quantkit.runtime.parallel.layout import Layout, divide_stages


def split_logits(model, layout):
    with on_threads(model, layout) as backend:
        return logits_of(backend)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["int4", "int4-64", "w8a8", "fp8"])
@pytest.mark.parametrize("variant", ["gpt_oss", "granitemoehybrid-experts"])
def test_quantized_stages_match_to_the_bit_and_slices_closely(quantized, variant, recipe):
    model = Model(quantized(variant, recipe))
    expected = logits_of(alone(model))
    assert torch.equal(split_logits(model, Layout(pp=2)), expected)
    sliced = split_logits(model, Layout(tp=2))
    assert kl(expected, sliced) < 0.01
    assert torch.equal(split_logits(model, Layout(tp=2, sp=True)), sliced)


def test_experts_with_different_schemes_are_cut_alike(tmp_path):
    source = save_tiny(tmp_path / "source", "qwen3_moe", moe_intermediate_size=160)
    folder, left = tmp_path / "out", ".experts.0."
    with without_report():
        quantize(source, Recipe(scheme=INT4), out=folder)

    def leave_in_float(stored):
        for name in [name for name in stored if left in name]:
            del stored[name]
        stored.update({name: x for name, x in tensors(source).items() if left in name})

    rewrite(folder, leave_in_float)
    restate(folder, ignore=[*config(folder)["quantization_config"]["ignore"], f"re:.*{left}"])
    model = Model(folder)
    assert kl(logits_of(alone(model)), split_logits(model, Layout(tp=2))) < 0.001


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_is_cut_with_the_shared_expert(tiny, tmp_path):
    save_adapter(tiny("glm4_moe"), tmp_path, lora_bias=True)
    model = open_model(tiny("glm4_moe"), adapter=tmp_path)
    actual = split_logits(model, Layout(2, sp=True))
    torch.testing.assert_close(actual, logits_of(alone(model)), atol=5e-3, rtol=0)


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_stages_are_balanced_by_the_weights_that_a_token_reads(stages):
    sizes = {"num_hidden_layers": 9, "num_experts": 64, "intermediate_size": 1024}
    spec = read_family(VARIANTS["qwen3_moe"] | sizes | {"mlp_only_layers": [0, 1]}).spec()
    attention, dense, sparse = 64 * (128 * 2 + 64 * 2), 3 * 64 * 1024, 3 * (3 * 64 * 64)
    work = [attention + (dense if layer < 2 else sparse) for layer in range(9)]
    work[-1] += 64 * 272

    def busiest(cuts):
        return max(sum(work[a:b]) for a, b in pairwise([0, *cuts, 9]))

    found = [part.start // 2 for part in divide_stages(spec, stages)[1:]]
    assert busiest(found) == min(map(busiest, combinations(range(1, 9), stages - 1)))

"""Exports of checkpoints whose embedding and head are packed, and of the other integer widths."""

import pytest
from checkpoints import INT4, logits, reference_logits, tensors

from quantkit import Recipe

INT3, INT6 = INT4 | {"bits": 3}, {"bits": 6, "group_size": "row"}
CASES = [
    ("llama", Recipe(scheme=INT3, embedding=INT6, head=INT4)),
    ("llama-mha-tied", Recipe(scheme=INT6, embedding=INT3)),
    ("gpt2", Recipe(scheme=INT4, embedding=INT4 | {"symmetric": True})),
]


@pytest.mark.parametrize(("variant", "recipe"), [*CASES, ("gemma4-per-layer", CASES[0][1])])
def test_dense_weights_give_our_logits(quantized, export, variant, recipe):
    checkpoint = quantized(variant, recipe)
    out = export(checkpoint, "dense").out
    assert not any("weight_" in name for name in tensors(out))
    assert logits(out).allclose(reference_logits(checkpoint), atol=2e-4)


@pytest.mark.parametrize(("variant", "recipe"), CASES[:2])
def test_compressed_tensors_keeps_the_codes(quantized, export, variant, recipe):
    checkpoint = quantized(variant, recipe)
    out = export(checkpoint, "compressed-tensors").out
    assert reference_logits(out).equal(reference_logits(checkpoint))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "recipe"), [*CASES, ("llama", "nvfp4"), ("llama", "fp8-block")]
)
def test_onnx_runtime_gives_our_logits(quantized, export, variant, recipe):
    assert export(quantized(variant, recipe), "onnx", compared=True).comparison.kl < 2e-3

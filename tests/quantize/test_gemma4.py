"""Gemma 4's sublayers that read more than the residual stream, and its experts beside an MLP."""

import json

import pytest
import torch
from adapters import save_adapter
from checkpoints import config, divergence, kl, logits, served_logits, tensors
from tiny import byte_tokenizer, random_tokens, transformers_logits

from quantkit import QuantkitError, Recipe
from quantkit.evaluation.quality import last_states
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.adapter import open_model
from quantkit.models.model import Model
from quantkit.progress import silent

SMALL, EXPERTS = "gemma4-per-layer", "gemma4-experts"


def stepwise_logits(folder, rows):
    model = Model(folder)
    states = torch.cat(list(last_states(model, rows, silent, "")))
    return model.spec.head.forward(ReferenceOps(model.load(model.spec.head)), states)


@pytest.mark.parametrize("variant", [SMALL, EXPERTS])
def test_a_sublayer_at_a_time_gives_the_logits_of_transformers(tiny, variant):
    rows = [random_tokens(30, 1), random_tokens(11, 2)]
    found = stepwise_logits(tiny(variant), rows)
    expected = torch.cat([transformers_logits(tiny(variant), row) for row in rows])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["awq", "smoothquant", "equalize"])
@pytest.mark.parametrize("variant", [SMALL, EXPERTS])
def test_scaling_alone_keeps_the_logits(convert, tiny, variant, recipe):
    out = convert(tiny(variant), Recipe(passes=[recipe]))
    before, after = tensors(tiny(variant)), tensors(out)
    norm = "input_layernorm" if variant == SMALL else "pre_feedforward_layernorm_2"
    assert any(not after[name].equal(before[name]) for name in before if norm in name)
    torch.testing.assert_close(logits(out), logits(tiny(variant)), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gemma4", SMALL, EXPERTS])
def test_calibration_loses_less_than_plain_rounding(convert, tiny, text, variant):
    rows = [json.loads(line)["text"] for line in text.read_text().splitlines()]
    source, rows = tiny(variant), [byte_tokenizer().encode(row)[:64] for row in rows]
    expected = torch.cat([transformers_logits(source, row) for row in rows])
    losses = {}
    for recipe in "rtn", "int4", "gptq", "smoothquant":
        losses[recipe] = kl(expected, stepwise_logits(convert(source, recipe), rows))
    assert max(losses[name] for name in losses if name != "rtn") < losses["rtn"]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "options"), [("mixed", {"bits": 6}), ("awq", {})])
def test_transformers_and_our_kernels_run_the_checkpoint(convert, tiny, recipe, options):
    out = convert(tiny(SMALL), recipe, **options)
    assert 0 < divergence(tiny(SMALL), out) < 0.1
    assert kl(logits(out), served_logits(out, None)) < 0.002


@pytest.mark.slow
def test_our_kernels_lose_as_much_to_fp8_as_transformers_does(convert, tiny):
    """Their logits differ more, since an activation that rounds the other way spreads."""
    out = convert(tiny(SMALL), "fp8")
    served = kl(logits(tiny(SMALL)), served_logits(out, None))
    assert served < 0.03
    assert served == pytest.approx(divergence(tiny(SMALL), out), rel=0.4)


def test_a_layer_that_shares_keys_stores_their_scales_too(convert, tiny, caplog):
    stored = tensors(convert(tiny(SMALL), "kv-fp8"))
    assert "transformers cannot load KV cache scales" in caplog.text
    scales = [stored[f"model.layers.{layer}.self_attn.k_scale"].item() for layer in range(1, 5)]
    assert scales[:2] == scales[2:] != scales[:1] * 2


class Stop(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("lost", [False, True])
def test_a_run_resumes_between_the_layers_that_share_keys(convert, tiny, tmp_path, lost):
    steps, out = [], tmp_path / "out"

    def progress(stage, done, total):
        if stage == "Quantizing":
            steps.append(done)
            if len(steps) == 9:
                raise Stop

    with pytest.raises(Stop):
        convert(tiny(SMALL), out=out, progress=progress)
    if lost:
        next(tmp_path.rglob("*.keys.activations")).unlink()
    found = tensors(convert(tiny(SMALL), out=out, progress=progress))
    assert steps[9] == (0 if lost else 8)
    torch.testing.assert_close(found, tensors(convert(tiny(SMALL))), atol=0, rtol=0)


@pytest.mark.slow
def test_pruning_keeps_the_wide_mlps_twice_as_wide(convert, tiny):
    out = convert(tiny(SMALL), Recipe(passes=[{"prune": {"channels": 0.5}}]))
    assert config(out)["intermediate_size"] == 64
    assert tensors(out)["model.layers.3.mlp.up_proj.weight"].shape == (128, 64)
    torch.testing.assert_close(served_logits(out, None), logits(out), atol=5e-3, rtol=0)


def test_no_layer_can_be_pruned(convert, tiny):
    with pytest.raises(QuantkitError, match="layer_scalar"):
        convert(tiny("gemma4"), Recipe(passes=[{"prune": {"layers": 1}}]))


@pytest.mark.slow
def test_an_adapter_may_change_all_but_the_projection_for_all_layers(tiny, tmp_path):
    source = tiny(SMALL)
    expected = save_adapter(source, tmp_path / "good")
    torch.testing.assert_close(
        served_logits(source, tmp_path / "good"), expected, atol=5e-3, rtol=0
    )
    save_adapter(source, tmp_path / "bad", target_modules="all-linear")
    with pytest.raises(QuantkitError, match=r"changes model\.per_layer_model_projection"):
        open_model(source, adapter=tmp_path / "bad")

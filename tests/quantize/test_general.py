"""Models that have no family, quantized through transformers and loaded back in it."""

import json
import logging

import pytest
import torch
from any_tiny import held_out_kl, our_logits, save_any, stock_logits
from checkpoints import config, divergence, edit_json, rewrite, tensors, without_report
from forked_ranks import on_ranks
from tiny import save_tiny
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from quantkit import QuantkitError, Recipe, quantize
from quantkit.calibration.general import replay
from quantkit.kernels.select import open_any
from quantkit.models.general.watch import difference
from quantkit.models.provenance import Provenance

_TWO = {"num_hidden_layers": 2}
_LOOPS = {"num_layers_per_stack": 1, "H_cycles": 2, "L_cycles": 2, "num_hidden_layers": 6}
_SHARING = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention"] * 4}


class Stop(Exception):
    pass


def scaled_layers(out):
    """The last parts of the names of the first layer's modules that have channel scales."""
    names = Provenance.read(out).channel_scales
    return {name.rpartition(".")[2] for name in names if ".0." in name}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt_neox", _TWO),  # a parallel block, with its head renamed in the files
        ("mamba", _TWO),  # whose `_init_weights` fails on packed layers
        ("qwen2_moe", _TWO | {"fused": True}),
        ("llama4_text", _TWO),  # whose experts transformers unfuses
        ("param2moe", _TWO),  # whose q, k and v are one tensor in the files
        pytest.param("gemma3n_text", _SHARING, marks=pytest.mark.slow),
        pytest.param("hrm_text", _LOOPS, marks=pytest.mark.slow),  # whose layers loop
        pytest.param("dory", {}, marks=pytest.mark.slow),  # whose head and gains are scaled
        pytest.param("got_ocr2", _TWO, marks=pytest.mark.slow),  # with a vision tower
    ],
)
def test_a_checkpoint_loads_in_transformers_and_beats_rtn(convert, tmp_path, kind, options):
    source = save_any(tmp_path / "source", kind, **options)
    exact, best, plain = stock_logits(source), convert(source, samples=16), convert(source, "rtn")
    assert difference(our_logits(source), exact) < 1e-4
    assert difference(our_logits(best), stock := stock_logits(best)) < 1e-4
    assert held_out_kl(exact, stock) < held_out_kl(exact, stock_logits(plain))
    packed = [name for name in tensors(best) if name.endswith("weight_packed")]
    assert any(".experts.3." in name for name in packed) == ("moe" in kind or "llama4" in kind)


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("gemma", {}, "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),  # 1 + w
        ("olmo", {"clip_qkv": 8.0}, "down_proj"),  # its norms have no gain, and v is clamped
        ("opt", {"do_layer_norm_before": False}, "out_proj fc2"),  # ReLU lets a scale through
        ("cohere", {}, "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),  # parallel
        ("olmoe", {}, "q_proj k_proj v_proj o_proj down_proj"),  # a norm also feeds the router
    ],
)
def test_scales_are_folded_only_where_nothing_changes(convert, tmp_path, kind, settings, expected):
    source = save_any(tmp_path / "source", kind, num_hidden_layers=1, **settings)
    recipe = Recipe(scheme={"bits": 8, "group_size": 32}, passes=[{"smoothquant": {"strength": 1}}])
    out = convert(source, recipe)
    assert scaled_layers(out) == set(expected.split())
    assert held_out_kl(stock_logits(source), stock_logits(out)) < 2e-3


def test_a_multimodal_checkpoint_loads_with_and_without_its_vision_tower(convert, tmp_path):
    source = save_any(tmp_path / "source", "llama4", auto=AutoModelForImageTextToText, **_TWO)
    out, before = convert(source, "rtn"), tensors(source)
    for auto in None, AutoModelForCausalLM:
        assert difference(our_logits(out), stock_logits(out, auto)) < 1e-4
    vision = [name for name in before if "vision" in name]
    assert vision
    assert all(tensors(out)[name].equal(before[name]) for name in vision[:5])


def test_files_of_the_bare_model_keep_their_names(convert, tmp_path):
    """BLOOM is published without the prefix that its modules have."""

    def drop_prefix(stored):
        for name in list(stored):
            stored[name.removeprefix("transformer.")] = stored.pop(name)

    rewrite(source := save_any(tmp_path / "source", "bloom", n_layer=1), drop_prefix)
    out = convert(source)
    assert "h.0.mlp.dense_h_to_4h.weight_packed" in tensors(out)
    assert difference(our_logits(out), stock_logits(out)) < 1e-4


def test_gradients_pass_through_layers_that_always_fill_a_cache(convert, tmp_path, caplog):
    source = save_any(tmp_path / "source", "xlm")
    exact, best, plain = stock_logits(source), convert(source), convert(source, "rtn")
    assert "gives no gradients" not in caplog.text
    assert held_out_kl(exact, our_logits(best)) < held_out_kl(exact, our_logits(plain))


def test_a_run_goes_on_if_the_backward_pass_fails(convert, tiny, monkeypatch, caplog):
    def refuse(*_):
        raise RuntimeError("only in training mode")

    monkeypatch.setenv("QUANTKIT_KERNELS", "transformers")
    monkeypatch.setattr("quantkit.calibration.gradients.TappedLinear.backward", refuse)
    out = convert(tiny(), bits=4.5)
    assert "gives no gradients for this model (only in training mode)" in caplog.text
    assert divergence(tiny(), out) < divergence(tiny(), convert(tiny(), "rtn"))


def test_a_site_that_no_gradient_reaches_is_not_taken_to_be_harmless(convert, tmp_path):
    """The indexer of sparse attention only chooses keys."""
    model = open_any(convert(save_any(tmp_path / "source", "axk2", **_TWO), "rtn", bits=5.5))
    indexers = [x for x in model.spec.site_projections if x.name.endswith("indexer.wq_b")]
    assert min(model.scheme(layer).bits for layer in indexers) >= 4


def on_a_rank(rank, source, text):
    options = {"data": text, "samples": 8, "seq_len": 64, "threads": 1, "device": "cpu"}
    with without_report():
        return quantize(source, "gptq", out="out", distributed=True, **options).output_bytes


@pytest.mark.slow
def test_with_several_ranks_the_first_works_alone(tmp_path, text):
    source = save_any(tmp_path / "source", "opt", num_hidden_layers=1)
    size = [*on_ranks([tmp_path] * 2, on_a_rank, source, text)]
    assert size == [(tmp_path / "out" / "model.safetensors").stat().st_size] * 2


def test_the_general_path_matches_a_family(convert, tiny, monkeypatch):
    native = convert(tiny())
    monkeypatch.setenv("QUANTKIT_KERNELS", "transformers")
    general = convert(tiny())
    assert tensors(general).keys() == tensors(native).keys()
    assert divergence(tiny(), general) == pytest.approx(divergence(tiny(), native), rel=0.15)


def test_sites_are_the_layers_that_read_one_tensor(tmp_path):
    [first, *_] = open_any(save_any(tmp_path, "phi")).spec.sublayers
    sites = [[layer.name.rpartition(".")[2] for layer in site.projections] for site in first.sites]
    assert sites == [["q_proj", "k_proj", "v_proj", "fc1"], ["dense"], ["fc2"]]


def test_a_stopped_run_resumes_to_the_same_bytes(convert, tmp_path):
    source, steps = save_any(tmp_path / "source", "gemma3n_text", **_SHARING), []

    def progress(stage, done, total):
        steps.extend([done] if stage == "Quantizing" else [])
        if steps == [0, 1, 2, 3]:  # the next layer reads keys and values that an earlier one left
            raise Stop

    with pytest.raises(Stop):
        convert(source, out=tmp_path / "out", progress=progress)
    resumed = tensors(convert(source, out=tmp_path / "out", progress=progress))
    assert steps[4:] == [3, 4]
    assert all(resumed[name].equal(x) for name, x in tensors(convert(source)).items())


def test_what_stays_in_float_is_named(tmp_path, caplog):
    """The model writes its own samples, and the report is the real one."""
    caplog.set_level(logging.INFO)
    source = save_any(tmp_path / "source", "olmoe", num_hidden_layers=1, intermediate_size=48)
    result = quantize(source, out=tmp_path / "out", samples=4, seq_len=48)
    assert "no group size" in result.left_in_float["model.layers.0.mlp.experts.2.up_proj"]
    assert "routers" in result.left_in_float["model.layers.0.mlp.gate"]
    for text in caplog.text, (result.out / "README.md").read_text():
        assert "model.layers.*.mlp.experts.*.down_proj (4)" in text
    assert difference(our_logits(result.out), stock_logits(result.out)) < 1e-4
    assert 0 < result.kl < 0.1
    assert result.routing_changed is not None


def test_mixed_precision_raises_the_sites_that_a_family_would(convert, tiny, monkeypatch):
    def wide(out):
        groups = config(out)["quantization_config"]["config_groups"].values()
        return next(set(group["targets"]) for group in groups if group["weights"]["num_bits"] == 8)

    recipe = Recipe(scheme={"bits": 4, "symmetric": False}, mean_bits=5)
    native = convert(tiny(), recipe)
    monkeypatch.setenv("QUANTKIT_KERNELS", "transformers")
    general = convert(tiny(), recipe)
    assert wide(general) == wide(native)
    assert difference(our_logits(general), stock_logits(general)) < 1e-4


def test_a_setting_that_a_family_lacks_goes_through_transformers(convert, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    source = save_tiny(tmp_path / "source", rope_parameters=rope, max_position_embeddings=32)
    out = convert(source, "fp8")
    assert "do not implement its rope_type" in caplog.text
    assert difference(our_logits(source), stock_logits(source)) < 1e-4
    assert tensors(out)["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("kind", "settings", "options", "cause"),
    [
        ("bert", {"is_decoder": False}, {}, "is not causal"),
        ("openai-gpt", {}, {}, "no quantized Conv1D"),
        ("opt", {}, {"kv": "fp8"}, "--kv fp8"),
        ("opt", {}, {"recipe": "prune"}, "prune"),
    ],
)
def test_refusals(convert, tmp_path, kind, settings, options, cause):
    source = save_any(tmp_path / "source", kind, **settings)
    (source / "model.safetensors").unlink()  # so they come before any long work
    with pytest.raises(QuantkitError, match=cause):
        convert(source, **options)


def test_layers_that_cannot_be_run_alone_are_refused(convert, tmp_path, monkeypatch):
    monkeypatch.setattr(replay.LayerCall, "apply", lambda call, changes: None)
    source = save_any(tmp_path / "source", "gemma3n_text", **_SHARING)
    with pytest.raises(QuantkitError, match="do not give what the whole model does"):
        convert(source)


def test_a_missing_tensor_is_named(convert, tmp_path):
    source = save_any(tmp_path / "source", "opt", num_hidden_layers=1)
    edit_json(source / "config.json", num_hidden_layers=2)
    with pytest.raises(QuantkitError, match=r"lacks model\.decoder\.layers\.1\."):
        convert(source)


def test_code_that_a_config_names_is_never_run(convert, tmp_path):
    source = save_any(tmp_path / "source", "opt", num_hidden_layers=1)
    (source / "own.py").write_text(f"open({json.dumps(str(tmp_path / 'ran'))}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(source / "config.json", auto_map=classes, attn_implementation="no/such-kernel")
    assert not (convert(source, "rtn") / "own.py").exists()
    assert not (tmp_path / "ran").exists()

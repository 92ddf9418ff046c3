"""`quant_method: fp8`, and ModelOpt's FP8 and NVFP4."""

import json
import shutil

import other_tools
import pytest
import torch
from checkpoints import TOKENS, edit_json, read_logits, restate, rewrite, tensors, with_pool
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from tiny import load_in_transformers, save_tiny
from transformers import FineGrainedFP8Config

from quantkit import LLM, QuantkitError, SamplingParams
from quantkit.export import run as exporter
from quantkit.kernels.select import open_any, open_backend
from quantkit.models.general.model import GeneralModel
from quantkit.models.model import Model

UP = "model.layers.0.mlp.up_proj"


def weights(model):
    layers = *model.spec.site_projections, model.spec.head.projection
    return {layer.name: model.linear(layer).dense for layer in layers}


def assert_same(found, meant):
    assert found.keys() == meant.keys()
    for name, weight in found.items():
        torch.testing.assert_close(weight, meant[name], rtol=3e-7, atol=0, msg=name)


def dequantized_by_transformers(folder, out):
    model = load_in_transformers(folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    plain = type(model)(model.config)
    plain.load_state_dict(model.state_dict())
    vars(plain.config).pop("quantization_config", None)
    plain.save_pretrained(out)
    return out


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("llama", {}),
        ("llama", {"block": (16, 64), "dtype": torch.float8_e8m0fnu}),
        ("llama", {"block": None, "static": True}),
        ("qwen3_moe", {}),
    ],
    ids=["block", "ue8m0", "static", "experts"],
)
def test_fp8_weights_are_those_of_transformers(tiny, tmp_path, variant, options, caplog):
    folder = other_tools.fp8(tiny(variant), tmp_path / "fp8", **options)
    meant = weights(Model(dequantized_by_transformers(folder, tmp_path / "plain")))
    caplog.clear()
    assert_same(weights(Model(folder)), meant)
    assert not caplog.text


def test_short_last_blocks_and_layers_that_no_list_exempts(tiny, tmp_path):
    folder = other_tools.fp8(tiny(), tmp_path / "fp8", (48, 96), wanted=lambda x: "mlp" in x)
    stored, found = tensors(folder), weights(Model(folder))
    for name, weight in found.items():
        meant = stored[f"{name}.weight"].float()
        if "mlp" in name:
            rows, columns = (torch.arange(size) for size in weight.shape)
            meant *= stored[f"{name}.weight_scale_inv"][rows // 48][:, columns // 96]
        assert torch.equal(weight, meant), name


def test_stacked_experts_have_stacked_scales(tiny, tmp_path):
    folder, meant = shutil.copytree(tiny("qwen3_vl_moe"), tmp_path / "model"), {}

    def pack(stored):
        for name in [name for name in stored if ".experts." in name]:
            coded = [other_tools.fp8_tensors(each, (32, 32)) for each in stored[name]]
            codes, scales = (torch.stack([each[key] for each in coded]) for key in coded[0])
            stored |= {name: codes, f"{name}_scale_inv": scales}
            meant[name] = codes.float() * scales.repeat_interleave(32, 1).repeat_interleave(32, 2)

    plain = shutil.copytree(folder, tmp_path / "plain")
    rewrite(folder, pack)
    rewrite(plain, lambda stored: stored.update(meant))
    stated = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    edit_json(folder / "config.json", quantization_config=stated)
    assert meant
    assert_same(weights(Model(folder)), weights(Model(plain)))


def decoded(folder):
    """By compressed-tensors' reader of nibbles, and ModelOpt's meaning of the scales."""
    stored, meant = tensors(folder), {}
    for name in (
        x.removesuffix(".weight") for x in stored if x.endswith(("proj.weight", "head.weight"))
    ):
        codes, scales = stored[f"{name}.weight"], stored.get(f"{name}.weight_scale", 1)
        if codes.dtype == torch.uint8:
            codes = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], torch.float32)
            scales = (scales.float() * stored[f"{name}.weight_scale_2"]).repeat_interleave(16, 1)
        meant[name] = codes.float() * scales
    return meant


@pytest.fixture
def mixed(tiny, tmp_path):
    return other_tools.modelopt(tiny(), tmp_path / "mixed")


@pytest.mark.parametrize("beside", [True, False], ids=["hf_quant_config", "config"])
def test_modelopt_mixes_fp8_and_nvfp4(tiny, tmp_path, beside, caplog):
    model = Model(folder := other_tools.modelopt(tiny(), tmp_path / "model", beside))
    assert_same(weights(model), decoded(folder))
    assert model.kv_scales(model.spec.attentions[1]) == pytest.approx((0.02, 0.02))
    for layer in (*model.spec.site_projections, model.spec.head.projection):
        assert model.quantization.scheme(layer.name) == model.scheme(layer)
    assert not caplog.text


@pytest.mark.parametrize("kind", ["dense", "compressed-tensors"])
def test_modelopt_converts(mixed, tmp_path, monkeypatch, kind, caplog):
    monkeypatch.setattr(exporter, "compare", lambda *_: None)
    model = Model(exporter.export(mixed, kind, tmp_path / "out").out)
    caplog.clear()
    assert_same(weights(model), decoded(mixed))
    assert not caplog.text
    if kind != "dense":
        assert model.kv_scales(model.spec.attentions[0]) == pytest.approx((0.02, 0.02))


@pytest.mark.parametrize("make", [other_tools.fp8, other_tools.modelopt])
@pytest.mark.parametrize("general", [False, True], ids=["kernels", "general"])
def test_they_are_served(tiny, tmp_path, make, general):
    folder = make(tiny(), tmp_path / "model")
    plain = shutil.copytree(tiny(), tmp_path / "plain")
    exact = {f"{name}.weight": each for name, each in weights(Model(folder)).items()}
    rewrite(plain, lambda stored: stored.update(exact))
    expected = load_in_transformers(plain)(torch.tensor([TOKENS])).logits[0]
    backend = open_backend((GeneralModel if general else Model)(folder), "cpu", 1, "float")
    found = read_logits(with_pool(backend), TOKENS, [len(TOKENS)])
    assert (found - expected).norm() < 0.1 * expected.norm()  # of rounding activations to FP8


@pytest.mark.slow
@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize("make", [other_tools.fp8, other_tools.modelopt])
def test_ranks_share_them(tmp_path, make):
    folder, scores = make(save_tiny(tmp_path / "plain"), tmp_path / "model"), []
    for tp in 1, 2:
        with LLM(folder, threads=1, tp=tp, kv_memory="8MB") as llm:
            (answer,) = llm.generate(TOKENS, SamplingParams(max_tokens=0, prompt_logprobs=0))
        scores.append(torch.tensor([each.logprob for each in answer.prompt_logprobs]))
    assert (scores[0] - scores[1]).abs().mean() < 0.05


def test_what_is_not_done_as_stated_is_said(tiny, tmp_path, caplog):
    folder = other_tools.convert(tiny(), tmp_path / "model", other_tools.nvfp4_tensors, None)
    stated = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "novel": 1}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    assert open_backend(Model(folder), "cpu", 1).kv_type == "float"
    assert all(words in caplog.text for words in ("FP4 activations", "no scales for one", "novel"))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"expert_dtype": "fp4"}, "expert_dtype 'fp4'"),
        ({"weight_block_size": [32]}, "weight_block_size"),
        ({"weight_block_size": [64, 64]}, "weight_scale.* has the shape"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tiny, tmp_path, changes, named):
    restate(folder := other_tools.fp8(tiny(), tmp_path / "model"), **changes)
    with pytest.raises(QuantkitError, match=named):
        weights(open_any(folder))


@pytest.mark.parametrize("key", ["weight_scale", "weight_scale_2"])
def test_a_lost_scale_is_named(mixed, key):
    rewrite(mixed, lambda stored: stored.pop(f"{UP}.{key}"))
    with pytest.raises(QuantkitError, match=f"lacks {UP}.{key},"):
        weights(Model(mixed))


@pytest.mark.parametrize("layout", ["fp8", "nvfp4"])
def test_experts_on_the_general_path(tiny, tmp_path, layout, caplog):
    source, folder = tiny("qwen3_moe"), tmp_path / "model"
    if layout == "fp8":
        other_tools.fp8(source, folder)
    else:
        stated = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
        other_tools.convert(source, folder, other_tools.nvfp4_tensors, stated)
    general, family = GeneralModel(folder), Model(folder)
    found = [general.linear(layer).dense.sum().item() for layer in general.spec.site_projections]
    meant = [family.linear(layer).dense.sum().item() for layer in family.spec.site_projections]
    assert sorted(found) == sorted(meant)
    assert not caplog.text

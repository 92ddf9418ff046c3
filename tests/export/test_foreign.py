"""Checkpoints that other tools packed."""

import json

import pytest
import torch
from checkpoints import TOKENS, config, logits, restate, rewrite, tensors
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from tiny import byte_tokenizer
from transformers import AutoModelForCausalLM

from quantkit import QuantkitError
from quantkit.kernels.select import open_backend
from quantkit.models.model import Model
from quantkit.models.ops import Chunk

pytestmark = pytest.mark.slow

CONTIGUOUS = [
    "awq",
    "awq-symmetric",
    "gptq",
    "gptq-symmetric",
    "gptq-v2",
    "gptq-8-bit",
    "gptq-by-row",
    "gptq-short-group",
    "gptq-mixed",
    "auto-round",
    "auto-round-v2",
]
PERMUTED = ["gptq-act-order", "gptq-act-order-short-group"]


def weights(folder):
    model = Model(folder)
    return {p.name: model.linear(p).dense for site in model.spec.sites for p in site.projections}


def assert_same(found, meant):
    assert len(found) == 14
    for name, weight in found.items():
        assert torch.equal(weight, meant[name]), name


@pytest.mark.parametrize("case", CONTIGUOUS + PERMUTED)
def test_weights_are_exactly_what_the_packer_meant(packed, case):
    assert_same(weights(packed / case), torch.load(packed / case / "meant.pt"))


@pytest.mark.parametrize("case", ["awq", "gptq-short-group", "gptq-mixed", *PERMUTED])
def test_the_kernels_run_them(packed, export, case):
    backend = open_backend(Model(packed / case), "cpu", 1)
    backend.allocate(3)
    found = backend.logits(backend.forward([Chunk(TOKENS, 0, [0, 1, 2], len(TOKENS))]))
    expected = logits(export(packed / case, "dense").out)
    assert (found - expected).norm() < 0.04 * expected.norm()


@pytest.mark.parametrize("case", CONTIGUOUS)
def test_transformers_reads_the_converted_checkpoint(packed, export, case):
    out = export(packed / case, "compressed-tensors").out
    assert config(out)["quantization_config"]["quant_method"] == "compressed-tensors"
    loaded = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    loaded(torch.tensor([TOKENS]))  # which unpacks it
    meant = torch.load(packed / case / "meant.pt")
    assert_same({name: loaded.get_submodule(name).weight for name in weights(out)}, meant)


@pytest.mark.parametrize("kind", ["gguf", "compressed-tensors"])
def test_a_permuting_g_idx_is_refused_where_it_cannot_be_held(packed, export, tmp_path, kind):
    with pytest.raises(QuantkitError, match=r"g_idx of model\.layers\.0.*--format dense, or onnx"):
        export(packed / "gptq-act-order", kind)
    assert not any(tmp_path.iterdir())


def test_a_zero_point_of_0_borrows_across_a_word_in_version_1(packed, copy):
    folder, name = copy(packed / "gptq-v2"), "model.layers.0.mlp.up_proj.qzeros"
    rewrite(folder, lambda stored: stored[name].bitwise_and_(0x0FF0F0F0))
    meant = weights(folder)

    def to_version_1(stored):
        for key in (key for key in stored if key.endswith("qzeros")):
            stored[key] = (stored[key].long() - 0x11111111).int()

    rewrite(folder, to_version_1)
    restate(folder, checkpoint_format="gptq")
    assert_same(weights(folder), meant)


def test_the_files_of_old_quantizers_are_found(packed, copy):
    folder = copy(packed / "gptq-v2")
    settings = config(folder)
    beside = settings.pop("quantization_config")
    del beside["quant_method"]
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "quantize_config.json").write_text(json.dumps(beside))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert_same(weights(folder), torch.load(folder / "meant.pt"))


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("awq", {"version": "GEMV"}, "gemv"),
        ("gptq", {"bits": 3}, "3-bit"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("gptq", {"group_size": "many"}, "not valid"),
        ("gptq-symmetric", {"checkpoint_format": "gptq_v2"}, "Set checkpoint_format to 'gptq'"),
        ("auto-round", {"data_type": "mx_fp"}, "mx_fp"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(packed, copy, case, changes, named):
    restate(folder := copy(packed / case), **changes)
    with pytest.raises(QuantkitError, match=named):
        weights(folder)


@pytest.mark.parametrize(
    ("key", "damage", "named"),
    [
        ("qzeros", None, "lacks .*qzeros"),
        ("scales", lambda scales: scales[:, 1:], "scales .* has the shape"),
        ("scales", lambda scales: scales / 0, "scales .* is not finite"),
        ("g_idx", lambda index: index + 1, "g_idx does not put"),
    ],
)
def test_a_damaged_tensor_is_named(packed, copy, key, damage, named):
    folder, name = copy(packed / "gptq"), f"model.layers.1.mlp.down_proj.{key}"

    def change(stored):
        tensor = stored.pop(name)
        stored |= {name: damage(tensor).contiguous()} if damage else {}

    rewrite(folder, change)
    with pytest.raises(QuantkitError, match=named):
        weights(folder)


def compress(source, out, scheme, stored_as=None):
    """Pack as llm-compressor does, with its library. Returns the weights that it means."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    groups = {"all": {"targets": ["Linear"], **scheme}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    meant, generator = {}, torch.Generator().manual_seed(0)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            settings, zeros = layer.quantization_scheme.weights, layer.weight_zero_point
            step = 0.3 / (448 if settings.type == "float" else 2 ** (settings.num_bits - 1))
            layer.weight_scale.data.uniform_(step, 2 * step, generator=generator)
            if not settings.symmetric:
                zeros.data.random_(-3, 3, generator=generator)
            if hasattr(layer, "input_scale"):
                layer.input_scale.data.fill_(0.02)
            meant[name] = fake_quantize(layer.weight, layer.weight_scale, zeros, settings)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=stored_as)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    byte_tokenizer().save_pretrained(out)
    return meant


GROUPED = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}


@pytest.mark.parametrize(
    ("scheme", "stored_as"),
    [
        ({"weights": GROUPED}, None),
        ({"weights": GROUPED}, "naive-quantized"),
        ({"weights": FP8, "input_activations": FP8}, None),
        ({"weights": FP8}, None),
        ({"weights": {"num_bits": 8, "strategy": "tensor"}, "input_activations": BY_TOKEN}, None),
        ({"weights": GROUPED | {"symmetric": True}, "input_activations": BY_TOKEN}, None),
    ],
    ids=["w4a16", "unpacked", "fp8-static", "fp8-weights", "w8a8-by-tensor", "w4a8"],
)
def test_llm_compressor_schemes_load_and_convert(tiny, tmp_path, export, scheme, stored_as):
    meant = compress(tiny(), tmp_path / "theirs", scheme, stored_as)
    assert_same(weights(tmp_path / "theirs"), meant)
    assert_same(weights(export(tmp_path / "theirs", "compressed-tensors").out), meant)


def test_llm_compressor_group_order_is_followed(tiny, tmp_path):
    """The library no longer writes weight_g_idx, but published checkpoints have it."""
    meant = compress(tiny(), tmp_path, {"weights": GROUPED}, "naive-quantized")
    groups = config(tmp_path)["quantization_config"]["config_groups"]
    for group in groups.values():
        group["weights"]["actorder"] = "group"
    restate(tmp_path, config_groups=groups)
    shuffled = {}
    for name, weight in meant.items():
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
        shuffled[f"{name}.weight"] = tensors(tmp_path)[f"{name}.weight"][:, order]
        shuffled[f"{name}.weight_g_idx"] = (order // 32).int()
        meant[name] = weight[:, order]
    rewrite(tmp_path, lambda stored: stored.update(shuffled))
    assert_same(weights(tmp_path), meant)

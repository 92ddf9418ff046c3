"""Every way to cut a model, against the whole of it."""

import shutil

import pytest
import torch
from adapters import save_adapter
from checkpoints import edit_json, kl, rewrite, with_kv_scales
from ranks import TOKENS, alone, logits_of, on_threads
from tiny import FAMILIES, save_tiny, transformers_logits

from quantkit import QuantkitError, Recipe
from quantkit.formats.numbers.integer import Integer
from quantkit.models.adapter import open_model
from quantkit.models.model import Model
from quantkit.runtime.parallel.layout import Layout, Slices
from quantkit.runtime.parallel.shard import ShardModel

# As SmolLM2-135M, it has three KV heads and a tied head.
UNEVEN = {
    "hidden_size": 192,
    "intermediate_size": 320,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "num_hidden_layers": 3,
    "tie_word_embeddings": True,
}


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    def calm(model):
        for weight in model.parameters():
            weight.mul_(0.5 if weight.dim() == 2 else 1)

    return save_tiny(tmp_path_factory.mktemp("uneven"), edit=calm, **UNEVEN)


def split_logits(model, layout):
    with on_threads(model, layout) as backend:
        return logits_of(backend)


def shards(model, layout):
    for rank in range(layout.size):
        slices = Slices(model.spec, layout, rank, model.scheme)
        yield slices, ShardModel(model, slices, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", [*FAMILIES, "llama-mqa-bias", "gemma4-experts", "deepseek_v3-plain"]
)
def test_every_family_matches_transformers_on_four_ranks(tiny, variant):
    expected = transformers_logits(tiny(variant), TOKENS)
    for layout in Layout(tp=2, pp=2, sp=True), Layout(tp=4):
        actual = split_logits(Model(tiny(variant)), layout)
        torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)  # the cache is 16-bit


@pytest.mark.slow
@pytest.mark.parametrize("build", [None, "reference"])
def test_layers_that_share_keys_stay_on_one_stage(tmp_path, build, monkeypatch):
    if build:
        monkeypatch.setenv("QUANTKIT_KERNELS", build)
    save_tiny(tmp_path, "gemma4-per-layer", num_key_value_heads=2)
    model, expected = Model(tmp_path), transformers_logits(tmp_path, TOKENS)
    for layout in Layout(tp=2, pp=2, sp=True), Layout(tp=4):
        torch.testing.assert_close(split_logits(model, layout), expected, atol=5e-3, rtol=0)
    with pytest.raises(QuantkitError, match=r"share keys and values.*at most 2"):
        list(shards(model, Layout(pp=3)))


@pytest.mark.slow
@pytest.mark.parametrize("build", [None, "reference"])
@pytest.mark.parametrize(
    "layout", [Layout(2), Layout(3, sp=True), Layout(5), Layout(2, 3)], ids=str
)
def test_heads_that_do_not_divide_evenly(uneven, layout, build, monkeypatch):
    if build:
        monkeypatch.setenv("QUANTKIT_KERNELS", build)
    actual = split_logits(Model(uneven), layout)
    torch.testing.assert_close(actual, transformers_logits(uneven, TOKENS), atol=5e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["int4", "int4-64", "int4-row", "w8a8", "w8a8-static", "fp8", "mixed", "kv"]
)
def test_quantized_pipelines_match_to_the_bit_and_slices_closely(uneven, quantized, recipe):
    model = Model(quantized(uneven, recipe))
    expected = logits_of(alone(model))
    assert torch.equal(split_logits(model, Layout(pp=3)), expected)
    for layout in Layout(tp=2), Layout(tp=4, sp=True):
        assert kl(expected, split_logits(model, layout)) < 0.01


def test_a_row_does_not_depend_on_its_neighbours_or_on_sp(uneven, quantized):
    model = Model(quantized(uneven))
    with on_threads(model, Layout(tp=3)) as backend:
        expected = logits_of(backend, [60])
        assert torch.equal(logits_of(backend, [1, 7, 33, 19]), expected)
    assert torch.equal(split_logits(model, Layout(tp=3, sp=True)), expected)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_is_cut_with_its_layers(tiny, tmp_path, family):
    save_adapter(tiny(family), tmp_path, lora_bias=True)
    model = open_model(tiny(family), adapter=tmp_path)
    expected = logits_of(alone(model))
    assert torch.equal(split_logits(model, Layout(pp=2)), expected)
    torch.testing.assert_close(split_logits(model, Layout(2, sp=True)), expected, atol=5e-3, rtol=0)


def test_each_stage_uses_the_kv_scales_of_its_own_layers(tiny, tmp_path):
    folder = with_kv_scales(tiny(), tmp_path / "scaled", 0.01)
    rewrite(folder, lambda stored: stored["model.layers.1.self_attn.k_scale"].mul_(0.1))
    assert torch.equal(split_logits(Model(folder), Layout(pp=2)), logits_of(alone(Model(folder))))


def with_random_words(folder, method, shuffled):
    """Any words make a valid AWQ or GPTQ layer."""
    save_tiny(folder, **UNEVEN)
    random = torch.Generator().manual_seed(0)

    def words(*shape):
        return torch.randint(-(2**31), 2**31, shape, generator=random).int()

    def pack(stored):
        for name in [key.removesuffix(".weight") for key in stored if key.endswith("_proj.weight")]:
            outputs, inputs = stored.pop(f"{name}.weight").shape
            rows = (inputs, outputs // 8) if method == "awq" else (inputs // 8, outputs)
            stored[f"{name}.qweight"] = words(*rows)
            stored[f"{name}.qzeros"] = words(inputs // 64, outputs // 8)
            stored[f"{name}.scales"] = torch.rand(inputs // 64, outputs, generator=random).half()
            order = torch.randperm(inputs, generator=random) if shuffled else torch.arange(inputs)
            if method == "gptq":
                stored[f"{name}.g_idx"] = (order // 64).int()

    rewrite(folder, pack)
    settings = {"quant_method": method, "bits": 4, "group_size": 64, "sym": False}
    edit_json(folder / "config.json", quantization_config=settings)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int4-64", "int8-zeros", "int4-row", "awq", "gptq", "act-order"])
def test_slices_hold_the_very_weights_of_the_whole(uneven, quantized, tmp_path, kind):
    if kind.startswith("int"):
        model = Model(quantized(uneven, kind))
    else:
        method = "awq" if kind == "awq" else "gptq"
        model = Model(with_random_words(tmp_path, method, kind == "act-order"))
    for layout in Layout(tp=2), Layout(tp=6):  # whose single heads halve a group
        for slices, shard in shards(model, layout):
            for cut in slices.by_module.values():
                rows = [row for span in cut.rows for row in span]
                layer = shard.linear(cut.projection)
                scheme = shard.scheme(cut.projection)
                assert layer.scheme == scheme or scheme.permuted  # whose slices are dequantized
                assert torch.equal(layer.dense, model.linear(cut.whole).dense[rows][:, cut.columns])


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme",
    [
        {"bits": 3, "symmetric": False},
        {"bits": 6, "symmetric": False},
        {"bits": 4, "type": "float"},
        {"bits": 4, "type": "float", "group_size": 32},
        {"bits": 8, "type": "float", "group_size": "block"},
    ],
    ids=["int3", "int6", "nvfp4", "mxfp4", "fp8-block"],
)
def test_slices_of_other_number_formats_are_those_of_the_whole(uneven, quantized, scheme):
    model = Model(quantized(uneven, Recipe(scheme=scheme)))
    for slices, shard in shards(model, Layout(tp=6)):
        for cut in slices.by_module.values():
            rows = [row for span in cut.rows for row in span]
            part, whole = shard.linear(cut.projection), model.linear(cut.whole)
            assert torch.equal(part.dense, whole.dense[rows][:, cut.columns])
            if part.scheme and part.scheme.is_nvfp4:
                assert torch.equal(part.weight.global_scale, whole.weight.global_scale[rows])


def test_a_rank_unpacks_only_its_slice(uneven, quantized, monkeypatch):
    model, unpacked, unpack = Model(quantized(uneven)), [], Integer.unpack

    def counted(number, words, *arguments):
        unpacked.append(words.numel())
        return unpack(number, words, *arguments)

    monkeypatch.setattr(Integer, "unpack", counted)
    model.load(*model.spec.sublayers)
    whole = sum(unpacked)
    for slices, shard in shards(model, Layout(tp=3)):
        unpacked.clear()
        shard.load(*slices.sublayers)
        assert 0.25 * whole < sum(unpacked) < 0.4 * whole


def test_a_damaged_scale_is_reported_by_the_rank_that_reads_it(quantized, tmp_path):
    folder = shutil.copytree(quantized(), tmp_path / "damaged")
    name = "model.layers.0.mlp.up_proj.weight_scale"
    rewrite(folder, lambda stored: stored[name][-1].fill_(torch.nan))
    _, (_, shard) = shards(Model(folder), Layout(tp=2))
    with pytest.raises(QuantkitError, match=f"{name} .* is not finite"):
        shard.load(*shard.spec.parts)


def test_sequence_parallelism_takes_smaller_buffers(uneven, quantized):
    def buffer_bytes(layout):
        with on_threads(Model(quantized(uneven)), layout) as executor:
            return executor._stage.backend._body.buffer_bytes

    assert buffer_bytes(Layout(tp=3, sp=True)) < 0.85 * buffer_bytes(Layout(tp=3))

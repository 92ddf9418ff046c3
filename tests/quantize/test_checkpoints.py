import json
import shutil

import pytest
import torch
from checkpoints import INT4, TOKENS, config, divergence, logits, reference_logits, rewrite, tensors
from safetensors.torch import load_file
from tiny import DENSE_FAMILIES, SMOL, save_tiny
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from quantkit import QuantkitError, Recipe
from quantkit.formats.tensors import TensorFiles
from quantkit.formats.writer import write_weights
from quantkit.kernels.select import open_backend
from quantkit.models.model import Model
from quantkit.models.ops import Chunk
from quantkit.models.tokenizer import Tokenizer

RECIPES = [
    "rtn",
    "gptq",
    "awq",
    "int4",
    "mixed",
    "smoothquant",
    "smoothquant-static",
    "fp8",
    "kv-fp8",
]


def served_logits(folder):
    backend = open_backend(Model(folder), threads=1)
    backend.allocate(3)
    hidden = backend.forward([Chunk(TOKENS, 0, [0, 1, 2], len(TOKENS))])
    return backend.logits(hidden).clone()


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_runs_in_transformers_and_on_our_kernels(convert, tiny, recipe):
    out = convert(tiny(), recipe)
    assert 0 < divergence(tiny(), out) < 0.1
    assert distance(served_logits(out), logits(out)) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("variant", [name for name in DENSE_FAMILIES if name != "gpt2"])
def test_transformers_reads_the_weights_that_we_do(convert, tiny, variant):
    out = convert(tiny(variant), "mixed", bits=6)
    torch.testing.assert_close(logits(out), reference_logits(out), atol=1e-4, rtol=1e-4)
    assert divergence(tiny(variant), out) < 0.1


def test_gpt2_runs_here_and_warns_of_transformers(convert, tiny, caplog):
    out = convert(tiny("gpt2"))
    assert "GPT-2: it silently gives packed layers random weights" in caplog.text
    assert distance(served_logits(out), logits(tiny("gpt2"))) < 0.3


def test_a_base_model_keeps_its_tensor_names(convert, tmp_path):
    def strip(stored):
        for name in list(stored):
            stored[name.removeprefix("model.")] = stored.pop(name)

    source = save_tiny(tmp_path / "source", "llama-mha-tied")
    expected = reference_logits(convert(source))
    rewrite(source, strip)
    out = convert(source)
    assert "layers.0.mlp.up_proj.weight_packed" in tensors(out)
    assert torch.equal(reference_logits(out), expected)


def assert_tied(out):
    assert "lm_head.weight" not in tensors(out)
    assert config(out)["tie_word_embeddings"]
    model = AutoModelForCausalLM.from_pretrained(out)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_tied_table_is_stored_once_even_if_the_source_has_two(convert, tmp_path):
    source = save_tiny(tmp_path / "source", "llama-mha-tied")
    rewrite(source, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    assert_tied(convert(source, "rtn"))


@pytest.mark.slow
@pytest.mark.real
def test_a_real_model_stays_tied_and_gets_a_group_size_that_fits(convert):
    out = convert(SMOL, "rtn")
    assert_tied(out)
    assert tensors(out)["model.layers.0.mlp.up_proj.weight_scale"].shape == (1536, 576 // 64)


def test_side_files_are_copied_byte_for_byte(convert, tmp_path):
    source = save_tiny(tmp_path / "source", shard="60kB")
    (source / "generation_config.json").write_text('{"temperature":0.6,  "eos_token_id": 2}')
    (source / "LICENSE").write_text("terms")
    (source / "pytorch_model.bin").write_text("a second copy of the weights")
    out = convert(source, "gptq", seq_len=32)
    copied = ["generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    copied += ["chat_template.jinja", "LICENSE"]
    for name in copied:
        assert (out / name).read_bytes() == (source / name).read_bytes()
    written = {"config.json", "model.safetensors", "quantkit.json", "quantkit.checksums"}
    assert {path.name for path in out.iterdir()} == {*copied, *written}
    assert len(AutoTokenizer.from_pretrained(out)("x" * 100).input_ids) == 100


@pytest.mark.parametrize("old_spelling", [False, True])
def test_the_config_gains_one_key_and_nothing_else(convert, tmp_path, old_spelling):
    source = save_tiny(tmp_path / "source", "llama-3")
    expected, settings = reference_logits(source), config(source)
    if old_spelling:
        scaling = settings.pop("rope_parameters")
        settings |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
        (source / "config.json").write_text(json.dumps(settings))
    out = convert(source, "rtn", bits=8)
    saved = config(out)
    del saved["quantization_config"]
    assert saved == settings
    assert distance(reference_logits(out), expected) < 0.03


def test_unknown_tensors_are_copied_and_marked(convert, tmp_path, caplog):
    caplog.set_level("INFO", "quantkit")
    source, extra = save_tiny(tmp_path / "source"), torch.eye(64, dtype=torch.float16)
    rewrite(source, lambda stored: stored.update({"mtp.fc.weight": extra}))
    out = convert(source, "rtn")
    assert torch.equal(tensors(out)["mtp.fc.weight"], extra)
    assert "mtp.fc" in config(out)["quantization_config"]["ignore"]
    assert "Copied mtp.fc.weight unquantized" in caplog.text


def test_a_vision_tower_loads_unchanged(convert, tiny):
    source = tiny("gemma3-multimodal")
    before, after = (
        AutoModelForCausalLM.from_pretrained(folder).model.vision_tower.state_dict()
        for folder in (source, convert(source, "rtn"))
    )
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_large_outputs_are_sharded_and_a_lost_shard_is_named(convert, tiny, tmp_path):
    whole, folder = convert(tiny(), "rtn"), tmp_path / "sharded"
    shutil.copytree(whole, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    files = TensorFiles([whole / "model.safetensors"])
    write_weights(folder, files, list(files.entries), shard_bytes=75_000)
    assert torch.equal(logits(folder), logits(whole))
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(QuantkitError, match="lacks model-00002-of-00003"):
        served_logits(folder)


def test_a_lost_scale_is_named(convert, tiny):
    out, name = convert(tiny(), "rtn"), "model.layers.1.mlp.up_proj.weight_scale"
    rewrite(out, lambda stored: stored.pop(name))
    with pytest.raises(QuantkitError, match=f"lacks {name}"):
        served_logits(out)


@pytest.mark.parametrize(
    "pattern",
    ["model.layers.1.mlp.down_proj", "layers.1.down", "1.*.down_proj", r"re:.*\.1\.mlp\.down"],
)
def test_an_ignored_layer_is_saved_as_it_was(convert, tiny, caplog, pattern):
    out = convert(tiny(), Recipe(scheme=INT4, ignore=["lm_head", pattern], passes=["awq"]))
    name = "model.layers.1.mlp.down_proj"
    assert config(out)["quantization_config"]["ignore"] == ["lm_head", name]
    assert torch.equal(tensors(out)[f"{name}.weight"], tensors(tiny())[f"{name}.weight"])
    torch.testing.assert_close(logits(out), reference_logits(out), atol=1e-4, rtol=1e-4)
    assert "fuse" not in caplog.text


def test_an_override_gives_whole_sites_their_own_scheme(convert, tiny, caplog):
    overrides = [{"sites": ["layers.0.self_attn.v_proj"], "scheme": {"bits": 8, "type": "float"}}]
    out = convert(tiny(), Recipe(scheme=INT4, overrides=overrides))
    fp8 = {name for name, t in tensors(out).items() if t.dtype == torch.float8_e4m3fn}
    assert fp8 == {f"model.layers.0.self_attn.{x}_proj.weight" for x in "qkv"}
    assert "names only part of layers.0.qkv" in caplog.text
    torch.testing.assert_close(logits(out), reference_logits(out), atol=1e-4, rtol=1e-4)


def test_the_metadata_file_names_the_source_and_the_folded_scales(convert, tiny):
    out = convert(tiny(), Recipe(passes=[{"smoothquant": {"strength": 0.7}}]))
    side = json.loads((out / "quantkit.json").read_text())
    assert (side["format_version"], side["source"]["name"]) == (1, tiny().name)
    name = "model.layers.0.self_attn.q_proj"
    scales = load_file(out / side["channel_scales"])[name]
    weights = [tensors(folder)[f"{name}.weight"] for folder in (out, tiny())]
    torch.testing.assert_close(weights[0], weights[1] * scales)


@pytest.mark.parametrize("recipe", ["kv-fp8", "awq"])
@pytest.mark.parametrize("variant", ["llama", "qwen3"])
def test_kv_scales_cover_what_transformers_caches(convert, tiny, tmp_path, variant, recipe):
    data = tmp_path / "one.txt"
    data.write_text("Keys are measured after they are turned.")
    out = convert(tiny(variant), recipe, kv="fp8", data=data)
    stored, settings = tensors(out), config(out)
    settings["quantization_config"]["kv_cache_scheme"] = None  # to see them unrounded
    (out / "config.json").write_text(json.dumps(settings))
    model = AutoModelForCausalLM.from_pretrained(tiny(variant) if recipe == "kv-fp8" else out)
    cache = DynamicCache()
    with torch.no_grad():
        model(torch.tensor([Tokenizer(out).encode(data.read_text())]), past_key_values=cache)
    for i, layer in enumerate(cache.layers):
        for key, cached in (("k", layer.keys), ("v", layer.values)):
            scale = stored[f"model.layers.{i}.self_attn.{key}_scale"].item()
            assert 448 * scale == pytest.approx(cached.abs().max().item(), rel=1e-3)


def test_saved_kv_scales_are_used_and_checked(convert, tiny):
    out, name = convert(tiny(), "kv-fp8"), "model.layers.0.self_attn.k_scale"
    before = served_logits(out)
    rewrite(out, lambda stored: stored[name].mul_(1000))
    assert not torch.equal(served_logits(out), before)
    faults = {
        "is 0.0": lambda stored: stored[name].zero_(),
        "is nan": lambda stored: stored[name].fill_(torch.nan),
        "is missing": lambda stored: stored.pop(name),
    }
    for fault, change in faults.items():
        rewrite(out, change)
        with pytest.raises(QuantkitError, match=f"{name} in .* {fault}"):
            served_logits(out)

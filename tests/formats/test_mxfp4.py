"""gpt-oss as it is published, against transformers' own decoding."""

import json
import shutil

import gguf
import pytest
import torch
from checkpoints import (
    TOKENS,
    config,
    edit_json,
    kl,
    rewrite,
    served_logits,
    tensors,
    without_report,
)
from click.testing import CliRunner
from tiny import load_in_transformers, random_tokens, save_tiny
from transformers import Mxfp4Config

from quantkit import QuantkitError, Recipe, quantize
from quantkit.cli import main
from quantkit.kernels.served import ServedWeights
from quantkit.models.model import Model
from quantkit.runtime.parallel.layout import Layout, Slices
from quantkit.runtime.parallel.shard import ShardModel

GATE_UP, DOWN = (f"model.layers.1.mlp.experts.{name}_proj" for name in ("gate_up", "down"))
EXEMPT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    generator = torch.Generator().manual_seed(0)

    def random_bytes(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator, dtype=torch.uint8)

    def pack(stored):
        for name in [name for name in stored if name.endswith("_proj")]:
            experts, inputs, outputs = stored.pop(name).shape
            stored[f"{name}_blocks"] = random_bytes(0, 256, experts, outputs, inputs // 32, 16)
            stored[f"{name}_scales"] = random_bytes(120, 124, experts, outputs, inputs // 32)
        stored[f"{DOWN}_scales"][:, 0] = 0  # the least, which is subnormal

    folder = tmp_path_factory.mktemp("mxfp4")
    rewrite(save_tiny(folder, "gpt_oss", torch.bfloat16, intermediate_size=96), pack)
    stated = {"quant_method": "mxfp4", "modules_to_not_convert": EXEMPT}
    edit_json(folder / "config.json", quantization_config=stated, dtype=None)
    return folder


@pytest.fixture(scope="module")
def oracle(published):
    return load_in_transformers(published, quantization_config=Mxfp4Config(dequantize=True))


@pytest.fixture(scope="module")
def expected(oracle):
    with torch.no_grad():
        return oracle(torch.tensor([TOKENS])).logits[0]


@pytest.fixture(scope="module")
def decoded(published, oracle, tmp_path_factory):
    """The same weights as a float model, which bfloat16 holds exactly."""

    def unpack(stored):
        for name in [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]:
            del stored[f"{name}_blocks"], stored[f"{name}_scales"]
            stored[name] = oracle.get_parameter(name).detach().bfloat16()

    folder = shutil.copytree(published, tmp_path_factory.mktemp("decoded") / "model")
    rewrite(folder, unpack)
    stated = config(folder)
    del stated["quantization_config"]
    (folder / "config.json").write_text(json.dumps(stated))
    return folder


def run(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_every_expert_has_exactly_the_weights_that_transformers_decodes(published, oracle):
    model = Model(published)
    for block, layer in zip(model.spec.experts, oracle.model.layers, strict=True):
        theirs = layer.mlp.experts
        for i, expert in enumerate(block.routed):
            gate, up, down = (model.linear(p) for site in expert.sites for p in site.projections)
            assert torch.equal(gate.dense.T, theirs.gate_up_proj[i, :, 0::2])
            assert torch.equal(up.dense.T, theirs.gate_up_proj[i, :, 1::2])
            assert torch.equal(down.dense.T, theirs.down_proj[i])
            assert torch.equal(up.bias, theirs.gate_up_proj_bias[i, 1::2])


@pytest.mark.parametrize(("kernels", "limit"), [("reference", 1e-5), (None, 2e-3)])
def test_it_is_served_as_transformers_runs_it(published, expected, monkeypatch, kernels, limit):
    if kernels:
        monkeypatch.setenv("QUANTKIT_KERNELS", kernels)
    assert kl(expected, served_logits(published, None)) < limit


def test_its_head_is_not_rounded(published):
    model = Model(published)
    head = model.spec.head.projection
    assert torch.equal(
        ServedWeights(model).linear(head).weight, tensors(published)["lm_head.weight"]
    )


def test_the_slices_of_ranks_are_those_of_the_whole(published):
    whole = Model(published)
    shards = [
        ShardModel(whole, Slices(whole.spec, Layout(tp=2), rank, whole.scheme), None)
        for rank in range(2)
    ]
    for site, axis in ("gate_up", 0), ("down", 1):
        entire, *parts = (
            each.linear(getattr(each.spec.experts[1].routed[3], site).projections[-1]).dense
            for each in (whole, *shards)
        )
        assert torch.equal(torch.cat(parts, axis), entire)


def test_inspect_names_the_format(published):
    layers = run("inspect", published)["linear_layers"]
    assert layers == {"bfloat16": 2 * 4, "mxfp4": 2 * 6 * 3}


@pytest.mark.parametrize(
    "recipe",
    [
        "rtn",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("int4", "mixed", "kv-fp8")),
        pytest.param(Recipe(passes=[{"smoothquant": {}}]), marks=pytest.mark.slow, id="scaling"),
        pytest.param(Recipe(scheme={"bits": 8}, ignore=["layers.0.experts"]), id="ignoring"),
    ],
)
def test_quantizing_it_is_quantizing_its_decoded_weights(published, decoded, tmp_path, recipe):
    (data := tmp_path / "text.txt").write_text(
        "".join(chr(32 + t % 95) for t in random_tokens(300))
    )
    with without_report():
        ours, theirs = (
            quantize(source, recipe, out=tmp_path / str(i), data=data, samples=4, seq_len=64).out
            for i, source in enumerate((published, decoded))
        )
    assert config(ours) == config(theirs)
    torch.testing.assert_close(tensors(ours), tensors(theirs), rtol=0, atol=0)


def test_a_dry_run_knows_its_size(published):
    matrices = (x for name, x in tensors(published).items() if x.dim() > 1 and "bias" not in name)
    stored = sum(x.nbytes for x in matrices)
    assert run("quantize", published, "--dry-run")["source_bytes"] == stored


@pytest.mark.slow
def test_it_is_the_base_that_its_checkpoints_are_scored_against(published, decoded, tmp_path):
    (data := tmp_path / "text.txt").write_text("Some text to score, 123. " * 20)
    options = "--data", data, "--seq-len", 64, "--threads", 1
    assert run("eval", published, "--base", decoded, *options)["kl"] < 2e-3
    result = quantize(published, "int4", out=tmp_path / "out", samples=4, seq_len=32, threads=1)
    assert 0 < result.kl < 0.2
    assert 0 < run("eval", result.out, "--base", published, *options)["kl"] < 0.2


def test_a_dense_export_has_the_same_weights_in_transformers(published, oracle, tmp_path):
    run("export", published, "--format", "dense", "-o", tmp_path / "out")
    assert not any(name.endswith(("_blocks", "_scales")) for name in tensors(tmp_path / "out"))
    loaded = load_in_transformers(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), oracle.state_dict(), rtol=0, atol=0)


def test_a_gguf_export_keeps_the_blocks(published, oracle, tmp_path):
    folder = shutil.copytree(published, tmp_path / "model")
    edit_json(folder / "config.json", swiglu_limit=7.0)
    result = run("export", folder, "--format", "gguf", "-o", tmp_path / "out")
    found = {each.name: each for each in gguf.GGUFReader(tmp_path / "out").tensors}
    gate_up, down = (oracle.get_parameter(name).mT for name in (GATE_UP, DOWN))
    for name, expected in (("gate", gate_up[:, ::2]), ("up", gate_up[:, 1::2]), ("down", down)):
        stack = found[f"blk.1.ffn_{name}_exps.weight"]
        assert stack.tensor_type.name == "MXFP4"
        assert torch.equal(torch.tensor(gguf.dequantize(stack.data, stack.tensor_type)), expected)
    if shutil.which("llama-perplexity"):
        assert result["comparison"]["kl"] < 5e-3


def with_scale(value):
    return lambda stored: stored[f"{GATE_UP}_scales"][4, 7].fill_(value)


def changed(name, change):
    return lambda stored: stored.update({name: change(stored[name]).contiguous()})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_scale(255), r"layers\.1\.mlp\.experts\.4\.up_proj has the scale 255, .* NaN"),
        (with_scale(254), "the scale 254, which is beyond"),
        (changed(f"{DOWN}_blocks", lambda x: x.flatten(2)), r"down_proj_blocks .*\[6, 64, 3, 16\]"),
        (changed(f"{DOWN}_scales", lambda x: x[:5]), r"down_proj_scales .*shape \[5, 64, 3\]"),
        (changed(f"{DOWN}_scales", lambda x: x.float()), "must be uint8"),
        (lambda stored: stored.pop(f"{GATE_UP}_scales"), f"lacks {GATE_UP}_scales, which"),
    ],
)
def test_damage_is_named(published, tmp_path, damage, message):
    rewrite(folder := shutil.copytree(published, tmp_path / "copy"), damage)
    with pytest.raises(QuantkitError, match=message):
        served_logits(folder, None)


def test_other_families_cannot_have_it(tiny, tmp_path):
    stated = config(tiny("mixtral")) | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(stated))
    with pytest.raises(QuantkitError, match="'mxfp4' outside gpt-oss"):
        Model(tmp_path)

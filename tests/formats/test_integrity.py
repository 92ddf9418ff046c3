"""Stored tensors that the config does not explain, and files that are not as they were written."""

import json
import shutil
import sys

import other_tools
import pytest
import torch
from checkpoints import (
    config,
    edit_json,
    reference_logits,
    restate,
    rewrite,
    tensors,
    without_report,
)
from heads import save_untrained
from safetensors.torch import load_file, save_file
from tiny import save_tiny

from quantkit import LLM, QuantkitError, quantize
from quantkit.export.run import export
from quantkit.formats import checksums
from quantkit.models.draft import open_heads
from quantkit.models.model import Model

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture
def plain(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "plain")


@pytest.fixture(scope="module")
def rounded(tiny, tmp_path_factory):
    with without_report():
        return quantize(tiny(), "rtn", out=tmp_path_factory.mktemp("rtn")).out


@pytest.fixture
def ours(rounded, tmp_path):
    return shutil.copytree(rounded, tmp_path / "ours")


def add(folder, **new):
    rewrite(folder, lambda stored: stored.update(new))


def overwrite(path, start, content):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(content)


def zero_tail(path, count):
    overwrite(path, path.stat().st_size - count, bytes(count))


def flip_a_bit(folder, name):
    entry = Model(folder).files.entries[name]
    overwrite(entry.file, entry.span[9], bytes([entry.file.read_bytes()[entry.span[9]] ^ 1]))


def assert_refused_everywhere(folder, match):
    out = folder.parent / "out"
    for use in (
        lambda: LLM(folder, threads=1),
        lambda: quantize(folder, "rtn", out=out),
        lambda: export(folder, "gguf", out),
    ):
        with pytest.raises(QuantkitError, match=match):
            use()


def test_more_layers_than_the_config_counts(plain):
    edit_json(plain / "config.json", num_hidden_layers=1)
    assert_refused_everywhere(plain, r"stores model\.layers\.1, beyond")


def test_fp8_weights_that_no_config_declares(tiny, tmp_path):
    def encode(weight):
        return {"weight": (weight * 99).to(torch.float8_e4m3fn), "weight_scale": torch.tensor(0.01)}

    folder = other_tools.convert(tiny(), tmp_path / "model", encode, None)
    assert_refused_everywhere(folder, "stored as F8_E4M3, but config.json calls for plain floats")


def test_a_download_that_was_cut_short(plain):
    zero_tail(path := plain / "model.safetensors", path.stat().st_size // 10)
    assert_refused_everywhere(plain, "are zeros.*cut short")


@pytest.mark.parametrize("count", [100, 256 + 256 * 3, 256 + 64 * 32 * 4])
def test_fewer_zeros_or_whole_rows_are_warned_of(plain, count, caplog):
    zero_tail(plain / "model.safetensors", count)
    reference_logits(plain)
    assert "are zeros" in caplog.text


def test_a_padded_vocabulary_may_end_a_file(tmp_path, caplog):
    save_tiny(tmp_path, edit=lambda model: model.lm_head.weight[-40:].zero_(), shard="70kB")
    reference_logits(tmp_path)
    assert not caplog.text


def test_zero_points_beside_a_symmetric_scheme(ours):
    groups = config(ours)["quantization_config"]["config_groups"]
    assert not groups["group_0"]["weights"]["symmetric"]
    groups["group_0"]["weights"]["symmetric"] = True
    restate(ours, config_groups=groups)
    with pytest.raises(QuantkitError, match=r"weight_zero_point.* does not account for"):
        reference_logits(ours)


def test_what_published_models_carry_needs_no_word(plain, caplog):
    before = reference_logits(plain)
    names = [
        *("model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.layers.0.mlp.up_proj.weight"),
        *("model.layers.2.eh_proj.weight", "model.layers.2.mlp.up_proj.weight"),
        "vision_tower.encoder.layers.7.fc1.weight",
    ]
    add(plain, **{name: torch.ones(4, 4) for name in names}, **{f"{UP}.bias": torch.zeros(128)})
    assert torch.equal(reference_logits(plain), before)
    assert not caplog.text


@pytest.mark.parametrize(
    "name", [f"{UP}.bias", "model.layers.0.self_attn.q_norm.weight", "v_head.w"]
)
def test_any_other_tensor_is_named(plain, name, caplog):
    add(plain, **{name: torch.ones(128)})
    reference_logits(plain)
    assert f"also hold {name}" in caplog.text


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_is_named(plain, value, caplog):
    rewrite(plain, lambda stored: stored[f"{UP}.weight"][5, 7:8].fill_(value))
    reference_logits(plain)
    assert f"{UP}.weight holds NaN or infinity" in caplog.text


def test_float16_that_is_labelled_bfloat16(tmp_path, caplog):
    name = f"{UP}.weight"
    stored = tensors(save_tiny(tmp_path, dtype=torch.float16))
    add(tmp_path, **{name: stored[name].clone().view(torch.bfloat16)})
    reference_logits(tmp_path)
    assert f"{name} as BF16" in caplog.text


def test_weight_files_that_are_not_read_are_named(plain, caplog):
    shutil.copyfile(plain / "model.safetensors", plain / "model-00001-of-00001.safetensors")
    reference_logits(plain)
    assert "also has model-00001-of-00001" in caplog.text


@pytest.mark.parametrize("name", [f"{UP}.weight_packed", "model.embed_tokens.weight"])
def test_one_flipped_bit_in_our_own_file(ours, name, tmp_path):
    flip_a_bit(ours, name)
    with pytest.raises(QuantkitError, match=f"{name} does not match its checksum"):
        LLM(ours, threads=1)
    with pytest.raises(QuantkitError, match="checksum"):
        export(ours, "dense", tmp_path / "dense")
    (ours / checksums.FILE).unlink()
    assert reference_logits(ours).isfinite().all()


def test_opening_does_not_read_a_float_head(ours):
    flip_a_bit(ours, "lm_head.weight")
    files = Model(ours).files  # which is all that `inspect` does
    with pytest.raises(QuantkitError, match="does not match its checksum"):
        files.read("lm_head.weight")


def test_an_edit_is_warned_of_once_and_runs(ours, caplog):
    before = reference_logits(ours)
    rewrite(ours, lambda stored: [x.mul_(2) for name, x in stored.items() if "norm" in name])
    assert not torch.equal(reference_logits(ours), before)
    assert caplog.text.count("was changed after quantkit wrote it") == 1


def test_new_shards_keep_their_checksums(ours, caplog):
    before, stored = reference_logits(ours), {k: x.clone() for k, x in tensors(ours).items()}
    (ours / "model.safetensors").unlink()
    homes = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(stored)}
    for home in {*homes.values()}:
        save_file({name: stored[name] for name in stored if homes[name] == home}, ours / home)
    (ours / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert torch.equal(reference_logits(ours), before)
    assert not caplog.text
    flip_a_bit(ours, f"{UP}.weight_packed")
    reference_logits(ours)
    assert f"{UP}.weight_packed differs" in caplog.text


def test_an_export_has_checksums_of_its_own(ours, tmp_path, caplog):
    export(ours, "dense", out := tmp_path / "dense")
    caplog.clear()
    reference_logits(out)
    assert not caplog.text
    flip_a_bit(out, f"{UP}.weight")
    with pytest.raises(QuantkitError, match="checksum"):
        reference_logits(out)


def test_a_host_without_xxhash_says_so_and_runs(ours, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "xxhash", None)
    assert reference_logits(ours).isfinite().all()
    assert "xxhash is not installed" in caplog.text


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda x: {"heads.9.norm.weight": torch.ones(64)}, "holds heads.9.norm.weight"),
        (lambda x: {"heads.0.norm.weight": x["heads.0.norm.weight"].char()}, "stored as I8"),
    ],
)
def test_draft_heads_are_accounted_for_too(tiny, tmp_path, change, named):
    path = save_untrained(tmp_path, tiny(), "medusa") / "draft.safetensors"
    stored = {name: each.clone() for name, each in load_file(path).items()}
    save_file(stored | change(stored), path)
    with pytest.raises(QuantkitError, match=named):
        open_heads(tmp_path, Model(tiny()))


def test_gemma_4_may_keep_the_layers_of_keys_that_it_shares(tiny, tmp_path, caplog):
    folder = shutil.copytree(tiny("gemma4-per-layer"), tmp_path / "model")
    stored = tensors(folder)
    queries = [name for name in stored if name.endswith("q_proj.weight")]
    keys = [x for name in queries if (x := name.replace("q_proj", "k_proj")) not in stored]
    add(folder, **{name: torch.ones(8, 64) for name in keys})
    assert keys
    assert Model(folder).files.entries.keys() >= {*keys}
    assert not caplog.text

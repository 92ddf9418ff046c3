"""`eval`, `check` and `inspect` on GGUF files."""

import json
import re
import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest
import torch
from checkpoints import TOKENS, logits, rewrite, without_report
from click.testing import CliRunner
from gguf_models import EXPORTABLE, held, split_by, trained
from tiny import save_tiny
from tokenizers import pre_tokenizers
from transformers import AutoModelForCausalLM

from quantkit import QuantkitError, evaluate, quantize
from quantkit.cli import main
from quantkit.evaluation import stages
from quantkit.export.gguf.target import Gguf
from quantkit.formats.source import Source
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.gguf.file import GgufFile
from quantkit.models.gguf.model import GgufModel, NeedsBaseError
from quantkit.models.gguf.vocabulary import SPLITTERS
from quantkit.models.model import Model
from quantkit.models.ops import Chunk, pack
from quantkit.models.tokenizer import Tokenizer
from quantkit.progress import silent

NEEDS_BASE = re.compile(
    "deepseek|gemma4|glm4|kimi|nemotron|lfm2_moe|granitemoehybrid-|llama-3"  # whose RoPE is odd
)
TEXT = "The 12345 cafés weren't\n\n  open, <s>so 東京 wept. " * 30
OPTIONS = {"seq_len": 64, "windows": 2, "threads": 1}


def exported(folder, path):
    Gguf(Model(folder)).write(path, silent)
    return path


def run(model):
    ops = ReferenceOps(model.load(*model.spec.parts))
    return model.spec.head.forward(ops, model.spec.forward(ops, pack([Chunk(TOKENS)])))


def rewritten(source, path, keys=(), change=lambda tensors: None, **options):
    """By the gguf package. `change` edits a dict of each tensor's data and type."""
    reader, keys = gguf.GGUFReader(source), dict(keys)
    stated = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", stated), **options)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.arch")) and key not in keys:
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = {each.name: (each.data, each.tensor_type) for each in reader.tensors}
    change(tensors)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add(name, data, kind=None):
    return lambda tensors: tensors.update({name: (data, kind)})


def command(*words):
    return CliRunner().invoke(main, [str(word) for word in words])


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(TEXT)
    return path


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    return exported(tiny(), tmp_path_factory.mktemp("plain") / "model.gguf")


@pytest.fixture(scope="module")
def coded(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("coded")
    with without_report():
        return exported(quantize(tiny(), "rtn", out=root / "out").out, root / "model.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("variant", EXPORTABLE)
def test_every_export_reads_back(tiny, tmp_path, variant):
    source = save_tiny(tmp_path / "x", variant, **held(variant)) if held(variant) else tiny(variant)
    file, expected = GgufFile(exported(source, tmp_path / "model.gguf")), run(Model(source))
    model = GgufModel(file, Source(source))
    torch.testing.assert_close(run(model), expected, atol=1e-4, rtol=1e-4)
    assert model.unused == []
    if NEEDS_BASE.match(variant):
        with pytest.raises(NeedsBaseError, match="from its header alone"):
            GgufModel(file, None)
    else:
        torch.testing.assert_close(run(GgufModel(file, None)), expected, atol=1e-4, rtol=1e-4)


def test_llama_3s_rope_is_known_by_its_factors(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 8192}
    source = save_tiny(tmp_path / "x", rope_parameters=rope, max_position_embeddings=16384)
    model = GgufModel(GgufFile(exported(source, tmp_path / "model.gguf")), None)
    assert model.spec.attentions[0].rope == Model(source).spec.attentions[0].rope


def test_scores_are_those_of_the_decoded_weights(tiny, coded, text):
    theirs = AutoModelForCausalLM.from_pretrained(
        coded.parent, gguf_file=coded.name, dtype="float32"
    )
    folder = shutil.copytree(tiny(), coded.with_name("decoded"))
    rewrite(folder, lambda stored: stored.update(theirs.state_dict()))
    result = evaluate(coded, text, base=folder, **OPTIONS)
    assert (result.kl, result.weight_bytes) == (pytest.approx(0, abs=1e-7), coded.stat().st_size)
    assert evaluate(coded, text, base=tiny(), **OPTIONS).kl > 1e-4


def test_files_need_no_other_model_and_run_in_stages(tiny, plain, coded, text, monkeypatch):
    expected = evaluate(coded, text, base=tiny(), **OPTIONS)
    monkeypatch.setattr(stages, "STAGE_BYTES", 1)
    found = evaluate(coded, text, base=plain, **OPTIONS)
    assert (found.kl, found.perplexity) == pytest.approx((expected.kl, expected.perplexity), 1e-4)


def test_every_type_that_the_package_decodes_is_read(tmp_path):
    source = save_tiny(tmp_path / "x", intermediate_size=256, num_hidden_layers=1)
    path, name = exported(source, tmp_path / "float.gguf"), "blk.0.ffn_down.weight"
    for kind in gguf.quants._type_traits:
        size = gguf.quant_shape_to_byte_shape((64, 256), kind)
        data = np.random.default_rng(0).integers(0, 64, size, np.uint8)
        each = rewritten(path, tmp_path / kind.name, change=add(name, data, kind))
        found = GgufModel(GgufFile(each), None).tensor("model.layers.0.mlp.down_proj.weight")
        assert np.array_equal(found.float(), gguf.dequantize(data, kind))


def test_scales_of_nvfp4_and_fused_experts_are_read(tmp_path):
    source = save_tiny(tmp_path / "x", "qwen3_moe")

    def change(tensors):
        gate, up = (tensors.pop(f"blk.0.ffn_{x}_exps.weight")[0] for x in ("gate", "up"))
        tensors["blk.0.ffn_gate_up_exps.weight"] = np.concatenate([gate, up], 1), None
        down, _ = tensors["blk.1.ffn_down_exps.weight"]
        scales = np.arange(1, len(down) + 1, dtype=np.float32)
        tensors["blk.1.ffn_down_exps.weight"] = down / scales[:, None, None], None
        tensors["blk.1.ffn_down_exps.scale"] = scales, None

    path = rewritten(exported(source, tmp_path / "apart.gguf"), tmp_path / "x.gguf", change=change)
    found = run(GgufModel(GgufFile(path), None))
    torch.testing.assert_close(found, logits(source), atol=1e-4, rtol=1e-4)


def test_any_part_of_a_split_file_opens_all(plain, tmp_path):
    rewritten(plain, tmp_path / "model.gguf", split_max_tensors=8)
    parts = sorted(tmp_path.iterdir())
    file = GgufFile(parts[1])
    assert (len(parts), file.size) == (3, sum(part.stat().st_size for part in parts))
    assert torch.equal(run(GgufModel(file, None)), run(GgufModel(GgufFile(plain), None)))
    parts[2].unlink()
    with pytest.raises(QuantkitError, match=r"Cannot open .*00003-of-00003"):
        GgufFile(parts[0])
    with pytest.raises(QuantkitError, match="is one of 3 parts"):
        GgufFile(parts[0].rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize("kind", ["sentencepiece", "digits", "qwen2"])
def test_the_tokenizer_is_rebuilt(tmp_path, kind):
    plain = pre_tokenizers.ByteLevel(add_prefix_space=False)
    splitters = {
        "digits": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), plain]),
        "qwen2": split_by(next(steps[0] for steps, name in SPLITTERS.items() if name == "qwen2")),
    }
    source = trained(tmp_path / "x", splitters.get(kind))
    model = GgufModel(GgufFile(exported(source, tmp_path / "model.gguf")), None)
    model.add_tokenizer()
    ours, theirs = Tokenizer(model.source.folder), Tokenizer(source)
    assert ours.encode(TEXT) == theirs.encode(TEXT)
    assert ours.decode(range(1024)) == theirs.decode(range(1024))


ONES = np.ones(64, np.float32)
FAULTS = [
    ({"general.architecture": "rwkv7"}, None, "architecture 'rwkv7'"),
    ({"general.type": "adapter"}, None, "type 'adapter'"),
    ({"llama.block_count": 10**9}, None, "block_count is 1000000000"),
    ({"llama.embedding_length": None}, None, "header .* not valid"),
    ({"llama.attention.head_count": "many"}, None, "header"),
    ({"llama.attention.causal": False}, None, "attention.causal is False"),
    ({"tokenizer.ggml.pre": "viking"}, None, "pre-tokenizer 'viking'.* --base"),
    ({}, add("blk.0.attn_sinks.weight", ONES), "also has blk.0.attn_sinks.weight"),
    ({}, add("output_norm.weight", ONES[:32]), r"shape \[32\], not \[64\]"),
    ({}, add("output_norm.weight", ONES.astype(np.int32)), "is I32"),
    ({}, lambda tensors: tensors.pop("blk.1.ffn_up.weight"), "lacks blk.1.ffn_up.weight"),
]


@pytest.mark.parametrize(("keys", "change", "message"), FAULTS)
def test_what_is_not_understood_is_refused(plain, text, tmp_path, keys, change, message):
    path = rewritten(plain, tmp_path / "model.gguf", keys, change or (lambda tensors: None))
    with pytest.raises(QuantkitError, match=message):
        evaluate(path, text, **OPTIONS)


def test_a_file_is_read_as_it_says_and_not_as_its_base_does(tiny, plain, text, tmp_path, caplog):
    keys = {"llama.rope.freq_base": 50.0, "llama.novelty": 1}
    result = evaluate(rewritten(plain, tmp_path / "x.gguf", keys), text, base=tiny(), **OPTIONS)
    assert result.kl > 1e-6
    assert "llama.rope.freq_base is 50.0" in caplog.text
    assert "scored without its llama.novelty" in caplog.text


def test_a_base_with_another_vocabulary_is_refused(plain, text, tmp_path):
    with pytest.raises(QuantkitError, match=r"different tokenizers \(token 0"):
        evaluate(plain, text, base=trained(tmp_path / "x", None), **OPTIONS)


def test_damaged_files_are_named(plain, tmp_path):
    data, path = plain.read_bytes(), tmp_path / "model.gguf"
    endless = struct.pack("<4sIQQQ1sIIQ", b"GGUF", 3, 0, 1, 1, b"k", 9, 0, 1 << 60)
    cases = [(data[:size], "truncated") for size in (4, 30, 3000, len(data) - 40)]
    cases += [(b"", "not a GGUF"), (b"version https://git-lfs", "not a GGUF"), (endless, "damaged")]
    cases += [(b"GGUF\0\0\0\3" + data[8:], "big-endian"), (b"GGUF\4" + data[5:], "version 4")]
    for content, message in cases:
        path.write_bytes(content)
        with pytest.raises(QuantkitError, match=message):
            GgufFile(path)


def test_check_compares_a_file_with_a_checkpoints_baseline(tiny, plain, text, tmp_path):
    baseline = "--baseline", tmp_path / "baseline.json"
    assert command("check", tiny(), *baseline, "--update", "--data", text).exit_code == 0
    for base in ([], ["--base", tiny()]):
        assert "a change of +0.00%" in command("check", plain, *baseline, *base).output.replace(
            "-0", "+0"
        )
    assert "--base is for a GGUF" in command("check", tiny(), *baseline, "--base", tiny()).output


def test_inspect_lists_the_types(coded, tmp_path):
    facts = json.loads(command("inspect", coded, "--json").stdout)
    assert (facts["family"], facts["layers"], facts["evaluate"]["supported"]) == ("llama", 2, True)
    counts = {name: each["tensors"] for name, each in facts["gguf"]["types"].items()}
    assert counts == {"Q4_1": 14, "Q8_0": 2, "F32": 5}
    other = rewritten(coded, tmp_path / "x.gguf", {"general.architecture": "rwkv7"})
    assert re.search(r"(?s)14 x Q4_1.*Evaluate +no\. ", command("inspect", other).output)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp is not on the PATH")
def test_a_file_of_llama_quantize_is_scored(text, tmp_path):
    source = save_tiny(tmp_path / "x", hidden_size=256, intermediate_size=256)
    whole = exported(source, tmp_path / "float.gguf")
    losses = []
    for kind in ("Q6_K", "IQ4_XS", "Q2_K"):
        path = tmp_path / f"{kind}.gguf"
        subprocess.run(["llama-quantize", whole, path, kind, "1"], check=True, capture_output=True)
        losses.append(evaluate(path, text, base=source, **OPTIONS).kl)
    assert 0 < 4 * losses[0] < losses[1] < losses[2] / 4


def test_check_takes_a_files_kl_from_the_base_and_its_template_from_its_header(
    tiny, plain, coded, text, tmp_path
):
    baseline = "--baseline", tmp_path / "baseline.json"
    data = "--data", text, "--seq-len", 100, "--windows", 2
    assert command("check", plain, *baseline, *data, "--base", tiny(), "--update").exit_code == 0
    assert "Worse: KL" in command("check", coded, *baseline).output
    changes = {"tokenizer.chat_template": "hello", "tokenizer.ggml.eos_token_id": 7}
    said = command("check", rewritten(plain, tmp_path / "x.gguf", changes), *baseline).output
    assert "now lack the user's messages" in said
    assert "The end tokens were" in said

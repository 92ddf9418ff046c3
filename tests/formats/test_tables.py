"""Reading embedding tables that compressed-tensors itself has packed."""

import shutil

import pytest
import torch
from any_tiny import save_any
from checkpoints import TOKENS, config, edit_json, reference_logits, rewrite, tensors
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from tiny import transformers_logits

from quantkit.errors import QuantkitError
from quantkit.kernels.select import open_any
from quantkit.models.model import Model
from quantkit.runtime.parallel.layout import Layout, Slices
from quantkit.runtime.parallel.shard import ShardModel

TABLE = "model.embed_tokens"


def pack_tables(source, root, targets, copies=(), **settings):
    """A checkpoint with all its tables packed, and a float one with the weights that they hold."""
    settings = {"num_bits": 4, "strategy": "group", "group_size": 32} | settings
    scheme = QuantizationScheme(targets=targets, weights=QuantizationArgs(**settings))
    compressor = BaseCompressor.get_value_from_registry("pack-quantized")
    packed, dense = (shutil.copytree(source, root / name) for name in ("packed", "dense"))
    for name, weight in tensors(source).items():
        module = name.removesuffix(".weight")
        if not module.endswith(("embed_tokens", "embed_tokens_per_layer", "wte", "wpe")):
            continue
        groups = weight.unflatten(1, (-1, settings["group_size"] or weight.shape[1]))
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        given = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        stored = compressor.compress(given, scheme)
        meant = {name: compressor.decompress(dict(stored), scheme)["weight"]}
        coded = {f"{x}.{k}": v.contiguous().clone() for k, v in stored.items() for x in copies}
        coded |= {f"{module}.{key}": tensor.contiguous() for key, tensor in stored.items()}
        rewrite(dense, lambda each, meant=meant: each.update(meant))
        rewrite(packed, lambda each, name=name, coded=coded: (each.pop(name), each.update(coded)))
    stated = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    stated["config_groups"] = {"tables": scheme.model_dump(mode="json")}
    edit_json(packed / "config.json", quantization_config=stated)
    return packed, dense


@pytest.mark.parametrize(
    ("variant", "targets", "settings"),
    [
        ("llama", ["Embedding"], {}),
        ("llama", [TABLE], {"symmetric": False}),
        ("llama", ["re:.*embed"], {"num_bits": 8, "strategy": "channel", "group_size": None}),
        ("llama-mha-tied", ["Embedding", "lm_head"], {"symmetric": False}),
        ("llama-mha-tied", ["Embedding", "lm_head"], {"copies": ["lm_head"]}),
        ("gpt2", ["Embedding"], {}),
        ("gemma3-multimodal", ["Embedding"], {}),
        ("gemma4-per-layer", ["Embedding"], {}),
    ],
)
def test_a_packed_table_gives_the_logits_of_its_weights(tiny, tmp_path, variant, targets, settings):
    packed, dense = pack_tables(tiny(variant), tmp_path, targets, **settings)
    expected = transformers_logits(dense, TOKENS)
    torch.testing.assert_close(reference_logits(packed), expected, atol=2e-4, rtol=1e-4)


def test_a_rank_reads_its_own_rows(tiny, tmp_path):
    packed, dense = pack_tables(tiny("llama-mha-tied"), tmp_path, ["Embedding"], symmetric=False)
    model = Model(packed)
    slices = Slices(model.spec, Layout(tp=2), 1, model.scheme)
    shard, own = ShardModel(model, slices, None), slices.tokens
    expected = tensors(dense)[f"{TABLE}.weight"][own.start : own.stop]
    assert shard.table(slices.embedding.tokens)[:].equal(expected)
    assert shard.linear(slices.head.projection).dense.equal(expected)


def test_a_pattern_may_match_a_table_that_is_in_float(tiny, tmp_path):
    packed, dense = pack_tables(tiny(), tmp_path, ["re:.*embed"])
    edit_json(dense / "config.json", **config(packed))
    assert reference_logits(dense).allclose(reference_logits(packed), atol=1e-5)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda stored: stored[f"{TABLE}.weight_scale"].fill_(torch.nan), "not finite"),
        (lambda stored: stored.pop(f"{TABLE}.weight_scale"), "lacks model.embed_tokens.weight_sc"),
        (lambda stored: stored["lm_head.weight_packed"].add_(1), "tie_word_embeddings"),
    ],
)
def test_a_damaged_table_is_refused(tiny, tmp_path, damage, said):
    copies = ["lm_head"] * ("tie" in said)
    packed, _ = pack_tables(tiny("llama-mha-tied"), tmp_path, ["Embedding"], copies)
    rewrite(packed, damage)
    with pytest.raises(QuantkitError, match=said):
        reference_logits(packed)


def test_a_table_in_fp8_is_refused(tiny, tmp_path):
    packed, _ = pack_tables(tiny(), tmp_path, ["Embedding"])
    stated = config(packed)["quantization_config"] | {"format": "float-quantized"}
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    stated["config_groups"]["tables"]["weights"] = weights
    edit_json(packed / "config.json", quantization_config=stated)
    with pytest.raises(QuantkitError, match="an embedding table"):
        reference_logits(packed)


def test_the_general_path_refuses_it(tmp_path):
    packed, _ = pack_tables(save_any(tmp_path / "olmo", "olmo"), tmp_path, ["Embedding"])
    with pytest.raises(QuantkitError, match="a packed embedding in a model that has no family"):
        _ = open_any(str(packed)).files

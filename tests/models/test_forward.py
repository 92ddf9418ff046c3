import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import SMOL, VARIANTS, random_tokens, save_tiny, transformers_logits

from quantkit.kernels.reference import ReferenceOps
from quantkit.models.model import Model
from quantkit.models.ops import Chunk, pack


def reference_logits(name, *sequences, context=None):
    model = Model(name, context=context)
    ops = ReferenceOps(model.load(*model.spec.parts))
    hidden = model.spec.forward(ops, pack([Chunk(tokens) for tokens in sequences]))
    return model.spec.head.forward(ops, hidden)


def assert_matches_transformers(name, tokens, tolerance=1e-4, **options):
    expected = transformers_logits(name, tokens)
    actual = reference_logits(name, tokens, **options)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tiny, variant):
    assert_matches_transformers(tiny(variant), random_tokens(70))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_16_bit_sources(tmp_path, dtype):
    save_tiny(tmp_path, dtype=dtype, shard="60kB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches_transformers(tmp_path, random_tokens(20))


@pytest.mark.parametrize("keep_table", [True, False])
def test_a_tied_head_may_be_stored_under_its_own_name(tmp_path, keep_table):
    path = save_tiny(tmp_path, "llama-mha-tied") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    take = tensors.get if keep_table else tensors.pop
    tensors["lm_head.weight"] = take("model.embed_tokens.weight").clone()
    save_file(tensors, path, {"format": "pt"})
    assert_matches_transformers(tmp_path, random_tokens(20))


def test_longrope_takes_its_short_factors_for_a_short_context(tiny):
    assert_matches_transformers(tiny("phi3-longrope"), random_tokens(16), context=16)


def test_packed_sequences_do_not_see_each_other(tiny):
    sequences = [random_tokens(length, seed) for seed, length in enumerate([5, 5, 1, 30])]
    expected = torch.cat([transformers_logits(tiny(), tokens) for tokens in sequences])
    torch.testing.assert_close(reference_logits(tiny(), *sequences), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.real
@pytest.mark.parametrize("name", [SMOL, "gpt2"])
def test_real_models_match_transformers(name):
    assert_matches_transformers(name, [100 * token for token in random_tokens(40)], 2e-3)

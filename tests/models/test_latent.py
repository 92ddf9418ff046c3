"""The families with latent attention: their configs, and what they cache."""

import copy
import shutil

import pytest
import torch
from checkpoints import edit_json, served_logits
from tiny import VARIANTS, save_tiny

from quantkit import QuantkitError
from quantkit.kernels.select import open_backend
from quantkit.models.families import read_family
from quantkit.models.model import Model
from quantkit.models.ops import BLOCK_TOKENS


@pytest.mark.parametrize(
    ("variant", "settings", "named"),
    [
        ("deepseek_v3", {"num_key_value_heads": 2}, "num_key_value_heads"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"index_topk": 2048}, "index_topk"),
        ("deepseek_v3", {"head_dim": 32}, "head_dim to 32"),
        ("deepseek_v3", {"q_lora_rank": 0}, "q_lora_rank"),
        ("glm4_moe_lite", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("kimi_k25", {"text_config": VARIANTS["qwen2"]}, "text_config.model_type"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(variant, settings, named):
    with pytest.raises(QuantkitError, match=named):
        read_family(copy.deepcopy(VARIANTS[variant]) | settings).spec()


def test_kimi_k2_is_deepseek_v3_by_another_name(tiny, tmp_path):
    folder = shutil.copytree(tiny("deepseek_v3"), tmp_path / "kimi")
    edit_json(folder / "config.json", model_type="kimi_k2")
    assert torch.equal(served_logits(folder, None), served_logits(tiny("deepseek_v3"), None))


def test_a_token_takes_the_room_of_its_latent_and_one_key(tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_hidden_layers": 1}
    model = Model(save_tiny(tmp_path, "deepseek_v3", **sizes))
    assert model.spec.attentions[0].kv_width == 576
    for kind, size in {"float": 2 * 576, "fp8": 576, "int8": 576 + 8}.items():
        assert open_backend(model, kv_cache=kind).block_bytes == BLOCK_TOKENS * size

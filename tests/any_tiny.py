"""Tiny random models of any causal type in transformers, shrunk by one rule from its defaults."""

import copy
import re
from pathlib import Path

import torch
import transformers
from tiny import VOCABULARY, auto_class, byte_tokenizer
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from quantkit.kernels.backend import OneSequence
from quantkit.kernels.select import open_any, open_backend
from quantkit.models.families.base import FAMILIES

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
TEXT = EXAMPLES / "calibration.txt"
HELD_OUT = byte_tokenizer().encode((EXAMPLES / "held-out.txt").read_text())[:384]
_LAYERS = 4  # hybrids need so many to have each kind
# By the name of a setting, its tiny size. The first pattern that matches counts.
_SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(.*_)?(hidden_|num_|n_)layers?|(en|de)coder_layers|depth|num_blocks": _LAYERS,
    r".*(key_value|kv)_heads|num_query_groups": 2,
    r"(.*_)?(attention_|num_|n_)heads?": 4,
    r"hidden_size|d_model|n_embd|n_embed|emb(ed|edding)?_(dim|size)": 64,
    r".*_embed(ding)?_(proj_dim|size)": 64,
    r"lru_width|hidden_size_global|attention_hidden_size|projection_dim|out_hidden_size": 64,
    r"adapter_(in_dim|out_dim|input_size)": 64,
    r"(moe|expert|shared).*(intermediate|ffn_hidden)_size|.*lora_rank": 32,
    r".*intermediate_size(_mlp)?|.*ffn_(dim|hidden_size)|n_inner|d_inner|dff|d_ff|dim_ff": 128,
    r"qk_rope_head_dim|rotary_dim|(mamba_|ssm_)?(d_state|state_size)|.*chunk_size": 8,
    r"qk_nope_head_dim": 8,
    r".*head_dim|d_head|dim_head|kv_channels|hidden_size_per_layer_input": 16,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_groups?|topk_group|num_expert_group|mamba_n_groups|first_k_dense_replace": 1,
    r"num_kv_shared_layers": 0,
    r"sliding_window(_size)?|attention_window_size|window_size|index_topk": 32,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 512,
}
# Some types have no default for these, and others derive one.
_IF_UNSET = {"head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 32, "indexer_compress_ratio": 4}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32, "kv_channels": 16}
_DOTS = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_q_lora_rank": 32}
_DOTS |= {"swa_kv_lora_rank": 32, "swa_head_dim": 16, "swa_qk_nope_head_dim": 8}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
# What a tiny config of a type needs beyond that. Those of a wrapper go to its text model.
SETTINGS = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 100},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [3, 3, 2],
            }
        }
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    **dict.fromkeys(("dots3_note", "dots3_note_text"), _DOTS | {"swa_v_head_dim": 16}),
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"kv_source_layers": None, "index_layers": None, "index_num_heads": 2},
    "mamba2": {"num_heads": 8},
    **dict.fromkeys(("qwen4", "qwen4_exp", "qwen4_moe"), _INDEXER),
    **dict.fromkeys(("qwen4_text", "qwen4_exp_text", "qwen4_moe_text"), _INDEXER),
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4, "attention_head_size": 16},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zamba2": _ZAMBA | {"layers_block_type": ["mamba", "hybrid"] * 2, "n_mamba_heads": 8},
    "zaya": {"num_experts_per_tok": 1},
}


def types_without_family():
    """A type may be another's alias, as gpt-sw3 is."""
    kinds = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return sorted(kind for kind in kinds if CONFIG_MAPPING[kind].model_type not in FAMILIES)


def _shrunk(config, own):
    """The settings that make a tiny config. Lists by layer are cut, with one item of each kind."""
    settings, depth = {}, getattr(config, "num_hidden_layers", None)
    text, layers = config.get_text_config(decoder=True), own.get("num_hidden_layers", _LAYERS)
    for key, value in vars(config).items():
        size = next((size for name, size in _SIZES.items() if re.fullmatch(name, key)), None)
        if isinstance(value, PreTrainedConfig):
            named = {"model_type": value.model_type} if value.model_type else {}
            settings[key] = named | _shrunk(value, own if value is text else {})
        elif isinstance(value, list | tuple) and len(value) == depth and depth > _LAYERS:
            kinds = list({repr(each): each for each in value}.values())
            cut = [value[0], *(kinds * _LAYERS)][: _LAYERS - 1] + kinds[-1:]
            settings[key] = (cut if size is None else [size] * _LAYERS)[:layers]
        elif type(value) is int and size is not None and value > 0:
            settings[key] = size
        elif key.endswith(("token_id", "token_index")) and type(value) is int:
            settings[key] = {"pad": 0, "bos": 0, "eos": 2}.get(key[:3], VOCABULARY - 1)
        elif value is None and key in _IF_UNSET:
            settings[key] = _IF_UNSET[key]
        elif key in ("is_decoder", "causal"):
            settings[key] = True
    if "kv_lora_rank" in settings:  # latent attention has no groups of heads
        settings["num_key_value_heads"] = 4
        settings |= {"head_dim": 8} if "head_dim" in settings else {}
    return settings | (own if text is config or not config.sub_configs else {})


def tiny_config(kind, **settings):
    own = SETTINGS.get(kind, {}) | settings
    given = {key: own.pop(key) for key in list(own) if key.endswith("_config")}
    return CONFIG_MAPPING[kind](**copy.deepcopy(_shrunk(CONFIG_MAPPING[kind](), own) | given))


def _class_for(config):
    """A text model that is cut from a wrapper may have no auto class of its own."""
    stated = getattr(transformers, (config.architectures or [""])[0], None)
    return stated or auto_class(config)


def save_any(folder, kind, dtype=torch.float32, edit=None, fused=False, auto=None, **settings):
    """With `fused`, the files have the tensors of the module, not those of published models."""
    config = tiny_config(kind, **settings)
    auto = auto or auto_class(config)
    with torch.device("meta"):
        size = auto.from_config(copy.deepcopy(config)).num_parameters()
    assert size < 30e6, f"{size:,} parameters are not tiny"
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = auto.from_config(config)
        # The stock gains and biases are ones and zeros, which would hide a wrong fold.
        for weight in (each for each in model.parameters() if each.is_floating_point()):
            if weight.dim() == 1:
                # One that starts small is scaled up in use, as Dory's are by 50 and then squared.
                # Larger noise would make attention so sharp that rounding decides the logits.
                size = min(weight.abs().max().item(), 1) or 1
                weight.add_(0.2 * size * torch.randn_like(weight))
            else:
                weight.normal_(0, 0.1)
        if edit:
            edit(model)
    model.to(dtype).save_pretrained(folder, save_original_format=not fused)
    byte_tokenizer().save_pretrained(folder)
    return folder


def _rows():
    return torch.tensor(HELD_OUT).view(-1, 96)


@torch.no_grad()
def stock_logits(folder, auto=None):
    """On held-out text, from transformers alone, which must find a use for every tensor."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    kind = auto or _class_for(AutoConfig.from_pretrained(folder))
    model, info = kind.from_pretrained(folder, **options)
    if auto:  # which may leave out a vision tower
        del info["unexpected_keys"]
    assert not any(info.values()), info
    return torch.cat([model.eval()(row[None], use_cache=False).logits[0] for row in _rows()])


def our_logits(folder):
    backend = open_backend(open_any(folder), "cpu", threads=1)
    sequence = OneSequence(backend, 96)
    chunks = (sequence.chunk(row.tolist(), 0, len(row)) for row in _rows())
    return torch.cat([backend.logits(backend.forward([chunk])) for chunk in chunks])


def held_out_kl(expected, actual):
    p, q = (each.double().log_softmax(-1) for each in (expected, actual))
    return (p.exp() * (p - q)).nansum(-1).mean().item()

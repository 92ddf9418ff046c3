"""Tiny random models of every family, made and run by transformers."""

import copy
import re

import torch
from tiny_hybrids import HYBRID_SETTINGS
from tiny_latent import latent_variants
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL = ["<|begin|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2; then one id for each byte
VOCABULARY = 272
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_IDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 2}
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    **_IDS,
}
_GEMMA = {
    "head_dim": 32,
    "query_pre_attn_scalar": 24,
    "sliding_window": 8,
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}


def _variant(model_type, **settings):
    return {"model_type": model_type, **_SIZES, **settings}


def _rope(kind, **settings):
    return {"rope_type": kind, "rope_theta": 500000.0, **settings}


_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_MINISTRAL = {
    "head_dim": 16,
    "rope_parameters": _rope(
        "yarn",
        factor=32.0,
        original_max_position_embeddings=16,
        mscale=1.0,
        mscale_all_dim=1.0,
        llama_4_scaling_beta=0.3,
    ),
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 64}
_QWEN3_MOE = {
    "head_dim": 32,
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
}
_GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 3.0,
    "use_bidirectional_attention": "vision",
    "hidden_size_per_layer_input": 0,
}
_GEMMA4_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 2,
    "position_embedding_size": 16,
}
_QWEN3_VL = {"head_dim": 32, "rope_parameters": _rope("default", mrope_section=[6, 5, 5])}
_QWEN3_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
    "patch_size": 2,
    "deepstack_visual_indexes": [0],
}
VARIANTS = {
    "llama": _variant("llama"),
    "llama-mha-tied": _variant("llama", num_key_value_heads=4, tie_word_embeddings=True),
    "llama-mqa-bias": _variant("llama", num_key_value_heads=1, attention_bias=True, mlp_bias=True),
    "llama-linear": _variant("llama", rope_parameters=_rope("linear", factor=4.0)),
    "llama-3": _variant(
        "llama",
        rope_parameters=_rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=64,
        ),
    ),
    "llama-yarn": _variant(
        "llama", rope_parameters=_rope("yarn", factor=4.0, original_max_position_embeddings=128)
    ),
    "mistral": _variant("mistral", sliding_window=8),
    "qwen2": _variant("qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=1),
    "qwen3": _variant("qwen3", head_dim=32),
    "gpt2": {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512}
    | _IDS,
    "phi3": _variant("phi3", partial_rotary_factor=0.75, sliding_window=24),
    "phi3-longrope": _variant(
        "phi3",
        original_max_position_embeddings=16,
        rope_parameters=_rope(
            "longrope",
            short_factor=[1 + i / 10 for i in range(8)],
            long_factor=[1.0 + i for i in range(8)],
        ),
    ),
    "gemma3": _variant("gemma3_text", **_GEMMA),
    "gemma3-multimodal": {
        "model_type": "gemma3",
        "text_config": _SIZES | _GEMMA,
        "vision_config": _VISION,
        "mm_tokens_per_image": 4,
    },
    "granite": _variant("granite", **_GRANITE),
    "granitemoehybrid": _variant(
        "granitemoehybrid",
        **_GRANITE,
        num_local_experts=0,
        shared_intermediate_size=128,
        layer_types=["attention"] * 2,
        position_embedding_type="rope",
        tie_word_embeddings=True,
    ),
    "smollm3": _variant("smollm3", num_hidden_layers=4),
    "olmo3": _variant(
        "olmo3",
        sliding_window=8,
        layer_types=["sliding_attention", "full_attention"],
        rope_scaling=_rope("yarn", factor=4.0, original_max_position_embeddings=128),
    ),
    "gemma2": _variant(
        "gemma2",
        head_dim=32,
        query_pre_attn_scalar=32,
        sliding_window=8,
        attn_logit_softcapping=1.5,
        final_logit_softcapping=3.0,
    ),
    "ministral3": _variant("ministral3", **_MINISTRAL),
    "mistral3": {
        "model_type": "mistral3",
        "text_config": _variant("ministral3", **_MINISTRAL),
        "vision_config": {"model_type": "pixtral", **_VISION},
        "tie_word_embeddings": False,
    },
    "qwen3_vl": {
        "model_type": "qwen3_vl",
        "text_config": _SIZES | _QWEN3_VL,
        "vision_config": _QWEN3_VISION,
    },
    "gemma4": _variant("gemma4_text", **_GEMMA4),
    "gemma4-multimodal": {
        "model_type": "gemma4",
        "text_config": _SIZES | _GEMMA4,
        "vision_config": _GEMMA4_VISION,
    },
    "gemma4-per-layer": _variant(
        "gemma4_text",
        **_GEMMA4
        | {
            "attention_k_eq_v": False,
            "layer_types": ["sliding_attention", *_GEMMA4["layer_types"] * 2],
            "hidden_size_per_layer_input": 64,
        },
        num_hidden_layers=5,
        num_key_value_heads=1,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        vocab_size_per_layer_input=VOCABULARY,
    ),
    "gemma4-experts": _variant(
        "gemma4_text",
        **_GEMMA4,
        enable_moe_block=True,
        num_experts=6,
        top_k_experts=2,
        moe_intermediate_size=64,
    ),
    "granitemoe": _variant("granitemoe", **_GRANITE, **_EXPERTS, tie_word_embeddings=True),
    "granitemoehybrid-experts": _variant(
        "granitemoehybrid",
        **_GRANITE,
        **_EXPERTS,
        shared_intermediate_size=128,
        layer_types=["attention"] * 2,
    ),
    "mixtral": _variant("mixtral", **_EXPERTS, sliding_window=8),
    "qwen3_moe": _variant("qwen3_moe", **_QWEN3_MOE, norm_topk_prob=True),
    "qwen3_moe-mixed": _variant("qwen3_moe", **_QWEN3_MOE, mlp_only_layers=[1]),
    "qwen3_vl_moe": {
        "model_type": "qwen3_vl_moe",
        "text_config": _SIZES | _QWEN3_MOE | _QWEN3_VL | {"moe_intermediate_size": 96},
        "vision_config": _QWEN3_VISION,
    },
    "glm4_moe": _variant(
        "glm4_moe",
        head_dim=32,
        attention_bias=True,
        use_qk_norm=True,
        moe_intermediate_size=32,
        n_routed_experts=9,
        n_shared_experts=2,
        num_experts_per_tok=3,
        n_group=3,
        topk_group=2,
        routed_scaling_factor=1.5,
    ),
    "minimax_m2": _variant("minimax_m2", **_EXPERTS, head_dim=32, partial_rotary_factor=0.5),
    "gpt_oss": _variant(
        "gpt_oss",
        **_EXPERTS,
        head_dim=16,
        sliding_window=8,
        swiglu_limit=1.0,
        rope_parameters=_rope(
            "yarn", factor=4.0, original_max_position_embeddings=128, truncate=False
        ),
    ),
}


def _hybrid(settings):
    if "text_config" not in settings:
        return _variant(**settings)
    vision = {key: value for key, value in _QWEN3_VISION.items() if "deepstack" not in key}
    return settings | {"text_config": _SIZES | settings["text_config"], "vision_config": vision}


VARIANTS |= {name: _hybrid(settings) for name, settings in HYBRID_SETTINGS.items()}
HYBRIDS = list(HYBRID_SETTINGS)
VARIANTS |= latent_variants(_SIZES)
# The first variant of each model_type.
FAMILIES = sorted({each["model_type"]: name for name, each in reversed(VARIANTS.items())}.values())
_TOP_K = re.compile("num_experts_per_tok|top_k_experts")
MIXTURES = [name for name, each in VARIANTS.items() if _TOP_K.search(str(each))]
FAMILIES += ["granitemoehybrid-mamba", "nemotron_h-latent"]  # which have blocks of their own
DENSE_VARIANTS = [name for name in VARIANTS if name not in MIXTURES]
DENSE_FAMILIES = [name for name in FAMILIES if name not in MIXTURES]


def byte_tokenizer():
    pieces = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=SPECIAL[0], eos_token=SPECIAL[2], chat_template=TEMPLATE
    )


_DROPS_VISION = "qwen3_5", "qwen3_5_moe"  # their class for text alone saves another config


def auto_class(config):
    """Some multimodal models have no class for text alone."""
    text = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and config.model_type not in _DROPS_VISION
    return AutoModelForCausalLM if text else AutoModelForImageTextToText


def load_in_transformers(name, **options):
    """In float32, with the one attention that obeys soft caps."""
    options = {"dtype": torch.float32, "attn_implementation": "eager"} | options
    return auto_class(AutoConfig.from_pretrained(name)).from_pretrained(name, **options).eval()


def save_tiny(folder, variant="llama", dtype=torch.float32, edit=None, shard="1GB", **settings):
    """Write a model with a byte tokenizer. `edit` may change the torch module first."""
    config = AutoConfig.for_model(**copy.deepcopy(VARIANTS[variant]) | settings)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class(config).from_config(config)
        # The stock gains and biases are ones and zeros, which would hide a lost norm or bias.
        for weight in model.parameters():
            if weight.dim() == 1:
                weight.add_(0.2 * torch.randn_like(weight))
            else:
                weight.normal_(0, 0.1)
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # the stock decays forget within a token or two
                weight.copy_(torch.linspace(-4, 0.5, len(weight)))
            elif re.search(r"conv(1d)?\.weight", name):
                weight.normal_(0, 0.5)
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "expert_bias")):
                buffer.normal_(0, 0.1)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 0.9)
        for module in model.modules():  # Gemma 4 has learnt its attention's scale into the gains
            if type(module).__name__ == "Gemma4TextAttention":
                module.q_norm.weight.mul_(module.head_dim**-0.5)
        if edit:
            edit(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    byte_tokenizer().save_pretrained(folder)
    return folder


def random_tokens(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, 259, (count,), generator=generator).tolist()


@torch.no_grad()
def transformers_logits(name, tokens, **options):
    """The oracle: [tokens, vocabulary] in float32."""
    return load_in_transformers(name, **options)(torch.tensor([tokens])).logits[0]

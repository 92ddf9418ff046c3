"""From config.json to a `ModelSpec`. A family is a description, never a forward pass."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoConfig

from quantkit.errors import QuantkitError
from quantkit.formats.coding import HEAD
from quantkit.models.rope import longest_context, read_rope
from quantkit.models.spec import (
    Activation,
    Attention,
    Embedding,
    Head,
    Mlp,
    ModelSpec,
    Norm,
    Projection,
    Site,
    Sublayer,
    Table,
)

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
# Settings that change the mathematics in ways that we do not implement.
_REFUSED = (
    "add_cross_attention",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
)
_SIZES = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "hidden_size")


@dataclass(frozen=True)
class _Family:
    """How a family differs from Llama."""

    fused: bool = False  # q/k/v are one tensor, and so are gate/up
    qkv_bias: bool = False
    bias_settings: bool = False  # obeys attention_bias and mlp_bias
    qk_norm: bool = False
    windowed: bool = True  # obeys sliding_window
    partial_rotary: bool = False
    gemma: bool = False  # offset norms on both sides, a scaled embedding, RoPE by layer type
    prefix: str = "model."
    aliases: tuple[tuple[str, str], ...] = (("model.", ""),)


_GEMMA = _Family(bias_settings=True, qk_norm=True, gemma=True)
_FAMILIES = {
    "llama": _Family(bias_settings=True, windowed=False),
    "mistral": _Family(),
    "qwen2": _Family(qkv_bias=True),
    "qwen3": _Family(bias_settings=True, qk_norm=True),
    "phi3": _Family(fused=True, partial_rotary=True),
    "gemma3_text": _GEMMA,
    "gemma3": replace(
        _GEMMA,
        prefix="model.language_model.",
        aliases=(
            ("model.language_model.", "language_model.model."),
            (f"{HEAD}.", f"language_model.{HEAD}."),
        ),
    ),
}
_SUPPORTED = (*_FAMILIES, "gpt2")


def _refuse(setting: str, value: object) -> QuantkitError:
    return QuantkitError(
        f"config.json sets {setting} to {value!r}, which changes the model's mathematics in a "
        "way that quantkit does not implement. Use a model without it."
    )


def _activation(config: Any, setting: str) -> Activation:
    name = getattr(config, setting)
    if name not in _ACTIVATIONS:
        raise _refuse(setting, name)
    return _ACTIVATIONS[name]


def _rotary_attention(config: Any, family: _Family, layer: int, context: int) -> Attention:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise _refuse("num_key_value_heads", kv_heads)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    layer_types = getattr(config, "layer_types", None)
    layer_type = layer_types[layer] if layer_types else "sliding_attention"
    if layer_type not in ("full_attention", "sliding_attention"):
        raise _refuse("layer_types", layer_type)
    rope = read_rope(config, head_dim, context, layer_type if family.gemma else None)
    if 2 * len(rope.frequencies) != head_dim and not family.partial_rotary:
        raise _refuse("partial_rotary_factor", 2 * len(rope.frequencies) / head_dim)
    sliding = family.windowed and layer_type == "sliding_attention"
    return Attention(
        f"{family.prefix}layers.{layer}.self_attn",
        layer,
        heads,
        kv_heads,
        head_dim,
        scale=(config.query_pre_attn_scalar if family.gemma else head_dim) ** -0.5,
        rope=rope,
        window=config.sliding_window if sliding else None,
    )


def _llama_like(config: Any, family: _Family, context: int) -> tuple[list[Sublayer], Norm]:
    width, inner = config.hidden_size, config.intermediate_size
    attention_bias = family.bias_settings and getattr(config, "attention_bias", False)
    mlp_bias = family.bias_settings and getattr(config, "mlp_bias", False)
    mlp = Mlp(_activation(config, "hidden_activation" if family.gemma else "hidden_act"), True)

    def norm(name: str, width: int = width) -> Norm:
        return Norm(name, width, config.rms_norm_eps, offset=float(family.gemma))

    def site(name: str, owner: str, inputs: int, bias: bool, **outputs: int) -> Site:
        if family.fused:
            outputs = {name.rpartition(".")[2]: sum(outputs.values())}
        parts = (Projection(f"{owner}.{key}_proj", inputs, n, bias) for key, n in outputs.items())
        return Site(name, tuple(parts))

    sublayers = []
    for layer in range(config.num_hidden_layers):
        short = f"layers.{layer}"
        at = family.prefix + short
        mix = _rotary_attention(config, family, layer, context)
        if family.qk_norm:
            q_norm, k_norm = (norm(f"{mix.name}.{x}_norm", mix.head_dim) for x in "qk")
            mix = replace(mix, q_norm=q_norm, k_norm=k_norm)
        q, k, v = mix.widths
        between = norm(f"{at}.post_attention_layernorm")
        qkv_bias = attention_bias or family.qkv_bias
        sublayers += [
            Sublayer(
                f"{short}.attention",
                norm(f"{at}.input_layernorm"),
                site(f"{short}.qkv", mix.name, width, qkv_bias, q=q, k=k, v=v),
                mix,
                site(f"{short}.o", mix.name, q, attention_bias, o=width),
                between if family.gemma else None,
            ),
            Sublayer(
                f"{short}.mlp",
                norm(f"{at}.pre_feedforward_layernorm") if family.gemma else between,
                site(f"{short}.gate_up", f"{at}.mlp", width, mlp_bias, gate=inner, up=inner),
                mlp,
                site(f"{short}.down", f"{at}.mlp", inner, mlp_bias, down=width),
                norm(f"{at}.post_feedforward_layernorm") if family.gemma else None,
            ),
        ]
    return sublayers, norm(f"{family.prefix}norm")


def _gpt2(config: Any) -> tuple[list[Sublayer], Norm]:
    width, heads = config.n_embd, config.n_head
    inner = config.n_inner or 4 * width

    def norm(name: str) -> Norm:
        return Norm(name, width, config.layer_norm_epsilon, centered=True)

    def site(name: str, module: str, inputs: int, outputs: int) -> Site:
        return Site(name, (Projection(module, inputs, outputs, bias=True, transposed=True),))

    sublayers = []
    for layer in range(config.n_layer):
        short, at = f"layers.{layer}", f"transformer.h.{layer}"
        scale = (width // heads) ** -0.5 if config.scale_attn_weights else 1.0
        scale /= layer + 1 if config.scale_attn_by_inverse_layer_idx else 1
        sublayers += [
            Sublayer(
                f"{short}.attention",
                norm(f"{at}.ln_1"),
                site(f"{short}.qkv", f"{at}.attn.c_attn", width, 3 * width),
                Attention(f"{at}.attn", layer, heads, heads, width // heads, scale),
                site(f"{short}.o", f"{at}.attn.c_proj", width, width),
            ),
            Sublayer(
                f"{short}.mlp",
                norm(f"{at}.ln_2"),
                site(f"{short}.gate_up", f"{at}.mlp.c_fc", width, inner),
                Mlp(_activation(config, "activation_function"), gated=False),
                site(f"{short}.down", f"{at}.mlp.c_proj", inner, width),
            ),
        ]
    return sublayers, norm("transformer.ln_f")


def _parse(raw: Mapping[str, Any]) -> Any:
    """transformers fills in defaults, and reads old spellings such as rope_scaling."""
    architectures = raw.get("architectures") or ["ForCausalLM"]
    writes_text = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    if raw.get("model_type") not in _SUPPORTED or not architectures[0].endswith(writes_text):
        raise QuantkitError(
            f"The architecture {raw.get('architectures') or 'unnamed'} (model_type "
            f"{raw.get('model_type')!r}) is not supported. Use a causal language model whose "
            f"model_type is one of: {', '.join(_SUPPORTED)}."
        )
    settings = {key: copy.deepcopy(raw[key]) for key in raw if key != "quantization_config"}
    return AutoConfig.for_model(**settings)


def read_spec(raw: Mapping[str, Any], context: int | None = None) -> ModelSpec:
    """Describe the model of this config.json, for sequences of at most `context` tokens."""
    whole = _parse(raw)
    config = whole.get_text_config()
    for setting in _REFUSED:
        if getattr(config, setting, None):
            raise _refuse(setting, getattr(config, setting))
    for setting in _SIZES:
        if (size := getattr(config, setting, None)) is not None and size < 1:
            raise QuantkitError(f"config.json sets {setting} to {size}. It must be 1 or more.")
    if not getattr(config, "is_causal", True):
        raise _refuse("is_causal", False)
    width, vocabulary = config.hidden_size, config.vocab_size
    family = _FAMILIES.get(whole.model_type)
    longest = longest_context(config) if family else config.n_positions
    context = min(context or longest, longest)
    if family:
        sublayers, last_norm = _llama_like(config, family, context)
        tokens = Table(f"{family.prefix}embed_tokens", vocabulary, width)
        embedding = Embedding(tokens, scale=width**0.5 if family.gemma else 1.0)
    else:
        sublayers, last_norm = _gpt2(config)
        tokens = Table("transformer.wte", vocabulary, width)
        embedding = Embedding(tokens, Table("transformer.wpe", longest, width))
    head = Projection(tokens.name if whole.tie_word_embeddings else HEAD, width, vocabulary)
    return ModelSpec(
        whole.model_type,
        whole.dtype or config.dtype or torch.float32,
        context,
        embedding,
        tuple(sublayers),
        Head(last_norm, head),
        family.aliases if family else (("transformer.", ""),),
    )

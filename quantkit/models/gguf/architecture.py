"""A model in the terms of llama.cpp's architectures, which fix much of the mathematics."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gguf import GGUFWriter

from quantkit.errors import QuantkitError
from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.layers import ActivationFunction
from quantkit.models.spec import ModelSpec


@dataclass(frozen=True)
class Architecture:
    name: str
    activation: ActivationFunction = "silu"
    biases: tuple[str, ...] = ()  # the sites that may have them
    fused: bool = False  # q, k and v are one tensor, as are gate and up
    ties: bool = True  # it takes the embedding for a head that the file lacks
    square: bool = False  # the query heads must add up to the model's width
    reads_scale: bool = False  # of attention. Otherwise it goes by the size of a head
    scaled_by_width_at: int = 0  # the depth by which it knows a model whose scale goes by width
    interleaved: bool = False  # RoPE turns neighbours, not halves
    factors: bool = False  # takes a divisor for each RoPE frequency
    yarn: bool = True
    axes: bool = False  # RoPE has three, for images
    windows: bool = False
    window_list: bool = False  # takes any pattern of layers with a window, and not only a period
    local_base: bool = False  # layers with a window may have a RoPE base of their own
    local_heads: bool = False  # and heads of their own shape. It takes no period, only a list
    nope_every: int = 0  # the period of its layers that have no RoPE
    mlp_norm: str = "ffn_norm"  # its name for the norm before the MLP or the experts
    final_norm: str = "output_norm"
    experts: bool = False  # it must have them
    dense_first: bool = False  # but takes dense layers before them
    shared_expert: bool = False  # it must have one
    reads_routing: bool = False  # whether routing weights are renormalised, and their scale
    hybrid: bool = False  # it must have both recurrent and attention layers
    lists_recurrent: bool = False  # the header says which layers are
    single_blocks: bool = False  # a layer is one block, and a width of 0 says that it is no MLP
    expansion: int = 0  # Mamba's inner width over the model's, if it takes only one
    add_extras: Callable[[GGUFWriter, ModelSpec], None] = lambda writer, spec: None

    def refuse(self, what: str) -> QuantkitError:
        return QuantkitError(
            f"llama.cpp's {self.name} architecture cannot hold {what}. Use --format dense."
        )


def _add_multipliers(writer: GGUFWriter, spec: ModelSpec) -> None:
    attention = spec.uniform_attention("GGUF")
    writer.add_embedding_scale(spec.embedding.scale)
    writer.add_attention_scale(attention.scale)
    writer.add_residual_scale(spec.sublayers[0].scale)
    writer.add_logit_scale(1 / spec.head.norm.scale)
    writer.add_rope_scaling_finetuned(attention.rope is not None)  # here it turns RoPE on and off


def _add_soft_caps(writer: GGUFWriter, spec: ModelSpec) -> None:
    on_scores, on_logits = spec.uniform_attention("GGUF").soft_cap, spec.head.soft_cap
    if not (on_scores and on_logits):
        raise ARCHITECTURES["gemma2"].refuse("a model without both soft caps")
    writer.add_attn_logit_softcapping(on_scores)
    writer.add_final_logit_softcapping(on_logits)


def _add_gemma4(writer: GGUFWriter, spec: ModelSpec) -> None:
    writer.add_final_logit_softcapping(spec.head.soft_cap or 0.0)
    writer.add_embedding_length_per_layer_input(spec.per_layer.norm.width if spec.per_layer else 0)
    blocks = [each.block for each in spec.sublayers if isinstance(each.block, SelfAttention)]
    borrowed = [block.attention for block in blocks if block.shares_kv]
    writer.add_shared_kv_layers(len(borrowed))
    own = len(blocks) - len(borrowed)
    if any(each.layer != own - (2 if each.window else 1) for each in borrowed):
        raise ARCHITECTURES["gemma4"].refuse(
            "shared KV caches, unless the last two are a sliding one and then a full one"
        )


def _add_query_scaling(writer: GGUFWriter, spec: ModelSpec) -> None:
    if scaling := spec.uniform_attention("GGUF").query_scaling:
        writer.add_attn_temperature_scale(scaling.beta)


def _add_layer_norm_eps(writer: GGUFWriter, spec: ModelSpec) -> None:
    writer.add_layer_norm_eps(spec.head.norm.eps)  # it is required, though the model has none


_SITES = ("qkv", "o", "gate_up", "down")
_LLAMA = Architecture("llama", biases=_SITES, interleaved=True, factors=True)
_QWEN3 = Architecture("qwen3")
_GEMMA = Architecture("gemma", "gelu_tanh", yarn=False, windows=True)
_GEMMA3 = replace(_GEMMA, name="gemma3", scaled_by_width_at=62, window_list=True, local_base=True)
_GEMMA4 = replace(
    _GEMMA3,
    name="gemma4",
    reads_scale=True,  # it is 1 in both
    factors=True,
    local_heads=True,
    add_extras=_add_gemma4,
)
_GRANITE = replace(_LLAMA, name="granite", reads_scale=True, add_extras=_add_multipliers)
_MISTRAL3 = replace(_LLAMA, name="mistral3", add_extras=_add_query_scaling)
_QWEN3_MOE = Architecture("qwen3moe", experts=True)
_DEEPSEEK = Architecture(
    "deepseek2", experts=True, dense_first=True, shared_expert=True, reads_routing=True
)
_GPT_OSS = Architecture("gpt-oss", "clamped_swiglu", _SITES, ties=False, experts=True, windows=True)
_DELTA = Architecture("qwen35", mlp_norm="post_attention_norm", hybrid=True, lists_recurrent=True)
_QWEN3_5 = replace(_DELTA, axes=True)
_QWEN3_5_MOE = replace(_QWEN3_5, name="qwen35moe", experts=True)
_LFM2 = Architecture("lfm2", square=True, final_norm="token_embd_norm", hybrid=True)
_NEMOTRON = Architecture(
    "nemotron_h",
    "relu2",
    biases=_SITES,
    mlp_norm="attn_norm",
    hybrid=True,
    single_blocks=True,
    add_extras=_add_layer_norm_eps,
)
ARCHITECTURES = {  # by model_type
    "deepseek_v3": _DEEPSEEK,
    "gemma2": replace(_GEMMA, name="gemma2", scaled_by_width_at=46, add_extras=_add_soft_caps),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "glm4_moe": replace(_DEEPSEEK, name="glm4moe", biases=("qkv",), mlp_norm="post_attention_norm"),
    "glm4_moe_lite": _DEEPSEEK,
    "gpt2": Architecture("gpt2", "gelu_tanh", biases=_SITES, fused=True),
    "gpt_oss": replace(_GPT_OSS, mlp_norm="post_attention_norm"),
    "granite": _GRANITE,
    "granitemoe": replace(_GRANITE, name="granitemoe", experts=True),
    "granitemoehybrid": _GRANITE,
    "kimi_k2": _DEEPSEEK,
    "kimi_k25": _DEEPSEEK,
    "lfm2": _LFM2,
    "lfm2_moe": replace(_LFM2, name="lfm2moe", experts=True, dense_first=True),
    "llama": _LLAMA,
    "minimax_m2": Architecture("minimax-m2", ties=False, experts=True),
    "ministral3": _MISTRAL3,
    "mistral": _LLAMA,
    "mistral3": _MISTRAL3,
    "mixtral": replace(_LLAMA, experts=True),
    "nemotron_h": _NEMOTRON,
    "olmo3": Architecture("olmo2", ties=False, square=True, windows=True),
    "phi3": Architecture("phi3", fused=True, square=True, factors=True),
    "qwen2": Architecture("qwen2", biases=("qkv",), square=True),
    "qwen3": _QWEN3,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_next": replace(_DELTA, name="qwen3next", experts=True),
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3_MOE,
    "smollm3": Architecture("smollm3", interleaved=True, nope_every=4),
}
_GRANITE_HYBRID = replace(_GRANITE, name="granitehybrid", hybrid=True, expansion=2)
_NEMOTRON_MOE = replace(_NEMOTRON, name="nemotron_h_moe", biases=(), reads_routing=True)
NAMES = {each.name for each in (*ARCHITECTURES.values(), _GRANITE_HYBRID, _NEMOTRON_MOE)}


def architecture_of(spec: ModelSpec) -> Architecture:
    """Two families are each two architectures to llama.cpp."""
    if spec.family == "granitemoehybrid" and spec.stateful:
        return _GRANITE_HYBRID
    if spec.family == "nemotron_h" and spec.experts:
        return _NEMOTRON_MOE
    return ARCHITECTURES[spec.family]

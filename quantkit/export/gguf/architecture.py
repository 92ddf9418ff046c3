"""A model in the terms of llama.cpp's architectures, which fix much of the mathematics."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from gguf import GGUFWriter

from quantkit.errors import QuantkitError
from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.layers import ActivationFunction, Attention
from quantkit.models.spec import ModelSpec

_CLAMPED_SWIGLU = 7.0, 1.702  # the limit and alpha that llama.cpp has built in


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
    windows: bool = False
    window_list: bool = False  # takes any pattern of layers with a window, and not only a period
    local_base: bool = False  # layers with a window may have a RoPE base of their own
    local_heads: bool = False  # and heads of their own shape. It takes no period, only a list
    nope_every: int = 0  # the period of its layers that have no RoPE
    mlp_norm: str = "ffn_norm"  # its name for the norm before the MLP or the experts
    experts: bool = False  # it must have them
    deepseek: bool = False  # it reads how to route, takes dense first layers, needs a shared expert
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
_GLM = Architecture("glm4moe", biases=("qkv",), mlp_norm="post_attention_norm", experts=True)
_GPT_OSS = replace(_GLM, name="gpt-oss", activation="clamped_swiglu", biases=_SITES, ties=False)
ARCHITECTURES = {  # by model_type
    "gemma2": replace(_GEMMA, name="gemma2", scaled_by_width_at=46, add_extras=_add_soft_caps),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "glm4_moe": replace(_GLM, deepseek=True),
    "gpt2": Architecture("gpt2", "gelu_tanh", biases=_SITES, fused=True),
    "gpt_oss": replace(_GPT_OSS, windows=True),
    "granite": _GRANITE,
    "granitemoe": replace(_GRANITE, name="granitemoe", experts=True),
    "granitemoehybrid": _GRANITE,
    "llama": _LLAMA,
    "minimax_m2": Architecture("minimax-m2", ties=False, experts=True),
    "ministral3": _MISTRAL3,
    "mistral": _LLAMA,
    "mistral3": _MISTRAL3,
    "mixtral": replace(_LLAMA, experts=True),
    "olmo3": Architecture("olmo2", ties=False, square=True, windows=True),
    "phi3": Architecture("phi3", fused=True, square=True, factors=True),
    "qwen2": Architecture("qwen2", biases=("qkv",), square=True),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3_MOE,
    "smollm3": Architecture("smollm3", interleaved=True, nope_every=4),
}


def query_gain(architecture: Architecture, spec: ModelSpec, attention: Attention) -> float:
    """What queries need multiplying by, to make up for the attention scale that llama.cpp uses."""
    by_width = spec.depth == architecture.scaled_by_width_at
    size = spec.width // attention.heads if by_width else attention.head_dim
    return 1.0 if architecture.reads_scale else attention.scale * math.sqrt(size)


def _check_experts(spec: ModelSpec, architecture: Architecture) -> None:
    dense = [each.layer for each in spec.sublayers if isinstance(each.block, Mlp)]
    if dense and not (architecture.deepseek and spec.experts):
        raise architecture.refuse(f"a layer without experts, as layer {dense[0]} is")
    block = spec.experts[0]
    if len(block.routed) < 2:
        raise architecture.refuse("a mixture of one expert")
    if architecture.deepseek and not block.shared:
        raise architecture.refuse("a mixture without a shared expert")
    if not (architecture.deepseek or block.routing.renormalize):
        raise architecture.refuse("routing weights that are not renormalised (norm_topk_prob)")
    activation = block.routed[0].activation
    if activation.limit and (activation.limit, activation.alpha) != _CLAMPED_SWIGLU:
        raise architecture.refuse(
            f"a swiglu_limit of {activation.limit} with a swiglu_alpha of {activation.alpha}"
        )


def check(spec: ModelSpec, architecture: Architecture, note: Callable[[str], None]) -> None:
    if architecture.experts or spec.experts:
        _check_experts(spec, architecture)
    for site in spec.sites:
        if site.projections[0].bias and site.name.rpartition(".")[2] not in architecture.biases:
            raise architecture.refuse(f"the bias of {site.projections[0].name}")
    blocks = [sublayer.block for sublayer in spec.sublayers]
    for activation in {mlp.activation.function for block in blocks for mlp in block.find(Mlp)}:
        if (activation, architecture.activation) == ("gelu", "gelu_tanh"):
            note("llama.cpp approximates this model's exact GELU with tanh.")
        elif activation != architecture.activation:
            raise architecture.refuse(f"the activation {activation}")
    for block in (block for block in blocks if isinstance(block, SelfAttention)):
        attention = block.attention
        if architecture.square and attention.widths[0] != spec.width:
            raise architecture.refuse(f"a head_dim of {attention.head_dim} at this width")
        if not block.q_norm and not math.isclose(query_gain(architecture, spec, attention), 1):
            raise architecture.refuse(f"the attention scale of {attention.name}")
        period = architecture.nope_every
        if period and (attention.rope is None) != ((attention.layer + 1) % period == 0):
            raise architecture.refuse(f"layers without RoPE, other than one in every {period}")
        if not architecture.windows and (attention.window or spec.context) < spec.context:
            note(
                f"llama.cpp ignores this model's sliding window, so beyond {attention.window} "
                "tokens it sees more than the model was trained to."
            )

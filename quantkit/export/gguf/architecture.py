"""A model in the terms of llama.cpp's architectures, which fix much of the mathematics."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from gguf import GGUFWriter, RopeScalingType
from torch import Tensor
from transformers import AutoConfig

from quantkit.errors import QuantkitError
from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.layers import ActivationFunction, Attention, Rope
from quantkit.models.model import Model
from quantkit.models.spec import ModelSpec


@dataclass(frozen=True)
class Architecture:
    name: str
    activation: ActivationFunction = "silu"
    biases: tuple[str, ...] = ()  # the sites that may have them
    square: bool = False  # the query heads must add up to the model's width
    interleaved: bool = False  # RoPE turns neighbours, not halves
    windows: bool = False
    factors: bool = False  # takes a divisor for each RoPE frequency


_SITES = ("qkv", "o", "gate_up", "down")
_LLAMA = Architecture("llama", biases=_SITES, interleaved=True, factors=True)
_GEMMA = Architecture("gemma3", "gelu_tanh", windows=True)
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Architecture("qwen2", biases=("qkv",), square=True),
    "qwen3": Architecture("qwen3"),
    "phi3": Architecture("phi3", square=True, factors=True),
    "gemma3_text": _GEMMA,
    "gemma3": _GEMMA,
    "gpt2": Architecture("gpt2", "gelu_tanh", biases=_SITES),
}
_GEMMA_27B_LAYERS = 62  # by which llama.cpp knows the one model with another attention scale
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def _refuse(architecture: Architecture, what: str) -> QuantkitError:
    return QuantkitError(
        f"llama.cpp's {architecture.name} architecture cannot hold {what}. "
        "Use --format onnx or dense."
    )


def query_gain(spec: ModelSpec, attention: Attention) -> float:
    """What queries need multiplying by, since llama.cpp reads no attention scale."""
    large = spec.family.startswith("gemma3") and spec.depth == _GEMMA_27B_LAYERS
    return attention.scale * math.sqrt(
        spec.width // attention.heads if large else attention.head_dim
    )


def check(spec: ModelSpec, architecture: Architecture, note: Callable[[str], None]) -> None:
    for site in spec.sites:
        if site.projections[0].bias and site.name.rpartition(".")[2] not in architecture.biases:
            raise _refuse(architecture, f"the bias of {site.projections[0].name}")
    blocks = [sublayer.block for sublayer in spec.sublayers]
    for activation in {block.activation.function for block in blocks if isinstance(block, Mlp)}:
        if (activation, architecture.activation) == ("gelu", "gelu_tanh"):
            note("llama.cpp approximates this model's exact GELU with tanh.")
        elif activation != architecture.activation:
            raise _refuse(architecture, f"the activation {activation}")
    for block in (block for block in blocks if isinstance(block, SelfAttention)):
        attention = block.attention
        if architecture.square and attention.widths[0] != spec.width:
            raise _refuse(architecture, f"a head_dim of {attention.head_dim} at this width")
        if not block.q_norm and not math.isclose(query_gain(spec, attention), 1):
            raise _refuse(architecture, f"the attention scale of {attention.name}")
        if not architecture.windows and (attention.window or spec.context) < spec.context:
            note(
                f"llama.cpp ignores this model's sliding window, so beyond {attention.window} "
                "tokens it sees more than the model was trained to."
            )


def _divisors(theta: float, rope: Rope) -> Tensor:
    count = len(rope.frequencies)
    return theta ** -(torch.arange(count) / count) / torch.tensor(rope.frequencies)


def _add_rope(
    writer: GGUFWriter, architecture: Architecture, settings: dict[str, Any], rope: Rope
) -> dict[str, Tensor]:
    kind, theta, magnitude = settings["rope_type"], settings["rope_theta"], rope.magnitude
    writer.add_rope_freq_base(theta)
    writer.add_rope_dimension_count(2 * len(rope.frequencies))
    usual = all(settings.get(key, value) in (value, None) for key, value in _YARN_DEFAULTS.items())
    yarn = kind == "yarn" and usual and settings.get("factor") and not architecture.windows
    tensors = {}
    if kind == "linear" or yarn:
        writer.add_rope_scaling_type(RopeScalingType(kind))
        writer.add_rope_scaling_factor(settings["factor"])
        magnitude /= 1 + 0.1 * math.log(settings["factor"]) if yarn else 1  # llama.cpp's own share
    elif kind != "default" and not architecture.factors:
        raise _refuse(architecture, f"these settings of the rope_type {kind!r}")
    elif kind == "longrope":
        if architecture is _LLAMA:  # phi3 looks for the factors without being told
            writer.add_rope_scaling_type(RopeScalingType.LONGROPE)
        for reach in ("long", "short"):
            tensors[f"rope_factors_{reach}.weight"] = torch.tensor(settings[f"{reach}_factor"])
    elif kind != "default":
        names = ["freqs"] if architecture is _LLAMA else ["factors_long", "factors_short"]
        tensors = {f"rope_{name}.weight": _divisors(theta, rope) for name in names}
    if yarn or kind == "longrope":
        writer.add_rope_scaling_orig_ctx_len(settings["original_max_position_embeddings"])
    if not math.isclose(magnitude, 1):
        writer.add_rope_scaling_attn_factors(magnitude)
    return tensors


def _add_window_pattern(writer: GGUFWriter, sliding: list[bool]) -> None:
    """Older builds of llama.cpp read only a period, so a list is kept for pruned models."""
    key = f"{writer.arch}.attention.sliding_window_pattern"
    period = [*sliding, False].index(False) + 1
    if sliding == [(layer + 1) % period != 0 for layer in range(len(sliding))]:
        writer.add_uint32(key, period)
    else:
        writer.add_array(key, sliding)


def add_settings(writer: GGUFWriter, model: Model, architecture: Architecture) -> dict[str, Tensor]:
    """Returns the tensors that RoPE needs beside them."""
    spec, first = model.spec, model.spec.uniform_attention("GGUF")
    writer.add_block_count(spec.depth)
    writer.add_context_length(spec.context)
    writer.add_vocab_size(spec.vocabulary)
    writer.add_embedding_length(spec.width)
    writer.add_feed_forward_length(spec.sites[-1].inputs)
    writer.add_head_count(first.heads)
    writer.add_head_count_kv(first.kv_heads)
    writer.add_key_length(first.head_dim)
    writer.add_value_length(first.head_dim)
    norm = spec.head.norm
    (writer.add_layer_norm_eps if norm.centered else writer.add_layer_norm_rms_eps)(norm.eps)
    if first.rope is None:
        return {}
    config = AutoConfig.from_pretrained(model.source.folder, trust_remote_code=False)
    settings = config.get_text_config().rope_parameters
    if architecture.windows:
        local, settings = settings.get("sliding_attention"), settings.get("full_attention")
        if windows := [each.window for each in spec.attentions if each.window]:
            if local["rope_type"] != "default":
                raise _refuse(architecture, f"the rope_type {local['rope_type']!r} in a window")
            writer.add_sliding_window(windows[0])
            _add_window_pattern(writer, [each.window is not None for each in spec.attentions])
            writer.add_float32(f"{architecture.name}.rope.freq_base_swa", local["rope_theta"])
        settings = settings or local
    return _add_rope(writer, architecture, settings, first.rope)

"""The settings in a GGUF file's header that give a model's sizes and its RoPE."""

import math
from collections.abc import Callable
from typing import Any

import torch
from gguf import ExpertGatingFuncType, GGUFWriter, RopeScalingType
from torch import Tensor

from quantkit.export.gguf.architecture import Architecture
from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.blocks.experts import Experts
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.families import read_family
from quantkit.models.layers import Attention, Rope
from quantkit.models.model import Model
from quantkit.models.spec import ModelSpec

_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def _divisors(theta: float, rope: Rope) -> Tensor:
    count = len(rope.frequencies)
    divisors: Tensor = theta ** -(torch.arange(count) / count) / torch.tensor(rope.frequencies)
    return divisors.clamp(max=1e30)  # Gemma 4 has frequencies of 0


def _add_rope(
    writer: GGUFWriter, architecture: Architecture, settings: dict[str, Any], rope: Rope
) -> dict[str, Tensor]:
    kind, theta, magnitude = settings["rope_type"], settings["rope_theta"], rope.magnitude
    writer.add_rope_freq_base(theta)
    writer.add_rope_dimension_count(2 * len(rope.frequencies))
    usual = all(settings.get(key, value) in (value, None) for key, value in _YARN_DEFAULTS.items())
    yarn = kind == "yarn" and usual and settings.get("factor") and architecture.yarn
    if architecture.local_heads and kind != "proportional":
        raise architecture.refuse(f"the rope_type {kind!r} in layers without a window")
    tensors = {}
    if kind == "linear" or yarn:
        writer.add_rope_scaling_type(RopeScalingType(kind))
        writer.add_rope_scaling_factor(settings["factor"])
        magnitude /= 1 + 0.1 * math.log(settings["factor"]) if yarn else 1  # llama.cpp's own share
    elif kind != "default" and not architecture.factors:
        raise architecture.refuse(f"these settings of the rope_type {kind!r}")
    elif kind == "longrope":
        if architecture.name != "phi3":  # which looks for the factors without being told
            writer.add_rope_scaling_type(RopeScalingType.LONGROPE)
        for reach in ("long", "short"):
            tensors[f"rope_factors_{reach}.weight"] = torch.tensor(settings[f"{reach}_factor"])
    elif kind != "default":
        names = ["factors_long", "factors_short"] if architecture.name == "phi3" else ["freqs"]
        tensors = {f"rope_{name}.weight": _divisors(theta, rope) for name in names}
    if yarn or kind == "longrope" or "llama_4_scaling_beta" in settings:
        writer.add_rope_scaling_orig_ctx_len(settings["original_max_position_embeddings"])
    if not math.isclose(magnitude, 1):
        writer.add_rope_scaling_attn_factors(magnitude)
    return tensors


def _add_window_pattern(
    writer: GGUFWriter, architecture: Architecture, sliding: list[bool]
) -> None:
    """Older builds of llama.cpp read only a period, so a list is kept for pruned models."""
    key = f"{writer.arch}.attention.sliding_window_pattern"
    period = [*sliding, False].index(False) + 1
    regular = sliding == [(layer + 1) % period != 0 for layer in range(len(sliding))]
    if regular and not architecture.local_heads:
        writer.add_uint32(key, period)
    elif architecture.window_list:
        writer.add_array(key, sliding)
    else:
        raise architecture.refuse("sliding windows that follow no period")


def _one_or_each(sizes: list[int]) -> int | list[int]:
    return sizes if len(set(sizes)) > 1 else sizes[0]


def _add_heads(writer: GGUFWriter, architecture: Architecture, layers: list[Attention]) -> None:
    writer.add_head_count(_one_or_each([each.heads for each in layers]))
    writer.add_head_count_kv(_one_or_each([each.kv_heads for each in layers]))
    local = architecture.local_heads
    for suffix in ("", "_swa") if local else ("",):
        sizes = {x.head_dim for x in layers if not local or bool(x.window) == bool(suffix)}
        if len(sizes) != 1:
            raise architecture.refuse("a model without one head size for each type of layer")
        [size] = sizes
        for side in ("key", "value"):
            writer.add_uint32(f"{writer.arch}.attention.{side}_length{suffix}", size)


def _mlp_widths(spec: ModelSpec) -> list[int]:
    """Of the dense MLPs. In a model that has none, llama.cpp takes an expert's."""
    blocks = (each.block for each in spec.sublayers if not isinstance(each.block, Experts))
    mlps = [mlp for block in blocks if (mlp := next(block.find(Mlp), None))]
    return [mlp.down.inputs for mlp in mlps or spec.experts[0].routed]


def _add_experts(writer: GGUFWriter, architecture: Architecture, spec: ModelSpec) -> None:
    block = spec.experts[0]
    routing, width = block.routing, block.routed[0].down.inputs
    writer.add_expert_count(routing.experts)
    writer.add_expert_used_count(routing.top_k)
    writer.add_expert_feed_forward_length(width)
    writer.add_expert_gating_func(ExpertGatingFuncType[routing.scoring.upper()])
    if routing.top_groups < routing.groups:
        writer.add_expert_group_count(routing.groups)
        writer.add_expert_group_used_count(routing.top_groups)
    if block.shared:
        writer.add_expert_shared_feed_forward_length(block.shared.down.inputs)
    if architecture.deepseek and block.shared:
        writer.add_expert_weights_norm(routing.renormalize)
        writer.add_expert_weights_scale(routing.scale)
        writer.add_expert_shared_count(block.shared.down.inputs // width)
        writer.add_leading_dense_block_count(spec.depth - len(spec.experts))


def add_settings(
    writer: GGUFWriter, model: Model, architecture: Architecture, note: Callable[[str], None]
) -> dict[str, Tensor]:
    """Returns the tensors that RoPE needs beside them."""
    spec = model.spec
    layers = [
        each.block.attention for each in spec.sublayers if isinstance(each.block, SelfAttention)
    ]
    writer.add_block_count(spec.depth)
    writer.add_context_length(spec.context)
    writer.add_vocab_size(spec.vocabulary)
    writer.add_embedding_length(spec.width)
    writer.add_feed_forward_length(_one_or_each(_mlp_widths(spec)))
    _add_heads(writer, architecture, layers)
    if spec.experts:
        _add_experts(writer, architecture, spec)
    norm = spec.head.norm
    (writer.add_layer_norm_eps if norm.centered else writer.add_layer_norm_rms_eps)(norm.eps)
    architecture.add_extras(writer, spec)
    windows = [each.window for each in layers]
    if architecture.windows and any(windows):
        writer.add_sliding_window(max(filter(None, windows)))
        _add_window_pattern(writer, architecture, [window is not None for window in windows])
    # Layers with no window come first, since only theirs can be scaled.
    ropes = [x.rope for x in sorted(layers, key=lambda x: bool(x.window)) if x.rope]
    if not ropes:
        return {}
    settings = read_family(model.source.config).config.rope_parameters
    if settings.keys() & {"full_attention", "sliding_attention"}:  # each type of layer has its own
        local, settings = settings.get("sliding_attention"), settings.get("full_attention")
        if all(windows) or not settings:
            settings = local
        if any(windows):
            rebased = local["rope_theta"] != settings["rope_theta"]
            if local["rope_type"] != "default" or (rebased and not architecture.local_base):
                raise architecture.refuse(
                    f"these settings of {local['rope_type']!r} RoPE in a window"
                )
            writer.add_float32(f"{architecture.name}.rope.freq_base_swa", local["rope_theta"])
        if architecture.local_heads:
            turned = 2 * len(ropes[-1].frequencies)
            writer.add_uint32(f"{architecture.name}.rope.dimension_count_swa", turned)
    if settings.get("truncate") is False and not architecture.factors:
        note(
            "llama.cpp rounds the ends of YaRN's ramp to whole channels, which this model does "
            "not (truncate is false), so some of its RoPE frequencies differ."
        )
        settings = settings | {"truncate": True}
    return _add_rope(writer, architecture, settings, ropes[0])

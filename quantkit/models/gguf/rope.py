"""RoPE's settings in the header, and the tensors that some kinds of scaling need beside them."""

import math
from typing import Any

import torch
from gguf import RopeScalingType
from torch import Tensor

from quantkit.models.blocks.latent_attention import LatentAttention
from quantkit.models.families import read_family
from quantkit.models.gguf.conversion import Constant, Conversion
from quantkit.models.layers import Rope

_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def interleaved(rows: int, head_dim: int) -> Tensor:
    """In each head, rows i and i + head_dim / 2 become neighbours."""
    return torch.arange(rows).view(-1, 2, head_dim // 2).transpose(1, 2).flatten()


def _divisors(theta: float, rope: Rope) -> Tensor:
    count = len(rope.frequencies)
    divisors: Tensor = theta ** -(torch.arange(count) / count) / torch.tensor(rope.frequencies)
    return divisors.clamp(max=1e30)  # Gemma 4 has frequencies of 0


def _own_share(to: Conversion, factor: float, magnitude: float) -> float:
    """Of YaRN's magnitude, what llama.cpp applies by itself.

    In latent attention it also scales the scores by (magnitude * (1 + m ln factor)) ** 2. The
    header's m is chosen to give the model's scale, and with any m but 0 it applies no share.
    """
    if block := to.first(LatentAttention):
        size = block.plain_dim + block.attention.cached_parts[1]
        rest = math.sqrt(block.attention.scale * math.sqrt(size)) / magnitude
        if not math.isclose(rest, 1, rel_tol=1e-6):
            to.writer.add_rope_scaling_yarn_log_mul((rest - 1) / math.log(factor))
            return 1.0
    return 1 + 0.1 * math.log(factor)


def _add_scaled(to: Conversion, settings: dict[str, Any], rope: Rope) -> list[Constant]:
    writer, architecture, pairs = to.writer, to.architecture, len(rope.frequencies)
    kind, theta, magnitude = settings["rope_type"], settings["rope_theta"], rope.magnitude
    writer.add_rope_freq_base(theta)
    writer.add_rope_dimension_count(2 * pairs)
    if architecture.axes:  # they take the pairs in turn, and a text token has one position on all
        writer.add_rope_dimension_sections([*(len(range(i, pairs, 3)) for i in range(3)), 0])
    usual = all(settings.get(key, value) in (value, None) for key, value in _YARN_DEFAULTS.items())
    yarn = kind == "yarn" and usual and settings.get("factor") and architecture.yarn
    if architecture.local_heads and kind != "proportional":
        raise to.refuse(f"the rope_type {kind!r} in layers without a window")
    if to.spec.attentions[0].latent and kind != "default" and not (yarn and settings["factor"] > 1):
        raise to.refuse(f"these settings of the rope_type {kind!r}")
    tensors = {}
    if kind == "linear" or yarn:
        writer.add_rope_scaling_type(RopeScalingType(kind))
        writer.add_rope_scaling_factor(settings["factor"])
        magnitude /= _own_share(to, settings["factor"], magnitude) if yarn else 1
    elif kind != "default" and not architecture.factors:
        raise to.refuse(f"these settings of the rope_type {kind!r}")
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
    return [Constant(*each) for each in tensors.items()]


def add_rope(to: Conversion) -> list[Constant]:
    writer, architecture, layers = to.writer, to.architecture, to.spec.attentions
    windows = [each.window for each in layers]
    # Layers with no window come first, since only theirs can be scaled.
    ropes = [x.rope for x in sorted(layers, key=lambda x: bool(x.window)) if x.rope]
    if not ropes:
        return []
    settings = read_family(to.model.source.config).config.rope_parameters
    if settings.keys() & {"full_attention", "sliding_attention"}:  # each type of layer has its own
        local, settings = settings.get("sliding_attention"), settings.get("full_attention")
        if all(windows) or not settings:
            settings = local
        if any(windows):
            rebased = local["rope_theta"] != settings["rope_theta"]
            if local["rope_type"] != "default" or (rebased and not architecture.local_base):
                raise to.refuse(f"these settings of {local['rope_type']!r} RoPE in a window")
            writer.add_float32(to.key("rope.freq_base_swa"), local["rope_theta"])
        if architecture.local_heads:
            turned = 2 * len(ropes[-1].frequencies)
            writer.add_uint32(to.key("rope.dimension_count_swa"), turned)
    if settings.get("truncate") is False and not architecture.factors:
        to.note(
            "llama.cpp rounds the ends of YaRN's ramp to whole channels, which this model does "
            "not (truncate is false), so some of its RoPE frequencies differ."
        )
        settings = settings | {"truncate": True}
    return _add_scaled(to, settings, ropes[0])

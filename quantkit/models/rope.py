"""Rotary position settings, read from a transformers config."""

from collections.abc import Mapping
from typing import Any

import torch

from quantkit.errors import NoFamilyError, QuantkitError
from quantkit.models.layers import Rope

# "dynamic" is left out: its frequencies change as a sequence grows, which voids cached keys.
_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


def longest_context(config: Any) -> int:
    """YaRN stretches the context, and configs do not always restate the result."""
    settings = getattr(config, "rope_parameters", None) or {}
    stated = int(config.max_position_embeddings)
    if settings.get("rope_type") == "yarn" and settings.get("factor"):
        return max(stated, int(settings["factor"] * settings["original_max_position_embeddings"]))
    return stated


def check_layer_types(config: Any, raw: Mapping[str, Any]) -> None:
    """Where each type of layer has its own RoPE, transformers drops scaling that names none."""
    stated, read = raw.get("rope_parameters") or {}, getattr(config, "rope_parameters", None) or {}
    kind = stated.get("rope_type", "default")
    if kind != "default" and "full_attention" in read and "full_attention" not in stated:
        raise QuantkitError(
            f"config.json has {kind} rope_parameters, but does not say for which layers. Move them "
            'under a key "full_attention", beside the settings of "sliding_attention".'
        )


def read_rope(config: Any, head_dim: int, context: int, layer_type: str) -> Rope:
    """LongRoPE takes its long or its short factors once, by `context`."""
    key = layer_type if layer_type in config.rope_parameters else None  # in Gemma 3, they differ
    settings = config.rope_parameters[key] if key else config.rope_parameters
    kind = settings.get("rope_type", "default")
    if kind not in _KINDS:
        raise NoFamilyError(
            f"config.json has rope_type {kind!r}, which quantkit does not implement. "
            f"Use a model with one of: {', '.join(_KINDS)}.",
            "rope_type",
        )
    if kind == "default":
        turned = int(head_dim * settings.get("partial_rotary_factor", 1.0))
        exponents = torch.arange(0, turned, 2, dtype=torch.float32) / turned
        frequencies, magnitude = 1.0 / settings["rope_theta"] ** exponents, 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        compute = ROPE_INIT_FUNCTIONS[kind]
        frequencies, magnitude = compute(config, seq_len=context, layer_type=key)
    short = settings["original_max_position_embeddings"] if kind == "longrope" else context
    stretched = short if short < context else None
    return Rope(tuple(frequencies.tolist()), float(magnitude), context, stretched)

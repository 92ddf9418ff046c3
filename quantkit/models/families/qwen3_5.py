"""Qwen3.5: Gated DeltaNet in most layers, a gate on attention's output, and gains of 1 + w."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.blocks.gated_delta import GatedDeltaNet
from quantkit.models.families.base import LANGUAGE_MODEL, LANGUAGE_MODEL_ALIASES
from quantkit.models.families.hybrid import Hybrid
from quantkit.models.layers import Norm, Recurrence, Site

_SIZES = "num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim"


class Qwen35Text(Hybrid, model_type="qwen3_5_text"):
    aliases: ClassVar[Mapping[str, str]] = {Hybrid.prefix: LANGUAGE_MODEL}
    assumed: ClassVar = {"attn_output_gate": True, "output_gate_type": "swish"}
    modules: ClassVar = {
        **Hybrid.modules,
        "in_proj": [f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "a", "b")],
        "out_proj": ["linear_attn.out_proj"],
    }
    partial_rotary = True

    def self_attn(self, layer: int) -> SelfAttention:
        block = self.with_qk_norms(layer, super().self_attn(layer))
        q, k, v = block.attention.widths
        return replace(block, qkv=self.site(layer, "qkv", self.width, 2 * q, k, v), gated=True)

    def recurrent(self, layer: int) -> GatedDeltaNet:
        module, sizes = self.in_layer(layer, "linear_attn"), (f"linear_{x}" for x in _SIZES)
        recurrence = self.recurrence(module, *sizes, delta=True)
        q, k, v, _ = recurrence.widths
        return GatedDeltaNet(
            self.in_proj(layer, recurrence),
            self.convolution(f"{module}.conv1d", q + k + v, "linear_conv_kernel_dim", "hidden_act"),
            recurrence,
            Norm(f"{module}.norm", recurrence.value_dim, self.config.rms_norm_eps),
            self.site(layer, "out_proj", v, self.width),
        )

    def in_proj(self, layer: int, recurrence: Recurrence) -> Site:
        (q, k, v, _), heads = recurrence.widths, recurrence.heads
        return with_float_gates(self.site(layer, "in_proj", self.width, q + k + v, v, heads, heads))

    def has_bias(self, site: str) -> bool:
        return site in ("qkv", "o") and self.config.attention_bias

    def norm(self, module: str, width: int | None = None) -> Norm:
        return replace(super().norm(module, width), offset=1.0)


class Qwen35(Qwen35Text, model_type="qwen3_5"):
    """Its RoPE has three axes, but a text token has one position on all, which is plain RoPE."""

    prefix, aliases = LANGUAGE_MODEL, LANGUAGE_MODEL_ALIASES


def with_float_gates(site: Site) -> Site:
    """The later half of its layers set how fast the state decays, and have few weights."""
    half = len(site.projections) // 2
    layers = (replace(each, sensitive=i >= half) for i, each in enumerate(site.projections))
    return replace(site, projections=tuple(layers))

"""Qwen3-Next: Qwen3.5's mixture of experts, with Gated DeltaNet's inputs in two fused layers."""

from dataclasses import replace
from typing import ClassVar

from quantkit.models.blocks.gated_delta import GatedDeltaNet
from quantkit.models.families.llama import Llama
from quantkit.models.families.qwen3_5 import with_float_gates
from quantkit.models.families.qwen3_5_moe import Qwen35MoeText
from quantkit.models.families.qwen3_moe import has_experts
from quantkit.models.layers import Recurrence, Routing, Site


class Qwen3Next(Qwen35MoeText, model_type="qwen3_next"):
    aliases = Llama.aliases
    modules: ClassVar = {
        **Qwen35MoeText.modules,
        "in_proj": ["linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"],
    }

    def recurrent(self, layer: int) -> GatedDeltaNet:
        return replace(super().recurrent(layer), by_key_head=True)

    def in_proj(self, layer: int, recurrence: Recurrence) -> Site:
        q, k, v, gates = recurrence.widths
        return with_float_gates(self.site(layer, "in_proj", self.width, q + k + 2 * v, gates))

    def is_sparse(self, layer: int) -> bool:
        return has_experts(self, layer)

    def routing(self) -> Routing:
        return replace(super().routing(), renormalize=self.config.norm_topk_prob)

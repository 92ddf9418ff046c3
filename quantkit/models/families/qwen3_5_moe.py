"""Qwen3.5 with experts, and a shared one that has a gate."""

from dataclasses import replace

from quantkit.models.blocks.experts import Experts
from quantkit.models.families.mixture import Mixture
from quantkit.models.families.qwen3_5 import Qwen35, Qwen35Text
from quantkit.models.layers import Projection, Routing, Site


class Qwen35MoeText(Mixture, Qwen35Text, model_type="qwen3_5_moe_text"):
    expert_width_setting = "moe_intermediate_size"

    def routing(self) -> Routing:
        return Routing(self.count("num_experts"), self.count("num_experts_per_tok"))

    def experts(self, layer: int) -> Experts:
        inner = self.count("shared_expert_intermediate_size")
        shared = self.expert_mlp(layer, "shared_expert", "mlp.shared_expert", inner)
        module = self.in_layer(layer, "mlp.shared_expert_gate")
        gate = Projection(module, self.width, 1, sensitive=True)
        site = Site(f"layers.{layer}.shared_expert_gate", (gate,))
        return replace(super().experts(layer), shared=shared, shared_gate=site)


class Qwen35Moe(Qwen35MoeText, Qwen35, model_type="qwen3_5_moe"):
    pass

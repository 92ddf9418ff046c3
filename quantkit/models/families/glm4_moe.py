"""GLM-4.5 and its successors: DeepSeek-V3's router, a shared expert and dense first layers."""

from dataclasses import replace
from typing import ClassVar

from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.blocks.experts import Experts
from quantkit.models.families.base import refuse
from quantkit.models.families.mixture import Mixture
from quantkit.models.layers import Routing, Vector


class Glm4Moe(Mixture, model_type="glm4_moe"):
    assumed: ClassVar = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    partial_rotary = True
    expert_width_setting = "moe_intermediate_size"

    def self_attn(self, layer: int) -> SelfAttention:
        block = super().self_attn(layer)
        return self.with_qk_norms(layer, block) if self.config.use_qk_norm else block

    def is_sparse(self, layer: int) -> bool:
        return bool(layer >= self.config.first_k_dense_replace)

    def routing(self) -> Routing:
        plain, groups = super().routing(), self.count("n_group")
        if plain.experts % groups or plain.experts < 2 * groups or self.config.topk_group > groups:
            raise refuse("n_group", groups)
        return replace(
            plain,
            scoring="sigmoid",
            renormalize=self.config.norm_topk_prob,
            scale=self.positive("routed_scaling_factor"),
            groups=groups,
            top_groups=self.count("topk_group"),
        )

    def experts(self, layer: int) -> Experts:
        block = super().experts(layer)
        bias = Vector(f"{block.router.name}.e_score_correction_bias", len(block.routed))
        inner = self.config.moe_intermediate_size * self.config.n_shared_experts
        shared = self.expert_mlp(layer, "shared_expert", "mlp.shared_experts", inner)
        return replace(block, bias=bias, shared=shared if inner else None)

    def has_bias(self, site: str) -> bool:
        return site == "qkv" and self.config.attention_bias

"""LFM2, dense or with experts: a gated short convolution in place of attention in most layers."""

from dataclasses import replace
from typing import Any, ClassVar

from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.blocks.experts import Experts
from quantkit.models.blocks.short_convolution import ShortConvolution
from quantkit.models.families.hybrid import Hybrid
from quantkit.models.families.mixture import Mixture
from quantkit.models.layers import Activation, Norm, Routing, Vector


class Lfm2(Hybrid, model_type="lfm2"):
    assumed: ClassVar = {"block_use_swiglu": True, "use_pos_enc": True}
    modules: ClassVar = {
        **Hybrid.modules,
        "o": ["self_attn.out_proj"],
        "gate_up": ["feed_forward.w1", "feed_forward.w3"],
        "down": ["feed_forward.w2"],
        "in_proj": ["conv.in_proj"],
        "out_proj": ["conv.out_proj"],
    }
    layer_norms = "operator_norm", "ffn_norm"
    qk_norms = "self_attn.q_layernorm", "self_attn.k_layernorm"
    eps_setting, recurrent_type = "norm_eps", "conv"

    def self_attn(self, layer: int) -> SelfAttention:
        return self.with_qk_norms(layer, super().self_attn(layer))

    def recurrent(self, layer: int) -> ShortConvolution:
        return ShortConvolution(
            self.site(layer, "in_proj", self.width, 3 * self.width),
            self.convolution(self.in_layer(layer, "conv.conv"), self.width, "conv_L_cache"),
            self.site(layer, "out_proj", self.width, self.width),
        )

    def mlp_width(self) -> int:
        config, width = self.config, super().mlp_width()
        if config.model_type != "lfm2" or not config.block_auto_adjust_ff_dim:
            return width
        if config.block_ffn_dim_multiplier is None:
            return 2 * width // 3
        unit = self.count("block_multiple_of")
        return -(-int(config.block_ffn_dim_multiplier * (2 * width // 3)) // unit) * unit

    def mlp_width_settings(self, channels: int) -> dict[str, Any]:
        stated = {"block_ff_dim": channels, "block_auto_adjust_ff_dim": False}
        return super().mlp_width_settings(channels) | stated

    def mlp_activation(self) -> Activation:
        return Activation("silu", gated=True)

    def has_bias(self, site: str) -> bool:
        return site in ("in_proj", "conv", "out_proj") and self.config.conv_bias

    def final_norm(self) -> Norm:
        return self.norm("embedding_norm")


class Lfm2Moe(Lfm2, Mixture, model_type="lfm2_moe"):
    router_module, experts_module = "feed_forward.gate", "feed_forward.experts"
    expert_modules = "w1", "w3", "w2"
    stacked = "feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj"
    expert_width_setting = "moe_intermediate_size"

    def is_sparse(self, layer: int) -> bool:
        return bool(layer >= self.config.num_dense_layers)

    def routing(self) -> Routing:
        sizes = self.count("num_experts"), self.count("num_experts_per_tok")
        scale = self.positive("routed_scaling_factor")
        return Routing(*sizes, "sigmoid", self.config.norm_topk_prob, scale)

    def experts(self, layer: int) -> Experts:
        block = super().experts(layer)
        bias = Vector(self.in_layer(layer, "feed_forward.expert_bias"), len(block.routed))
        return replace(block, bias=bias if self.config.use_expert_bias else None)

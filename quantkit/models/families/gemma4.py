"""Gemma 4, dense or with experts, alone and as the language model of its multimodal checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.blocks.mlp_with_experts import MlpWithExperts
from quantkit.models.families.base import LANGUAGE_MODEL, LANGUAGE_MODEL_ALIASES, refuse
from quantkit.models.families.mixture import Mixture
from quantkit.models.layers import Attention, Norm, Routing, Vector
from quantkit.models.spec import Embedding, Head, Sublayer


class Gemma4Text(Mixture, model_type="gemma4_text"):
    """Unlike earlier Gemmas, it stores its gains as they are, and does not scale attention."""

    refused: ClassVar[Sequence[str]] = (
        "add_cross_attention",
        "attn_logit_softcapping",
        "hidden_size_per_layer_input",
        "num_kv_shared_layers",
    )
    windowed = True
    activation_setting = "hidden_activation"
    router_module, experts_module = "router.proj", "experts"
    stacked = "experts.gate_up_proj", "experts.down_proj"
    stacks_required = True
    expert_width_setting = "moe_intermediate_size"

    def __init__(self, raw: Mapping[str, Any], context: int | None) -> None:
        # The other value, "vision", leaves text causal.
        if (raw.get("text_config") or raw).get("use_bidirectional_attention") == "all":
            raise refuse("use_bidirectional_attention", "all")
        super().__init__(raw, context)

    def layer_config(self, layer: int) -> Any:
        return self.config.per_layer_config[layer]

    def embedding(self) -> Embedding:
        return replace(super().embedding(), scale=self.width**0.5)

    def sublayers(self, layer: int) -> Sequence[Sublayer]:
        attention = Sublayer(
            f"layers.{layer}.attention",
            layer,
            self.layer_norm(layer, "input_layernorm"),
            self.self_attn(layer),
            self.layer_norm(layer, "post_attention_layernorm"),
        )
        scalar = Vector(self.in_layer(layer, "layer_scalar"), 1)
        return attention, replace(self.mlp_sublayer(layer), stream_scale=scalar)

    def self_attn(self, layer: int) -> SelfAttention:
        block = self.with_qk_norms(layer, super().self_attn(layer))
        v_norm = self.norm(f"layers.{layer}.self_attn.v_norm", block.attention.head_dim)
        block = replace(block, v_norm=replace(v_norm, gain=None))
        if self.config.attention_k_eq_v and self.layer_type(layer) == "full_attention":
            qk = replace(block.qkv, projections=block.qkv.projections[:2])
            return replace(block, qkv=qk, v_from_k=True)
        return block

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), scale=1.0)

    def mlp_sublayer(self, layer: int) -> Sublayer:
        name, mlp = f"layers.{layer}.mlp", self.mlp(layer)
        before = self.layer_norm(layer, "pre_feedforward_layernorm")
        after = self.layer_norm(layer, "post_feedforward_layernorm")
        if not self.config.enable_moe_block:
            return Sublayer(name, layer, before, mlp, after)
        router_norm = self.layer_norm(layer, "router")
        experts = replace(
            self.experts(layer),
            router_norm=replace(router_norm, gain="scale", scale=self.width**-0.5),
            norm=self.layer_norm(layer, "pre_feedforward_layernorm_2"),
            gain=Vector(f"{router_norm.name}.per_expert_scale", self.routing().experts),
        )
        block = MlpWithExperts(
            mlp_norm=before,
            mlp=mlp,
            mlp_post_norm=self.layer_norm(layer, "post_feedforward_layernorm_1"),
            experts=experts,
            experts_post_norm=self.layer_norm(layer, "post_feedforward_layernorm_2"),
        )
        return Sublayer(name, layer, None, block, after)

    def routing(self) -> Routing:
        return Routing(self.count("num_experts"), self.count("top_k_experts"))

    def head(self) -> Head:
        return replace(super().head(), soft_cap=self.config.final_logit_softcapping)

    def layer_norm(self, layer: int, module: str) -> Norm:
        return self.norm(f"layers.{layer}.{module}")


class Gemma4(Gemma4Text, model_type="gemma4"):
    prefix, aliases = LANGUAGE_MODEL, LANGUAGE_MODEL_ALIASES

"""Gemma 4, dense or with experts, alone and as the language model of its multimodal checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.blocks.mlp_with_experts import MlpWithExperts
from quantkit.models.blocks.per_layer_gate import PerLayerGate
from quantkit.models.families.base import LANGUAGE_MODEL, LANGUAGE_MODEL_ALIASES, refuse
from quantkit.models.families.mixture import Mixture
from quantkit.models.layers import (
    Activation,
    Attention,
    Carried,
    Norm,
    Projection,
    Routing,
    Table,
    Vector,
)
from quantkit.models.spec import Embedding, Head, ModelSpec, PerLayerEmbedding, Sublayer


class Gemma4Text(Mixture, model_type="gemma4_text"):
    """Unlike earlier Gemmas, it stores its gains as they are, and does not scale attention."""

    refused: ClassVar[Sequence[str]] = ("add_cross_attention", "attn_logit_softcapping")
    modules: ClassVar = {
        **Mixture.modules,
        "per_layer_gate": ["per_layer_input_gate"],
        "per_layer_out": ["per_layer_projection"],
    }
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
        self.lenders = self._lenders()

    def _lenders(self) -> dict[int, int]:
        """The last layers may use the keys and values of the last earlier one of their type."""
        depth, shared = self.config.num_hidden_layers, self.config.num_kv_shared_layers
        latest = {self.layer_type(layer): layer for layer in range(min(depth - shared, depth))}
        if shared < 0 or set(latest) != set(self.config.layer_types):
            raise refuse("num_kv_shared_layers", shared)
        return {layer: latest[self.layer_type(layer)] for layer in range(depth - shared, depth)}

    def spec(self) -> ModelSpec:
        per_layer = self.per_layer_embedding() if self.config.hidden_size_per_layer_input else None
        return replace(super().spec(), per_layer=per_layer)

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
        steps = [attention, self.mlp_sublayer(layer)]
        if self.config.hidden_size_per_layer_input:
            steps.append(self.per_layer_sublayer(layer))
        scalar = Vector(self.in_layer(layer, "layer_scalar"), 1)
        return *steps[:-1], replace(steps[-1], stream_scale=scalar)

    def self_attn(self, layer: int) -> SelfAttention:
        block = self.with_qk_norms(layer, super().self_attn(layer))
        if layer in self.lenders:
            attention = replace(self.attention(self.lenders[layer]), borrower=block.attention.name)
            q = replace(block.qkv, projections=block.qkv.projections[:1])
            return replace(block, qkv=q, attention=attention, k_norm=None)
        block = replace(block, lends_kv=layer in self.lenders.values())
        v_norm = self.norm(f"layers.{layer}.self_attn.v_norm", block.attention.head_dim)
        block = replace(block, v_norm=replace(v_norm, gain=None))
        if self.config.attention_k_eq_v and self.layer_type(layer) == "full_attention":
            qk = replace(block.qkv, projections=block.qkv.projections[:2])
            return replace(block, qkv=qk, v_from_k=True)
        return block

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), scale=1.0)

    def mlp(self, layer: int) -> Mlp:
        mlp = super().mlp(layer)
        if not (self.config.use_double_wide_mlp and layer in self.lenders):
            return mlp
        inner = 2 * mlp.down.inputs
        gate_up = self.site(layer, "gate_up", self.width, inner, inner)
        return replace(mlp, gate_up=gate_up, down=self.site(layer, "down", inner, self.width))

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

    def per_layer_embedding(self) -> PerLayerEmbedding:
        if (rows := self.config.vocab_size_per_layer_input) < self.config.vocab_size:
            raise refuse("vocab_size_per_layer_input", rows)
        inputs = tuple(map(self.per_layer_input, range(self.config.num_hidden_layers)))
        width = sum(each.width for each in inputs)
        return PerLayerEmbedding(
            self.embedding(),
            Table(f"{self.prefix}embed_tokens_per_layer", rows, width),
            Projection(f"{self.prefix}per_layer_model_projection", self.width, width),
            self.norm("per_layer_projection_norm", inputs[0].width),
            inputs,
        )

    def per_layer_input(self, layer: int) -> Carried:
        return Carried(f"layers.{layer}.per_layer_input", self.count("hidden_size_per_layer_input"))

    def per_layer_sublayer(self, layer: int) -> Sublayer:
        own = self.per_layer_input(layer)
        block = PerLayerGate(
            self.site(layer, "per_layer_gate", self.width, own.width),
            Activation(self.activation(self.activation_setting), gated=False),
            own,
            self.site(layer, "per_layer_out", own.width, self.width),
        )
        after = self.layer_norm(layer, "post_per_layer_input_norm")
        return Sublayer(f"layers.{layer}.per_layer", layer, None, block, after)

    def head(self) -> Head:
        return replace(super().head(), soft_cap=self.config.final_logit_softcapping)

    def layer_norm(self, layer: int, module: str) -> Norm:
        return self.norm(f"layers.{layer}.{module}")


class Gemma4(Gemma4Text, model_type="gemma4"):
    prefix, aliases = LANGUAGE_MODEL, LANGUAGE_MODEL_ALIASES

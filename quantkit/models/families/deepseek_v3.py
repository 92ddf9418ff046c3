"""DeepSeek-V3 and R1: latent attention, a sigmoid router, a shared expert, dense first layers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from quantkit.models.blocks.experts import Experts
from quantkit.models.blocks.latent_attention import LatentAttention
from quantkit.models.families.base import refuse
from quantkit.models.families.mixture import Mixture
from quantkit.models.layers import Attention, Norm, Projection, Routing, Site, Vector
from quantkit.models.spec import Sublayer

_LATENT_EPS = 1e-6  # of the norms within attention, whatever rms_norm_eps is


class DeepseekMixture(Mixture):
    """Its experts alone, which other families have with other attention."""

    assumed: ClassVar[Mapping[str, object]] = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    expert_width_setting = "moe_intermediate_size"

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


class DeepseekV3(DeepseekMixture, model_type="deepseek_v3"):
    """A layer for multi-token prediction may follow the last in the files. It is not run."""

    refused: ClassVar[Sequence[str]] = (*Mixture.refused, "index_topk", "llama_4_scaling")
    assumed: ClassVar[Mapping[str, object]] = {**DeepseekMixture.assumed, "moe_layer_freq": 1}

    def token_mixer(self, layer: int, norm: Norm) -> Sublayer:
        return Sublayer(f"layers.{layer}.attention", layer, norm, self.latent_attention(layer))

    def latent_attention(self, layer: int) -> LatentAttention:
        attention, bias = self.attention(layer), self.config.attention_bias
        heads, (latent, turned) = attention.heads, attention.cached_parts
        plain, values = self.count("qk_nope_head_dim"), self.count("v_head_dim")

        def linear(module: str, inputs: int, outputs: int, bias: bool = False) -> Projection:
            return Projection(f"{attention.name}.{module}", inputs, outputs, bias)

        def site(name: str, *layers: Projection) -> Site:
            return Site(f"layers.{layer}.{name}", layers)

        def norm(module: str, width: int) -> Norm:
            return Norm(f"{attention.name}.{module}", width, _LATENT_EPS)

        q_norm, q_up, queries = None, None, heads * (plain + turned)
        if self.config.q_lora_rank is None:
            q = linear("q_proj", self.width, queries)
        else:
            q = linear("q_a_proj", self.width, rank := self.count("q_lora_rank"), bias)
            q_norm, q_up = (
                norm("q_a_layernorm", rank),
                site("q_b", linear("q_b_proj", rank, queries)),
            )
        return LatentAttention(
            qkv=site("qkv", q, linear("kv_a_proj_with_mqa", self.width, latent + turned, bias)),
            q_norm=q_norm,
            q_up=q_up,
            kv_norm=norm("kv_a_layernorm", latent),
            kv_up=site("kv_b", linear("kv_b_proj", latent, heads * (plain + values))),
            attention=attention,
            out=site("o", linear("o_proj", heads * values, self.width, bias)),
            interleaved=bool(self.config.rope_interleave),
        )

    def attention(self, layer: int) -> Attention:
        heads = self.config.num_attention_heads
        if self.config.num_key_value_heads != heads:
            raise refuse("num_key_value_heads", self.config.num_key_value_heads)
        latent, turned = self.count("kv_lora_rank"), self.count("qk_rope_head_dim")
        rope = self.rope(layer, turned)
        if not rope or 2 * len(rope.frequencies) != turned:
            partial = self.config.rope_parameters.get("partial_rotary_factor", 1)
            if partial != 1:
                raise refuse("partial_rotary_factor", partial)
            raise refuse("head_dim", self.config.head_dim)
        scale = (self.count("qk_nope_head_dim") + turned) ** -0.5 * self.mscale() ** 2
        name = self.in_layer(layer, "self_attn")
        return Attention(name, layer, heads, 1, latent + turned, scale, rope, latent=latent)

    def mscale(self) -> float:
        """YaRN's factor on the whole of each query and key, beside that on the parts that turn."""
        rope = self.config.rope_parameters
        if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
            return 1.0
        return float(1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1)))

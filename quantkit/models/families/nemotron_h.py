"""Nemotron-H and Nemotron 3. Each layer is one block: Mamba2, attention, an MLP or experts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from quantkit.models.blocks.experts import Experts
from quantkit.models.blocks.latent_experts import LatentExperts
from quantkit.models.blocks.mamba import Mamba2
from quantkit.models.families.deepseek_v3 import DeepseekMixture
from quantkit.models.families.hybrid import Hybrid
from quantkit.models.layers import Norm, Projection, Table
from quantkit.models.spec import Embedding, Sublayer

_SIZES = "mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim"


class NemotronH(Hybrid, DeepseekMixture, model_type="nemotron_h"):
    """It has DeepSeek's router, no RoPE, and no gates in its MLPs."""

    aliases: ClassVar[Mapping[str, str]] = {Hybrid.prefix: "backbone."}
    refused: ClassVar = (*Hybrid.refused, "sliding_window")
    modules: ClassVar = {
        "qkv": ["mixer.q_proj", "mixer.k_proj", "mixer.v_proj"],
        "o": ["mixer.o_proj"],
        "gate_up": ["mixer.up_proj"],
        "down": ["mixer.down_proj"],
        "in_proj": ["mixer.in_proj"],
        "out_proj": ["mixer.out_proj"],
    }
    attention_module, router_module, experts_module = "mixer", "mixer.gate", "mixer.experts"
    expert_modules = "up_proj", "down_proj"
    stacked = "mixer.experts.up_proj", "mixer.experts.down_proj"
    activation_setting, eps_setting = "mlp_hidden_act", "layer_norm_epsilon"
    gated = False

    def embedding(self) -> Embedding:
        return Embedding(Table(f"{self.prefix}embeddings", self.config.vocab_size, self.width))

    def sublayers(self, layer: int) -> Sequence[Sublayer]:
        norm = self.norm(f"layers.{layer}.norm")
        if self.config.layer_types[layer] in ("mlp", "moe"):
            return [Sublayer(f"layers.{layer}.mlp", layer, norm, self.feed_forward(layer))]
        return [self.token_mixer(layer, norm)]

    def rope(self, layer: int, head_dim: int) -> None:
        return None

    def recurrent(self, layer: int) -> Mamba2:
        recurrence = self.recurrence(self.in_layer(layer, "mixer"), *_SIZES, delta=False)
        return self.mamba(layer, recurrence, "conv_kernel", "mamba_hidden_act")

    def is_sparse(self, layer: int) -> bool:
        return bool(self.config.layer_types[layer] == "moe")

    def routed_width(self) -> int:
        return self.count("moe_latent_size") if self._has_latent() else super().routed_width()

    def experts(self, layer: int) -> Experts:
        inner, bias = self.count("moe_shared_expert_intermediate_size"), self.config.mlp_bias
        shared = self.expert_mlp(layer, "shared_expert", "mixer.shared_experts", inner).map_sites(
            lambda site: replace(site, projections=(replace(site.projections[0], bias=bias),))
        )
        block = replace(super().experts(layer), shared=shared)
        if not self._has_latent():
            return block
        first, second = (self.in_layer(layer, f"mixer.fc{i}_latent_proj") for i in (1, 2))
        return LatentExperts(
            **vars(block),
            to_latent=Projection(first, self.width, self.routed_width(), bias),
            from_latent=Projection(second, self.routed_width(), self.width, bias),
        )

    def _has_latent(self) -> bool:
        return self.config.moe_latent_size is not None

    def has_bias(self, site: str) -> bool:
        if site in ("in_proj", "conv", "out_proj"):
            return bool(self.config.use_conv_bias if site == "conv" else self.config.use_bias)
        return site in ("gate_up", "down") and self.config.mlp_bias

    def final_norm(self) -> Norm:
        return self.norm("norm_f")

    def is_tied(self) -> bool:
        """transformers never ties it, whatever the config says."""
        return False

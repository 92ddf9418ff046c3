"""Granite 4.0: attention or Mamba2, then an MLP, and in some models experts beside it."""

from dataclasses import replace
from typing import ClassVar

from quantkit.models.blocks.experts import Experts
from quantkit.models.blocks.mamba import Mamba2
from quantkit.models.families.granitemoe import GraniteMoe
from quantkit.models.families.hybrid import Hybrid
from quantkit.models.layers import Rope

_SIZES = "mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head"


class GraniteMoeHybrid(GraniteMoe, Hybrid, model_type="granitemoehybrid"):
    modules: ClassVar = {
        **GraniteMoe.modules,
        "gate_up": ["shared_mlp.input_linear"],
        "down": ["shared_mlp.output_linear"],
        "in_proj": ["mamba.in_proj"],
        "out_proj": ["mamba.out_proj"],
    }
    mlp_width_setting = "shared_intermediate_size"
    layer_settings: ClassVar = ("layer_types", "layers_block_type")  # two names for one list

    def recurrent(self, layer: int) -> Mamba2:
        recurrence = self.recurrence(self.in_layer(layer, "mamba"), *_SIZES, delta=False)
        return self.mamba(layer, recurrence, "mamba_d_conv", "hidden_act")

    def has_bias(self, site: str) -> bool:
        if site in ("in_proj", "out_proj"):
            return bool(self.config.mamba_proj_bias)
        return self.config.mamba_conv_bias if site == "conv" else super().has_bias(site)

    def rope(self, layer: int, head_dim: int) -> Rope | None:
        rotary = self.config.position_embedding_type == "rope"
        return super().rope(layer, head_dim) if rotary else None

    def is_sparse(self, layer: int) -> bool:
        return bool(self.config.num_local_experts)

    def experts(self, layer: int) -> Experts:
        at = f"layers.{layer}."
        shared = self.mlp(layer).map_sites(
            lambda site: replace(site, name=site.name.replace(at, f"{at}shared_expert."))
        )
        return replace(super().experts(layer), shared=shared if shared.down.inputs else None)

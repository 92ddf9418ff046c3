"""Granite 4.0 without Mamba layers: an MLP, and in some models experts beside it."""

from dataclasses import replace
from typing import ClassVar

from quantkit.models.blocks.experts import Experts
from quantkit.models.families.base import refuse
from quantkit.models.families.granitemoe import GraniteMoe
from quantkit.models.layers import Rope


class GraniteMoeHybrid(GraniteMoe, model_type="granitemoehybrid"):
    modules: ClassVar = {
        **GraniteMoe.modules,
        "gate_up": ["shared_mlp.input_linear"],
        "down": ["shared_mlp.output_linear"],
    }
    mlp_width_setting = "shared_intermediate_size"
    layer_settings: ClassVar = ("layer_types", "layers_block_type")  # two names for one list

    def layer_type(self, layer: int) -> str:
        if self.config.layer_types[layer] not in ("attention", "full_attention"):
            raise refuse("layer_types", "mamba")  # which transformers calls linear_attention
        return "full_attention"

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

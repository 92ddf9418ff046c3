"""Granite 4.0's dense models, which have neither experts nor Mamba layers."""

from typing import ClassVar

from quantkit.models.families.base import refuse
from quantkit.models.families.granite import Granite
from quantkit.models.layers import Rope


class GraniteMoeHybrid(Granite, model_type="granitemoehybrid"):
    refused: ClassVar = (*Granite.refused, "num_local_experts")
    modules: ClassVar = {
        **Granite.modules,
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

    def has_bias(self, site: str) -> bool:
        return site in ("qkv", "o") and self.config.attention_bias

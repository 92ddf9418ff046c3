"""SmolLM3: Llama with some layers that have no RoPE."""

from typing import ClassVar

from quantkit.models.families.llama import Llama
from quantkit.models.layers import Rope


class SmolLM3(Llama, model_type="smollm3"):
    windowed = True
    layer_settings: ClassVar = ("layer_types", "no_rope_layers")

    def rope(self, layer: int, head_dim: int) -> Rope | None:
        """Despite its name, the list has a 1 for each layer that does have RoPE."""
        return super().rope(layer, head_dim) if self.config.no_rope_layers[layer] else None

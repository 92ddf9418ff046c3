"""GLM-4.7-Flash: DeepSeek-V3 with a list of which layers have experts."""

from typing import ClassVar

from quantkit.models.families.base import refuse
from quantkit.models.families.deepseek_v3 import DeepseekV3


class Glm4MoeLite(DeepseekV3, model_type="glm4_moe_lite"):
    layer_settings: ClassVar = ("mlp_layer_types",)

    def is_sparse(self, layer: int) -> bool:
        if (kind := self.config.mlp_layer_types[layer]) not in ("dense", "sparse"):
            raise refuse("an entry of mlp_layer_types", kind)
        return bool(kind == "sparse")

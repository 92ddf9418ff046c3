"""GLM-4.5 and its successors: DeepSeek-V3's experts, with ordinary attention."""

from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.families.deepseek_v3 import DeepseekMixture


class Glm4Moe(DeepseekMixture, model_type="glm4_moe"):
    partial_rotary = True

    def self_attn(self, layer: int) -> SelfAttention:
        block = super().self_attn(layer)
        return self.with_qk_norms(layer, block) if self.config.use_qk_norm else block

    def has_bias(self, site: str) -> bool:
        return site == "qkv" and self.config.attention_bias

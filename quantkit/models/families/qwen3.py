"""Qwen3: Llama with a norm on each head of q and k."""

from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.families.llama import Llama


class Qwen3(Llama, model_type="qwen3"):
    windowed = True

    def self_attn(self, layer: int) -> SelfAttention:
        return self.with_qk_norms(layer, super().self_attn(layer))

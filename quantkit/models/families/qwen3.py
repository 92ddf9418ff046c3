"""Qwen3: Llama with a norm on each head of q and k."""

from dataclasses import replace

from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.families.llama import Llama


class Qwen3(Llama, model_type="qwen3"):
    windowed = True

    def self_attn(self, layer: int) -> SelfAttention:
        block = super().self_attn(layer)
        size = block.attention.head_dim
        q_norm, k_norm = (self.norm(f"layers.{layer}.self_attn.{x}_norm", size) for x in "qk")
        return replace(block, q_norm=q_norm, k_norm=k_norm)

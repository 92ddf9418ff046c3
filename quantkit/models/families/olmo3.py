"""OLMo 3: norms after each block in place of before it, and over the whole of q and of k."""

from collections.abc import Sequence
from dataclasses import replace

from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.families.llama import Llama
from quantkit.models.spec import Sublayer


class Olmo3(Llama, model_type="olmo3"):
    windowed = True

    def sublayers(self, layer: int) -> Sequence[Sublayer]:
        names = (f"layers.{layer}.post_{x}_layernorm" for x in ("attention", "feedforward"))
        return [
            replace(sublayer, norm=None, post_norm=self.norm(name))
            for sublayer, name in zip(super().sublayers(layer), names, strict=True)
        ]

    def self_attn(self, layer: int) -> SelfAttention:
        return self.with_qk_norms(layer, super().self_attn(layer), across_heads=True)

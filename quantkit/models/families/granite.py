"""Granite 3: Llama with the multipliers of the maximal update parametrization (muP)."""

from collections.abc import Sequence
from dataclasses import replace

from quantkit.models.families.llama import Llama
from quantkit.models.layers import Attention, Norm
from quantkit.models.spec import Embedding, Sublayer


class Granite(Llama, model_type="granite"):
    def embedding(self) -> Embedding:
        return replace(super().embedding(), scale=self.positive("embedding_multiplier"))

    def sublayers(self, layer: int) -> Sequence[Sublayer]:
        scale = self.positive("residual_multiplier")
        return [replace(sublayer, scale=scale) for sublayer in super().sublayers(layer)]

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), scale=self.positive("attention_multiplier"))

    def final_norm(self) -> Norm:
        """Dividing its gain divides the logits, at no cost."""
        return replace(super().final_norm(), scale=1 / self.positive("logits_scaling"))

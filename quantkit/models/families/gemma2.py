"""Gemma 2: norms on both sides of each block, with gains of 1 + w, and soft caps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from quantkit.models.families.llama import Llama
from quantkit.models.layers import Attention, Norm
from quantkit.models.spec import Embedding, Head, Sublayer


class Gemma2(Llama, model_type="gemma2"):
    refused: ClassVar[Sequence[str]] = [name for name in Llama.refused if "softcapping" not in name]
    windowed = True
    activation_setting = "hidden_activation"

    def embedding(self) -> Embedding:
        return replace(super().embedding(), scale=self.width**0.5)

    def sublayers(self, layer: int) -> Sequence[Sublayer]:
        attention, mlp = super().sublayers(layer)
        before, after = (f"layers.{layer}.{x}_feedforward_layernorm" for x in ("pre", "post"))
        return (
            replace(attention, post_norm=mlp.norm),
            replace(mlp, norm=self.norm(before), post_norm=self.norm(after)),
        )

    def attention(self, layer: int) -> Attention:
        scale = self.positive("query_pre_attn_scalar") ** -0.5
        cap = self.config.attn_logit_softcapping
        return replace(super().attention(layer), scale=scale, soft_cap=cap)

    def head(self) -> Head:
        return replace(super().head(), soft_cap=self.config.final_logit_softcapping)

    def norm(self, module: str, width: int | None = None) -> Norm:
        return replace(super().norm(module, width), offset=1.0)

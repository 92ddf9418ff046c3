"""Gemma 3, alone and as the language model of its multimodal checkpoints."""

from collections.abc import Sequence
from dataclasses import replace

from quantkit.models.families.base import LANGUAGE_MODEL, LANGUAGE_MODEL_ALIASES
from quantkit.models.families.qwen3 import Qwen3
from quantkit.models.layers import Attention, Norm
from quantkit.models.spec import Embedding, Sublayer


class Gemma3Text(Qwen3, model_type="gemma3_text"):
    """Qwen3's attention, with norms on both sides of each block, whose gains are 1 + w."""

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
        return replace(super().attention(layer), scale=self.config.query_pre_attn_scalar**-0.5)

    def norm(self, module: str, width: int | None = None) -> Norm:
        return replace(super().norm(module, width), offset=1.0)


class Gemma3(Gemma3Text, model_type="gemma3"):
    prefix, aliases = LANGUAGE_MODEL, LANGUAGE_MODEL_ALIASES

"""GPT-2: learnt positions, LayerNorm, an MLP with no gate, and transposed weights."""

from collections.abc import Sequence
from typing import ClassVar

from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.families.base import Family
from quantkit.models.layers import Activation, Attention, Norm, Projection, Site, Table
from quantkit.models.spec import Embedding, Sublayer


class Gpt2(Family, model_type="gpt2"):
    aliases: ClassVar = {"transformer.": ""}
    mlp_width_setting = "n_inner"

    def embedding(self) -> Embedding:
        tokens = Table("transformer.wte", self.config.vocab_size, self.width)
        return Embedding(tokens, Table("transformer.wpe", self.config.n_positions, self.width))

    def sublayers(self, layer: int) -> Sequence[Sublayer]:
        config, width, at = self.config, self.width, f"transformer.h.{layer}"
        heads, inner = config.n_head, config.n_inner or 4 * width
        scale = (width // heads) ** -0.5 if config.scale_attn_weights else 1.0
        scale /= layer + 1 if config.scale_attn_by_inverse_layer_idx else 1

        def site(name: str, module: str, inputs: int, outputs: int) -> Site:
            projection = Projection(f"{at}.{module}", inputs, outputs, bias=True, transposed=True)
            return Site(f"layers.{layer}.{name}", (projection,))

        attention = SelfAttention(
            site("qkv", "attn.c_attn", width, 3 * width),
            Attention(f"{at}.attn", layer, heads, heads, width // heads, scale),
            site("o", "attn.c_proj", width, width),
        )
        mlp = Mlp(
            site("gate_up", "mlp.c_fc", width, inner),
            Activation(self.activation("activation_function"), gated=False),
            site("down", "mlp.c_proj", inner, width),
        )
        return (
            Sublayer(f"layers.{layer}.attention", layer, self._norm(f"{at}.ln_1"), attention),
            Sublayer(f"layers.{layer}.mlp", layer, self._norm(f"{at}.ln_2"), mlp),
        )

    def final_norm(self) -> Norm:
        return self._norm("transformer.ln_f")

    def _norm(self, name: str) -> Norm:
        return Norm(name, self.width, self.config.layer_norm_epsilon, centered=True)

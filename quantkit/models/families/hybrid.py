"""What the families with recurrent layers share. It has no `model_type` of its own."""

import math
from abc import abstractmethod
from dataclasses import replace

from quantkit.errors import QuantkitError
from quantkit.models.blocks.base import Block
from quantkit.models.blocks.mamba import Mamba2
from quantkit.models.families.base import refuse
from quantkit.models.families.llama import Llama
from quantkit.models.layers import Attention, Convolution, Norm, Recurrence
from quantkit.models.spec import Sublayer


class Hybrid(Llama):
    """Some layers have a recurrent block in place of attention, with sites in_proj and out_proj."""

    recurrent_type = "linear_attention"  # in `layer_types`

    @abstractmethod
    def recurrent(self, layer: int) -> Block: ...

    def token_mixer(self, layer: int, norm: Norm) -> Sublayer:
        if self.config.layer_types[layer] == self.recurrent_type:
            return Sublayer(f"layers.{layer}.recurrent", layer, norm, self.recurrent(layer))
        return super().token_mixer(layer, norm)

    def layer_type(self, layer: int) -> str:
        if (kind := self.config.layer_types[layer]) != "full_attention":
            raise refuse("layer_types", kind)
        return "full_attention"

    def attention(self, layer: int) -> Attention:
        place = self.config.layer_types[:layer].count("full_attention")
        return replace(super().attention(layer), layer=place)

    def convolution(self, module: str, width: int, taps: str, activation: str = "") -> Convolution:
        """`taps` and `activation` name settings."""
        if activation and self.activation(activation) != "silu":
            raise refuse(activation, getattr(self.config, activation))
        if self.count(taps) < 2:
            raise refuse(taps, self.count(taps))
        return Convolution(module, width, self.count(taps), self.has_bias("conv"), bool(activation))

    def recurrence(self, module: str, *sizes: str, delta: bool) -> Recurrence:
        """`sizes` name the settings of its heads, its key heads, and the size of each."""
        heads, key_heads, key_dim, value_dim = map(self.count, sizes)
        if heads % key_heads:
            raise refuse(sizes[1], key_heads)
        return Recurrence(module, heads, key_heads, key_dim, value_dim, delta)

    def mamba(self, layer: int, recurrence: Recurrence, taps: str, activation: str) -> Mamba2:
        least, most = self.config.time_step_limit or (0, math.inf)
        if not 0 <= least <= most:
            raise QuantkitError(
                f"config.json sets time_step_limit to {[least, most]}. Give the least step, which "
                "is 0 or more, and then the most."
            )
        (keys, _, inner, heads), module = recurrence.widths, recurrence.name
        norm = self.norm(f"{module.removeprefix(self.prefix)}.norm", inner)
        return Mamba2(
            self.site(layer, "in_proj", self.width, inner, inner + 2 * keys, heads),
            self.convolution(f"{module}.conv1d", inner + 2 * keys, taps, activation),
            replace(recurrence, step_limits=(float(least), float(most))),
            replace(norm, groups=recurrence.key_heads),
            self.site(layer, "out_proj", inner, self.width),
        )

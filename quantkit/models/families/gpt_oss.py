"""gpt-oss: experts with biases and a clamped SwiGLU, and attention with sinks."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from quantkit.formats.mxfp4 import packed_stacks
from quantkit.formats.stack import Stack
from quantkit.models.families.mixture import Mixture
from quantkit.models.layers import Activation, Attention, Vector
from quantkit.models.spec import ModelSpec


class GptOss(Mixture, model_type="gpt_oss"):
    default_dtype = torch.bfloat16  # the published configs state none
    windowed = True
    router_module = "mlp.router"
    stacks_required = True

    def attention(self, layer: int) -> Attention:
        attention = super().attention(layer)
        return replace(attention, sinks=Vector(f"{attention.name}.sinks", attention.heads))

    def expert_activation(self) -> Activation:
        limit, alpha = self.positive("swiglu_limit", 7.0), self.positive("swiglu_alpha", 1.702)
        return Activation("clamped_swiglu", gated=True, limit=limit, alpha=alpha)

    def has_bias(self, site: str) -> bool:
        return site in ("router", "experts") or super().has_bias(site)

    def stacks(self, spec: ModelSpec) -> Sequence[Stack]:
        weights = [replace(each, transposed=True) for each in self.stacks_of(spec, "weight")]
        packed = (stack for each in weights for stack in packed_stacks(each))
        biases = (replace(each, name=f"{each.name}_bias") for each in self.stacks_of(spec, "bias"))
        return [replace(each, interleaved=True) for each in (*weights, *packed, *biases)]

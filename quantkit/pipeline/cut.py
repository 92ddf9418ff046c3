"""The sizes that pruning leaves, and the config of a model that has them."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.models.families import read_spec
from quantkit.models.spec import ModelSpec
from quantkit.passes.prune import Prune


def mlp_width(spec: ModelSpec) -> int:
    return spec.sublayers[-1].linear_out.inputs


@dataclass(frozen=True)
class Cut:
    step: Prune
    original: ModelSpec
    channels: int  # that stay in every MLP: a config has one width for all

    @staticmethod
    def fit(step: Prune, spec: ModelSpec, group: int) -> "Cut":
        """Channels leave in multiples of `group`."""
        width, depth = mlp_width(spec), len(spec.attentions)
        channels = group * round(width * (1 - step.channels) / group) if step.channels else width
        if step.channels and not 0 < channels < width:
            raise QuantkitError(
                f"Pruning {step.channels:.1%} of {width} MLP channels in whole groups of {group} "
                f"removes {'none' if channels else 'all'}. Change `channels`, or the group size."
            )
        if step.layers >= depth:
            raise QuantkitError(
                f"prune cannot remove {step.layers} layers from a model of {depth}. Lower `layers`."
            )
        if step.layers and len({attention.scale for attention in spec.attentions}) > 1:
            raise QuantkitError(
                "This model scales attention by a layer's place (scale_attn_by_inverse_layer_idx), "
                "so no layer can be removed. Prune `channels` alone."
            )
        return Cut(step, spec, channels)

    def config(self, source: Mapping[str, Any], dropped: Collection[int]) -> dict[str, Any]:
        whole = copy.deepcopy(dict(source))
        text, gpt2 = whole.get("text_config") or whole, self.original.family == "gpt2"
        attentions = self.original.attentions
        kept = [attention for attention in attentions if attention.layer not in dropped]
        if self.step.channels:
            text["n_inner" if gpt2 else "intermediate_size"] = self.channels
        if dropped:
            text["n_layer" if gpt2 and "n_layer" in text else "num_hidden_layers"] = len(kept)
            if text.get("layer_types"):
                text["layer_types"] = [text["layer_types"][each.layer] for each in kept]
            elif len({attention.window for attention in attentions}) > 1:  # they follow a pattern
                kinds = ("sliding" if attention.window else "full" for attention in kept)
                text["layer_types"] = [f"{kind}_attention" for kind in kinds]
        return whole

    def spec(self, source: Mapping[str, Any]) -> ModelSpec:
        """Its names and sizes hold whichever layers calibration chooses."""
        return read_spec(self.config(source, range(self.step.layers)))

    def __str__(self) -> str:
        width, depth = mlp_width(self.original), len(self.original.attentions)
        parts = [f"{self.channels:,} of {width:,} MLP channels"] if self.step.channels else []
        parts += [f"{depth - self.step.layers} of {depth} layers"] if self.step.layers else []
        return f"keeps {' and '.join(parts)}"

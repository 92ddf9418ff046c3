"""The sizes that pruning leaves, and the config of a model that has them."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.families import read_family
from quantkit.models.spec import ModelSpec
from quantkit.passes.prune import Prune


def mlp_width(spec: ModelSpec) -> int:
    """As the config states it. Some layers may have a multiple of it."""
    return min(sub.block.down.inputs for sub in spec.sublayers if isinstance(sub.block, Mlp))


class PrunedShape:
    def __init__(self, step: Prune, spec: ModelSpec, group: int) -> None:
        """Of each `mlp_width` channels, every MLP keeps `channels`, a multiple of `group`."""
        if spec.experts:
            raise QuantkitError(
                f"prune does not work on a mixture of experts, which this {spec.family} model is. "
                "Use a recipe without that pass."
            )
        if not any(isinstance(sublayer.block, Mlp) for sublayer in spec.sublayers):
            raise QuantkitError("This model has no MLP to prune. Use a recipe without that pass.")
        width, depth = mlp_width(spec), spec.depth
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
        if step.layers and spec.stateful:
            raise QuantkitError(
                f"The layers of this {spec.family} model are of several kinds, which prune cannot "
                "remove. Prune `channels` alone."
            )
        if step.layers and any(sublayer.stream_scale for sublayer in spec.sublayers):
            raise QuantkitError(
                "Each layer of this model scales the whole residual stream (layer_scalar), so none "
                "can be removed. Prune `channels` alone."
            )
        self.step, self.original, self.channels = step, spec, channels

    def kept(self, mlp: Mlp) -> int:
        return self.channels * mlp.down.inputs // mlp_width(self.original)

    def config(self, source: Mapping[str, Any], dropped: Collection[int]) -> dict[str, Any]:
        whole, family = copy.deepcopy(dict(source)), read_family(source)
        text, config = whole.get("text_config") or whole, family.config
        kept = [layer for layer in range(self.original.depth) if layer not in dropped]
        if self.step.channels:
            text.update(family.mlp_width_settings(self.channels))
        if dropped:
            own_name = config.attribute_map.get("num_hidden_layers")
            text[own_name if own_name in text else "num_hidden_layers"] = len(kept)
            for setting in family.layer_settings:  # a default pattern would start afresh
                values = text.get(setting) or getattr(config, setting, None) or ()
                if text.get(setting) or len(set(values)) > 1:
                    text[setting] = [values[layer] for layer in kept]
        return whole

    def spec(self, source: Mapping[str, Any]) -> ModelSpec:
        """The pruned model's. Names and sizes are the same whichever layers are later removed."""
        return read_family(self.config(source, range(self.step.layers))).spec()

    def __str__(self) -> str:
        width, depth = mlp_width(self.original), self.original.depth
        parts = [f"{self.channels:,} of {width:,} MLP channels"] if self.step.channels else []
        parts += [f"{depth - self.step.layers} of {depth} layers"] if self.step.layers else []
        return f"keeps {' and '.join(parts)}"

"""Which compressed-tensors checkpoints stock transformers cannot load, as of its version 5.27.

It keeps a layer's experts in two float tensors, and unpacks theirs as it joins them. It does that
with one scheme for the whole model, and only in families that are published an expert at a time.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from quantkit.formats.weight import Scheme
from quantkit.models.families.base import FAMILIES
from quantkit.models.families.mixture import Mixture
from quantkit.models.model import Model
from quantkit.models.spec import ModelSpec


class Outcome(StrEnum):
    RAISES = "it raises an error"
    RANDOM = "it silently gives packed layers random weights"
    ERRATIC = "it raises an error, or silently gives some of them wrong weights"


@dataclass(frozen=True)
class LoadingFault:
    what: str
    outcome: Outcome

    def __str__(self) -> str:
        return f"Stock transformers cannot load {self.what}: {self.outcome}."

    @property
    def advice(self) -> str:
        return (
            f"{self} Run this checkpoint with quantkit, or write plain weights for other tools "
            "with `quantkit export --format dense`."
        )


def loading_fault(
    spec: ModelSpec, schemes: Mapping[str, Scheme], kv_scales: bool
) -> LoadingFault | None:
    """Of a checkpoint with these schemes by module. None if its weights load exactly."""
    if any(layer.transposed and layer.name in schemes for layer in spec.site_projections):
        return LoadingFault("a quantized GPT-2", Outcome.RANDOM)
    if kv_scales and len({(each.kv_heads, each.head_dim) for each in spec.attentions}) > 1:
        return LoadingFault("KV cache scales for heads of several sizes", Outcome.RAISES)
    layers = [layer for site in spec.sites if site.experts for layer in site.projections]
    if not layers or not (schemes or kv_scales):
        return None
    coded = {schemes[layer.name] for layer in layers if layer.name in schemes}
    family = FAMILIES[spec.family]
    if issubclass(family, Mixture) and family.stacks_required:
        what = f"the quantized experts of {spec.family}"
        return LoadingFault(what, Outcome.RANDOM) if coded else None
    if len(coded) > 1:
        return LoadingFault("experts whose schemes differ between layers", Outcome.ERRATIC)
    # With no experts quantized, it takes another layer's scheme for theirs. FP8 lets floats pass.
    if {scheme.kind for scheme in coded or schemes.values()} == {"float"}:
        return None
    if any(layer.name not in schemes for layer in layers):
        gated = spec.experts[0].routed[0].activation.gated
        what = "float experts in a checkpoint with quantized parts"
        return LoadingFault(what, Outcome.RAISES if gated else Outcome.RANDOM)
    [scheme] = coded
    if scheme.activations:
        return LoadingFault("experts with int8 activations", Outcome.RAISES)
    return None if scheme.symmetric else LoadingFault("experts with zero points", Outcome.RAISES)


def checkpoint_fault(model: Model) -> LoadingFault | None:
    schemes = {p.name: scheme for p in model.spec.site_projections if (scheme := model.scheme(p))}
    return loading_fault(model.spec, schemes, model.quantization.kv_scales)

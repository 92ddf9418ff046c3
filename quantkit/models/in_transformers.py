"""Which compressed-tensors checkpoints stock transformers cannot load, as of its version 5.27.

It keeps a layer's experts in two float tensors, and unpacks theirs as it joins them. It does that
with one scheme for the whole model, and only in families that are published an expert at a time.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

from quantkit.formats.weight import Scheme
from quantkit.models.families.base import FAMILIES
from quantkit.models.families.mixture import Mixture
from quantkit.models.general.model import GeneralSpec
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
    exports: bool = True  # whether `export` takes the checkpoint

    def __str__(self) -> str:
        return f"Stock transformers cannot load {self.what}: {self.outcome}."

    @property
    def advice(self) -> str:
        if not self.exports:
            return f"{self} Run this checkpoint with quantkit."
        return (
            f"{self} Run this checkpoint with quantkit, or write plain weights for other tools "
            "with `quantkit export --format dense`."
        )


def loading_fault(
    spec: ModelSpec, schemes: Mapping[str, Scheme], kv_scales: bool
) -> LoadingFault | None:
    """Of a checkpoint with these schemes by module. None if its weights load exactly."""
    if any(scheme.is_k_quant for scheme in schemes.values()):
        exports = not isinstance(spec, GeneralSpec)
        return LoadingFault("llama.cpp's K-quants", Outcome.RAISES, exports)
    if isinstance(spec, GeneralSpec):
        fault = _general_fault(spec, schemes)
        return fault and replace(fault, exports=False)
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
        return _experts_fault(coded)
    # With no experts quantized, it takes another layer's scheme for theirs. FP8 lets floats pass.
    if {scheme.kind for scheme in coded or schemes.values()} == {"float"}:
        return None
    if any(layer.name not in schemes for layer in layers):
        gated = spec.experts[0].routed[0].activation.gated
        what = "float experts in a checkpoint with quantized parts"
        return LoadingFault(what, Outcome.RAISES if gated else Outcome.RANDOM)
    return _experts_fault(coded)


def _experts_fault(coded: Collection[Scheme]) -> LoadingFault | None:
    """Of experts with these schemes, which transformers fuses as it loads them."""
    if len(coded) > 1:
        return LoadingFault("experts whose schemes differ between layers", Outcome.ERRATIC)
    if any(scheme.activations and scheme.kind == "int" for scheme in coded):
        return LoadingFault("experts with int8 activations", Outcome.RAISES)
    if not all(scheme.symmetric for scheme in coded):
        return LoadingFault("experts with zero points", Outcome.RAISES)
    return None


def must_dequantize(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> bool:
    """Whether the config must tell transformers to unpack the layers as it reads them.

    Some models' `_init_weights` runs even on loading, and fails on a layer that has only codes.
    """
    packed = any(scheme.kind == "int" and not scheme.activations for scheme in schemes.values())
    return isinstance(spec, GeneralSpec) and packed and not spec.loads_packed


def _general_fault(spec: GeneralSpec, schemes: Mapping[str, Scheme]) -> LoadingFault | None:
    """The general path writes float experts fused, and leaves in float what would not load."""
    fused = (site for site in spec.sites if site.experts and spec.merges_experts)
    experts = {p.name for site in fused for p in site.projections} & schemes.keys()
    dense = {scheme for name, scheme in schemes.items() if name not in experts}
    if must_dequantize(spec, schemes) and len(dense) > 1:
        return LoadingFault(f"{spec.family} with layers of several schemes", Outcome.ERRATIC)
    return _experts_fault({schemes[name] for name in experts})


def checkpoint_fault(model: Model) -> LoadingFault | None:
    schemes = {p.name: scheme for p in model.spec.site_projections if (scheme := model.scheme(p))}
    return loading_fault(model.spec, schemes, model.quantization.kv_scales)

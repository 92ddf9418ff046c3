"""Which compressed-tensors checkpoints stock transformers cannot load, as of its version 5.27.

It keeps a layer's experts in two float tensors, and unpacks theirs as it joins them. It does that
with one scheme for the whole model, and only in families that are published an expert at a time.
With `dequantize`, it unpacks all other layers as it reads them, and with one scheme too.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

import torch

from quantkit.formats.files import read_json
from quantkit.formats.layouts import written_layout
from quantkit.formats.numbers.fp4 import FP4
from quantkit.formats.numbers.fp8 import FP8
from quantkit.formats.weight import Scheme
from quantkit.models.families.base import FAMILIES
from quantkit.models.families.mixture import Mixture
from quantkit.models.general.model import GeneralSpec
from quantkit.models.model import Model
from quantkit.models.spec import ModelSpec


class Outcome(StrEnum):
    RAISES = "it raises an error"
    RANDOM = "it silently gives packed layers random weights"
    WRONG = "it silently gives them wrong weights"
    ERRATIC = "it raises an error, or silently gives some of them wrong weights"


@dataclass(frozen=True)
class LoadingFault:
    what: str
    outcome: Outcome
    exports: bool = True  # whether `export` takes the checkpoint
    for_gguf: bool = False  # it was made to be exported so

    def __str__(self) -> str:
        return f"Stock transformers cannot load {self.what}: {self.outcome}."

    @property
    def advice(self) -> str:
        if self.for_gguf:
            return f"{self} Write the file for llama.cpp with `quantkit export --format gguf`."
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
        return LoadingFault("llama.cpp's K-quants", Outcome.RAISES, for_gguf=True)
    if isinstance(spec, GeneralSpec):
        fault = _general_fault(spec, schemes)
        return fault and replace(fault, exports=False)
    fault = _packing_fault(spec, schemes) or _family_fault(spec, schemes, kv_scales)
    if fault and fault.outcome is Outcome.RANDOM and must_dequantize(spec, schemes):
        return replace(fault, outcome=Outcome.ERRATIC)  # what it passed by, it now tries to unpack
    return fault


def _family_fault(
    spec: ModelSpec, schemes: Mapping[str, Scheme], kv_scales: bool
) -> LoadingFault | None:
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
    if {scheme.number for scheme in coded or schemes.values()} == {FP8}:
        return _experts_fault(coded)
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
    if any(scheme.block_rows for scheme in coded):
        return LoadingFault("experts in FP8 by block", Outcome.RAISES)
    if any(scheme.is_nvfp4 for scheme in coded):  # it drops their global scales
        return LoadingFault("experts in NVFP4", Outcome.WRONG)
    return None


def _general_fault(spec: GeneralSpec, schemes: Mapping[str, Scheme]) -> LoadingFault | None:
    """The general path writes float experts fused, and leaves in float what would not load."""
    experts = {schemes[name] for name in _fused_experts(spec) & schemes.keys()}
    return _packing_fault(spec, schemes) or _experts_fault(experts)


def _fused_experts(spec: ModelSpec) -> set[str]:
    merged = not isinstance(spec, GeneralSpec) or spec.merges_experts
    return {p.name for site in spec.sites if site.experts and merged for p in site.projections}


def _dense_schemes(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> set[Scheme]:
    experts = _fused_experts(spec)
    return {scheme for name, scheme in schemes.items() if name not in experts}


def _unloadable_packed(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> str | None:
    """What transformers loads only if it is told to `dequantize`."""
    if any(table.name in schemes for table in spec.tables):
        return "a packed embedding"
    # Some models' `_init_weights` runs even on loading, and fails on a layer that has only codes.
    fussy = isinstance(spec, GeneralSpec) and not spec.loads_packed
    if fussy and any(written_layout(scheme).packed for scheme in schemes.values()):
        return f"the packed layers of {spec.family}"
    # compressed-tensors unpacks FP4 to bfloat16, whatever the model's dtype.
    if spec.dtype != torch.bfloat16 and any(x.number is FP4 for x in _dense_schemes(spec, schemes)):
        return "FP4 in any dtype but bfloat16"
    return None


def has_several_schemes(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> bool:
    """Whether `dequantize` would decode some layers by another's scheme, at times with no error."""
    return len(_dense_schemes(spec, schemes)) > 1


def _packing_fault(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> LoadingFault | None:
    if (what := _unloadable_packed(spec, schemes)) and has_several_schemes(spec, schemes):
        return LoadingFault(f"{what} in a checkpoint of several schemes", Outcome.RAISES)
    return None


def must_dequantize(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> bool:
    """Whether the config must tell transformers to unpack the layers as it reads them."""
    return bool(_unloadable_packed(spec, schemes)) and not has_several_schemes(spec, schemes)


def stored_schemes(model: Model) -> dict[str, Scheme]:
    """By module, as a plan has them."""
    spec = model.spec
    layers = *spec.site_projections, spec.head.projection, *(x.projection for x in spec.tables)
    return {layer.name: scheme for layer in layers if (scheme := model.scheme(layer))}


def checkpoint_fault(model: Model) -> LoadingFault | None:
    return loading_fault(model.spec, stored_schemes(model), model.quantization.kv_scales)


def auto_class(folder: Path) -> str:
    """The name of transformers' class that loads the model in `folder` to generate text."""
    from transformers.models.auto import modeling_auto as auto

    kind = read_json(folder / "config.json").get("model_type")
    reads_pictures = kind in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if reads_pictures and kind not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return "AutoModelForImageTextToText"
    return "AutoModelForCausalLM"

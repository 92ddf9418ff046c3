"""Choosing a back end and a KV cache type for a model."""

from typing import cast, get_args

from quantkit.errors import QuantkitError
from quantkit.kernels.backend import Backend, KvType
from quantkit.kernels.eager import EagerBackend
from quantkit.models.model import Model


def _kv_type(model: Model, wanted: str) -> KvType:
    if wanted == "auto":
        return "fp8" if model.quantization.kv_scales else "float"
    if wanted not in get_args(KvType):
        raise QuantkitError(f"There is no KV cache type {wanted!r}. Use auto, float, fp8 or int8.")
    if wanted == "fp8" and not model.quantization.kv_scales:
        raise QuantkitError(
            f"An FP8 KV cache needs calibrated scales, and {model.source.name} has none. "
            "Quantize with --kv fp8, or use --kv-cache int8, which needs no calibration."
        )
    return cast(KvType, wanted)


def open_backend(
    model: Model, device: str = "auto", threads: int | None = None, kv_cache: str = "auto"
) -> Backend:
    """Load `model` onto the fastest kernels that `device` (auto or cpu) has."""
    if device not in ("auto", "cpu"):
        raise QuantkitError(f"No kernels run models on the device {device!r}. Use auto or cpu.")
    kv_type = _kv_type(model, kv_cache)
    scales = [model.kv_scales(layer) for layer in model.spec.attentions if kv_type == "fp8"]
    return EagerBackend(model, kv_type, scales)

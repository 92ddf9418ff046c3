"""Activations and 8-bit formats, in plain arithmetic that every GPU and the interpreter share."""

from typing import Any

import triton
import triton.language as tl

from quantkit.models.layers import Activation

HALF_MAX = tl.constexpr(65504.0)
FP8_GAIN = tl.constexpr(256.0)  # an FP8 code's bits, laid over a float16's, are this much smaller


def activation_arguments(activation: Activation | None) -> dict[str, Any]:
    return {
        "ACTIVATION": activation and activation.function,
        "GATED": bool(activation and activation.gated),
        "LIMIT": activation and float(activation.limit),
        "ALPHA": activation and float(activation.alpha),
    }


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        x = x / (1 + tl.exp(-x))
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif KIND == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif KIND == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(KIND == "relu")
        x = tl.where(x < 0, 0.0, x)
    return x


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """A series takes over where 1 + e would lose the digits of e."""
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(e < 0.01, e * (1 - e * (0.5 - e * (1 / 3))), tl.log(1 + e))


@triton.jit
def activate_gated(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr
) -> tl.tensor:
    if KIND == "clamped_swiglu":
        gate = tl.minimum(gate, LIMIT)
        x = gate / (1 + tl.exp(-ALPHA * gate)) * (saturate(up, LIMIT) + 1)
    else:
        x = activate(gate, KIND) * up
    return x


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """cap * tanh(x / cap)."""
    return cap - 2 * cap / (1 + tl.exp(tl.minimum(x * (2 / cap), 80.0)))


@triton.jit
def saturate(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(x, -limit), limit)


@triton.jit
def round_to_int8(x: tl.tensor) -> tl.tensor:
    """In float32, ties to even: a sum with 1.5 * 2**23 has no room for a fraction."""
    return (saturate(x, 127.0) + 12582912.0) - 12582912.0


@triton.jit
def round_to_fp8(x: tl.tensor) -> tl.tensor:
    """In float32, as above, with room for three bits below the leading one."""
    x = saturate(x, 448.0)
    leading = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    large = tl.maximum(leading, 0.015625) * 1572864.0
    return (x + large) - large


@triton.jit
def encode_fp8(rounded: tl.tensor) -> tl.tensor:
    bits = (rounded * (1 / FP8_GAIN)).to(tl.float16).to(tl.uint16, bitcast=True)
    return (((bits >> 8) & 0x80) | ((bits >> 7) & 0x7F)).to(tl.uint8)


@triton.jit
def decode_fp8(codes: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """From uint8 to float16."""
    if NATIVE:
        x = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = codes.to(tl.uint16)
        bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        x = bits.to(tl.float16, bitcast=True) * FP8_GAIN
    return x

"""The structures of abi.h, field for field."""

from ctypes import Structure, c_float, c_int32, c_int64, c_void_p
from enum import IntEnum

LAYOUT_VERSION = 12
Kind = IntEnum(
    "Kind",
    "lookup affine add multiply activate soft_cap norm quantize linear cache attend route experts "
    "convolve recur select head_linear adapt",
    start=0,
)
Type = IntEnum("Type", "f32 f16 bf16 fp8 int8 int4 int2 int3 int5 int6 nvfp4 mxfp4 int16", start=0)
Activation = IntEnum(
    "Activation", "none silu gelu gelu_tanh relu relu2 sigmoid clamped_swiglu", start=0
)
Scaling = IntEnum("Scaling", "none group token fixed", start=0)


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Rows(Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64))


class Op(Structure):
    _fields_ = (
        *_fields(c_int32, "kind inputs outputs block"),
        *_fields(Rows, "x y out"),
        *_fields(c_int32, "type scale_type"),
        *_fields(c_void_p, "weights bias scales"),
        *_fields(c_float, "scale shift cap"),
        *_fields(c_int32, "by_position norm_width norm_groups centered"),
        *_fields(c_float, "eps"),
        *_fields(c_int32, "activation gated"),
        *_fields(c_float, "limit alpha"),
        *_fields(c_int32, "scaling group"),
        *_fields(c_float, "input_scale"),
        *_fields(c_int32, "fp8_group"),
        *_fields(c_int64, "cache_offset head_bytes"),
        *_fields(c_int32, "table heads kv_heads head_dim window query_interval"),
        *_fields(c_float, "query_beta"),
        *_fields(c_void_p, "rotary"),
        *_fields(c_int32, "rotary_width"),
        *_fields(c_float, "k_scale v_scale"),
        *_fields(c_void_p, "sinks"),
        *_fields(c_int32, "latent"),
        *_fields(c_int32, "experts top_k sigmoid renormalize groups top_groups"),
        *_fields(c_void_p, "layers"),
        *_fields(Rows, "inner results values gates"),
        *_fields(c_void_p, "places"),
        *_fields(c_int32, "taps value_dim delta"),
        *_fields(c_float, "least_step most_step"),
    )


class Cache(Structure):
    _fields_ = (
        *_fields(c_void_p, "pool"),
        *_fields(c_int64, "block_bytes"),
        *_fields(c_int32, "type blocks tables vocabulary context state_blocks"),
    )

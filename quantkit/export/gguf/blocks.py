"""GGUF's block types. Every function gives a row of bytes for each row of weights."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from quantkit.formats import mxfp4
from quantkit.formats.numbers.fp8 import FP8
from quantkit.formats.numbers.integer import INT4, INT8
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.models.gguf.conversion import Bytes

BLOCK, SUPER_BLOCK = 32, 256
FLOAT_TYPES = {torch.float32: Type.F32, torch.float16: Type.F16, torch.bfloat16: Type.BF16}
# The types that keep a format's codes: with zero points, and without.
_CODE_TYPES = {INT4: (Type.Q4_1, Type.Q4_0), INT8: (None, Type.Q8_0), FP8: (None, None)}
_ROWS = 1024  # of a table, rounded at a time


def type_for(scheme: Scheme, inputs: int) -> Type | None:
    """The type that keeps a scheme's codes, if there is one."""
    if scheme == mxfp4.SCHEME:
        return Type.MXFP4
    kind = scheme.number.look_up(_CODE_TYPES, "GGUF")[scheme.symmetric]
    return None if (scheme.group_size or inputs) % BLOCK else kind


def _join(rows: int, *fields: Tensor) -> Bytes:
    """Each field is [blocks, its items]."""
    joined = torch.cat([field.contiguous().view(torch.uint8) for field in fields], -1)
    return joined.view(rows, -1).numpy()


def _pack(nibbles: Tensor) -> Tensor:
    """In a block, a byte holds codes j and j + 16."""
    return nibbles[:, :16] | nibbles[:, 16:] << 4


def from_mxfp4(pairs: Tensor, exponents: Tensor) -> Bytes:
    """From gpt-oss's own tensors, in which a byte holds two neighbours."""
    nibbles = torch.stack([pairs & 15, pairs >> 4], -1).view(-1, BLOCK)
    return _join(len(pairs), exponents.reshape(-1, 1), _pack(nibbles))


def from_codes(weight: QuantizedWeight, kind: Type) -> tuple[Bytes, float]:
    """Also the most that fp16 scales and offsets move a weight, in steps of its group."""
    rows, codes = len(weight.codes), weight.codes.view(-1, BLOCK)
    repeats = len(codes) // weight.scales.numel()
    scales = weight.scales.float().reshape(-1, 1)
    exact = [scales]
    moved = (scales.half() - scales).abs() * -weight.scheme.code_range[0]
    if kind == Type.Q4_1:  # scale * unsigned code + offset
        exact.append(-(weight.zeros.reshape(-1, 1) + 8) * scales)
        moved = 15 / 8 * moved + (exact[1].half() - exact[1]).abs()
    if kind != Type.Q8_0:
        codes = _pack(codes.view(torch.uint8) + 8)
    fields = (field.half().repeat_interleave(repeats, 0) for field in exact)
    # The step of a dead group may be far below fp16's range, and does not matter.
    steps = scales.abs().clamp(min=1e-3 * scales.abs().mean().item() + 1e-30)
    return _join(rows, *fields, codes), (moved / steps).max().item()


def _peak(x: Tensor) -> Tensor:
    """The value of largest magnitude along the last axis, with its sign."""
    return x.gather(-1, x.abs().argmax(-1, keepdim=True))


def _q6_k(rows: Tensor) -> Bytes:
    """The gguf package only reads this type: 6-bit codes, and an int8 scale for each 16."""
    x = rows.reshape(-1, 16, 16)
    wanted = _peak(x)[..., 0] / -32
    unit = (_peak(wanted) / -128).half()
    scales = (wanted / unit).nan_to_num(0, 0, 0).round().clamp(-128, 127)
    steps = (x / (scales * unit)[..., None]).nan_to_num(0, 0, 0)
    codes = steps.round().clamp(-32, 31).add(32).to(torch.uint8).view(-1, 2, 4, 32)
    low, high = codes & 15, codes >> 4
    nibbles = low[:, :, :2] | low[:, :, 2:] << 4
    pairs = high[:, :, 0] | high[:, :, 1] << 2 | high[:, :, 2] << 4 | high[:, :, 3] << 6
    return _join(len(rows), nibbles.flatten(1), pairs.flatten(1), scales.to(torch.int8), unit)


def from_floats(values: Tensor, kind: Type) -> Bytes:
    values = torch.atleast_2d(values)
    for dtype, float_type in FLOAT_TYPES.items():
        if kind == float_type:
            return _join(len(values), values.to(dtype))
    pieces = (rows.float() for rows in torch.split(values, _ROWS))
    if kind == Type.Q6_K:
        return np.concatenate([_q6_k(rows) for rows in pieces])
    return np.concatenate([gguf.quantize(rows.numpy(), kind) for rows in pieces])

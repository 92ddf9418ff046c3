"""GGUF's block types. Every function gives a row of bytes for each row of weights."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from quantkit.formats.k_quants import SUPER_BLOCK, SuperScales, peak
from quantkit.formats.numbers.fp4 import FP4, exponents_of
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.models.gguf.conversion import Bytes
from quantkit.models.gguf.file import FLOAT_TYPES

BLOCK = 32
K_TYPES = {2: Type.Q2_K, 3: Type.Q3_K, 4: Type.Q4_K, 5: Type.Q5_K, 6: Type.Q6_K}
# By bits, the types that keep integer codes: with zero points, and without. A wider type takes a
# code less its zero point, which needs one bit more.
_INTEGER_TYPES = {
    2: (Type.Q4_0, Type.Q4_0),
    3: (Type.Q4_0, Type.Q4_0),
    4: (Type.Q4_1, Type.Q4_0),
    5: (Type.Q5_1, Type.Q5_0),
    6: (Type.Q8_0, Type.Q8_0),
    8: (None, Type.Q8_0),
}
CODE_BITS = {Type.Q4_0: 4, Type.Q4_1: 4, Type.Q5_0: 5, Type.Q5_1: 5, Type.Q8_0: 8}
_ROWS = 1024  # of a table, rounded at a time


def type_for(scheme: Scheme, inputs: int) -> Type | None:
    """The smallest type that keeps a scheme's codes, if there is one."""
    group = scheme.group_size or inputs
    if scheme.is_mxfp4:
        return Type.MXFP4
    if scheme.is_nvfp4:
        return None if inputs % gguf.GGML_QUANT_SIZES[Type.NVFP4][0] else Type.NVFP4
    if scheme.kind == "float" or (group % BLOCK and not scheme.is_k_quant):
        return None
    # A super-block that has one scale is a K-quant whose multiples are all 1.
    one_scale = scheme.symmetric and scheme.bits in (3, 6) and group % SUPER_BLOCK == 0
    if scheme.is_k_quant or one_scale:
        return K_TYPES[scheme.bits]
    return _INTEGER_TYPES[scheme.bits][scheme.symmetric]


def _join(rows: int, *fields: Tensor) -> Bytes:
    """Each field is [blocks, its items]."""
    # Flat, since an axis of 1 may have any stride, which a view as bytes refuses.
    flat = [field.flatten().contiguous().view(torch.uint8) for field in fields]
    joined = torch.cat([each.view(len(fields[0]), -1) for each in flat], -1)
    return joined.view(rows, -1).numpy()


def _pack(values: Tensor, bits: int, run: int) -> Tensor:
    """The lowest bits of each block's values. A byte holds those that are `run` apart."""
    parts = (values & (1 << bits) - 1).reshape(len(values), -1, 8 // bits, run)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (parts << shifts).sum(2, dtype=torch.uint8).flatten(1)


def _nibbles(pairs: Tensor, group: int) -> Tensor:
    """From bytes that hold two neighbours."""
    return _pack(torch.stack([pairs & 15, pairs >> 4], -1).view(-1, group), 4, group // 2)


def from_mxfp4(pairs: Tensor, exponents: Tensor) -> Bytes:
    return _join(len(pairs), exponents.reshape(-1, 1), _nibbles(pairs, BLOCK))


def _from_nvfp4(weight: QuantizedWeight) -> Bytes:
    """Four groups to a block. The global scale is a tensor of its own."""
    assert weight.global_scale is not None
    scales = (weight.scales * weight.global_scale).to(torch.float8_e4m3fn).view(-1, 4)
    nibbles = _nibbles(FP4.pack(weight.codes), 16)
    return _join(len(weight.codes), scales, nibbles.view(len(scales), -1))


def _six_bits(scales: Tensor, minimums: Tensor) -> Tensor:
    """Eight of each in 12 bytes. The high bits of the last four lie above the first four."""
    both = torch.stack([scales, minimums], 1)
    first, last = both[..., :4], both[..., 4:]
    return torch.cat([(first | last >> 4 << 6).flatten(1), _pack(last.flatten(1), 4, 4)], 1)


def _from_k_quant(codes: Tensor, parts: SuperScales, kind: Type, low: int) -> Bytes:
    units, rows = parts.units.reshape(-1, 2), len(codes)
    codes = (codes - low).to(torch.uint8).view(-1, SUPER_BLOCK)
    scales, minimums = (
        each.to(torch.int8).view(torch.uint8).reshape(len(units), -1)
        for each in (parts.scales, parts.minimums)
    )
    if kind == Type.Q2_K:
        return _join(rows, scales | minimums << 4, _pack(codes, 2, 32), units)
    if kind == Type.Q3_K:
        packed = _pack(scales + 32, 4, 8), _pack(scales + 32 >> 4, 2, 4)
        return _join(rows, _pack(codes >> 2, 1, 32), _pack(codes, 2, 32), *packed, units[:, :1])
    if kind == Type.Q6_K:
        return _join(rows, _pack(codes, 4, 64), _pack(codes >> 4, 2, 32), scales, units[:, :1])
    fifth = [_pack(codes >> 4, 1, 32)] if kind == Type.Q5_K else []
    return _join(rows, units, _six_bits(scales, minimums), *fifth, _pack(codes, 4, 32))


def _from_integers(weight: QuantizedWeight, kind: Type) -> Bytes:
    """To a type whose blocks of 32 have an fp16 scale, and perhaps an offset."""
    bits, groups = CODE_BITS[kind], weight.codes.view(*weight.scales.shape, -1)
    offsets = _offsets(weight, kind)
    codes = (groups - weight.zeros[..., None] if offsets is None else groups).view(-1, BLOCK)
    repeats = len(codes) // weight.scales.numel()
    floats = (each for each in (weight.scales, offsets) if each is not None)
    fields = [each.half().reshape(-1, 1).repeat_interleave(repeats, 0) for each in floats]
    if bits == 8:
        return _join(len(groups), *fields, codes)
    codes = codes.view(torch.uint8) + (1 << bits - 1)
    fifth = [_pack(codes >> 4, 1, 1)] if bits == 5 else []
    return _join(len(groups), *fields, *fifth, _pack(codes, 4, 16))


def _offsets(weight: QuantizedWeight, kind: Type) -> Tensor | None:
    """The value of each group's lowest code, for the types that store it."""
    if kind not in (Type.Q4_1, Type.Q5_1):
        return None
    lowest = (weight.scheme.number.low - weight.zeros) * weight.scales.float()
    return lowest if weight.offsets is None else lowest + weight.offsets


def _moved(weight: QuantizedWeight, kind: Type) -> float:
    scales, (low, high) = weight.scales.float(), weight.scheme.code_range
    reach = -low if weight.scheme.symmetric else high - low
    moved = (scales.half() - scales).abs() * reach
    if (offsets := _offsets(weight, kind)) is not None:
        moved += (offsets.half() - offsets).abs()
    # The step of a dead group may be far below fp16's range, and does not matter.
    steps = scales.abs().clamp(min=1e-3 * scales.abs().mean().item() + 1e-30)
    return (moved / steps).max().item()


def from_codes(weight: QuantizedWeight, kind: Type) -> tuple[Bytes, float]:
    """Also the most that fp16 scales and offsets move a weight, in steps of its group."""
    codes, low = weight.codes, int(weight.scheme.number.low)
    if kind == Type.MXFP4:
        return from_mxfp4(FP4.pack(codes), exponents_of(weight.scales)), 0
    if kind == Type.NVFP4:
        return _from_nvfp4(weight), 0
    if kind in CODE_BITS:
        return _from_integers(weight, kind), _moved(weight, kind)
    if weight.scheme.is_k_quant:
        return _from_k_quant(codes, SuperScales.of(weight), kind, low), 0
    repeats = codes.shape[1] // SUPER_BLOCK // weight.scales.shape[1]
    units = weight.scales.half().repeat_interleave(repeats, 1)[..., None].expand(-1, -1, 2)
    ones = torch.ones(len(codes), codes.shape[1] // 16)
    return _from_k_quant(codes, SuperScales(units, ones, 0 * ones), kind, low), _moved(weight, kind)


def _q6_k(rows: Tensor) -> Bytes:
    """The gguf package only reads this type."""
    x = rows.reshape(-1, 16, 16)
    wanted = peak(x) / -32
    unit = (peak(wanted)[:, None] / -128).half()
    scales = (wanted / unit).nan_to_num(0, 0, 0).round().clamp(-128, 127)
    codes = (x / (scales * unit)[..., None]).nan_to_num(0, 0, 0).round().clamp(-32, 31)
    parts = SuperScales(unit.expand(-1, 2), scales, 0 * scales)
    return _from_k_quant(codes.view(rows.shape), parts, Type.Q6_K, -32)


def from_floats(values: Tensor, kind: Type) -> Bytes:
    values = torch.atleast_2d(values)
    for dtype, float_type in FLOAT_TYPES.items():
        if kind == float_type:
            return _join(len(values), values.to(dtype))
    pieces = (rows.float() for rows in torch.split(values, _ROWS))
    if kind == Type.Q6_K:
        return np.concatenate([_q6_k(rows) for rows in pieces])
    return np.concatenate([gguf.quantize(rows.numpy(), kind) for rows in pieces])

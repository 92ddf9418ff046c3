"""From packing.py's words to 16-bit weights, by masks: conversion instructions are slow.

An integer code becomes the low bits of a float that counts in ones. Its zero point is stored in
the same way, so their difference is exact. A float code's bits are laid over a wider float's.
"""

import torch
import triton
import triton.language as tl

from quantkit.kernels.gpu.packing import exponent


def decoding_ptx(form: str, bits: int, half: torch.dtype) -> str | None:
    """The last step of `decode` on pairs. For integers, three instructions in place of six."""
    if (form, half) == ("fp4", torch.bfloat16):
        return "{.reg .b32 c; mov.b32 c, 0x80008000; fma.rn.bf16x2 $0, $1, $2, c;}"
    if not form.startswith("int") or (bits, half) == (8, torch.bfloat16):
        return None
    mask, ones = ((1 << bits) - 1) * 0x10001, exponent(bits, half) * 0x10001
    if half == torch.float16:
        scale = "sub.f16x2 d, d, $2; mul.f16x2 $0, d, $3;"
    else:  # before sm_90 there is only fma: with -1.0, then with -0.0
        scale = (
            "mov.b32 c, 0xBF80BF80; fma.rn.bf16x2 d, $2, c, d; "
            "mov.b32 c, 0x80008000; fma.rn.bf16x2 $0, d, $3, c;"
        )
    return f"{{.reg .b32 c, d; lop3.b32 d, $1, {mask:#x}, {ones:#x}, 0xEA; {scale}}}"


@triton.jit
def _fields(rows: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A plane, as [outputs, 16, 4]. Each has two codes, in the lowest bits of its halves."""
    fields = tl.load(rows[:, None] + tl.arange(0, 4 * BITS)[None, :])
    for i in tl.static_range(4):
        if 8 >> i >= BITS:
            fields = tl.join(fields, fields >> (8 >> i))
    OUTPUTS: tl.constexpr = rows.shape[0]
    fields = tl.permute(tl.reshape(fields, (OUTPUTS, 4, BITS, 16 // BITS)), (0, 3, 2, 1))
    return tl.reshape(fields, (OUTPUTS, 16, 4))


@triton.jit
def _by_group(fields: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    codes = tl.join(fields.to(tl.int16), (fields >> 16).to(tl.int16))
    return tl.reshape(codes, (fields.shape[0], GROUPS, 128 // GROUPS))


@triton.jit
def _upper_half(groups: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return (groups >> 16).to(tl.int16).to(HALF, bitcast=True)


@triton.jit
def _decode_fp4(
    fields: tl.tensor, groups: tl.tensor, HALF: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """In bfloat16 a code is 2**112 times smaller than in float16, and a scale that much larger."""
    groups = tl.join(groups, groups >> 16)
    groups = tl.join(groups, groups >> 8) & 0xFF
    groups = tl.reshape(groups, (groups.shape[0], 4 * groups.shape[1], 1))
    if HALF.is_fp16():
        sizes, scales = (fields << 9) & 0x0E000E00, groups.to(tl.int16) << 7
    else:
        sizes, scales = (fields << 6) & 0x01C001C0, (groups.to(tl.int16) << 4) | 0x7000
    codes = _by_group(((fields << 12) & -0x7FFF8000) | sizes, groups.shape[1])
    codes, scales = codes.to(HALF, bitcast=True), scales.to(HALF, bitcast=True)
    if PTX is not None:
        weights = tl.inline_asm_elementwise(
            PTX, "=r,r,r", [codes, scales], scales.dtype, is_pure=True, pack=2
        )
    else:
        weights = codes * scales
    return weights


@triton.jit
def _decode_integers(
    fields: tl.tensor, groups: tl.tensor, BITS: tl.constexpr, HALF: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    codes = _by_group(fields, groups.shape[1])
    zeros, scales = groups.to(tl.int16), _upper_half(groups, HALF)
    if PTX is not None:
        weights = tl.inline_asm_elementwise(
            PTX, "=r,r,r,r", [codes, zeros, scales], scales.dtype, is_pure=True, pack=2
        )
    else:
        RAW: tl.constexpr = HALF if BITS < 8 else tl.float16
        ones: tl.constexpr = 0x6400 if RAW.is_fp16() else 0x4300
        codes = ((codes & (1 << BITS) - 1) | ones).to(RAW, bitcast=True)
        weights = (codes - zeros.to(RAW, bitcast=True)).to(HALF) * scales
    return weights


@triton.jit
def decode(
    words: tl.tensor,
    groups: tl.tensor,
    output: tl.tensor,
    FORM: tl.constexpr,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
    HALF: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """[outputs, 128]. `words` and `groups` point at one run of all outputs.

    It reads only loads and constants. That lets the compiler load the words straight into the
    threads that multiply them, and the reshaping then moves nothing.
    """
    LOW: tl.constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
    fields = _fields(words + output * (4 * BITS), LOW)
    if BITS > LOW:
        high = _fields(words + 4 * LOW + output * (4 * BITS), BITS - LOW)
        MASK: tl.constexpr = ((1 << LOW) - 1) * 0x10001
        fields = (fields & MASK) | ((high << LOW) & ~MASK)
    if groups is not None:
        places = output[:, None] * GROUPS + tl.arange(0, GROUPS)[None, :]
        own = tl.load(groups + places)[:, :, None]
    if FORM == "fp4":
        weights = _decode_fp4(fields, own, HALF, PTX)
    elif FORM == "fp8":  # the sign, then the rest one bit lower, make a float16
        fields = ((fields << 8) & -0x7FFF8000) | ((fields << 7) & 0x3F803F80)
        weights = _by_group(fields, max(GROUPS, 1)).to(tl.float16, bitcast=True).to(HALF)
        if groups is not None:
            weights *= _upper_half(own, HALF)
    else:
        weights = _decode_integers(fields, own, BITS, HALF, PTX)
    return tl.reshape(weights, (output.shape[0], 128))

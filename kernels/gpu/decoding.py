"""From packing.py's words to 16-bit weights, by masks: conversion instructions are slow.

An integer code becomes the low bits of a float that counts in ones. Its zero point is stored in
the same way, so their difference is exact.
"""

import torch
import triton
import triton.language as tl

from quantkit.kernels.gpu.packing import Form, exponent


def decoding_ptx(form: Form, half: torch.dtype) -> str | None:
    """The last step of `decode` in three instructions a pair. The compiler's own takes six."""
    if form != "int4" and (form, half) != ("int8", torch.float16):
        return None
    mask, ones = 0x000F000F if form == "int4" else 0x00FF00FF, exponent(form, half) * 0x10001
    if half == torch.float16:
        scale = "sub.f16x2 d, d, $2; mul.f16x2 $0, d, $3;"
    else:  # before sm_90 there is only fma: with -1.0, then with -0.0
        scale = (
            "mov.b32 c, 0xBF80BF80; fma.rn.bf16x2 d, $2, c, d; "
            "mov.b32 c, 0x80008000; fma.rn.bf16x2 $0, d, $3, c;"
        )
    return f"{{.reg .b32 c, d; lop3.b32 d, $1, {mask:#x}, {ones:#x}, 0xEA; {scale}}}"


@triton.jit
def decode(
    words: tl.tensor, groups: tl.tensor, FORM: tl.constexpr, HALF: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """[outputs, words] to [outputs, 128].

    It reads only loads and constants. That lets the compiler load `words` straight into the
    threads that multiply them, and the reshaping then moves nothing.
    """
    OUTPUTS: tl.constexpr = words.shape[0]
    FIELDS: tl.constexpr = 64 // words.shape[1]  # codes in half a word
    if FORM == "int4":
        fields = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
    elif FORM == "int8":
        fields = tl.join(words, words >> 8)
    else:  # the sign, then the rest one bit lower, make a float16
        fields = tl.join(words << 8, words)
        fields = (fields & -0x7FFF8000) | ((fields >> 1) & 0x3F803F80)
    fields = tl.permute(tl.reshape(fields, (OUTPUTS, 4, 16 // FIELDS, FIELDS)), (0, 3, 2, 1))
    codes = tl.join(fields.to(tl.int16), (fields >> 16).to(tl.int16))
    if FORM == "fp8":
        weights = codes.to(tl.float16, bitcast=True).to(HALF)
    else:
        codes = tl.reshape(codes, (OUTPUTS, groups.shape[1], 128 // groups.shape[1]))
        zeros = groups.to(tl.int16)[:, :, None]
        scales = (groups >> 16).to(tl.int16).to(HALF, bitcast=True)[:, :, None]
        if PTX is not None:
            weights = tl.inline_asm_elementwise(
                PTX, "=r,r,r,r", [codes, zeros, scales], scales.dtype, is_pure=True, pack=2
            )
        else:
            RAW: tl.constexpr = HALF if FORM == "int4" else tl.float16
            MASK: tl.constexpr = 0xF if FORM == "int4" else 0xFF
            ones: tl.constexpr = 0x6400 if RAW.is_fp16() else 0x4300
            codes = ((codes & MASK) | ones).to(RAW, bitcast=True)
            weights = (codes - zeros.to(RAW, bitcast=True)).to(HALF) * scales
    return tl.reshape(weights, (OUTPUTS, 128))

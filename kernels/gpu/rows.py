"""One kernel for all that is done a row at a time: lookups, norms, activations, sums, rounding."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.formats.numbers.fp8 import FP8
from quantkit.formats.table import PackedTable
from quantkit.kernels.gpu.dispatch import Routes, expert_of, route_arguments
from quantkit.kernels.gpu.fusion import Rounding
from quantkit.kernels.gpu.launch import Launch, take_turn
from quantkit.kernels.gpu.numeric import (
    activate,
    activate_gated,
    activation_arguments,
    encode_fp8,
    round_to_fp8,
    round_to_int8,
    soft_cap,
)
from quantkit.kernels.gpu.target import Target, ceil_div, power_of_two
from quantkit.models.layers import Activation, ActivationFunction, Norm

_RUN = 1024  # channels of a program that needs no whole row


@triton.jit
def _read_codes(
    row: tl.tensor, column: tl.tensor, mask: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """Signed codes, from the bytes of a packed table's row. One may lie across two."""
    start = column * BITS
    low = tl.load(row + start // 8, mask, 0).to(tl.int32)
    high = tl.load(row + (start + BITS - 1) // 8, mask, 0).to(tl.int32)
    return (((low | high << 8) >> start % 8) & (1 << BITS) - 1) - (1 << BITS - 1)


@triton.jit
def row_op(
    x: tl.tensor,
    index: tl.tensor,
    table_scales: tl.tensor,  # if `x` is a packed table
    table_zeros: tl.tensor,
    channels: tl.tensor,  # of `x`, for each of `out`
    gain: tl.tensor,
    bias: tl.tensor,
    factor: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    cap: tl.tensor,
    input_scale: tl.tensor,
    expert_scales: tl.tensor,  # in place of `input_scale`, where the rows are choices of `routes`
    routes: tl.tensor,
    X_STRIDE: tl.constexpr,
    TABLE_BITS: tl.constexpr,
    TABLE_GROUPS: tl.constexpr,
    FACTOR_STRIDE: tl.constexpr,
    Y_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ROUTES_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,  # channels of one program
    LANES: tl.constexpr,  # the same, as a power of two
    GROUPS: tl.constexpr,  # runs that have gains of their own
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    GATE: tl.constexpr,  # the activation of `factor`
    FACTOR_FIRST: tl.constexpr,  # it comes before the norm
    GRID: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A step whose arguments are None is left out."""
    row, lane = tl.program_id(0), tl.arange(0, LANES)
    column = tl.program_id(1) * RUN + lane
    mask = (lane < RUN) & (column < WIDTH)
    read = column if channels is None else tl.load(channels + column, mask, 0)
    take_turn(EARLY)
    if index is None:
        x += row * X_STRIDE
    else:
        entry = tl.load(index + row).to(tl.int64)
        x += entry * X_STRIDE
    if table_scales is None:
        values = tl.load(x + read, mask, 0.0).to(tl.float32)
    else:
        codes = _read_codes(x, column, mask, TABLE_BITS)
        group = entry * TABLE_GROUPS + column // (WIDTH // TABLE_GROUPS)
        if table_zeros is not None:
            codes -= tl.load(table_zeros + group, mask, 0)
        values = codes.to(tl.float32) * tl.load(table_scales + group, mask, 0.0).to(tl.float32)
    if GATED:
        up = tl.load(x + WIDTH + column, mask, 0.0)
        values = activate_gated(values, up, ACTIVATION, LIMIT, ALPHA)
    elif ACTIVATION is not None:
        values = activate(values, ACTIVATION)
    if factor is not None:
        factors = tl.load(factor + row * FACTOR_STRIDE + column, mask, 0.0)
        if GATE is not None:
            factors = activate(factors, GATE)
        if FACTOR_FIRST:
            values *= factors
    if gain is not None:
        own = tl.program_id(1) % GROUPS * RUN + lane
        gains = tl.load(gain + own, mask, 0.0)
        if bias is not None:
            values = tl.where(mask, values - tl.sum(values) / RUN, 0.0)
        values = values * tl.rsqrt(tl.sum(values * values) / RUN + eps) * gains
        if bias is not None:
            values += tl.load(bias + own, mask, 0.0)
    if scale is not None:
        values = values * scale + shift
    if cap is not None:
        values = soft_cap(values, cap)
    if factor is not None and not FACTOR_FIRST:
        values *= factors
    if y is not None:
        values += tl.load(y + row * Y_STRIDE + column, mask, 0.0)
    if GRID is not None:
        if expert_scales is not None:
            expert = expert_of(routes, row, True, ROUTES_STRIDE, TOP_K, EXPERTS)
            step = tl.load(expert_scales + expert)
        elif input_scale is None:
            HIGH: tl.constexpr = 127.0 if GRID == "int" else 448.0
            step = tl.maximum(tl.div_rn(tl.max(tl.where(mask, tl.abs(values), 0.0)), HIGH), 1e-30)
        else:
            step = input_scale
        tl.store(out_scales + row, step)
        values = tl.div_rn(values, step)  # `/` is approximate, and would move ties
        values = round_to_int8(values) if GRID == "int" else round_to_fp8(values)
        if out.dtype.element_ty == tl.uint8:
            values = encode_fp8(values)
    tl.store(out + row * OUT_STRIDE + column, values.to(out.dtype.element_ty), mask)


def _source_arguments(x: Tensor | PackedTable) -> dict[str, Any]:
    table = x if isinstance(x, PackedTable) else None
    matrix = x.words.view(torch.uint8) if isinstance(x, PackedTable) else x
    return {
        "x": matrix,
        "X_STRIDE": matrix.stride(0),
        "table_scales": table and table.scales,
        "table_zeros": table and table.zeros,
        "TABLE_BITS": table and table.scheme.bits,
        "TABLE_GROUPS": table and table.scales.shape[1],
    }


def launch_rows(
    target: Target,
    x: Tensor | PackedTable,
    out: Tensor,
    rows: int,
    *,
    index: Tensor | None = None,
    channels: Tensor | None = None,
    activation: Activation | None = None,
    norm: Norm | None = None,
    gain: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    shift: float | None = None,
    cap: float | None = None,
    factor: Tensor | None = None,
    gate: ActivationFunction | None = None,
    factor_first: bool = False,
    y: Tensor | None = None,
    rounding: Rounding | None = None,
    out_scales: Tensor | None = None,
    expert_scales: Tensor | None = None,
    routes: Routes | None = None,
) -> Launch:
    width, grid = out.shape[1], rounding and rounding.grid
    run = norm.width // norm.groups if norm else width if grid else min(width, _RUN)
    lanes = power_of_two(run)
    arguments: dict[str, Any] = {
        **_source_arguments(x),
        "index": index,
        "channels": channels,
        "gain": gain,
        "bias": bias,
        "factor": factor,
        "y": y,
        "out": out.view(torch.uint8) if out.dtype == FP8.dtype else out,
        "out_scales": out_scales,
        "eps": norm and float(norm.eps),
        "scale": None if scale is None else float(scale),
        "shift": None if shift is None else float(shift),
        "cap": None if cap is None else float(cap),
        "input_scale": rounding and rounding.input_scale,
        "expert_scales": expert_scales,
        "FACTOR_STRIDE": 0 if factor is None else factor.stride(0),
        "Y_STRIDE": 0 if y is None else y.stride(0),
        "OUT_STRIDE": out.stride(0),
        "WIDTH": width,
        "RUN": run,
        "LANES": lanes,
        "GROUPS": norm.groups if norm else 1,
        "GATE": gate,
        "FACTOR_FIRST": factor_first,
        "GRID": grid,
        "num_warps": min(max(lanes // 256, 1), 16),
        **activation_arguments(activation),
        **route_arguments(routes),
    }
    return Launch(row_op, (rows, ceil_div(width, run)), arguments | target.early_start)

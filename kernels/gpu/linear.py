"""The one matrix product: decode, multiply, then scale, bias, activation and residual.

It computes the transpose, weights times inputs. Hopper takes only the left operand from registers,
where decoded weights are, and that operand has at least 64 rows, which a decoding batch has not.

With `routes` it is a grouped product: each tile takes the weights of one expert, and the rows that
dispatch.py finds for it. Its results are stored by choice.
"""

import triton
import triton.language as tl

from quantkit.kernels.gpu.decoding import decode
from quantkit.kernels.gpu.dispatch import find_tile
from quantkit.kernels.gpu.launch import take_turn
from quantkit.kernels.gpu.numeric import activate, activate_gated


@triton.jit
def _load_run(
    pointers: tl.tensor, mask: tl.tensor, left: tl.tensor, RAGGED: tl.constexpr
) -> tl.tensor:
    """A [rows, inputs] tile, of which only `left` inputs may exist."""
    if RAGGED:
        mask = mask & (tl.arange(0, pointers.shape[1])[None, :] < left)
    return tl.load(pointers, mask, 0.0)


@triton.jit(do_not_specialize=["rows"])
def linear(
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    groups: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    routes: tl.tensor,
    live: tl.tensor,
    tiles: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    X_STRIDE: tl.constexpr,
    Y_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ROUTES_STRIDE: tl.constexpr,
    WEIGHTS_STRIDE: tl.constexpr,  # from one expert to the next
    GROUPS_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    READERS: tl.constexpr,  # consecutive choices that read one row of `x`
    FORM: tl.constexpr,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,  # words of `groups` in a run
    INPUTS: tl.constexpr,
    PADDED: tl.constexpr,  # outputs of `weights`
    WIDTH: tl.constexpr,  # of `out`
    HEAD_OUTPUTS: tl.constexpr,  # if set, each run of so many outputs has INPUTS of its own in `x`
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    SUM: tl.constexpr,  # the type of the sums
    ROWS: tl.constexpr,  # a tile is ROWS by OUTPUTS, and takes DEPTH inputs a step
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,  # programs that share a tile's inputs
    TMA: tl.constexpr,  # `x` and `weights` are tensor descriptors
    PTX: tl.constexpr,  # see decoding.py
    EARLY: tl.constexpr,
) -> None:
    first_row, first_output = tl.program_id(0) * ROWS, tl.program_id(1) * OUTPUTS
    row, output = first_row + tl.arange(0, ROWS), first_output + tl.arange(0, OUTPUTS)
    present = row[:, None] < rows
    STEPS: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH // SPLITS
    RAGGED: tl.constexpr = INPUTS % DEPTH != 0
    first_step = tl.program_id(2) * STEPS
    depth = tl.arange(0, DEPTH)[None, :]

    if HEAD_OUTPUTS is not None:
        x += first_output // HEAD_OUTPUTS * INPUTS

    take_turn(EARLY)
    x_row, channel = row, output  # in `x` and its scales, and in `scales` and `bias`
    if routes is not None:
        busy, expert, row, exists = find_tile(
            routes, live, tiles, order, rows, ROUTES_STRIDE, TOP_K, EXPERTS, ROWS
        )
        if not busy:
            return
        present, x_row, channel = exists[:, None], row // READERS, expert * PADDED + output
        weights += expert.to(tl.int64) * WEIGHTS_STRIDE
        if groups is not None:
            groups += expert.to(tl.int64) * GROUPS_STRIDE
    sums = tl.zeros((OUTPUTS, ROWS), SUM)
    for i in range(STEPS):
        step = first_step + i
        start = step * DEPTH
        if TMA:
            inputs, matrix = x.load([first_row, start]), weights.load([first_output, start])
        else:
            inputs = _load_run(
                x + start + (x_row[:, None] * X_STRIDE + depth), present, INPUTS - start, RAGGED
            )
            if FORM == "plain":
                STRIDE: tl.constexpr = (INPUTS + 15) // 16 * 16
                tile = weights + first_output.to(tl.int64) * STRIDE + start
                within = tl.arange(0, OUTPUTS)[:, None] * STRIDE + depth
                matrix = _load_run(tile + within, depth >= 0, STRIDE - start, RAGGED)
            else:
                words, own = weights + step * (PADDED * 4 * BITS), groups
                if groups is not None:
                    own += step * (PADDED * GROUPS)
                matrix = decode(words, own, output, FORM, BITS, GROUPS, inputs.dtype, PTX)
        if inputs.dtype == tl.float32:
            sums = tl.dot(matrix, tl.trans(inputs), sums, input_precision="tf32x3")
        elif inputs.dtype == tl.float8e4nv:  # tensor cores sum it in 14 bits, so hand over often
            sums = tl.dot(matrix, tl.trans(inputs), sums, max_num_imprecise_acc=128)
        else:
            sums = tl.dot(matrix, tl.trans(inputs), sums, out_dtype=SUM)
    result = tl.trans(sums).to(tl.float32)

    last = True
    if SPLITS > 1:
        # The last program to arrive adds the parts, in one order, so results repeat.
        tile_id = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        parts = partials + tile_id * (SPLITS * ROWS * OUTPUTS)
        parts += tl.arange(0, ROWS)[:, None] * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
        tl.store(parts + tl.program_id(2) * (ROWS * OUTPUTS), result, present)
        tl.debug_barrier()  # one thread announces the stores of all
        last = tl.atomic_add(arrivals + tile_id, 1, sem="acq_rel") == SPLITS - 1
    if last:
        if SPLITS > 1:
            tl.store(arrivals + tile_id, 0)
            result = tl.load(parts, present, 0.0, cache_modifier=".cg")
            for split in tl.static_range(1, SPLITS):
                part = parts + split * (ROWS * OUTPUTS)
                result += tl.load(part, present, 0.0, cache_modifier=".cg")
        if scales is not None:
            result *= tl.load(scales + channel)[None, :]
        if x_scales is not None:
            result *= tl.load(x_scales + x_row[:, None], present, 0.0)
        if bias is not None:
            result += tl.load(bias + channel)[None, :]
        values = _activated(result, ACTIVATION, GATED, LIMIT, ALPHA)
        COLUMNS: tl.constexpr = values.shape[1]
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        mask = present & (column < WIDTH)
        if y is not None:
            values += tl.load(y + row[:, None] * Y_STRIDE + column, mask, 0.0)
        tl.store(out + row[:, None] * OUT_STRIDE + column, values.to(out.dtype.element_ty), mask)


@triton.jit
def _activated(
    result: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
) -> tl.tensor:
    if GATED:
        ROWS: tl.constexpr = result.shape[0]
        COLUMNS: tl.constexpr = result.shape[1] // 2
        eights = tl.reshape(result, (ROWS, COLUMNS // 8, 2, 8))
        gate, up = tl.split(tl.permute(eights, (0, 1, 3, 2)))
        result = tl.reshape(activate_gated(gate, up, ACTIVATION, LIMIT, ALPHA), (ROWS, COLUMNS))
    elif ACTIVATION is not None:
        result = activate(result, ACTIVATION)
    return result

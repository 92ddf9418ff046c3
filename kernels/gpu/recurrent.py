"""The convolution and the linear recurrence, whose states are paged in the KV pool.

The tasks are those of scans.py, and the layout is that of state_layout.py. A chunk may save over
its source, so one program does all the reading and saving of some columns of a chunk's state.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from quantkit.kernels.gpu.cache import PagedCache
from quantkit.kernels.gpu.launch import Launch, take_turn
from quantkit.kernels.gpu.numeric import activate, softplus
from quantkit.kernels.gpu.scans import SCAN_TILE, SCAN_WORDS, most_tiles
from quantkit.kernels.gpu.step import Shape, Step
from quantkit.kernels.gpu.target import Target, ceil_div, power_of_two
from quantkit.models.layers import Convolution, Recurrence, Stateful

_TILE, _WORDS = tl.constexpr(SCAN_TILE), tl.constexpr(SCAN_WORDS)
_CHANNELS = 128  # of one program of a convolution
_WARP_CELLS = 2048  # of a recurrence's state: 64 registers a thread
_LONG = 8  # tokens a chunk, beyond which a recurrence waits for arithmetic and not for memory


@triton.jit
def _read_scan(scans: tl.tensor) -> tuple[tl.tensor, ...]:
    scan = scans + tl.program_id(1) * _WORDS
    tokens, first, row = tl.load(scan), tl.load(scan + 1), tl.load(scan + 2)
    return tokens, first, row, tl.load(scan + 3), tl.load(scan + 4), tl.load(scan + 5)


@triton.jit
def _place(
    places: tl.tensor, column: tl.tensor, present: tl.tensor, PIECE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Which of a state's blocks has each column of a matrix, and where in it the column starts."""
    place = places + 2 * (column // PIECE)
    offset = tl.load(place + 1, present, 0) // 4 * 4  # it is aligned, and now the compiler knows
    return tl.load(place, present, 0), offset + column % PIECE


@triton.jit
def _block_start(listed: tl.tensor, present: tl.tensor, BLOCK_STRIDE: tl.constexpr) -> tl.tensor:
    return tl.load(listed, present, 0).to(tl.int64) * BLOCK_STRIDE


@triton.jit
def _inputs(
    x: tl.tensor,
    before: tl.tuple,
    token: tl.tensor,
    mask: tl.tensor,
    X_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Of a column of a chunk's tokens. Those before its first are in its source."""
    values = tl.load(x + token * X_STRIDE, mask & (token >= 0), 0.0)
    for i in tl.static_range(len(before)):
        values = tl.where(token == i - len(before), before[i], values)
    return values


@triton.jit
def convolve(
    x: tl.tensor,
    weight: tl.tensor,  # [taps, channels]
    bias: tl.tensor,
    out: tl.tensor,
    scans: tl.tensor,
    tables: tl.tensor,
    pool: tl.tensor,
    places: tl.tensor,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    PIECE: tl.constexpr,  # columns
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,  # inputs in the state: one fewer than the taps
    KEPT_LANES: tl.constexpr,
    SILU: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Only a chunk's first tile reaches back to the source, so it makes all the chunk's saves."""
    tokens, first, row, source, saves, save_count = _read_scan(scans)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    present = column < WIDTH
    which, offset = _place(places, column, present, PIECE)
    resumed = column < tl.where(source >= 0 and first == 0, WIDTH, 0)
    state = pool + _block_start(tables + source + which, resumed, BLOCK_STRIDE) + offset
    take_turn(EARLY)
    if tokens == 0:
        return
    before: tl.tuple = ()
    for i in tl.static_range(KEPT):
        before += (tl.load(state + i * PIECE, resumed, 0.0),)
    x += row * X_STRIDE + column
    token = first + tl.arange(0, _TILE)[:, None]
    mask = present & (token < tokens)
    y = tl.zeros((_TILE, COLUMNS), tl.float32)
    if bias is not None:
        y += tl.load(bias + column, present, 0.0)
    for tap in tl.static_range(KEPT + 1):
        weights = tl.load(weight + tap * WIDTH + column, present, 0.0)
        y += _inputs(x, before, token + (tap - KEPT), mask, X_STRIDE) * weights
    if SILU:
        y = activate(y, "silu")
    tl.store(out + (row + token) * OUT_STRIDE + column, y, mask)

    tl.debug_barrier()  # every thread has read the source
    slot = tl.arange(0, KEPT_LANES)[:, None]
    held = present & (slot < KEPT)
    for save in range(tl.where(first == 0, save_count, 0)):
        after, listed = tl.load(tables + saves + 2 * save), tl.load(tables + saves + 2 * save + 1)
        saved = pool + _block_start(tables + listed + which, present, BLOCK_STRIDE) + offset
        tl.store(
            saved + slot * PIECE, _inputs(x, before, after - KEPT + slot, held, X_STRIDE), held
        )


@triton.jit
def recur(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    gates: tl.tensor,
    log_rate: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,  # None under the delta rule
    out: tl.tensor,
    scans: tl.tensor,
    tables: tl.tensor,
    pool: tl.tensor,
    places: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    PIECE: tl.constexpr,  # columns
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # heads for each key head
    KEY_DIM: tl.constexpr,
    LANES: tl.constexpr,  # the same, as a power of two
    VALUE_DIM: tl.constexpr,
    DELTA: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program keeps some columns of one head's state in registers, through a whole chunk."""
    tokens, first, row, source, saves, save_count = _read_scan(scans)
    STRIPS: tl.constexpr = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    head, lane = tl.program_id(0) // STRIPS, tl.arange(0, LANES)[:, None]
    column = tl.program_id(0) % STRIPS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    present, keyed = column < VALUE_DIM, lane < KEY_DIM
    places += 2 * head * ((VALUE_DIM + PIECE - 1) // PIECE)
    which, offset = _place(places, column, present, PIECE)
    cells, resumed = offset + lane * PIECE, column < tl.where(source >= 0, VALUE_DIM, 0)
    block = _block_start(tables + source + which, resumed, BLOCK_STRIDE)
    rate, bias = -tl.exp(tl.load(log_rate + head)), tl.load(step_bias + head)
    if skip is not None:
        skip = tl.load(skip + head)
    take_turn(EARLY)
    if tokens == 0 or first > 0:
        return
    state = tl.load(pool + block + cells, resumed & keyed, 0.0)
    key, value = head // GROUP * KEY_DIM + lane, head * VALUE_DIM + column
    gates += head + tl.zeros((1, 1), tl.int32)  # only a tensor is loaded ahead
    start = row
    for save in range(save_count + 1):  # the last turn takes any tokens after the last save
        saving = save < save_count
        stop = row + tl.load(tables + saves + 2 * save, saving, tokens)
        listed = tl.load(tables + saves + 2 * save + 1, saving, 0)
        block = _block_start(tables + listed + which, present, BLOCK_STRIDE)
        for at in tl.range(start, stop, num_stages=4):
            keys = tl.load(k + at * K_STRIDE + key, keyed, 0.0)
            queries = tl.load(q + at * Q_STRIDE + key, keyed, 0.0)
            values = tl.load(v + at * V_STRIDE + value, present, 0.0)
            step = softplus(tl.load(gates + at * GATES_STRIDE) + bias)
            step = tl.minimum(tl.maximum(step, least_step), most_step)
            state *= tl.exp(rate * step)
            if DELTA:
                strength = activate(tl.load(gates + at * GATES_STRIDE + HEADS), "sigmoid")
                update = strength * (values - tl.sum(state * keys, 0, keep_dims=True))
            else:
                update = step * values
            state += keys * update
            y = tl.sum(state * queries, 0, keep_dims=True)
            if skip is not None:
                y += skip * values
            tl.store(out + at * OUT_STRIDE + value, y, present)
        if saving:
            tl.store(pool + block + cells, state, present & keyed)
        start = stop


def _arguments(
    target: Target, cache: PagedCache, step: Step, layer: Stateful, **matrices: Tensor
) -> dict[str, Any]:
    strides = {f"{name.upper()}_STRIDE": x.stride(0) for name, x in matrices.items()}
    lists = {"scans": step.scans, "tables": step.tables}
    return matrices | strides | lists | cache.state_arguments(layer) | target.early_start


def launch_convolve(
    target: Target,
    cache: PagedCache,
    step: Step,
    out: Tensor,
    shape: Shape,
    *,
    convolution: Convolution,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Launch:
    width, kept = convolution.width, convolution.taps - 1
    columns = min(power_of_two(width), _CHANNELS)
    arguments = _arguments(target, cache, step, convolution, x=x, out=out) | {
        "weight": weight,
        "bias": bias,
        "WIDTH": width,
        "KEPT": kept,
        "KEPT_LANES": power_of_two(kept),
        "SILU": convolution.silu,
        "COLUMNS": columns,
        "num_warps": 4,
    }
    grid = ceil_div(width, columns), most_tiles(shape.rows, shape.chunks)
    return Launch(convolve, grid, arguments)


def launch_recur(
    target: Target,
    cache: PagedCache,
    step: Step,
    out: Tensor,
    shape: Shape,
    *,
    recurrence: Recurrence,
    x: Tensor,
    y: Tensor,
    values: Tensor,
    gates: Tensor,
    log_rate: Tensor,
    step_bias: Tensor,
    skip: Tensor | None = None,
) -> Launch:
    """A program is one warp where it can be, whose sums over keys then need no barrier."""
    layer, lanes = recurrence, power_of_two(recurrence.key_dim)
    columns = max(_WARP_CELLS // lanes, layer.piece_columns)
    warps = layer.heads * lanes * layer.value_dim // _WARP_CELLS
    if shape.rows > _LONG * shape.chunks and warps <= 2 * target.multiprocessors:
        columns //= 2  # a multiprocessor runs four warps at once, and each token waits for the last
    columns = min(columns, power_of_two(layer.value_dim))
    arguments = _arguments(target, cache, step, layer, q=x, k=y, v=values, gates=gates, out=out) | {
        "log_rate": log_rate,
        "step_bias": step_bias,
        "skip": skip,
        "least_step": float(layer.step_limits[0]),
        "most_step": float(layer.step_limits[1]),
        "HEADS": layer.heads,
        "GROUP": layer.heads // layer.key_heads,
        "KEY_DIM": layer.key_dim,
        "LANES": lanes,
        "VALUE_DIM": layer.value_dim,
        "DELTA": layer.delta,
        "COLUMNS": columns,
        "num_warps": ceil_div(lanes * columns, _WARP_CELLS),
    }
    grid = layer.heads * ceil_div(layer.value_dim, columns), shape.chunks
    return Launch(recur, grid, arguments)

"""FlashAttention over the paged cache: a tile of queries meets its keys a tile at a time.

Scores are in powers of two. The tasks are those of tasks.py, and the layout is that of cache.py.
"""

import triton
import triton.language as tl

from quantkit.kernels.gpu import numeric
from quantkit.kernels.gpu.cache import TOKENS
from quantkit.kernels.gpu.launch import take_turn
from quantkit.kernels.gpu.tasks import TASK_WORDS

_TASK_WORDS = tl.constexpr(TASK_WORDS)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _read_task(tasks: tl.tensor) -> tuple[tl.tensor, ...]:
    task = tasks + tl.program_id(1) * _TASK_WORDS
    return (
        tl.load(task),
        tl.load(task + 1),
        tl.load(task + 2),
        tl.load(task + 3),
        tl.load(task + 4),
        tl.load(task + 5),
        tl.load(task + 6),
    )


@triton.jit
def _load_vectors(
    pointers: tl.tensor, mask: tl.tensor, KIND: tl.constexpr, NATIVE_FP8: tl.constexpr
) -> tl.tensor:
    """In float16, before their scales."""
    x = tl.load(pointers, mask, 0)
    if KIND == "fp8":
        x = numeric.decode_fp8(x, NATIVE_FP8)
    elif KIND == "int8":  # as the low bits of 8.0, which count in 128ths
        x = (x.to(tl.uint16) | 0x4800).to(tl.float16, bitcast=True) - 9.0
    return x


@triton.jit(do_not_specialize=["layer_group"])
def attend(
    q: tl.tensor,
    absorbed: tl.tensor,  # in latent attention, the part of the queries that meets the values
    out: tl.tensor,
    tasks: tl.tensor,
    tables: tl.tensor,
    layer_group: tl.tensor,  # None if there is only one
    codes: tl.tensor,
    scales: tl.tensor,
    partials: tl.tensor,
    masses: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,  # the soft cap, if any, in the units of scores before their scales
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    Q_STRIDE: tl.constexpr,
    ABSORBED_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_CHANNELS: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """With `partials`, a task may be one split of its tile's keys, and `merge` must follow."""
    count, first, row, start, table, split, splits = _read_task(tasks)
    if layer_group is not None:
        table = tl.load(tables + table + layer_group)
    take_turn(EARLY)
    if count == 0:
        return
    kv_head, channel = tl.program_id(0), tl.arange(0, LANES)[None, :]
    query = first + tl.arange(0, QUERIES)
    rows = (row + query // GROUP)[:, None]
    head = kv_head * GROUP + query % GROUP
    heads = (head * HEAD_DIM)[:, None]
    present = (query < count)[:, None] & (channel < HEAD_DIM)
    queries = tl.load(q + (rows * Q_STRIDE + heads) + channel, present, 0.0)
    wide, wide_heads = tl.arange(0, VALUE_LANES)[None, :], (head * VALUE_DIM)[:, None]
    present = (query < count)[:, None] & (wide < VALUE_DIM)
    if absorbed is not None:
        wide_queries = tl.load(
            absorbed + (rows * ABSORBED_STRIDE + wide_heads) + wide, present, 0.0
        )
    position = (start + query // GROUP)[:, None]

    oldest = start + first // GROUP
    end = start + (tl.minimum(first + QUERIES, count) - 1) // GROUP + 1
    floor = 0
    if WINDOW is not None:
        floor = tl.maximum(oldest - WINDOW + 1, 0)
    low = floor // KEYS * KEYS
    if partials is not None:
        span = tl.cdiv(end - low, splits * KEYS) * KEYS
        low += split * span
        end = tl.minimum(end, low + span)
    # Keys before `edge` are seen by every query, and need no mask. That pays only in long tiles.
    FIRST_PHASE: tl.constexpr = 0 if WINDOW is None and partials is None else 1
    edge = low
    if FIRST_PHASE == 0:
        edge = (oldest + 1) // KEYS * KEYS

    SIDE: tl.constexpr = KV_HEADS * TOKENS
    key = tl.arange(0, KEYS)
    place = kv_head * TOKENS + key % TOKENS
    scale *= k_scale * _LOG2_E
    peak = tl.full((QUERIES,), -1e30, tl.float32)  # finite, as a split may hold no key of a query's
    mass = tl.zeros((QUERIES,), tl.float32)
    if sinks is not None:  # a sink is a key of the first split, whose value is zero
        peak = tl.where(split == 0, tl.load(sinks + head) * _LOG2_E, peak)
        mass += tl.where(split == 0, 1.0, 0.0)
    sums = tl.zeros((QUERIES, VALUE_LANES), tl.float32)
    for phase in tl.static_range(FIRST_PHASE, 2):
        for at in range(edge if phase else low, end if phase else edge, KEYS):
            # What no query sees is never loaded: it may be NaN, and so would zero times it.
            written = tl.full((KEYS,), True, tl.int1)
            if phase:
                written = (at + key >= floor) & (at + key < end)
            block = tl.load(tables + table + at // TOKENS + key // TOKENS, written, 0).to(tl.int64)
            vectors = codes + (block * BLOCK_STRIDE + place * CHANNELS)[:, None] + channel
            mask = written[:, None] & (channel < CHANNELS)
            keys = _load_vectors(vectors, mask, KIND, NATIVE_FP8)
            scores = tl.dot(queries, tl.trans(keys))
            if KIND == "int8":
                steps = scales + block * (BLOCK_STRIDE // 4) + place
                scores *= 128 * tl.load(steps, written, 0.0)[None, :]
            if absorbed is not None:
                starts = block * BLOCK_STRIDE + SIDE * CHANNELS + place * VALUE_CHANNELS
                mask = written[:, None] & (wide < VALUE_CHANNELS)
                values = _load_vectors(codes + starts[:, None] + wide, mask, KIND, NATIVE_FP8)
                gain = v_scale / k_scale
                if KIND == "int8":
                    gain = 128 * tl.load(steps + SIDE, written, 0.0)[None, :]
                scores += tl.dot(wide_queries, tl.trans(values)) * gain
            if cap is not None:
                scores = numeric.soft_cap(scores, cap)
            if phase:
                age = position - (at + key)[None, :]
                seen = age >= 0
                if WINDOW is not None:
                    seen &= age < WINDOW
                scores = tl.where(seen, scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - higher[:, None])
            fading = tl.exp2(peak - higher)
            peak, mass = higher, mass * fading + tl.sum(weights, 1)
            if KIND == "int8":
                sizes = 128 * tl.load(steps + SIDE, written, 0.0)
                weights *= tl.minimum(sizes, numeric.HALF_MAX)[None, :]
            if absorbed is None:
                values = _load_vectors(vectors + SIDE * CHANNELS, mask, KIND, NATIVE_FP8)
            sums = tl.dot(weights.to(tl.float16), values, sums * fading[:, None])

    mass = tl.maximum(mass, 1e-30)
    mixed = sums * (v_scale / mass)[:, None]
    if partials is not None and splits > 1:
        part = (tl.program_id(1) * KV_HEADS + kv_head) * QUERIES + tl.arange(0, QUERIES)
        tl.store(partials + part[:, None] * VALUE_LANES + wide, mixed, present)
        tl.store(masses + part, peak + tl.log2(mass))
    else:
        places = out + (rows * OUT_STRIDE + wide_heads) + wide
        tl.store(places, mixed.to(out.dtype.element_ty), present)


@triton.jit
def merge(
    out: tl.tensor,
    tasks: tl.tensor,
    partials: tl.tensor,
    masses: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Average the splits of each tile by their softmax mass. Its tasks share out its queries."""
    count, first, row, _start, _table, split, splits = _read_task(tasks)
    take_turn(EARLY)
    if splits <= 1:
        return
    kv_head, channel, each = tl.program_id(0), tl.arange(0, VALUE_LANES), tl.arange(0, MOST_SPLITS)
    parts = ((tl.program_id(1) - split + each) * KV_HEADS + kv_head) * QUERIES
    mask = (each < splits)[:, None] & (channel < VALUE_DIM)[None, :]
    for i in range(split, tl.minimum(count - first, QUERIES), splits):
        logs = tl.load(masses + parts + i, each < splits, float("-inf"))
        mixed = tl.load(partials + (parts + i)[:, None] * VALUE_LANES + channel[None, :], mask, 0.0)
        weights = tl.exp2(logs - tl.max(logs))
        merged = tl.sum(mixed * weights[:, None], 0) / tl.sum(weights)
        query = first + i
        head = out + (row + query // GROUP) * OUT_STRIDE
        head += (kv_head * GROUP + query % GROUP) * VALUE_DIM
        tl.store(head + channel, merged.to(out.dtype.element_ty), channel < VALUE_DIM)

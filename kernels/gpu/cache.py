"""The KV pool, and the kernel that applies RoPE and writes to it.

A block has the layers of one group, each as codes [keys | values, KV heads, tokens, channels]. With
int8 codes, which are stored plus 128, a layer's float32 scales follow, one for each token and head.
Each layer may have its own number of heads and of channels. Other blocks hold recurrent states.
In latent attention, the keys are the part that all heads share, and the values are the latent.
"""

from collections.abc import Sequence
from operator import add
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.kernels.backend import KvScales, KvType
from quantkit.kernels.gpu import numeric
from quantkit.kernels.gpu.launch import Launch, take_turn
from quantkit.kernels.gpu.scans import SCAN_TILE
from quantkit.kernels.gpu.step import Step
from quantkit.kernels.gpu.target import Target, ceil_div, power_of_two
from quantkit.kernels.layer_groups import ONE_GROUP, LayerGroups
from quantkit.kernels.state_layout import StateLayout
from quantkit.models.layers import Attention, Convolution, Recurrence, Stateful
from quantkit.models.ops import BLOCK_TOKENS

TOKENS = tl.constexpr(BLOCK_TOKENS)
_MAX_HEAD_DIM = 512
_TILE = 8192  # query channels of one program


@triton.jit
def _turned(
    heads: tl.tensor,
    live: tl.tensor,
    table: tl.tensor,
    position: tl.tensor,
    HEAD_DIM: tl.constexpr,
    LANES: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """Load a column of heads, and turn channels i and i + PAIRS of each."""
    channel = tl.arange(0, LANES)[None, :]
    x = tl.load(heads + channel, live & (channel < HEAD_DIM), 0.0)
    if PAIRS > 0:
        turns = live & (channel < 2 * PAIRS)
        angles = table + position * (2 * PAIRS) + channel % PAIRS
        cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + PAIRS, turns, 0.0)
        partner = tl.load(heads + (channel + PAIRS) % (2 * PAIRS), turns, 0.0)
        x = x * cos + tl.where(channel < PAIRS, -partner, partner) * sin
    return x


@triton.jit
def _encode(
    x: tl.tensor, scale: tl.tensor, scales: tl.tensor, live: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    if KIND == "float":
        codes = numeric.saturate(x, numeric.HALF_MAX).to(tl.float16)
    elif KIND == "fp8":
        codes = numeric.encode_fp8(numeric.round_to_fp8(tl.div_rn(x, scale)))
    else:
        step = tl.maximum(tl.div_rn(tl.max(tl.abs(x), 1, keep_dims=True), 127.0), 1e-30)
        tl.store(scales, step, live)
        codes = (numeric.round_to_int8(tl.div_rn(x, step)) + 128).to(tl.uint8)
    return codes


@triton.jit(do_not_specialize=["rows"])
def rotate_and_cache(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    rows: tl.tensor,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    PAIRS: tl.constexpr,
    QUERY_BETA: tl.constexpr,
    QUERY_INTERVAL: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP_LANES: tl.constexpr,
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
    """A program takes one KV head of some tokens, and the query heads that share it."""
    first, kv_head = tl.program_id(0) * ROWS, tl.program_id(1)
    channel, wide = tl.arange(0, LANES)[None, :], tl.arange(0, VALUE_LANES)[None, :]

    row = first + tl.arange(0, ROWS)[:, None]
    position = tl.load(positions + row, row < rows, 0)
    block = tl.load(slots + row, row < rows, 0).to(tl.int64) - 1
    live, head = block >= 0, kv_head * HEAD_DIM
    take_turn(EARLY)
    keys = _turned(k + row * K_STRIDE + head, live, table, position, HEAD_DIM, LANES, PAIRS)
    values = tl.load(
        v + row * V_STRIDE + kv_head * VALUE_DIM + wide, live & (wide < VALUE_DIM), 0.0
    )

    query = tl.arange(0, ROWS * GROUP_LANES)[:, None]
    row, member = first + query // GROUP_LANES, query % GROUP_LANES
    present, heads = (row < rows) & (member < GROUP), (kv_head * GROUP + member) * HEAD_DIM
    turn = tl.load(positions + row, present, 0)
    queries = _turned(q + row * Q_STRIDE + heads, present, table, turn, HEAD_DIM, LANES, PAIRS)
    if QUERY_INTERVAL is not None:
        queries *= 1 + QUERY_BETA * tl.log((1 + turn // QUERY_INTERVAL).to(tl.float32))
    queries = numeric.saturate(queries, numeric.HALF_MAX).to(tl.float16)
    tl.store(out + row * OUT_STRIDE + heads + channel, queries, present & (channel < HEAD_DIM))

    SIDE: tl.constexpr = KV_HEADS * TOKENS
    place, start = kv_head * TOKENS + position % TOKENS, codes + block * BLOCK_STRIDE
    steps = scales + block * (BLOCK_STRIDE // 4) + place
    keys = _encode(keys, k_scale, steps, live, KIND)
    tl.store(start + place * CHANNELS + channel, keys, live & (channel < CHANNELS))
    values, start = _encode(values, v_scale, steps + SIDE, live, KIND), start + SIDE * CHANNELS
    tl.store(start + place * VALUE_CHANNELS + wide, values, live & (wide < VALUE_CHANNELS))


def _channels(size: int) -> int:
    return ceil_div(size, 16) * 16  # loads are of 16 bytes


def _check_size(size: int, most: int, what: str) -> None:
    if size > most:
        raise QuantkitError(
            f"The GPU kernels take up to {most} {what}, and this model has {size}. "
            "Set QUANTKIT_KERNELS=reference to run it slowly on the CPU."
        )


class PagedCache:
    def __init__(
        self,
        target: Target,
        attentions: Sequence[Attention],
        kind: KvType,
        scales: KvScales,
        groups: LayerGroups = ONE_GROUP,
        stateful: Sequence[Stateful] = (),
    ) -> None:
        self._target, self._kind = target, kind
        self._scales = scales if kind == "fp8" else [(1.0, 1.0)] * len(attentions)
        self._dtype = torch.float16 if kind == "float" else torch.uint8
        heads = [max(x.cached_parts) for x in attentions]
        heads += [x.key_dim for x in stateful if isinstance(x, Recurrence)]
        taps = [x.taps for x in stateful if isinstance(x, Convolution)]
        _check_size(max(heads, default=0), _MAX_HEAD_DIM, "channels in a head")
        _check_size(max(taps, default=0), SCAN_TILE + 1, "taps in a convolution")
        vectors = [layer.kv_heads * BLOCK_TOKENS for layer in attentions]  # keys in a block
        codes = [
            n * sum(map(_channels, layer.cached_parts)) * self._dtype.itemsize
            for n, layer in zip(vectors, attentions, strict=True)
        ]
        sizes = [size + 8 * n * (kind == "int8") for size, n in zip(codes, vectors, strict=True)]
        # In bytes from the start of a block, for each layer.
        self._code_starts, kv_bytes = groups.lay_out(attentions, sizes)
        self._scale_starts = [0] * len(attentions)
        if kind == "int8":
            self._scale_starts = [*map(add, self._code_starts, codes)]
        self.states = StateLayout(stateful, kv_bytes)
        self.block_bytes = self.states.block_bytes
        self._places = {name: x.to(target.device) for name, x in self.states.places.items()}
        self.allocate(0)

    def allocate(self, blocks: int) -> Tensor:
        self.pool = torch.empty(0, 0)  # the old one goes first
        device = self._target.device
        self.pool = torch.empty(blocks, self.block_bytes, dtype=torch.uint8, device=device)
        return self.pool

    def arguments(self, attention: Attention) -> dict[str, Any]:
        """What a kernel needs to find a layer. Those of one shape share their compiled code."""
        flat, layer = self.pool.flatten(), attention.layer
        # A checkpoint has the latent's scale first.
        order = -1 if attention.latent else 1
        (k_scale, v_scale), (keys, values) = (
            self._scales[layer][::order],
            attention.cached_parts[::order],
        )
        return {
            "codes": flat[self._code_starts[layer] :].view(self._dtype),
            "scales": flat[self._scale_starts[layer] :].view(torch.float32),
            "k_scale": k_scale,
            "v_scale": v_scale,
            "KIND": self._kind,
            "BLOCK_STRIDE": self.block_bytes // self._dtype.itemsize,
            "KV_HEADS": attention.kv_heads,
            "GROUP": attention.heads // attention.kv_heads,
            "HEAD_DIM": keys,
            "CHANNELS": _channels(keys),
            "LANES": power_of_two(_channels(keys)),
            "VALUE_DIM": values,
            "VALUE_CHANNELS": _channels(values),
            "VALUE_LANES": power_of_two(_channels(values)),
        }

    def state_arguments(self, layer: Stateful) -> dict[str, Any]:
        """What a kernel needs to find a layer's pieces in the blocks of a recurrent state."""
        return {
            "pool": self.pool.view(torch.float32),
            "places": self._places[layer.name],
            "BLOCK_STRIDE": self.block_bytes // 4,
            "PIECE": layer.piece_columns,
        }

    def launch(
        self,
        attention: Attention,
        step: Step,
        out: Tensor,
        rows: int,
        *,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        table: Tensor | None = None,
    ) -> Launch:
        arguments = self.arguments(attention)
        members = power_of_two(arguments["GROUP"])
        channels = max(members * arguments["LANES"], arguments["VALUE_LANES"])
        tile = max(1, min(_TILE // channels, 4 if rows <= 32 else 64))
        arguments |= {
            "q": q,
            "k": k,
            "v": v,
            "table": table,
            "out": out,
            "positions": step.positions,
            "slots": step.slots[step.groups.of(attention)],
            "Q_STRIDE": q.stride(0),
            "K_STRIDE": k.stride(0),
            "V_STRIDE": v.stride(0),
            "OUT_STRIDE": out.stride(0),
            "PAIRS": 0 if table is None else table.shape[1] // 2,
            "QUERY_BETA": attention.query_scaling and float(attention.query_scaling.beta),
            "QUERY_INTERVAL": attention.query_scaling and attention.query_scaling.interval,
            "rows": rows,
            "ROWS": tile,
            "GROUP_LANES": members,
            "num_warps": min(max(tile * channels // 256, 1), 8),
            **self._target.early_start,
        }
        return Launch(rotate_and_cache, (ceil_div(rows, tile), attention.kv_heads), arguments)

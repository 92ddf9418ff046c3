"""Adding each row's own adapter to a site's output, in place, with two grouped products.

The host lists the rows that share an adapter in tiles, once for the whole step. So a row with no
adapter is not touched, and an adapter with no rows is not read.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.kernels.adapters import Term
from quantkit.kernels.gpu.launch import Launch, take_turn
from quantkit.kernels.gpu.step import ADAPTER_ROWS, Step
from quantkit.kernels.gpu.target import Target, ceil_div

_ROWS = tl.constexpr(ADAPTER_ROWS)
_RANKS, _CHANNELS = 16, 64  # of a tile
_SPLIT = 512  # inputs of one program, since a few rows of a low rank would leave the GPU idle


@triton.jit
def _find_term(
    tiles: tl.tensor, starts: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's term, its first row of weights, its rank, and the rows, padded with -1."""
    tile = tiles + tl.program_id(0) * (1 + _ROWS)
    adapter, rows = tl.load(tile) - 1, tl.load(tile + 1 + tl.arange(0, _ROWS)) - 1
    term = tl.maximum(adapter, 0) * HEADS + tl.program_id(1)
    first = tl.load(starts + term)
    return term, first, tl.where(adapter < 0, 0, tl.load(starts + term + 1) - first), rows


@triton.jit
def shrink(
    y: tl.tensor,
    downs: tl.tensor,
    inner: tl.tensor,
    tiles: tl.tensor,
    starts: tl.tensor,
    Y_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    SPLIT: tl.constexpr,
    SPLITS: tl.constexpr,
    HEADS: tl.constexpr,
    MOST_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    _, first, rank, rows = _find_term(tiles, starts, HEADS)
    head, split = tl.program_id(1), tl.program_id(2) % SPLITS
    least = tl.program_id(2) // SPLITS * RANKS
    if least < rank:
        ranks, present = least + tl.arange(0, RANKS), rows[:, None] >= 0
        own_rows = y + rows[:, None] * Y_STRIDE + head * INPUTS
        own_ranks = downs + (first + ranks[None, :]).to(tl.int64) * INPUTS
        sums = tl.zeros((_ROWS, RANKS), tl.float32)
        for start in range(0, SPLIT, CHANNELS):
            k = split * SPLIT + start + tl.arange(0, CHANNELS)
            inputs = tl.load(own_rows + k[None, :], present & (k[None, :] < INPUTS), 0.0)
            held = (ranks[None, :] < rank) & (k[:, None] < INPUTS)
            down = tl.load(own_ranks + k[:, None], held, 0.0)
            sums = tl.dot(inputs.to(tl.float32), down.to(tl.float32), sums, PRECISION)
        place = ((rows[:, None] * HEADS + head) * SPLITS + split) * MOST_RANK + ranks[None, :]
        tl.store(inner + place, sums, present)


@triton.jit
def expand(
    inner: tl.tensor,
    ups: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    starts: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    HEADS: tl.constexpr,
    MOST_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    term, first, rank, rows = _find_term(tiles, starts, HEADS)
    if rank > 0:
        head, n = tl.program_id(1), tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        present = rows[:, None] >= 0
        parts = inner + (rows[:, None] * HEADS + head) * SPLITS * MOST_RANK
        sums = tl.zeros((_ROWS, CHANNELS), tl.float32)
        for least in range(0, rank, RANKS):
            ranks, shrunk = least + tl.arange(0, RANKS), tl.zeros((_ROWS, RANKS), tl.float32)
            for split in range(SPLITS):
                shrunk += tl.load(parts + split * MOST_RANK + ranks[None, :], present, 0.0)
            place = (first + ranks[:, None]).to(tl.int64) * OUTPUTS + n
            up = tl.load(ups + place, (ranks[:, None] < rank) & (n < OUTPUTS), 0.0)
            sums = tl.dot(shrunk, up.to(tl.float32), sums, PRECISION)
        if biases is not None:
            sums += tl.load(biases + term * OUTPUTS + n, n < OUTPUTS, 0.0)
        results = out + rows[:, None] * OUT_STRIDE + head * OUTPUTS + n
        sums += tl.load(results, present & (n < OUTPUTS), 0.0).to(tl.float32)
        tl.store(results, sums.to(out.dtype.element_ty), present & (n < OUTPUTS))


class Adapters:
    """The terms of one site, end to end, with a row of weights for each unit of rank."""

    def __init__(self, heads: int, terms: Sequence[Term | None], target: Target) -> None:
        pairs, device = [term for term in terms if term], target.device
        self._heads, self._target = heads, target
        self._downs = torch.cat([down.matrix for down, _ in pairs]).to(device).contiguous()
        self._ups = torch.cat([up.matrix.T for _, up in pairs]).to(device).contiguous()
        ranks = [len(term[0].matrix) if term else 0 for term in terms]
        self._starts = torch.tensor([0, *accumulate(ranks)], dtype=torch.int32, device=device)
        self._biases = None
        if any(up.bias is not None for _, up in pairs):
            self._biases = torch.zeros(len(terms), self._ups.shape[1], device=device)
            for row, term in zip(self._biases, terms, strict=True):
                if term and term[1].bias is not None:
                    row.copy_(term[1].bias)
        self._rank_tiles = ceil_div(max(ranks), _RANKS)
        self._splits = ceil_div(self._downs.shape[1], _SPLIT)
        self.inner_width = heads * self._splits * self._rank_tiles * _RANKS

    def launches(
        self, step: Step, y: Tensor, inner: Tensor, out: Tensor, rows: int
    ) -> Iterator[Launch]:
        """`y` is the site's input, and `inner` has room for `inner_width` floats of each row."""
        inputs, outputs = self._downs.shape[1], self._ups.shape[1]
        common: dict[str, Any] = {
            "inner": inner,
            "tiles": step.adapter_tiles,
            "starts": self._starts,
            "SPLITS": self._splits,
            "HEADS": self._heads,
            "MOST_RANK": self._rank_tiles * _RANKS,
            "RANKS": _RANKS,
            "CHANNELS": _CHANNELS,
            # tf32 has the precision of float16, with no limit on the inputs' range.
            "PRECISION": "tf32x3" if self._downs.dtype == torch.float32 else "tf32",
            **self._target.early_start,
        }
        grid = step.most_adapter_tiles(rows), self._heads
        first = {"y": y, "downs": self._downs, "Y_STRIDE": y.stride(0), "INPUTS": inputs}
        first["SPLIT"] = min(_SPLIT, inputs)
        yield Launch(shrink, (*grid, self._rank_tiles * self._splits), common | first)
        second = {"ups": self._ups, "biases": self._biases, "out": out}
        sizes = {"OUT_STRIDE": out.stride(0), "OUTPUTS": outputs}
        yield Launch(expand, (*grid, ceil_div(outputs, _CHANNELS)), common | second | sizes)

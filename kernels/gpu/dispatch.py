"""Giving each tile of a grouped product its expert and its rows, with no help from the host.

Choice i is number i % top_k of row i // top_k. What an expert computes is stored by choice, so
nothing is copied into sorted order: a tile gathers its rows as it loads them.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from quantkit.kernels.gpu.launch import take_turn

# With no more rows and choices a row than these, nothing is sorted. Four bits a row fill an int64.
FEW_ROWS, FEW_CHOICES = 16, 15
TILE_WORDS = 3  # its expert, its first place in the order, and how many choices it has
_TILE_WORDS = tl.constexpr(TILE_WORDS)
_RUN = tl.constexpr(1024)  # choices that a sorting program looks at together


@dataclass(frozen=True)
class Routes:
    """A route node's result: [rows, chosen experts | their weights]."""

    table: Tensor
    experts: int

    @property
    def top_k(self) -> int:
        return self.table.shape[1] // 2


def route_arguments(routes: Routes | None) -> dict[str, Any]:
    """What a kernel needs for `expert_of`."""
    return {
        "routes": routes and routes.table,
        "ROUTES_STRIDE": routes and routes.table.stride(0),
        "TOP_K": routes and routes.top_k,
        "EXPERTS": routes and routes.experts,
    }


@dataclass(frozen=True)
class Dispatch:
    """How the tiles of one step find their rows."""

    routes: Routes
    live: Tensor | None  # the count of rows that are not padding
    chosen: int  # the most experts that have rows
    height: int  # of a tile
    count: int  # of tiles, whatever the routes. Those with no rows end at once
    tiles: Tensor | None = None  # these two are what `sort_choices` writes, if it runs
    order: Tensor | None = None


def dispatch_arguments(dispatch: Dispatch | None) -> dict[str, Any]:
    """What a kernel needs for `find_tile`."""
    tensors = {name: dispatch and getattr(dispatch, name) for name in ("live", "tiles", "order")}
    return tensors | route_arguments(dispatch.routes if dispatch else None)


@triton.jit
def expert_of(
    routes: tl.tensor,
    choice: tl.tensor,
    mask: tl.tensor,
    ROUTES_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> tl.tensor:
    """In range, whatever a padding row holds."""
    expert = tl.load(routes + choice // TOP_K * ROUTES_STRIDE + choice % TOP_K, mask, 0.0)
    return tl.where((expert >= 0) & (expert < EXPERTS), expert, 0.0).to(tl.int32)


@triton.jit
def _live_rows(rows: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Padding goes to no expert, or it would have weights read that no token needs."""
    if live is not None:
        rows = tl.minimum(rows, tl.load(live))
    return rows


@triton.jit(do_not_specialize=["rows"])
def sort_choices(
    routes: tl.tensor,
    live: tl.tensor,
    tiles: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    ROUTES_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,  # of a tile
    EARLY: tl.constexpr,
) -> None:
    """A counting sort, with a program for each expert. It fills `most_tiles` tiles.

    Expert e, with `start` choices before its own, begins at tile start // ROWS + e. That leaves
    room for all before it however their tiles are filled, so no program needs another's count.
    """
    expert, lane = tl.program_id(0), tl.arange(0, _RUN)
    take_turn(EARLY)
    choices = _live_rows(rows, live) * TOP_K
    start = 0
    for at in range(0, choices, _RUN):
        real = at + lane < choices
        chosen = expert_of(routes, at + lane, real, ROUTES_STRIDE, TOP_K, EXPERTS)
        start += tl.sum((real & (chosen < expert)).to(tl.int32))
    stop = start
    for at in range(0, choices, _RUN):
        real = at + lane < choices
        own = real & (expert_of(routes, at + lane, real, ROUTES_STRIDE, TOP_K, EXPERTS) == expert)
        tl.store(order + stop + tl.cumsum(own.to(tl.int32)) - 1, at + lane, own)
        stop += tl.sum(own.to(tl.int32))
    first_tile = start // ROWS + expert
    end = tl.where(expert == EXPERTS - 1, rows * TOP_K, stop)  # the last also clears the padding's
    for tile in range(first_tile, end // ROWS + expert + 1):
        first = start + (tile - first_tile) * ROWS
        tl.store(tiles + tile * _TILE_WORDS, expert)
        tl.store(tiles + tile * _TILE_WORDS + 1, first)
        tl.store(tiles + tile * _TILE_WORDS + 2, tl.minimum(tl.maximum(stop - first, 0), ROWS))


def most_tiles(choices: int, experts: int, height: int) -> int:
    return choices // height + experts


@triton.jit
def find_tile(
    routes: tl.tensor,
    live: tl.tensor,
    tiles: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    ROUTES_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Whether this program has work, its expert, its ROWS choices, and which of those exist.

    With no `tiles`, all rows fit in one tile and nothing was sorted. Each choice then has a
    program, and the first that names an expert takes every row that chose it.
    """
    own, lane = tl.program_id(0), tl.arange(0, ROWS)
    if tiles is not None:
        tile = tiles + own * _TILE_WORDS
        expert, first, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
        busy, present = count > 0, lane < count
        choice = tl.load(order + first + lane, present, 0)
    else:
        expert = expert_of(routes, own, True, ROUTES_STRIDE, TOP_K, EXPERTS)
        rank = tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
        each = lane[:, None] * TOP_K + rank
        real = (lane[:, None] < _live_rows(rows, live)) & (rank < TOP_K)
        same = real & (expert_of(routes, each, real, ROUTES_STRIDE, TOP_K, EXPERTS) == expert)
        # By way of one integer, from which any thread can work out any row. The compiler would
        # otherwise pass the inputs' pointers between threads at every step of the product.
        shift = 4 * lane.to(tl.int64)
        packed = tl.sum(tl.max(tl.where(same, rank + 1, 0), 1).to(tl.int64) << shift)
        found = (packed >> shift).to(tl.int32) & 15
        present, choice = found > 0, lane * TOP_K + found - 1
        busy = tl.min(tl.where(present, choice, own + 1)) == own
    return busy, expert, choice, present

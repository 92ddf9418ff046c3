"""A mixture of experts: two grouped products, then each row's weighted sum."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantkit.kernels.gpu.dispatch import (
    FEW_CHOICES,
    FEW_ROWS,
    TILE_WORDS,
    Dispatch,
    Routes,
    dispatch_arguments,
    most_tiles,
    sort_choices,
)
from quantkit.kernels.gpu.fusion import Rounding, operand
from quantkit.kernels.gpu.launch import Launch, take_turn
from quantkit.kernels.gpu.packing import Packed, pack, stack
from quantkit.kernels.gpu.rows import launch_rows
from quantkit.kernels.gpu.target import Target, ceil_div
from quantkit.kernels.gpu.tiling import Products, choose_tile
from quantkit.models.layers import FeedForward, Site
from quantkit.models.weights import Linear, WeightSource

_TALLEST = 128
_RUN = 512  # channels of a program that sums


@triton.jit
def combine(
    results: tl.tensor,
    routes: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    RESULTS_STRIDE: tl.constexpr,
    ROUTES_STRIDE: tl.constexpr,
    Y_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    RUN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """In the order of the row's choices, so results repeat."""
    row, column = tl.program_id(0), tl.program_id(1) * RUN + tl.arange(0, RUN)
    mask = column < WIDTH
    take_turn(EARLY)
    total = tl.zeros((RUN,), tl.float32)
    for rank in tl.static_range(TOP_K):
        weight = tl.load(routes + row * ROUTES_STRIDE + TOP_K + rank)
        total += weight * tl.load(results + (row * TOP_K + rank) * RESULTS_STRIDE + column, mask, 0)
    if y is not None:
        total += tl.load(y + row * Y_STRIDE + column, mask, 0.0)
    tl.store(out + row * OUT_STRIDE + column, total, mask)


class Scratch:
    """Buffers with an entry for each choice of a step. A model's mixtures take turns with them."""

    def __init__(self, device: torch.device, max_rows: int) -> None:
        self.device, self.max_rows = device, max_rows
        self._buffers: dict[Hashable, Tensor] = {}

    def vector(self, role: str, size: int, dtype: torch.dtype) -> Tensor:
        if (key := (role, size, dtype)) not in self._buffers:
            self._buffers[key] = torch.zeros(size, dtype=dtype, device=self.device)
        return self._buffers[key]

    def matrix(self, role: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        stride = ceil_div(width, 128) * 128  # vector loads need aligned rows
        return self.vector(role, rows * stride, dtype).view(rows, stride)[:, :width]


@dataclass(frozen=True)
class Grouped:
    """One site of every expert."""

    weights: Packed
    rounding: Rounding  # of its inputs
    input_scales: Tensor | None  # [experts], if they are calibrated

    @staticmethod
    def load(
        sites: Sequence[Site],
        gated: bool,
        weights: WeightSource,
        target: Target,
        dtype: torch.dtype,
    ) -> "Grouped":
        roundings = [operand(weights, target, dtype, site.projections) for site in sites]
        rounding, scales = roundings[0], None
        if rounding.input_scale is not None:
            scales = torch.tensor([each.input_scale for each in roundings], device=target.device)
        layers = (Linear.stack([weights.linear(x) for x in site.projections]) for site in sites)
        packed = stack((pack(x, gated, rounding.dtype, target.device) for x in layers), len(sites))
        return Grouped(packed, replace(rounding, input_scale=None), scales)


class _Codes:
    """A site's 8-bit inputs, with a row for each choice. `index` has the row that each reads."""

    def __init__(
        self, site: Grouped, scratch: Scratch, choices: int, width: int, index: Tensor | None = None
    ) -> None:
        self._site, self._index = site, index
        self.values = scratch.matrix("codes", choices, width, site.rounding.dtype)
        self.scales = scratch.vector("scales", choices, torch.float32)

    def launch(self, target: Target, x: Tensor, routes: Routes, rows: int) -> Launch:
        return launch_rows(
            target,
            x,
            self.values,
            rows * routes.top_k,
            index=self._index,
            rounding=self._site.rounding,
            out_scales=self.scales,
            expert_scales=self._site.input_scales,
            routes=None if self._site.input_scales is None else routes,
        )


class Mixture:
    """One layer's experts, on the device. `dtype` is the model's own."""

    def __init__(
        self,
        experts: Sequence[FeedForward],
        top_k: int,
        weights: WeightSource,
        target: Target,
        dtype: torch.dtype,
        scratch: Scratch,
    ) -> None:
        self._target, self._experts = target, len(experts)
        self._activation, down = experts[0].activation, experts[0].down
        common = weights, target, dtype
        self._up = Grouped.load([x.gate_up for x in experts], self._activation.gated, *common)
        self._down = Grouped.load([x.down for x in experts], False, *common)

        choices = scratch.max_rows * top_k
        words = TILE_WORDS * most_tiles(choices, len(experts), FEW_ROWS)
        self._tiles = scratch.vector("tiles", words, torch.int32)
        self._order = scratch.vector("order", choices, torch.int32)
        self._x_codes = self._inner_codes = None
        if self._up.input_scales is not None:  # each of a row's experts rounds it otherwise
            rows = (torch.arange(choices, dtype=torch.int32) // top_k).to(target.device)
            self._x_codes = _Codes(self._up, scratch, choices, experts[0].gate_up.inputs, rows)
        stored = self._down.rounding.dtype
        if self._down.rounding.grid:  # a product can store 16 bits, but sees no whole row to scale
            self._inner_codes = _Codes(self._down, scratch, choices, down.inputs)
            stored = torch.float32
        self._inner = scratch.matrix("inner", choices, down.inputs, stored)
        self._results = scratch.matrix("results", choices, down.outputs, torch.float32)

    def launches(
        self,
        products: Products,
        out: Tensor,
        rows: int,
        live: Tensor | None,
        x_scales: Tensor | None,
        *,
        x: Tensor,
        routes: Tensor,
        y: Tensor | None = None,
    ) -> Iterator[Launch]:
        """`x` is rounded already, unless each expert has its own scale for it."""
        target, routed = self._target, Routes(routes, self._experts)
        dispatch = self._dispatch(routed, rows, live)
        if dispatch.tiles is not None:
            arguments = dispatch_arguments(dispatch) | {"rows": rows, "ROWS": dispatch.height}
            yield Launch(sort_choices, (self._experts,), arguments | target.early_start)
        product, readers = (
            partial(products.launch, y=None, rows=rows, dispatch=dispatch),
            routed.top_k,
        )
        if codes := self._x_codes:
            yield codes.launch(target, x, routed, rows)
            x, x_scales, readers = codes.values, codes.scales, 1
        yield product(
            self._up.weights, x, x_scales, self._activation, out=self._inner, readers=readers
        )
        x, x_scales = self._inner, None
        if codes := self._inner_codes:
            yield codes.launch(target, x, routed, rows)
            x, x_scales = codes.values, codes.scales
        yield product(self._down.weights, x, x_scales, None, out=self._results)
        yield _launch_combine(target, self._results, routed, y, out, rows)

    def _dispatch(self, routes: Routes, rows: int, live: Tensor | None) -> Dispatch:
        choices = rows * routes.top_k
        chosen = min(choices, self._experts)
        if rows <= FEW_ROWS and routes.top_k <= FEW_CHOICES:
            return Dispatch(routes, live, chosen, FEW_ROWS, choices)
        # A tile has room for twice an even share, so that most experts are read once.
        share = min(ceil_div(2 * choices, self._experts), rows, _TALLEST)
        height = min(
            choose_tile(self._target, x.weights, x.rounding.dtype.itemsize, share, chosen).rows
            for x in (self._up, self._down)
        )
        count = most_tiles(choices, self._experts, height)
        return Dispatch(routes, live, chosen, height, count, self._tiles, self._order)


def _launch_combine(
    target: Target, results: Tensor, routes: Routes, y: Tensor | None, out: Tensor, rows: int
) -> Launch:
    arguments = {
        "results": results,
        "routes": routes.table,
        "y": y,
        "out": out,
        "RESULTS_STRIDE": results.stride(0),
        "ROUTES_STRIDE": routes.table.stride(0),
        "Y_STRIDE": 0 if y is None else y.stride(0),
        "OUT_STRIDE": out.stride(0),
        "WIDTH": out.shape[1],
        "TOP_K": routes.top_k,
        "RUN": _RUN,
    }
    return Launch(combine, (rows, ceil_div(out.shape[1], _RUN)), arguments | target.early_start)

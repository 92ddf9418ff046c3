"""Choosing a linear layer's tiles for a number of rows."""

from dataclasses import dataclass, replace

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from quantkit.formats.numbers.fp8 import FP8
from quantkit.kernels.gpu.decoding import decoding_ptx
from quantkit.kernels.gpu.dispatch import Dispatch, dispatch_arguments
from quantkit.kernels.gpu.launch import Launch
from quantkit.kernels.gpu.linear import linear
from quantkit.kernels.gpu.numeric import activation_arguments
from quantkit.kernels.gpu.packing import RUN, Packed
from quantkit.kernels.gpu.target import Target, ceil_div, power_of_two
from quantkit.models.layers import Activation

_MOST_SPLITS = 8
_LEAST_STEPS = 4  # of a split, or its pipeline never fills
_MOST_SUMS = 8192  # in the split programs of one multiprocessor


@dataclass(frozen=True)
class Tile:
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int
    resident: int  # programs that a multiprocessor should have. With fewer, inputs are split


def choose_tile(
    target: Target, weights: Packed, itemsize: int, rows: int, experts: int = 1
) -> Tile:
    """Few rows wait for memory, and want many small programs. Many want few loads a product.

    In a grouped product, each of so many `experts` has about `rows`.
    """
    plain, outputs = weights.form == "plain", experts * weights.outputs
    if itemsize == 4:
        return Tile(16 if rows <= 16 else 64, 64, 32, 4, 3, 4 if rows <= 16 else 1)
    if rows <= 32:
        # Wider tiles spend fewer instructions a weight, if there are enough of them.
        wide = not plain and rows <= 16 and outputs >= 128 * target.multiprocessors
        stages = 3 if plain or (wide and weights.bits > 4) else 4 if wide else 5
        return Tile(max(16, power_of_two(rows)), 128 if wide else 64, 256 // itemsize, 4, stages, 4)
    depth = 128 // itemsize if plain else RUN
    if rows <= 64:
        return Tile(64, 64, depth, 4, 4 if plain else 3, 2)
    if not target.hopper:
        return Tile(128, 128, depth, 8, 3 if plain else 2, 0)
    # FP8's sums take twice the registers, and decoding it by block leaves too few as well.
    by_block = weights.form == "fp8" and weights.groups is not None
    tall = rows % 256 == 0 and weights.weights.dtype != FP8.dtype and not by_block
    if tall and rows // 256 * (outputs // 128) >= target.multiprocessors:
        return Tile(256, 128, depth, 8, 4 if plain else 3 if weights.bits <= 4 else 2, 0)
    if ceil_div(rows, 128) * (outputs // 128) > target.multiprocessors // 2:
        return Tile(128, 128, depth, 8, 3 if plain else 4, 0)
    return Tile(64, 64, depth, 4, 4 if plain else 3, 2)


class Products:
    """Plans the launches of linear layers, and holds what their split programs meet in."""

    def __init__(self, target: Target) -> None:
        self._target, count = target, target.multiprocessors
        self._partials = torch.empty(count * _MOST_SUMS, device=target.device)
        self._arrivals = torch.zeros(count * _MOST_SPLITS, dtype=torch.int32, device=target.device)

    def launch(
        self,
        weights: Packed,
        x: Tensor,
        x_scales: Tensor | None,
        activation: Activation | None,
        y: Tensor | None,
        out: Tensor,
        rows: int,
        dispatch: Dispatch | None = None,
        readers: int = 1,
        heads: int = 1,
    ) -> Launch:
        """With a `dispatch`, `weights` is a stack, and `readers` choices share a row of `x`.

        Each of several `heads` takes its part of `x` to its part of `out`.
        """
        target, inputs, groups = self._target, x.shape[1] // heads, weights.groups
        if dispatch:
            tile = choose_tile(target, weights, x.itemsize, dispatch.height, dispatch.chosen)
            tile, tiles = replace(tile, rows=dispatch.height), dispatch.count
        else:
            tile = choose_tile(target, weights, x.itemsize, rows)
            tiles = ceil_div(rows, tile.rows)
        grid = tiles, weights.outputs // tile.outputs
        steps = ceil_div(inputs, tile.depth)
        room = tile.resident * target.multiprocessors // (grid[0] * grid[1])
        most = max(1, min(room, steps // _LEAST_STEPS, _MOST_SPLITS))
        splits = max(count for count in range(1, most + 1) if steps % count == 0)
        whole = heads == 1 and not dispatch
        tma = target.hopper and weights.form == "plain" and tile.rows >= 128 and whole

        def operand(matrix: Tensor, height: int) -> Tensor | TensorDescriptor:
            return TensorDescriptor.from_tensor(matrix, [height, tile.depth]) if tma else matrix

        arguments = {
            "x": operand(x, tile.rows),
            "x_scales": x_scales,
            "weights": operand(weights.weights, tile.outputs),
            "groups": groups,
            "scales": weights.scales,
            "bias": weights.bias,
            "y": y,
            "out": out,
            "partials": self._partials,
            "arrivals": self._arrivals,
            "rows": rows,
            "X_STRIDE": x.stride(0),
            "Y_STRIDE": 0 if y is None else y.stride(0),
            "OUT_STRIDE": out.stride(0),
            "WEIGHTS_STRIDE": weights.weights.stride(0) if dispatch else 0,
            "GROUPS_STRIDE": groups.stride(0) if dispatch and groups is not None else 0,
            "READERS": readers,
            "FORM": weights.form,
            "BITS": weights.bits,
            "GROUPS": 0 if groups is None else groups.shape[-1],
            "INPUTS": inputs,
            "PADDED": weights.outputs,
            "WIDTH": out.shape[1],
            "HEAD_OUTPUTS": weights.outputs // heads if heads > 1 else None,
            "SUM": tl.int32 if x.dtype == torch.int8 else tl.float32,
            "ROWS": tile.rows,
            "OUTPUTS": tile.outputs,
            "DEPTH": tile.depth,
            "SPLITS": splits,
            "TMA": tma,
            "PTX": None
            if target.interpreted
            else decoding_ptx(weights.form, weights.bits, x.dtype),
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            **activation_arguments(activation),
            **dispatch_arguments(dispatch),
        }
        return Launch(linear, (*grid, splits), arguments | target.early_start)

"""Rounding a tile of a weight with error feedback, for the passes that quantize.

Each weight, from the last to the first, takes the code nearest to its target plus the errors that
are fed back to it: from later columns, and from later rows. The C++ kernel also keeps the best few
partial roundings of each row, since a code that is second nearest can bring later ones nearer.
"""

import ctypes
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from quantkit.formats.numbers.base import NumberFormat
from quantkit.kernels.cpu import library

TILE_COLUMNS, WIDEST_BEAM = 256, 16  # as in cpu/rounding.h


class Tile(NamedTuple):
    """In float32. The first four are [rows, columns]."""

    targets: Tensor  # what each weight would aim at, if the tile were rounded to 0
    scales: Tensor
    low: Tensor  # the steps that codes can reach
    high: Tensor
    costs: Tensor  # of a unit of squared error in each column
    column_feedback: Tensor  # unit lower triangular: row j is what column j's error adds to others
    row_feedback: Tensor | None  # unit upper triangular: row i is what others' errors add to row i


class _Struct(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("rows", "columns", "beam")),
        *((name, ctypes.c_float) for name in ("finest", "precision")),
        *((name, ctypes.c_void_p) for name in ("steps", *Tile._fields)),
    )


@cache
def _spacing(number: NumberFormat) -> tuple[float, float]:
    """The least gap between its levels, and for floats, a gap's share of its power of two."""
    gaps = number.levels.diff()
    finest, widest = float(gaps.min()), float(gaps.max())
    return finest, 0.0 if finest == widest else widest / 2 ** (int(number.high).bit_length() - 1)


class _NativeCall:
    """It holds the tensors that its `struct` points at."""

    def __init__(self, tile: Tile, number: NumberFormat, beam: int) -> None:
        self.steps = torch.empty_like(tile.targets, device="cpu").contiguous()
        self._parts = [None if part is None else part.cpu().contiguous() for part in tile]
        addresses = (None if x is None else x.data_ptr() for x in (self.steps, *self._parts))
        self.struct = _Struct(*self.steps.shape, beam, *_spacing(number), *addresses)


def _waves(tile: Tile) -> Iterator[tuple[Tensor | slice, Tensor | int]]:
    """The rows and columns of weights that can be rounded at once."""
    rows, columns = tile.targets.shape
    if tile.row_feedback is None:
        yield from ((slice(None), column) for column in reversed(range(columns)))
        return
    places = torch.arange(columns, device=tile.targets.device)
    for diagonal in reversed(range(rows + columns - 1)):
        some = places[max(0, diagonal - rows + 1) : diagonal + 1]
        yield diagonal - some, some


def round_in_torch(tile: Tile, number: NumberFormat) -> Tensor:
    """On any device, with a beam of one."""
    targets, steps = tile.targets, torch.empty_like(tile.targets)
    for i, j in _waves(tile):
        if tile.row_feedback is None:
            aims = targets[i, j]
        else:
            aims = (tile.row_feedback[i] * targets[:, j].T).sum(1)
        scales = tile.scales[i, j]
        steps[i, j] = taken = number.round_((aims / scales).clamp_(tile.low[i, j], tile.high[i, j]))
        targets[i] -= (taken * scales)[:, None] * tile.column_feedback[j]
    return steps


@cache
def native_build() -> str | None:
    """None if there was no compiler at install time."""
    return next(iter(library.available()), None)


def _for_threads(tile: Tile) -> list[Tile]:
    """Rows with no feedback between them can be shared out."""
    if tile.row_feedback is not None:
        return [tile]
    parts = zip(*(x.chunk(torch.get_num_threads()) for x in tile[:4]), strict=True)
    return [Tile._make((*part, *tile[4:])) for part in parts]


def round_tiles(tiles: Sequence[Tile], number: NumberFormat, beam: int) -> list[Tensor]:
    """Each one's codes less their zero points, in float32. It may overwrite their `targets`."""
    build = native_build()
    if not build or (beam == 1 and not tiles[0].targets.is_cpu):
        return [round_in_torch(tile, number) for tile in tiles]
    calls = [[_NativeCall(part, number, beam) for part in _for_threads(tile)] for tile in tiles]
    structs = (ctypes.byref(call.struct) for own in calls for call in own)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(library.load(build).qk_round, structs))
    return [torch.cat([x.steps for x in own]).to(tiles[0].targets.device) for own in calls]

"""The grids of llama.cpp's K-quants, and the search for their scales and minimums."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from quantkit.formats.k_quants import SUPER_BLOCK, SuperScales, multiples, peak, round_units
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.passes.grid import Grid, in_groups

Cost = Callable[[Tensor], Tensor]  # from errors [rows, G, group] to their costs
_Pair = tuple[Tensor, Tensor]  # a scale and a minimum for each group, as [N, G]


@dataclass(frozen=True, kw_only=True)
class KGrid(Grid):
    """Its zero point is the code that is nearest to 0, and the offset is that code's value."""

    offsets: Tensor  # [N, G, 1]
    stored: SuperScales | None  # None for a candidate whose scales are not yet whole multiples

    @staticmethod
    def at(scheme: Scheme, pair: _Pair, stored: SuperScales | None = None) -> "KGrid":
        scales, minimums = (each[..., None] for each in pair)
        low, high = scheme.code_range
        above = (minimums / scales).round_().clamp_(0, high - low)  # steps from the lowest code
        zeros = above if scheme.symmetric else above + low
        offsets = above * scales - minimums
        return KGrid(scheme, torch.float32, scales, zeros, offsets=offsets, stored=stored)

    @staticmethod
    def of(scheme: Scheme, stored: SuperScales) -> "KGrid":
        return KGrid.at(scheme, stored.values(), stored)

    def centred(self, weight: Tensor) -> Tensor:
        return (in_groups(weight, self.scheme) - self.offsets).flatten(-2)

    def steps(self, weight: Tensor) -> Tensor:
        steps = (in_groups(weight, self.scheme) - self.offsets).div_(self.scales)
        return steps.clamp_(*self.limits).round_()

    def error(self, weight: Tensor) -> Tensor:
        return super().error(weight).add_(self.offsets)

    def encode(self, steps: Tensor) -> QuantizedWeight:
        assert self.stored is not None
        codes = steps.add_(self.zeros).flatten(1).to(torch.int8).contiguous()
        return self.stored.weight(codes, self.scheme)


def _spanning(weight: Tensor, scheme: Scheme) -> _Pair:
    groups, (low, high) = in_groups(weight, scheme), scheme.code_range
    if scheme.symmetric:  # the largest weight takes the lowest code, which reaches furthest
        scales = peak(groups) / low
        minimums = torch.zeros_like(scales)
    else:
        minimums = -groups.amin(-1).clamp(max=0)
        scales = (groups.amax(-1) + minimums) / (high - low)
    return scales.abs().clamp(min=1e-30).copysign(scales), minimums


def _in_range(scheme: Scheme, scales: Tensor, minimums: Tensor) -> _Pair:
    """Multiples that the type can store. No scale is 0, since rounding divides by it."""
    lowest, highest = multiples(scheme)
    scales = scales.clamp(lowest, highest)
    return torch.where(scales == 0, 1, scales), minimums.clamp(0, highest)


def _nearest(scheme: Scheme, pair: _Pair) -> SuperScales:
    """In each super-block, the largest scale and the largest minimum get the largest multiple."""
    lowest, highest = multiples(scheme)
    blocks = torch.stack(pair, 1).unflatten(-1, (-1, SUPER_BLOCK // (scheme.group_size or 1)))
    units = round_units(peak(blocks) / (lowest or highest))
    scales, minimums = (blocks / units[..., None]).round_().flatten(2).unbind(1)
    return SuperScales(units.transpose(1, 2).contiguous(), *_in_range(scheme, scales, minimums))


def covering(weight: Tensor, scheme: Scheme) -> KGrid:
    return KGrid.of(scheme, _nearest(scheme, _spanning(weight, scheme)))


def _cheapest(pairs: Sequence[_Pair], grids: Iterable[KGrid], rows: Tensor, cost: Cost) -> _Pair:
    best = torch.stack([cost(grid.error(rows)).sum(-1) for grid in grids]).min(0).indices[None]
    scales, minimums = (torch.stack(each).gather(0, best)[0] for each in zip(*pairs, strict=True))
    return scales, minimums


def _search_rows(rows: Tensor, scheme: Scheme, ratios: Sequence[float], cost: Cost) -> SuperScales:
    scales, minimums = _spanning(rows, scheme)
    ranges = [(scales * ratio, minimums * ratio) for ratio in ratios]
    grids = (KGrid.at(scheme, pair) for pair in ranges)
    near = _nearest(scheme, _cheapest(ranges, grids, rows, cost))
    # The best whole multiples are often not the nearest ones.
    moves = product((0, -1, 1), (0,) if scheme.symmetric else (0, -1, 1, -2, 2))
    pairs = [_in_range(scheme, near.scales + i, near.minimums + j) for i, j in moves]
    grids = (KGrid.of(scheme, SuperScales(near.units, *pair)) for pair in pairs)
    return SuperScales(near.units, *_cheapest(pairs, grids, rows, cost))


def search(blocks: Iterable[Tensor], scheme: Scheme, ratios: Sequence[float], cost: Cost) -> KGrid:
    """The cheapest grid for these blocks of rows. A group's range may shrink by any of `ratios`."""
    found = [vars(_search_rows(rows, scheme, ratios, cost)).values() for rows in blocks]
    return KGrid.of(scheme, SuperScales(*map(torch.cat, zip(*found, strict=True))))

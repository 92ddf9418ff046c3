"""From a row of logits to the tokens that may be drawn, and a draw. Nothing here has state."""

import math
from ctypes import CDLL
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cpu import library
from quantkit.kernels.select import forced_build
from quantkit.runtime.params import SamplingParams

Row = NDArray[np.float32]
Ids = NDArray[np.intp]
_COLUMNS = 256


class Candidates(NamedTuple):
    """A distribution over tokens. Its arrays are its own, so it can be kept."""

    ids: Ids | None  # ascending; None where there is a weight for every token
    weights: Row  # in proportion to the probabilities; some may be 0

    def draw(self, noise: float) -> int:
        """The token in which `noise`, from [0, 1), falls when they are laid out in order of id."""
        index = _draw(self.weights, noise)
        return index if self.ids is None else int(self.ids[index])


def candidates(
    row: Row, peak: float, temperature: float, params: SamplingParams, tokens: Ids | None = None
) -> Candidates:
    """Temperature, top-k, top-p, then min-p: the order in which transformers applies them.

    `peak` is the highest logit, and is finite. `row` is left as it is. It has a logit for each
    of the ascending `tokens`, or else for every token.
    """
    top_k, top_p = params.top_k or 0, 1.0 if params.top_p is None else params.top_p
    ids = likeliest(row, top_k) if 0 < top_k < len(row) else None
    weights = _weigh(row if ids is None else row[ids], peak, temperature, top_p)
    if params.min_p:
        weights *= weights >= params.min_p
    if tokens is not None:
        ids = tokens if ids is None else tokens[ids]
    return Candidates(ids, weights)


def likeliest(row: Row, count: int) -> Ids:
    """The ids of the `count` highest logits and any that tie with them, in order of id."""
    # The maxima of `count` different columns bound the cut from below, and few logits pass that.
    columns = row[: len(row) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS)
    if count <= _COLUMNS <= len(row):
        ids = np.flatnonzero(row >= np.partition(columns.max(axis=0), -count)[-count])
    else:
        ids = np.arange(len(row))
    passed = row[ids]
    return ids[np.flatnonzero(passed >= np.partition(passed, -count)[-count])]


@cache
def _kernels() -> CDLL | None:
    """The host samples beside any back end, a GPU's too."""
    builds = [build for build in library.available() if forced_build() in (None, build)]
    return library.load(builds[0]) if builds else None


def _weigh(row: Row, peak: float, temperature: float, top_p: float) -> Row:
    """The likeliest token weighs 1. All but the fewest that hold `top_p` of the total weigh 0."""
    if kernels := _kernels():
        row, weights = np.ascontiguousarray(row, np.float32), np.empty(len(row), np.float32)
        source, target = row.ctypes.data, weights.ctypes.data
        kernels.qk_weigh(source, len(row), peak, 1 / temperature, top_p, target)
        return weights
    weights = np.exp((row - peak) * (1 / temperature))
    if top_p < 1:
        ranked = np.sort(weights)[::-1]
        ends = ranked.cumsum(dtype=np.float64)
        weights *= weights >= ranked[ends.searchsorted(top_p * ends[-1])]
    return weights


def _draw(weights: Row, noise: float) -> int:
    if kernels := _kernels():
        weights = np.ascontiguousarray(weights, np.float32)
        return int(kernels.qk_draw(weights.ctypes.data, len(weights), noise))
    ends = weights.cumsum(dtype=np.float64)
    return int(ends.searchsorted(min(noise * ends[-1], math.nextafter(ends[-1], 0)), side="right"))

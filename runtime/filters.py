"""From a row of logits to the tokens that may be drawn, and a draw. Nothing here has state."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.runtime.params import SamplingParams

Row = NDArray[np.float32]
Ids = NDArray[np.intp]
_RUN = 256  # weights summed together when drawing


class Candidates(NamedTuple):
    """A distribution over tokens. Its arrays are its own, so it can be kept."""

    ids: Ids | None  # ascending; None where there is a weight for every token
    weights: Row  # in proportion to the probabilities; some may be 0

    def draw(self, noise: float) -> int:
        """The token in which `noise`, from [0, 1), falls when they are laid out in order of id."""
        index = _draw(self.weights, noise)
        return index if self.ids is None else int(self.ids[index])


def candidates(row: Row, peak: float, temperature: float, params: SamplingParams) -> Candidates:
    """Temperature, top-k, top-p, then min-p: the order in which transformers applies them.

    `peak` is the highest logit, and is finite. `row` is left as it is.
    """
    top_k, top_p = params.top_k or 0, 1.0 if params.top_p is None else params.top_p
    ids = likeliest(row, top_k) if 0 < top_k < len(row) else None
    weights = (row if ids is None else row[ids]) - peak
    weights *= 1 / temperature
    np.exp(weights, out=weights)  # the likeliest token weighs 1
    kept = _nucleus(weights, top_p) if top_p < 1 else None
    if params.min_p:
        enough = weights >= params.min_p
        kept = np.flatnonzero(enough) if kept is None else kept[enough[kept]]
    if kept is None:
        return Candidates(ids, weights)
    return Candidates(kept if ids is None else ids[kept], weights[kept])


def likeliest(row: Row, count: int) -> Ids:
    """The ids of the `count` highest logits and any that tie with them, in order of id."""
    # The maxima of `count` different columns bound the cut from below, and few logits pass that.
    columns = row[: len(row) // _RUN * _RUN].reshape(-1, _RUN)
    if count <= _RUN <= len(row):
        ids = np.flatnonzero(row >= np.partition(columns.max(axis=0), -count)[-count])
    else:
        ids = np.arange(len(row))
    passed = row[ids]
    return ids[np.flatnonzero(passed >= np.partition(passed, -count)[-count])]


def _nucleus(weights: Row, top_p: float) -> Ids:
    """Where the fewest weights that hold `top_p` of the total are. The heaviest weighs 1."""
    total = float(weights.sum())
    # Weights under this cannot add up to the 1 - top_p that is cut, so they need no sorting.
    # Most often a far higher bar still lets the whole nucleus through.
    light = min(1.0, (1 - top_p) * total / len(weights))
    for bar in (max(light, 1e-3), light):
        places = np.flatnonzero(weights >= bar)
        heavy = weights[places]
        if heavy.sum(dtype=np.float64) >= top_p * total:
            break
    ranked = np.sort(heavy)[::-1]
    last = int(ranked.cumsum(dtype=np.float64).searchsorted(top_p * total))
    return places[np.flatnonzero(heavy >= ranked[min(last, len(ranked) - 1)])]


def _locate(weights: Row, share: float) -> tuple[int, float]:
    """The entry in which `share` of the total falls, and how far into that entry."""
    ends = weights.cumsum(dtype=np.float64)
    target = min(share * ends[-1], math.nextafter(ends[-1], 0))
    i = int(ends.searchsorted(target, side="right"))
    return i, float((target - (ends[i - 1] if i else 0)) / weights[i])


def _draw(weights: Row, noise: float) -> int:
    """Inverts the cumulative distribution in two stages, as one long running sum is slow."""
    if len(weights) <= _RUN:
        return _locate(weights, noise)[0]
    run, share = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _RUN)), noise)
    return run * _RUN + _locate(weights[run * _RUN : (run + 1) * _RUN], share)[0]

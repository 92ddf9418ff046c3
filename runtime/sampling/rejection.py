"""Rejection sampling, which turns a draft token into a draw from the target's distribution."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.runtime.sampling.filters import Candidates, Ids


class DraftToken(NamedTuple):
    """It is accepted if the target's token at its position turns out to be the same.

    With no `source`, the target samples as if there were no draft. That keeps greedy and seeded
    answers as they are, and equals `verify` for a token that was not drawn at random.
    """

    token: int
    confidence: float  # the proposer's own, from 0 to 1
    source: Candidates | None = None  # the distribution that it was drawn from


def locate(ids: Ids, tokens: Ids) -> tuple[Ids, NDArray[np.bool_]]:
    """Where in the ascending `ids` the `tokens` are, and which of them are there at all."""
    places = np.minimum(ids.searchsorted(tokens), len(ids) - 1)
    found = ids[places] == tokens
    return places[found], found


def probability(distribution: Candidates, token: int) -> float:
    ids, weights = distribution
    place = token if ids is None else int(ids.searchsorted(token))
    if place >= len(weights) or (ids is not None and ids[place] != token):
        return 0.0
    return float(weights[place]) / float(weights.sum())


def residual(p: Candidates, q: Candidates) -> Candidates:
    """max(0, p - q): what accepted draft tokens leave of the target's distribution."""
    left, taken = p.weights / p.weights.sum(), q.weights / q.weights.sum()
    tokens = np.arange(len(taken)) if q.ids is None else q.ids
    if p.ids is None:
        left[tokens] -= taken
    else:
        places, found = locate(p.ids, tokens)
        left[places] -= taken[found]
    np.maximum(left, 0, out=left)
    return Candidates(p.ids, left) if left.any() else p  # only rounding rejects where q is p


def verify(token: int, p: Candidates, q: Candidates, noise: float) -> int:
    """A draw from `p`, given a `token` drawn from `q`. It is kept with probability min(1, p/q)."""
    keep = probability(p, token) / probability(q, token)
    if noise < keep:
        return token
    return residual(p, q).draw((noise - keep) / (1 - keep))  # past `keep`, it is uniform again

"""What a pass costs by its rows: timed at start-up, and corrected as the engine runs."""

import random
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import NamedTuple

import numpy as np

from quantkit.kernels.backend import MAX_STEP_TOKENS
from quantkit.models.spec import ModelSpec

_KNOTS = np.array([*range(1, 9), 10, 12, 14, 16, 20, 24, 32, 48, 64, 96, 128, 256, MAX_STEP_TOKENS])
_TIMED = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256)
_NEAR = 0.04  # a smaller error is not worth the time that it takes to correct


class Curve:
    """The seconds of a pass by its rows. Kernels work in tiles, so no shape is assumed."""

    def __init__(self, measured: Mapping[int, float]) -> None:
        rows, seconds = map(list, zip(*sorted(measured.items()), strict=True))
        # Past the last count measured, it goes on as it did over the second half of them.
        half = float(np.interp(rows[-1] / 2, rows, seconds))
        slope = max(seconds[-1] - half, 0) / (rows[-1] / 2)
        self._knots = np.interp(_KNOTS, rows, seconds)
        self._knots += slope * np.maximum(_KNOTS - rows[-1], 0)
        self._tabulate()

    def correct(self, rows: int, seconds: float, beside: int = 0) -> None:
        """Move towards one timing, taken as a comparison with a pass of `beside` rows.

        Only the rise between the two counts changes. A wider gap says more through the noise.
        """
        error = min(max(seconds / self.at[rows], 0.5), 1.5)
        if abs(error - 1) < _NEAR:
            return
        ramp = ((_KNOTS - beside) / (rows - beside)).clip(0, 1)
        self._knots *= error ** (ramp * min(0.1 * abs(rows - beside), 0.4))
        self._tabulate()

    def _tabulate(self) -> None:
        # More rows never take less time. A count that is timed lower thus lowers those before it.
        rising = np.minimum.accumulate(self._knots[::-1])[::-1]
        self.at: list[float] = np.interp(np.arange(MAX_STEP_TOKENS + 1), _KNOTS, rising).tolist()


class DraftCosts(NamedTuple):
    decode: Curve  # drafting a token, by the count of sequences
    prefill: Curve  # by the tokens of one sequence, of which only the last needs logits

    def catch_up(self, lag: int) -> float:
        passes, rows = divmod(lag, MAX_STEP_TOKENS)
        return passes * self.prefill.at[-1] + self.prefill.at[rows + 1] - self.prefill.at[1]

    def correct(self, sequences: int, lag: int, seconds: float) -> None:
        """The timing is put down to whichever of the two should have taken longer."""
        decode, prefill = self.decode.at[sequences], self.catch_up(lag)
        if decode > prefill:
            self.decode.correct(sequences, seconds - prefill)
        else:
            self.prefill.correct(lag + 1, seconds - decode + self.prefill.at[1], beside=1)


def varied_tokens(spec: ModelSpec, rows: int) -> list[int]:
    """For a pass to be timed. Equal tokens would all go to the same few experts."""
    return random.Random(0).choices(range(spec.vocabulary), k=rows)


def assumed_rows(spec: ModelSpec) -> Curve:
    """A CPU's steps before any is timed, in units of one. It errs towards drafting too little."""
    slope = 0.5 if spec.experts else 0.3 if spec.stateful else 0.2
    return Curve({1: 1.0, 8: 1 + 7 * slope, 16: 1 + 15 * slope})


def time_rows(run: Callable[[int], None], spec: ModelSpec, most: int = MAX_STEP_TOKENS) -> Curve:
    """The best of three runs. The first of a shape may touch new memory or capture a CUDA graph."""
    # A mixture's time rises steeply at first, and bends once the rows have chosen most experts.
    bend = max([8, *(2 * each.routing.experts // each.routing.top_k for each in spec.experts)])

    def timed(rows: int) -> float:
        started = perf_counter()
        run(rows)
        return perf_counter() - started

    best: dict[int, float] = {}
    for rows in sorted({min(each, most) for each in _TIMED}):
        best[rows] = min(timed(rows), timed(rows))
        if rows >= bend and best[rows] > 2.5 * best[1]:
            break  # arithmetic is the limit by now, so the rest is a straight line
    # The third comes later, so that a busy moment does not spoil all three.
    return Curve({rows: min(seconds, timed(rows)) for rows, seconds in best.items()})

"""Estimates and their standard errors.

Tokens of one window rise and fall together, so a window is the unit that counts as independent.
With a single window there is no standard error.
"""

import math
from collections.abc import Sequence

import numpy as np

Estimate = tuple[float, float | None]  # a value and its standard error


def mean(sums: Sequence[float], tokens: Sequence[int]) -> Estimate:
    """The mean for a token, from each window's sum and count."""
    n, value = len(sums), sum(sums) / sum(tokens)
    if n < 2:
        return value, None
    squares = sum((s - value * t) ** 2 for s, t in zip(sums, tokens, strict=True))
    return value, math.sqrt(squares * n / (n - 1)) / sum(tokens)


def exp(loss: float) -> float:
    """A ruined model has an infinite perplexity, which is a result and not an error."""
    return math.inf if loss > 700 else math.exp(loss)


def perplexity(losses: Sequence[float], tokens: Sequence[int]) -> Estimate:
    loss, error = mean(losses, tokens)
    return exp(loss), None if error is None else exp(loss) * error


def quantile(windows: Sequence[Sequence[float]], fraction: float) -> Estimate:
    """Woodruff's error: that of the fraction of tokens below the quantile, mapped to values."""
    values = np.concatenate([np.asarray(window) for window in windows])
    value = float(np.quantile(values, fraction))
    below = [float((np.asarray(window) <= value).sum()) for window in windows]
    _, error = mean(below, [len(window) for window in windows])
    if error is None:
        return value, None
    low, high = np.quantile(values, np.clip([fraction - 2 * error, fraction + 2 * error], 0, 1))
    return value, float(high - low) / 4

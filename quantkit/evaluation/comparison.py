"""The gate's tests: has a score worsened by more than its tolerance, and than noise explains?

Both runs score the same tokens or examples, so how hard each one is drops out.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import numpy as np

from quantkit.evaluation import statistics
from quantkit.evaluation.baseline import Baseline, TaskScores, Text, WindowLoss
from quantkit.evaluation.tasks.results import Metric

_log = logging.getLogger(__name__)
# The tolerance of perplexity where KL is the finer test. Seeds alone move it by a few percent.
_BESIDE_KL = 0.05
_ERRORS = 2.0  # standard errors that count as noise
_PAIRED_VARIANCE = 1.5  # 2 if two roundings had nothing in common
_LEAST_NOISE_CAP = 0.01  # so that a tolerance of 0 still allows for noise
_MAD_TO_DEVIATION = 1.4826  # for a normal distribution


@dataclass(frozen=True, kw_only=True)
class Limits:
    """By the names of the options."""

    tolerance: float = 0.01
    kl_tolerance: float = 0.10
    kl_floor: float = 0.001
    top1_tolerance: float = 0.02
    task_tolerance: float = 0.01
    noise: float = _ERRORS

    @classmethod
    def choose(cls, given: Mapping[str, float | None], old: Baseline) -> Self:
        """Those that are None take their defaults."""
        chosen = {name: value for name, value in given.items() if value is not None}
        with_kl = bool(old.text and old.text.base)
        uses = dict.fromkeys(("kl_tolerance", "kl_floor", "top1_tolerance"), with_kl)
        for name, used in (uses | {"task_tolerance": bool(old.tasks)}).items():
            if name in chosen and not used:
                needed = "--base" if name in uses else "--tasks"
                _log.warning(
                    f"--{name.replace('_', '-')} has no effect, since the baseline was recorded "
                    f"without {needed}. Record it again with that and --update."
                )
        return cls(**({"tolerance": _BESIDE_KL} if with_kl else {}) | chosen)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One score against its baseline. `change`, `tolerance` and `noise` are in one `unit`."""

    name: str
    held: bool
    before: float
    after: float
    change: float
    tolerance: float
    noise: float
    unit: str  # "%" for fractions of the baseline, "points" for those of 1, or "" for its own
    higher_is_better: bool = False

    @property
    def is_doubtful(self) -> bool:
        """Whether it held only thanks to the allowance for noise."""
        worsening = -self.change if self.higher_is_better else self.change
        return self.held and worsening > self.tolerance + 1e-12


def _compare_means(
    name: str, before: float, after: float, tolerance: float, noise: float, unit: str, higher: bool
) -> Finding:
    worsening = before - after if higher else after - before
    return Finding(
        name=name,
        held=worsening <= tolerance + noise + 1e-12,  # False for NaN
        before=before,
        after=after,
        change=after - before,
        tolerance=tolerance,
        noise=noise,
        unit=unit,
        higher_is_better=higher,
    )


def _compare_perplexities(
    before: Sequence[float],
    after: Sequence[float],
    weights: Sequence[float],
    tolerance: float,
    errors: float,
    kl: float = 0.0,
) -> Finding:
    old, new = np.array(before), np.array(after)
    old_mean, new_mean = (float(np.average(losses, weights=weights)) for losses in (old, new))
    # Damage is uneven too, and must not pass as noise. So the deviation is the median one, which
    # a few ruined windows cannot raise, scraps of windows are left out, and the result is capped.
    changes = np.nan_to_num(new - old)[np.array(weights) >= np.median(weights) / 2]
    deviation = _MAD_TO_DEVIATION * float(np.median(np.abs(changes - np.median(changes))))
    cap = math.log1p(max(tolerance, _LEAST_NOISE_CAP))
    noise = min(errors * deviation / math.sqrt(len(changes)), cap)
    # A token's loss strays from the base's with a variance of twice the KL, in each of two models.
    noise = max(noise, errors * math.sqrt(4 * max(kl, 0) / sum(weights)))
    return Finding(
        name="perplexity",
        held=new_mean - old_mean - noise <= math.log1p(tolerance),  # False for NaN
        before=statistics.exp(old_mean),
        after=statistics.exp(new_mean),
        change=statistics.exp(new_mean - old_mean) - 1,
        tolerance=tolerance,
        noise=statistics.exp(noise) - 1,
        unit="%",
    )


def compare_losses(
    before: Sequence[WindowLoss],
    after: Sequence[float],
    tolerance: float,
    errors: float = _ERRORS,
    kl: float = 0.0,
) -> Finding:
    """`kl` is the baseline's, if it has one."""
    losses, tokens = [window.loss for window in before], [window.tokens for window in before]
    return _compare_perplexities(losses, after, tokens, tolerance, errors, kl)


def mean_of(text: Text, score: str) -> float:
    values = [getattr(window, score) for window in text.windows]
    return float(np.average(values, weights=[window.tokens for window in text.windows]))


def compare_distances(old: Text, new: Text, limits: Limits) -> tuple[Finding, Finding]:
    """KL and top-1 agreement. Their noise comes from the baseline's tokens alone.

    So no damage can raise it, and one window is enough to know it. Between seeds, a token's score
    was measured to change with about 1.5 times the variance that it has from token to token.
    """
    assert old.base
    errors = limits.noise * math.sqrt(_PAIRED_VARIANCE / sum(x.tokens for x in old.windows))
    before, after = mean_of(old, "kl"), mean_of(new, "kl")
    tolerance = limits.kl_tolerance * before
    allowed = max(tolerance, limits.kl_floor), errors * old.base.kl_deviation
    kl = _compare_means("KL", before, after, *allowed, unit="", higher=False)
    if tolerance >= limits.kl_floor and before > 0:  # it then reads better as a percentage
        shares = {name: getattr(kl, name) / before for name in ("change", "tolerance", "noise")}
        kl = replace(kl, unit="%", **shares)
    before, after = mean_of(old, "top1"), mean_of(new, "top1")
    allowed = limits.top1_tolerance, errors * math.sqrt(max(before * (1 - before), 0))
    return kl, _compare_means("top-1 agreement", before, after, *allowed, "points", higher=True)


def _compare_task(old: TaskScores, new: Metric, limits: Limits, errors: float) -> Finding:
    if new.weights:
        tolerance = limits.tolerance
        found = _compare_perplexities(old.scores, new.scores, new.weights, tolerance, errors)
        return replace(found, name=new.name, before=old.value, after=new.value)
    before, after = np.array(old.scores), np.array(new.scores)
    # If neither model is the better, each change is as likely as its opposite. For answers that
    # are right or wrong, this is McNemar's test.
    noise = errors * float(np.linalg.norm(after - before)) / len(after)
    mean, fractions = float(before.mean()), 0 <= before.min() <= before.max() <= 1
    tolerance = limits.task_tolerance * (1 if fractions else abs(mean))
    unit, higher = "points" if fractions else "", bool(new.higher_is_better)
    return _compare_means(new.name, mean, float(after.mean()), tolerance, noise, unit, higher)


def compare_tasks(pairs: Sequence[tuple[TaskScores, Metric]], limits: Limits) -> list[Finding]:
    """The chance of a false alarm is shared out among the tests, since a suite may have dozens."""
    normal = NormalDist()
    chance = normal.cdf(-limits.noise)
    errors = -normal.inv_cdf(chance / len(pairs)) if pairs and 0 < chance < 0.5 else limits.noise
    return [_compare_task(old, new, limits, errors) for old, new in pairs]

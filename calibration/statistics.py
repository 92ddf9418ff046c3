"""What passes know about the inputs of one site. All but the sample are sums or maxima."""

from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor

from quantkit.kernels.products import add_gram_, add_product_, mirror_
from quantkit.models.layers import Attention

SAMPLE_TOKENS = 1024
_EMPHASIS_FLOOR = 0.02  # of the weight of a row's median token


class StatsLevel(IntEnum):
    """Which statistics a pass needs from calibration. Each level includes those below it."""

    NONE = 0
    RANGES = 1
    HESSIAN = 2
    FLOAT_OUTPUTS = 3  # the float model runs beside the quantized one


def relative_error(actual: Tensor, exact: Tensor) -> float:
    """The mean over tokens, so that a huge one counts no more than the others."""
    return float(((actual - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-20)).mean())


def emphasis(normed_next: Tensor, lengths: Sequence[int]) -> Tensor:
    """Weight each token by 1 / RMS, as the next norm will, so that outliers cannot dominate."""
    rows = normed_next.square().mean(-1).clamp(min=1e-20).split(list(lengths))
    capped = [row.clamp(max=row.median() / _EMPHASIS_FLOOR) for row in rows]
    return torch.cat(capped).rsqrt()[:, None]


class Statistics:
    def __init__(
        self,
        width: int,
        targets: int,
        total: int,
        level: StatsLevel,
        device: torch.device,
        before: int = 0,
    ) -> None:
        """`targets` is a width too. Of `total` tokens, other ranks count the first `before`."""
        self.tokens, self.total, self.level = before, total, level
        self.peak = torch.zeros(width, device=device)  # max |x| of each channel
        self.magnitude = torch.zeros(width, device=device)  # the sum of |x|
        wide = width if level >= StatsLevel.HESSIAN else 0
        self._lower = torch.zeros(wide, wide, device=device)
        paired = level >= StatsLevel.FLOAT_OUTPUTS
        self.cross = torch.zeros(targets * paired, width, device=device)  # the sum of target' x
        # The peaks of what entered a KV cache on the way here, by the name of its scale.
        self.kv_peaks: dict[str, Tensor] = {}
        self._sampled = [torch.zeros(0, width, device=device)]
        # The samples' first tokens, each beside its target, where the runner has kept them.
        self._first = [torch.zeros(0, width + len(self.cross), device=device)]
        self.added_energy = 0.0  # what `stress_first_tokens` put on the Hessian's mean diagonal
        # Odd, so that it does not keep landing on the same positions of equally long rows.
        self._stride = total // SAMPLE_TOKENS | 1

    def add(self, x: Tensor, target: Tensor | None = None, emphasis: Tensor | None = None) -> None:
        """Count [tokens, width]. `emphasis` scales each token, except in the ranges."""
        size = x.abs()
        torch.maximum(self.peak, size.amax(0), out=self.peak)
        self.magnitude += size.sum(0)
        if emphasis is not None:
            x = torch.mul(x, emphasis, out=size)
        self._sampled.append(x[-self.tokens % self._stride :: self._stride].clone())
        self.tokens += len(x)
        if self.level >= StatsLevel.HESSIAN:
            self._add_products(
                x, target if emphasis is None or target is None else target * emphasis
            )

    def _add_products(self, x: Tensor, target: Tensor | None) -> None:
        add_gram_(self._lower, x)
        if target is not None:
            add_product_(self.cross, target.T, x)

    def keep_first(self, x: Tensor, target: Tensor | None, first: Tensor | slice) -> None:
        """Keep the `first` rows, which start samples, for `stress_first_tokens`."""
        self._first.append(torch.cat([each[first] for each in (x, target) if each is not None], 1))

    def stress_first_tokens(self, weight: float) -> None:
        """Count each `weight` times in the products. Damping should not grow with that."""
        x, target = (self.first * (weight - 1) ** 0.5).tensor_split([len(self.peak)], 1)
        self._add_products(x, target if len(self.cross) else None)
        self.added_energy = float(x.square().sum(0).mean())

    def add_kv(self, attention: Attention, keys: Tensor, values: Tensor) -> None:
        for side, x in ("k", keys), ("v", values):
            self._raise_peak(f"{attention.name}.{side}_scale", x.abs().amax(0))

    def extend(self, peak: Tensor, sample: Tensor, first: Tensor, **kv_peaks: Tensor) -> None:
        """Take in later tokens that were counted elsewhere, apart from their `sums`."""
        torch.maximum(self.peak, peak, out=self.peak)
        self._sampled.append(sample)
        self._first.append(first)
        for name, each in kv_peaks.items():
            self._raise_peak(name, each)

    def shrink_towards(self, prior: "Statistics", tokens: float) -> None:
        """Count the `prior` as so many more tokens. With none of its own, it becomes the prior."""
        share = tokens / max(self.total, 1)
        torch.maximum(self.peak, prior.peak, out=self.peak)
        self.magnitude.add_(prior.magnitude, alpha=tokens / prior.total)
        if len(self.sample) < SAMPLE_TOKENS // 8:
            self._sampled.append(prior.sample[::8])
        # Its own tokens have an emphasis, so the two are compared by their energy.
        own, theirs = (float(each._lower.trace()) for each in (self, prior))
        weight = share * own / theirs if own and theirs else 1.0
        self._lower.add_(prior._lower, alpha=weight)
        self.cross.add_(prior.cross, alpha=weight)

    def _raise_peak(self, name: str, peak: Tensor) -> None:
        self.kv_peaks[name] = peak.maximum(self.kv_peaks.get(name, peak))

    @property
    def sums(self) -> list[Tensor]:
        """The accumulators themselves, for ranks to reduce in place."""
        return [x for x in (self.magnitude, self._lower, self.cross) if len(x)]

    @property
    def sample(self) -> Tensor:
        """Evenly spaced tokens, for what sums cannot tell."""
        return torch.cat(self._sampled)

    @property
    def first(self) -> Tensor:
        return torch.cat(self._first)

    def hessian(self) -> Tensor:
        """The sum of x'x. Not a copy."""
        return mirror_(self._lower)

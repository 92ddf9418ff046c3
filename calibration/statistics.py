"""What passes know about the inputs of one site. All but the sample are sums or maxima."""

from enum import IntEnum

import torch
from torch import Tensor

SAMPLE_TOKENS = 1024
_STRIP = 192  # rows of the Hessian in one product


class Detail(IntEnum):
    """How much a pass needs from calibration. Each level includes those below it."""

    NONE = 0
    RANGES = 1
    HESSIAN = 2
    FLOAT_OUTPUTS = 3  # the float model runs beside the quantized one


class Statistics:
    def __init__(
        self, width: int, total: int, detail: Detail, device: torch.device, before: int = 0
    ) -> None:
        """`total` is the number of tokens, of which the first `before` are counted elsewhere."""
        self.tokens = before
        self.peak = torch.zeros(width, device=device)  # max |x| of each channel
        self.magnitude = torch.zeros(width, device=device)  # the sum of |x|
        wide = width if detail >= Detail.HESSIAN else 0
        self._lower = torch.zeros(wide, wide, device=device)
        self.cross: Tensor | None = None  # the sum of target' x
        self._sampled = [torch.zeros(0, width, device=device)]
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
        for start in range(0, len(self._lower), _STRIP):  # x'x is symmetric: do half of it
            stop = start + _STRIP
            self._lower[start:stop, :stop].addmm_(x[:, start:stop].T, x[:, :stop])
        if target is not None:
            if self.cross is None:
                self.cross = x.new_zeros(target.shape[1], x.shape[1])
            self.cross.addmm_((target if emphasis is None else target * emphasis).T, x)

    def extend(self, peak: Tensor, sample: Tensor) -> None:
        """Take in later tokens that were counted elsewhere, apart from their `sums`."""
        torch.maximum(self.peak, peak, out=self.peak)
        self._sampled.append(sample)

    @property
    def sums(self) -> list[Tensor]:
        """Not copies."""
        return [x for x in (self.magnitude, self._lower, self.cross) if x is not None and len(x)]

    @property
    def sample(self) -> Tensor:
        """Evenly spaced tokens, for what sums cannot tell."""
        return torch.cat(self._sampled)

    def hessian(self) -> Tensor:
        """The sum of x'x. Not a copy."""
        for start in range(0, len(self._lower), _STRIP):
            stop = start + _STRIP
            self._lower[:start, start:stop] = self._lower[start:stop, :start].T
        return self._lower

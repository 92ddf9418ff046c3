"""The one form in which quantized weights travel between passes, files and kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from quantkit.formats.numbers.base import NumberFormat
from quantkit.formats.numbers.fp8 import FP8
from quantkit.formats.numbers.integer import INT4, INT8

# By the type and the bits that configs and recipes state.
NUMBER_FORMATS = {("int", 4): INT4, ("int", 8): INT8, ("float", 8): FP8}
GROUP_MULTIPLE = 32  # the kernels take groups of any multiple of this many inputs


@dataclass(frozen=True)
class Scheme:
    """The grid that a linear layer's weights lie on, and what happens to its inputs."""

    bits: int
    kind: Literal["int", "float"] = "int"
    symmetric: bool = True
    group_size: int | None = None  # inputs that share a scale; None is the whole row
    # Inputs go to 8 bits of the same kind, with a scale for each token or one calibrated scale.
    activations: Literal["dynamic", "static"] | None = None
    permuted: bool = False  # a g_idx scatters each group's inputs, as the weight's `order` says

    def __post_init__(self) -> None:
        if (self.kind, self.bits) not in NUMBER_FORMATS:
            raise ValueError(f"there is no {self.bits}-bit {self.kind} format")

    @property
    def number(self) -> NumberFormat:
        return NUMBER_FORMATS[self.kind, self.bits]

    @property
    def input_number(self) -> NumberFormat:
        """What inputs are rounded to, if there are `activations`."""
        return NUMBER_FORMATS[self.kind, 8]

    @property
    def code_range(self) -> tuple[float, float]:
        return self.number.low, self.number.high

    def __str__(self) -> str:
        words = [self.number.name]
        words += [] if self.symmetric else ["asymmetric"]
        words += [f"group {self.group_size}" if self.group_size else "per row"]
        words += [f"{self.activations} activations"] if self.activations else []
        words += ["permuted by g_idx"] if self.permuted else []
        return ", ".join(words)


@dataclass(frozen=True)
class QuantizedWeight:
    """N outputs by K inputs in G groups: weight = (codes - zeros) * scales."""

    codes: Tensor  # [N, K], in the dtype of the number format
    scales: Tensor  # [N, G], in the dtype that they are stored in
    zeros: Tensor  # [N, G], signed int8; all 0 when the scheme is symmetric
    scheme: Scheme
    input_scale: Tensor | None = None  # [1], for static activations
    # [K]: the input that each column of codes reads. Only a permuted scheme has one.
    order: Tensor | None = None

    def dequantize(self) -> Tensor:
        groups = self.codes.float().view(*self.scales.shape, -1)
        groups = (groups - self.zeros[..., None]) * self.scales.float()[..., None]
        weight = groups.view(self.codes.shape)
        return weight if self.order is None else weight[:, self.order.argsort()]

    def rows(self, start: int, stop: int) -> "QuantizedWeight":
        cut = slice(start, stop)
        return replace(self, codes=self.codes[cut], scales=self.scales[cut], zeros=self.zeros[cut])

    @staticmethod
    def stack(parts: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """Join the rows of weights of one scheme. The widest input scale covers them all."""
        input_scales = [part.input_scale for part in parts if part.input_scale is not None]
        return QuantizedWeight(
            torch.cat([part.codes for part in parts]),
            torch.cat([part.scales for part in parts]),
            torch.cat([part.zeros for part in parts]),
            parts[0].scheme,
            torch.stack(input_scales).amax(0) if input_scales else None,
        )

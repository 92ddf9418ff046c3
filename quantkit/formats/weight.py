"""The one form in which quantized weights travel between passes, files and kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from quantkit.formats.numbers.base import NumberFormat
from quantkit.formats.numbers.fp4 import FP4
from quantkit.formats.numbers.fp8 import FP8
from quantkit.formats.numbers.integer import INT2, INT3, INT4, INT5, INT6, INT8, Integer

# By the type and the bits that configs and recipes state.
NUMBER_FORMATS: dict[tuple[str, int], NumberFormat] = {
    **{("int", number.bits): number for number in (INT2, INT3, INT4, INT5, INT6, INT8)},
    **{("float", number.bits): number for number in (FP4, FP8)},
    **{("k-quant", bits): Integer(bits, f"Q{bits}_K") for bits in range(2, 7)},
}
GROUP_MULTIPLE = 32  # the kernels take groups of any multiple of this many inputs
NVFP4_GROUP, MXFP4_GROUP = 16, 32


@dataclass(frozen=True)
class Scheme:
    """The grid that a linear layer's weights lie on, and what happens to its inputs."""

    bits: int
    kind: Literal["int", "float", "k-quant"] = "int"
    symmetric: bool = True
    group_size: int | None = None  # inputs that share a scale; None is the whole row
    # Inputs go to 8 bits of the same kind, with a scale for each token or one calibrated scale.
    activations: Literal["dynamic", "static"] | None = None
    permuted: bool = False  # a g_idx scatters each group's inputs, as the weight's `order` says
    # FP8 by block: so many rows share a group's scale. The weight repeats it for each of them.
    block_rows: int | None = None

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
    def input_group(self) -> int | None:
        """The inputs that share a dynamic activation scale. None is all of a token's."""
        return self.group_size if self.block_rows and self.activations == "dynamic" else None

    @property
    def is_nvfp4(self) -> bool:
        """Each scale is an E4M3 value, divided by the layer's global scale."""
        return self.number is FP4 and self.group_size == NVFP4_GROUP

    @property
    def is_mxfp4(self) -> bool:
        """Each scale is a power of two."""
        return self.number is FP4 and self.group_size == MXFP4_GROUP

    @property
    def is_k_quant(self) -> bool:
        """One of llama.cpp's types, which `k_quants` describes. No kernel of ours takes them."""
        return self.kind == "k-quant"

    @property
    def cuttable(self) -> bool:
        """Whether a run of its inputs is a weight of the same kind."""
        return not (self.permuted or self.is_k_quant)

    @property
    def free_scales(self) -> bool:
        """Whether each scale can be any float, whatever the others are."""
        return self.number is not FP4 and not (self.block_rows or self.is_k_quant)

    @property
    def code_range(self) -> tuple[float, float]:
        return self.number.low, self.number.high

    def __str__(self) -> str:
        if self.is_k_quant:
            return self.number.name
        words = [self.number.name]
        words += [] if self.symmetric else ["asymmetric"]
        if self.is_nvfp4 or self.is_mxfp4:
            words = ["nvfp4" if self.is_nvfp4 else "mxfp4"]
        elif self.block_rows and self.group_size:
            words += [f"block {self.block_rows}x{self.group_size}"]
        else:
            words += [f"group {self.group_size}" if self.group_size else "per row"]
        words += [f"{self.activations} activations"] if self.activations else []
        words += ["permuted by g_idx"] if self.permuted else []
        return ", ".join(words)


NVFP4, MXFP4 = (Scheme(4, "float", group_size=size) for size in (NVFP4_GROUP, MXFP4_GROUP))
_BY_ROW = ("codes", "scales", "zeros", "global_scale", "offsets", "units")


@dataclass(frozen=True)
class QuantizedWeight:
    """N outputs by K inputs in G groups: weight = (codes - zeros) * scales."""

    codes: Tensor  # [N, K], in the dtype of the number format
    scales: Tensor  # [N, G], in the dtype that they are stored in; FP4's are widened
    zeros: Tensor  # [N, G], signed int8; all 0 when the scheme is symmetric
    scheme: Scheme
    input_scale: Tensor | None = None  # [1], for static activations
    # [K]: the input that each column of codes reads. Only a permuted scheme has one.
    order: Tensor | None = None
    # [N, 1], for NVFP4. `scales` has it divided out already, so only a writer needs it.
    global_scale: Tensor | None = None
    # For K-quants: [N, G] to add to each group, and the `units` of `k_quants.SuperScales`.
    offsets: Tensor | None = None
    units: Tensor | None = None

    def dequantize(self) -> Tensor:
        groups = self.codes.float().view(*self.scales.shape, -1)
        groups = (groups - self.zeros[..., None]) * self.scales.float()[..., None]
        if self.offsets is not None:
            groups += self.offsets[..., None]
        weight = groups.view(self.codes.shape)
        return weight if self.order is None else weight[:, self.order.argsort()]

    @property
    def _by_row(self) -> dict[str, Tensor]:
        return {key: x for key in _BY_ROW if (x := getattr(self, key)) is not None}

    def rows(self, start: int, stop: int) -> "QuantizedWeight":
        cut: dict[str, Any] = {key: x[start:stop] for key, x in self._by_row.items()}
        return replace(self, **cut)

    @staticmethod
    def stack(parts: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """Join the rows of weights of one scheme. The widest input scale covers them all."""
        input_scales = [part.input_scale for part in parts if part.input_scale is not None]
        every = [part._by_row for part in parts]
        keys = (key for key in _BY_ROW if all(key in each for each in every))
        return QuantizedWeight(
            scheme=parts[0].scheme,
            input_scale=torch.stack(input_scales).amax(0) if input_scales else None,
            **{key: torch.cat([each[key] for each in every]) for key in keys},
        )

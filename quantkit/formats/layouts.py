"""The tensors in which compressed-tensors stores one quantized layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from quantkit.formats.coding import FLOATS, INDICES, Read, Shape, unsupported
from quantkit.formats.k_quants import SUPER_BLOCK, SuperScales
from quantkit.formats.numbers.fp4 import FP4, exponents_of, powers_of_two
from quantkit.formats.weight import QuantizedWeight, Scheme

_ITEM_BYTES = {"U8": 1, "I8": 1, "F8_E4M3": 1, "F16": 2, "I32": 4, "F32": 4, "I64": 8}


@dataclass(frozen=True)
class Layout:
    """Integers or FP8. Tensors go by their names within the module."""

    scheme: Scheme
    packed: bool
    one_scale: bool = False  # for the whole layer

    @property
    def format(self) -> str:
        return "pack-quantized" if self.packed else f"{self.scheme.kind}-quantized"

    @property
    def block_rows(self) -> int:
        """Those that share a stored scale. A block that is wider than its layer is given up."""
        return (self.scheme.group_size and self.scheme.block_rows) or 1

    def shapes(self, outputs: int, inputs: int) -> dict[str, Shape]:
        scheme = self.scheme
        groups = -(-inputs // (scheme.group_size or inputs))
        scales = (1,) if self.one_scale else (-(-outputs // self.block_rows), groups)
        shapes: dict[str, Shape] = {"weight_scale": scales}
        if self.packed:
            shapes["weight_packed"] = (outputs, -(-inputs * scheme.bits // 32))
            shapes["weight_shape"] = (2,)
        else:
            shapes["weight"] = (outputs, inputs)
        if not scheme.symmetric:
            rows = -(-outputs * scheme.bits // 32) if self.packed else outputs
            shapes["weight_zero_point"] = (rows, groups)
        if scheme.activations == "static":
            shapes["input_scale"] = (1,)
        return shapes

    def dtypes(self) -> dict[str, Sequence[str]]:
        """Those that each tensor may have. quantkit writes the last, or the model's own float."""
        return {
            "weight": ("I8",) if self.scheme.kind == "int" else ("F8_E4M3",),
            "weight_packed": ("I32",),
            "weight_shape": INDICES,
            "weight_zero_point": ("I32",) if self.packed else ("I8",),
            "weight_scale": FLOATS,
            "input_scale": FLOATS,
        }

    def encode(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        number = self.scheme.number
        tensors = {"weight_scale": _shared(weight.scales, self.block_rows)}
        if self.packed:
            tensors["weight_packed"] = number.pack(weight.codes)
            tensors["weight_shape"] = torch.tensor(weight.codes.shape)
            if not self.scheme.symmetric:
                tensors["weight_zero_point"] = number.pack(weight.zeros.T).T
        else:
            tensors["weight"] = weight.codes
        if weight.input_scale is not None:
            tensors["input_scale"] = weight.input_scale
        return tensors

    def unpack(self, outputs: int, inputs: int, read: Read) -> QuantizedWeight:
        scheme, scales = self.scheme, read("weight_scale")
        if self.one_scale:
            scales = scales.reshape(1, 1).repeat(outputs, 1)
        elif self.block_rows > 1:
            scales = scales[torch.arange(outputs) // self.block_rows]
        if self.packed:
            codes = scheme.number.unpack(read("weight_packed"), inputs)
        else:
            codes = read("weight").to(scheme.number.dtype)
        if scheme.symmetric:
            zeros = torch.zeros_like(scales, dtype=torch.int8)
        elif self.packed:
            zeros = scheme.number.unpack(read("weight_zero_point").T, outputs).T.contiguous()
        else:
            zeros = read("weight_zero_point").to(torch.int8)
        input_scale = read("input_scale").reshape(1) if scheme.activations == "static" else None
        return QuantizedWeight(codes, scales, zeros, scheme, input_scale)


class Fp4Layout(Layout):
    """NVFP4 or MXFP4: two codes to a byte, and a byte for each scale."""

    @property
    def format(self) -> str:
        return "nvfp4-pack-quantized" if self.scheme.is_nvfp4 else "mxfp4-pack-quantized"

    def shapes(self, outputs: int, inputs: int) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {
            "weight_scale": (outputs, inputs // (self.scheme.group_size or inputs)),
            "weight_packed": (outputs, inputs // 2),
        }
        return shapes | {"weight_global_scale": (1,)} if self.scheme.is_nvfp4 else shapes

    def dtypes(self) -> dict[str, Sequence[str]]:
        return {
            "weight_packed": ("U8",),
            "weight_scale": ("F8_E4M3",) if self.scheme.is_nvfp4 else ("U8",),
            "weight_global_scale": FLOATS,
        }

    def encode(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        tensors = {"weight_packed": FP4.pack(weight.codes)}
        if not self.scheme.is_nvfp4:
            return tensors | {"weight_scale": exponents_of(weight.scales)}
        assert weight.global_scale is not None
        overall = _shared(weight.global_scale, len(weight.codes)).flatten()
        scales = (weight.scales * overall).to(torch.float8_e4m3fn)
        return tensors | {"weight_scale": scales, "weight_global_scale": overall}

    def unpack(self, outputs: int, inputs: int, read: Read) -> QuantizedWeight:
        codes, overall = FP4.unpack(read("weight_packed"), inputs), None
        if self.scheme.is_nvfp4:
            overall = read("weight_global_scale").float().reshape(1, 1).repeat(outputs, 1)
            # Dividing by infinity would hide the damage in scales of 0.
            scales = read("weight_scale").float() / overall.where(overall.isfinite(), torch.nan)
        else:
            scales = powers_of_two(read("weight_scale"))
        zeros = torch.zeros_like(scales, dtype=torch.int8)
        return QuantizedWeight(codes, scales, zeros, self.scheme, global_scale=overall)


class KLayout(Layout):
    """A K-quant. It is quantkit's own, and other readers refuse its type and its format."""

    @property
    def format(self) -> str:
        return "quantkit-k-quant"

    def shapes(self, outputs: int, inputs: int) -> dict[str, Shape]:
        if inputs % SUPER_BLOCK:
            raise unsupported(f"{self.scheme} on {inputs} inputs, which make no whole super-blocks")
        groups = outputs, inputs // (self.scheme.group_size or inputs)
        shapes: dict[str, Shape] = {
            "weight_scale_unit": (outputs, 2 * inputs // SUPER_BLOCK),
            "weight_scale": groups,
            "weight_packed": (outputs, inputs * self.scheme.bits // 32),
        }
        return shapes if self.scheme.symmetric else shapes | {"weight_minimum": groups}

    def dtypes(self) -> dict[str, Sequence[str]]:
        multiples = dict.fromkeys(("weight_scale", "weight_minimum"), ("I8",))
        return {"weight_packed": ("I32",), "weight_scale_unit": ("F16",), **multiples}

    def encode(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        parts = SuperScales.of(weight)
        tensors = {
            "weight_scale_unit": parts.units.flatten(1),
            "weight_scale": parts.scales,
            "weight_packed": self.scheme.number.pack(weight.codes),
        }
        return tensors if self.scheme.symmetric else tensors | {"weight_minimum": parts.minimums}

    def unpack(self, outputs: int, inputs: int, read: Read) -> QuantizedWeight:
        scheme, scales = self.scheme, read("weight_scale")
        minimums = torch.zeros_like(scales) if scheme.symmetric else read("weight_minimum")
        parts = SuperScales(read("weight_scale_unit").unflatten(1, (-1, 2)), scales, minimums)
        return parts.weight(scheme.number.unpack(read("weight_packed"), inputs), scheme)


def _shared(by_row: Tensor, rows: int) -> Tensor:
    """One row for each run of so many equal ones."""
    first = by_row[::rows]
    assert rows == 1 or first.repeat_interleave(rows, 0)[: len(by_row)].equal(by_row)
    return first


def written_layout(scheme: Scheme) -> Layout:
    """The one that quantkit writes."""
    if scheme.number is FP4:
        return Fp4Layout(scheme, packed=True)
    if scheme.is_k_quant:
        return KLayout(scheme, packed=True)
    return Layout(scheme, packed=scheme.kind == "int" and not scheme.activations)


@cache  # a large mixture has tens of thousands of layers of a few shapes
def stored_bytes(scheme: Scheme | None, outputs: int, inputs: int, dtype: torch.dtype) -> int:
    """Of a layer's weight in a model of this dtype, without the file's header. None is float."""
    if scheme is None:
        return outputs * inputs * dtype.itemsize
    layout = written_layout(scheme)
    item_bytes = {
        key: dtype.itemsize if allowed == FLOATS else _ITEM_BYTES[allowed[-1]]
        for key, allowed in layout.dtypes().items()
    }
    item_bytes["weight_global_scale"] = 4  # float32 in a model of any dtype
    shapes = layout.shapes(outputs, inputs)
    return sum(math.prod(shape) * item_bytes[key] for key, shape in shapes.items())

"""What `quant_method: fp8` and ModelOpt share: a `weight` of FP8 or FP4, with scales beside it.

Each tool names the layers that it passes by in its own way, and often not all of them. So the
tensors decide which layers are quantized and on what grid, and the config decides the rest.
"""

import fnmatch
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import ClassVar

import torch

from quantkit.formats.coding import FLOATS, Coding, Read, Shape, StoredLayer, unsupported
from quantkit.formats.layouts import Layout
from quantkit.formats.numbers.fp4 import FP4, powers_of_two
from quantkit.formats.stack import Stack
from quantkit.formats.weight import NVFP4, NVFP4_GROUP, QuantizedWeight, Scheme

Names = Callable[[str], Sequence[str]]  # all those that a config may have for a module


def enclosing(module: str) -> Iterator[str]:
    """The module and those that hold it, nearest first."""
    return reversed([*accumulate(module.split("."), "{}.{}".format)])


class Exempt:
    """A list of modules that stay in float, as whole names, their endings or globs."""

    def __init__(self, listed: Iterable[str] | None) -> None:
        if isinstance(listed, str):
            raise TypeError(f"modules must be given in a list, not as {listed!r:.80}")
        entries = set(listed or ())
        globs = [fnmatch.translate(each) for each in entries if "*" in each]
        self._plain, self._globs = entries, re.compile("|".join(globs) or "(?!)")

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        endings = (".".join(parts[start:]) for start in range(1, len(parts)))
        named = not self._plain.isdisjoint([*enclosing(module), *endings])
        return named or bool(self._globs.match(module))


def _unpack_fp8(layout: Layout, outputs: int, inputs: int, read: Read) -> QuantizedWeight:
    scales = read("weight_scale").reshape(layout.shapes(outputs, inputs)["weight_scale"])
    if scales.itemsize == 1:
        scales = powers_of_two(scales.view(torch.uint8))
    return layout.unpack(outputs, inputs, lambda x: scales if x == "weight_scale" else read(x))


def _unpack_nvfp4(inputs: int, read: Read) -> QuantizedWeight:
    """This global scale multiplies, and ours divides. An expert that is all zeros has one of 0."""
    codes, factor = FP4.unpack(read("weight"), inputs), read("weight_scale_2").float().reshape(1, 1)
    scales = read("weight_scale").float() * factor
    overall = (1 / factor).where(factor != 0, 1).repeat(len(codes), 1)
    zeros = torch.zeros_like(scales, dtype=torch.int8)
    return QuantizedWeight(codes, scales, zeros, NVFP4, global_scale=overall)


def _nvfp4_coding(layer: StoredLayer) -> Coding:
    outputs, inputs = layer.outputs, layer.inputs
    if inputs % NVFP4_GROUP:
        raise unsupported(f"{NVFP4} on {inputs} inputs, which make no whole groups")
    shapes: dict[str, Shape] = {
        "weight_scale": (outputs, inputs // NVFP4_GROUP),
        "weight": (outputs, inputs // 2),
        "weight_scale_2": (1,),
    }
    dtypes = {"weight": ("U8",), "weight_scale": ("F8_E4M3",), "weight_scale_2": FLOATS}
    return Coding(
        NVFP4, shapes, partial(_unpack_nvfp4, inputs), dtypes=dtypes, idle=["input_scale"]
    )


def _fp8_coding(layer: StoredLayer, layout: Layout) -> Coding:
    sizes = layer.outputs, layer.inputs
    shapes, stored = layout.shapes(*sizes), layer.shape("weight_scale")
    # Tools differ in the axes of size 1 that they give the scales.
    if stored and [x for x in stored if x > 1] == [x for x in shapes["weight_scale"] if x > 1]:
        shapes["weight_scale"] = stored
    # A scale that is a power of two may take one byte, which MXFP8 does not label as a float.
    exponents = ("F8_E8M0", "U8") if layout.scheme.block_rows == 1 else ("F8_E8M0",)
    dtypes = layout.dtypes() | {"weight_scale": (*FLOATS, *exponents)}
    unpack = partial(_unpack_fp8, layout, *sizes)
    return Coding(layout.scheme, shapes, unpack, dtypes=dtypes).evened(layer, None)


class ScaledFloats(ABC):
    """A `Format`."""

    # Endings of tensors' names, each with what the files may have in its place.
    renames: ClassVar[Mapping[str, str]]
    has_codes, kv_scales = True, False

    def __init__(self, exempt: Iterable[str] | None, names: Names) -> None:
        self._exempt, self._names = Exempt(exempt), names
        self.notes: list[str] = []
        self._layouts: dict[str, Layout | None] = {}  # so that a slice of a layer is read alike

    @abstractmethod
    def stated(self, names: Sequence[str]) -> Scheme | None:
        """Of a module that goes by these names, unless it is exempt."""

    def scheme(self, module: str) -> Scheme | None:
        names = self._names(module)
        return None if any(name in self._exempt for name in names) else self.stated(names)

    def scale_stacks(self, stacks: Iterable[Stack]) -> Iterable[Stack]:
        """Those that hold the scales of stacked experts."""
        return ()

    def look_for_kv_scales(self, stored: Iterable[str]) -> None:
        """Many configs ask for an FP8 cache that was never calibrated. It is then not chosen."""
        if self.kv_scales and not any(name.endswith((".k_scale", ".kv_scale")) for name in stored):
            self.kv_scales = False
            self.notes.append(
                "It asks for an FP8 KV cache and has no scales for one, so by default the cache "
                "is in float."
            )

    def coding(self, layer: StoredLayer) -> Coding | None:
        if layer.name not in self._layouts:
            self._layouts[layer.name] = self._find_layout(layer)
        if (layout := self._layouts[layer.name]) is None:
            return None
        return _nvfp4_coding(layer) if layout.scheme.is_nvfp4 else _fp8_coding(layer, layout)

    def _find_layout(self, layer: StoredLayer) -> Layout | None:
        scales, weight = layer.shape("weight_scale"), layer.shape("weight")
        if scales is None and (weight is None or layer.read("weight").itemsize > 1):
            return None
        if layer.shape("weight_scale_2") is not None:
            return Layout(NVFP4, packed=True)
        scheme = self.stated(self._names(layer.name))
        if scheme is None or (scheme.is_nvfp4 and weight == (layer.outputs, layer.inputs)):
            scheme = Scheme(8, "float", activations="static")  # a mix that the config leaves out
        if scheme.activations == "static" and layer.shape("input_scale") is None:
            scheme = replace(scheme, activations=None)
            note = (
                "Some FP8 layers have no calibrated input_scale, so their inputs are not rounded."
            )
            self.notes += [note] * (note not in self.notes)
        one_scale = not scheme.group_size and math.prod(scales or ()) == 1
        return Layout(scheme, packed=False, one_scale=one_scale)

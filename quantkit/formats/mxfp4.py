"""Reading MXFP4 experts, as gpt-oss is published: 4-bit floats, and a power of two for each 32.

Twice an E2M1 value is an integer of at most 12. So int8 codes with half the scale are exactly the
same weights, in a form that every back end takes.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from quantkit.errors import QuantkitError
from quantkit.formats.coding import Coding, Read, Shape, StoredLayer, note_unknown, unsupported
from quantkit.formats.stack import Stack
from quantkit.formats.weight import QuantizedWeight, Scheme

METHOD = "mxfp4"
_BLOCK = 32  # weights that share a scale
# For each weight. A block's scale takes a byte in the files, and four on the kernels.
STORED_BYTES, HELD_BYTES = 0.5 + 1 / _BLOCK, 1 + 4 / _BLOCK
_DOUBLED = [sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]
# By byte, its two codes as one int16. The low nibble comes first.
_PAIRS = torch.tensor([(low, high) for high in _DOUBLED for low in _DOUBLED], dtype=torch.int8)
_PAIRS = _PAIRS.view(torch.int16).flatten()
# By stored exponent. 255 stands for NaN, and the two below it let a weight overflow float32.
_HALF_SCALES = torch.tensor([math.ldexp(1, each - 128) for each in range(253)]).bfloat16()


class _Widened(Scheme):
    def __str__(self) -> str:
        return f"MXFP4, held as {super().__str__()}"


SCHEME = _Widened(8, group_size=_BLOCK)


def _layout(outputs: int, inputs: int) -> dict[str, Shape]:
    groups = inputs // _BLOCK
    return {"blocks": (outputs, groups, _BLOCK // 2), "scales": (outputs, groups)}


def packed_stacks(weights: Stack) -> Iterator[Stack]:
    """The two that take the place of a stack of float weights."""
    for key, shape in _layout(*weights.member_shape).items():
        members = tuple(
            tuple(name.removesuffix("weight") + key for name in each) for each in weights.members
        )
        name = f"{weights.name}_{key}"
        yield replace(weights, name=name, members=members, member_shape=shape, transposed=False)


def _damaged(module: str, fault: str) -> QuantkitError:
    return QuantkitError(f"The MXFP4 {module} {fault}. Copy or download the model again.")


def _unpack(module: str, read: Read) -> QuantizedWeight:
    blocks, exponents = read("blocks"), read("scales")
    if not blocks.dtype == exponents.dtype == torch.uint8:
        found = f"{blocks.dtype} and {exponents.dtype}"
        raise _damaged(module, f"has blocks and scales of {found}, and both must be uint8")
    if (highest := int(exponents.max())) >= len(_HALF_SCALES):
        meaning = "stands for NaN" if highest == 255 else "is beyond the range of floats"
        raise _damaged(module, f"has the scale {highest}, which {meaning}")
    codes = _PAIRS.to(blocks.device)[blocks.flatten(1).int()].view(torch.int8)
    scales = _HALF_SCALES.to(blocks.device)[exponents.int()]
    return QuantizedWeight(codes, scales, torch.zeros_like(scales, dtype=torch.int8), SCHEME)


class Mxfp4:
    """What its `quantization_config` says. Only layers that lie in `packed_stacks` can have it."""

    has_codes, kv_scales = True, False

    def __init__(self, config: Mapping[str, Any], stacks: Iterable[Stack]) -> None:
        packed = [stack for stack in stacks if stack.name.endswith("_blocks")]
        if not packed:
            raise unsupported(f"the quant_method {METHOD!r} outside gpt-oss's experts")
        self.notes = note_unknown(config, ("quant_method", "modules_to_not_convert", "dequantize"))
        exempt = config.get("modules_to_not_convert") or ()
        self._modules = {
            name.removesuffix(".blocks")
            for stack in packed
            if not any(_matches(each, stack.name.rpartition(".")[0]) for each in exempt)
            for names in stack.members
            for name in names
        }

    def scheme(self, module: str) -> Scheme | None:
        return SCHEME if module in self._modules else None

    def coding(self, layer: StoredLayer) -> Coding | None:
        if layer.name not in self._modules:
            return None
        if layer.inputs % _BLOCK:
            raise unsupported(f"MXFP4 on {layer.inputs} inputs, which make no whole blocks of 32")
        return Coding(SCHEME, _layout(layer.outputs, layer.inputs), partial(_unpack, layer.name))


def _matches(pattern: str, module: str) -> bool:
    """As transformers reads `modules_to_not_convert`."""
    return bool(re.match(pattern, module)) or module.endswith(pattern)

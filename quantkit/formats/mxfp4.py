"""Reading MXFP4 experts, as gpt-oss is published: 4-bit floats, and a power of two for each 32."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from quantkit.errors import QuantkitError
from quantkit.formats.coding import Coding, Read, Shape, StoredLayer, note_unknown, unsupported
from quantkit.formats.numbers.fp4 import FP4, LARGEST_EXPONENT, powers_of_two
from quantkit.formats.stack import Stack
from quantkit.formats.weight import MXFP4, MXFP4_GROUP, QuantizedWeight, Scheme

METHOD = "mxfp4"
# For each weight, in the files and on the kernels.
STORED_BYTES = HELD_BYTES = 0.5 + 1 / MXFP4_GROUP


def _layout(outputs: int, inputs: int) -> dict[str, Shape]:
    groups = inputs // MXFP4_GROUP
    return {"blocks": (outputs, groups, MXFP4_GROUP // 2), "scales": (outputs, groups)}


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
    if (highest := int(exponents.max())) > LARGEST_EXPONENT:
        meaning = "stands for NaN" if highest == 255 else "is beyond the range of floats"
        raise _damaged(module, f"has the scale {highest}, which {meaning}")
    pairs, scales = blocks.flatten(1), powers_of_two(exponents)
    codes = FP4.unpack(pairs, 2 * pairs.shape[1])
    return QuantizedWeight(codes, scales, torch.zeros_like(scales, dtype=torch.int8), MXFP4)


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
        return MXFP4 if module in self._modules else None

    def coding(self, layer: StoredLayer) -> Coding | None:
        if layer.name not in self._modules:
            return None
        if layer.inputs % MXFP4_GROUP:
            raise unsupported(f"MXFP4 on {layer.inputs} inputs, which make no whole blocks of 32")
        return Coding(MXFP4, _layout(layer.outputs, layer.inputs), partial(_unpack, layer.name))


def _matches(pattern: str, module: str) -> bool:
    """As transformers reads `modules_to_not_convert`."""
    return bool(re.match(pattern, module)) or module.endswith(pattern)

"""A linear layer or a table in ONNX, by the scheme of its weights."""

from dataclasses import replace
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn.functional import pad

from quantkit.export.onnx.builder import MICROSOFT, Builder
from quantkit.formats.numbers.base import NumberFormat
from quantkit.formats.numbers.fp8 import FP8
from quantkit.formats.numbers.integer import INT4, INT8
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.models.weights import Linear

_INT8_INPUTS = 4  # the accuracy_level that rounds inputs by block, as our own kernels do


def runs_in_integers(scheme: Scheme) -> bool:
    """Otherwise a runtime widens the weights to float32 as it loads them."""
    return scheme.kind == "int"


def container(scheme: Scheme) -> NumberFormat:
    """The narrowest integers that have fast operators and hold these codes."""
    return INT4 if scheme.bits <= INT4.bits else INT8


def is_int8_product(scheme: Scheme) -> bool:
    return runs_in_integers(scheme) and scheme.activations is not None and not scheme.group_size


def block_size(scheme: Scheme, inputs: int) -> int | None:
    """Of MatMulNBits, if it can hold the scheme. Longer groups repeat their scale."""
    whole = scheme.group_size or inputs
    fitting = (size for size in (128, 64, 32, 16) if whole % size == 0)
    return next(fitting, 32 if whole == inputs else None) if runs_in_integers(scheme) else None


def _bytes(codes: Tensor, number: NumberFormat) -> Tensor:
    return number.pack(codes).view(torch.uint8)[:, : -(-codes.shape[1] * number.bits // 8)]


def _blocks(builder: Builder, name: str, weight: QuantizedWeight, block: int) -> list[str]:
    """Its codes, scales and any zero points, which a tied head and its table share."""
    (outputs, inputs), number = weight.codes.shape, container(weight.scheme)
    codes = _bytes(pad(weight.codes, (0, -inputs % block)), number)
    codes = codes.reshape(outputs, -1, block * number.bits // 8)
    repeats = codes.shape[1] // weight.scales.shape[1]
    tensors = {"codes": codes, "scales": weight.scales.float().repeat_interleave(repeats, 1)}
    if not weight.scheme.symmetric:
        tensors["zeros"] = _bytes(weight.zeros.repeat_interleave(repeats, 1), number)
    return [builder.tensor(f"{name}.{key}", tensor) for key, tensor in tensors.items()]


def _n_bits(builder: Builder, name: str, x: str, weight: QuantizedWeight, block: int) -> str:
    (outputs, inputs), bits = weight.codes.shape, container(weight.scheme).bits
    stored = _blocks(builder, name, weight, block)
    sizes: dict[str, Any] = {"K": inputs, "N": outputs, "bits": bits, "block_size": block}
    return builder.op(
        "MatMulNBits", x, *stored, domain=MICROSOFT, accuracy_level=_INT8_INPUTS, **sizes
    )


def _int8_product(builder: Builder, name: str, x: str, weight: QuantizedWeight) -> str:
    """Both sides are unsigned: without VNNI, a product of unsigned and signed bytes saturates."""
    op, real, middle = builder.op, builder.real, builder.number(128, torch.uint8)
    if weight.input_scale is None:
        peak = op("ReduceMax", op("Abs", x), builder.number([-1]))
        step = op("Max", op("Div", peak, real(127.0)), real(1e-30))
        steps = op("Div", x, step)
    else:
        step = real(weight.input_scale.item())
        steps = op("Max", op("Div", x, step), real(-127.0))
    rounded = op("QuantizeLinear", steps, real(1.0), middle)
    codes = builder.tensor(f"{name}.codes", weight.codes.T.view(torch.uint8) + 128)
    sums = builder.cast(op("MatMulInteger", rounded, codes, middle, middle), TensorProto.FLOAT)
    scales = builder.tensor(f"{name}.scales", weight.scales.float().flatten())
    return op("Mul", op("Mul", sums, scales), step)


def _float_matrix(builder: Builder, name: str, weight: Tensor | QuantizedWeight) -> str:
    """[inputs, outputs], from constants, which a runtime folds as it loads."""
    if isinstance(weight, Tensor):  # under its usual name, so a tied head shares the table
        matrix = builder.widened(f"{name}.weight", weight)
    elif weight.scheme.number is FP8 and not weight.scheme.group_size:
        scales = builder.tensor(f"{name}.scales", weight.scales.float())
        matrix = builder.op("Mul", builder.widened(f"{name}.codes", weight.codes), scales)
    else:
        # The inputs of a permuted layer come in the order of its codes.
        matrix = builder.tensor(f"{name}.dequantized", replace(weight, order=None).dequantize())
    return builder.op("Transpose", matrix)


def lower_linear(builder: Builder, name: str, x: str, layer: Linear) -> str:
    weight = layer.weight
    if isinstance(weight, QuantizedWeight) and is_int8_product(weight.scheme):
        y = _int8_product(builder, name, x, weight)
    elif isinstance(weight, QuantizedWeight) and (
        block := block_size(weight.scheme, weight.codes.shape[1])
    ):
        y = _n_bits(builder, name, x, weight, block)
    else:
        y = builder.op("MatMul", x, _float_matrix(builder, name, weight))
    if layer.bias is None:
        return y
    return builder.op("Add", y, builder.tensor(f"{name}.bias", layer.bias))


def lower_lookup(builder: Builder, name: str, index: str, table: Tensor | QuantizedWeight) -> str:
    if isinstance(table, Tensor):
        rows = builder.op("Gather", builder.tensor(f"{name}.weight", table), index)
        return builder.cast(rows, TensorProto.FLOAT)
    count, width = table.codes.shape
    block = block_size(table.scheme, width)
    if not block or width % block:
        return builder.op(
            "Gather", builder.tensor(f"{name}.dequantized", table.dequantize()), index
        )
    codes, *rest = _blocks(builder, name, table, block)
    codes = builder.op("Reshape", codes, builder.number([count, -1]))
    sizes: dict[str, Any] = {"bits": container(table.scheme).bits, "block_size": block}
    return builder.op("GatherBlockQuantized", codes, index, *rest, domain=MICROSOFT, **sizes)

"""The CPU's fusion rules. After them, every node but `slice` and `concat` is one kernel."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import partial

from quantkit.formats.numbers.fp4 import FP4
from quantkit.formats.numbers.fp8 import FP8
from quantkit.kernels.cpu.abi import Scaling
from quantkit.kernels.cpu.packing import kernel_group
from quantkit.kernels.fusion import (
    add_in_source,
    finish_in_linear,
    rotate_in_attention,
    stack_linears,
)
from quantkit.kernels.graph import Node
from quantkit.kernels.optimise import Rule
from quantkit.models.layers import Projection
from quantkit.models.weights import WeightSource


@dataclass(frozen=True)
class Rounding:
    """How a linear layer's input goes to 8 bits."""

    scaling: Scaling
    group: int  # inputs in an int8 group; 0 is FP8
    input_scale: float = 0.0
    fp8_group: int = 0  # inputs that share a scale in FP8, if not all of a token's do

    def __str__(self) -> str:
        return f"{f'int8/{self.group}' if self.group else 'fp8'} {self.scaling.name} scale"


def input_rounding(weights: WeightSource, projections: Sequence[Projection]) -> Rounding | None:
    """Integer and FP4 weights always take int8 inputs: by group, unless the scheme says not."""
    scheme = weights.scheme(projections[0])
    if scheme is None or (scheme.number is FP8 and not scheme.activations):
        return None
    group = kernel_group(scheme, projections[0].inputs)
    if scheme.number is FP4 or not scheme.activations:
        return Rounding(Scaling.group, group)
    if scheme.input_group:
        return Rounding(Scaling.group, 0, fp8_group=scheme.input_group)
    if scheme.activations == "static":
        return Rounding(Scaling.fixed, group, max(map(weights.input_scale, projections)))
    return Rounding(Scaling.token, group)


def _round_inputs(weights: WeightSource, node: Node, shared: Container[Node]) -> Node | None:
    if node.op != "linear" or not (rounding := input_rounding(weights, node.attrs["projections"])):
        return None
    x = node.inputs["x"]
    return replace(node, inputs={"x": Node("quantize", x.width, {"x": x}, {"rounding": rounding})})


def _round_in_norm(node: Node, shared: Container[Node]) -> Node | None:
    if node.op != "quantize" or (norm := node.inputs["x"]).op != "norm" or norm in shared:
        return None
    return replace(norm, attrs={**norm.attrs, **node.attrs})


def rules(weights: WeightSource) -> list[Rule]:
    return [
        partial(stack_linears, weights),
        partial(_round_inputs, weights),
        _round_in_norm,
        finish_in_linear,
        partial(add_in_source, ("affine",)),
        rotate_in_attention,
    ]

"""The CPU's fusion rules. After them, every node but `slice` and `concat` is one kernel."""

from collections.abc import Container
from dataclasses import dataclass, replace
from functools import partial

from quantkit.kernels.cpu.abi import Scaling
from quantkit.kernels.cpu.packing import kernel_group
from quantkit.kernels.graph import Node
from quantkit.kernels.optimise import Rule
from quantkit.models.weights import WeightSource


@dataclass(frozen=True)
class Rounding:
    """How a linear layer's input goes to 8 bits."""

    scaling: Scaling
    group: int  # inputs in an int8 group; 0 is FP8
    input_scale: float = 0.0

    def __str__(self) -> str:
        return f"{f'int8/{self.group}' if self.group else 'fp8'} {self.scaling.name} scale"


def _stack_linears(weights: WeightSource, node: Node, shared: Container[Node]) -> Node | None:
    parts = list(node.inputs.values())
    if node.op != "concat" or any(part.op != "linear" or part in shared for part in parts):
        return None
    projections = tuple(each for part in parts for each in part.attrs["projections"])
    sources = {part.inputs["x"] for part in parts}
    if len(sources) > 1 or len({(weights.scheme(each), each.bias) for each in projections}) > 1:
        return None
    return Node("linear", node.width, parts[0].inputs, {"projections": projections})


def _round_inputs(weights: WeightSource, node: Node, shared: Container[Node]) -> Node | None:
    """Integer weights always take int8 inputs: by group, unless their scheme says otherwise."""
    if node.op != "linear":
        return None
    x, projections = node.inputs["x"], node.attrs["projections"]
    scheme = weights.scheme(projections[0])
    if scheme is None or (scheme.kind == "float" and not scheme.activations):
        return None
    group = kernel_group(scheme, x.width) if scheme.kind == "int" else 0
    if scheme.activations == "static":
        rounding = Rounding(Scaling.fixed, group, max(map(weights.input_scale, projections)))
    else:
        rounding = Rounding(Scaling.token if scheme.activations else Scaling.group, group)
    return replace(node, inputs={"x": Node("quantize", x.width, {"x": x}, {"rounding": rounding})})


def _round_in_norm(node: Node, shared: Container[Node]) -> Node | None:
    if node.op != "quantize" or (norm := node.inputs["x"]).op != "norm" or norm in shared:
        return None
    return replace(norm, attrs={**norm.attrs, **node.attrs})


def _finish_in_linear(node: Node, shared: Container[Node]) -> Node | None:
    """A linear kernel can apply an activation, and then add a residual."""
    if node.op not in ("activate", "add"):
        return None
    linear = node.inputs["y" if node.op == "add" else "x"]
    if linear.op != "linear" or linear in shared or "y" in linear.inputs:
        return None
    if node.op == "add":
        return replace(linear, inputs={**linear.inputs, "y": node.inputs["x"]})
    if "mlp" in linear.attrs:
        return None
    return replace(linear, width=node.width, attrs={**linear.attrs, **node.attrs})


def _rotate_in_attention(node: Node, shared: Container[Node]) -> Node | None:
    """Keys turn on their way into the cache, and queries as they are loaded."""
    if node.op not in ("cache", "attend") or (rotate := node.inputs["x"]).op != "rotate":
        return None
    turned = {"x": rotate.inputs["x"], "table": rotate.inputs["table"]}
    return replace(node, inputs={**node.inputs, **turned})


def rules(weights: WeightSource) -> list[Rule]:
    return [
        partial(_stack_linears, weights),
        partial(_round_inputs, weights),
        _round_in_norm,
        _finish_in_linear,
        _rotate_in_attention,
    ]

"""The GPU's fusion rules. Results are float32 unless a node has a `rounding`."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.kernels.fusion import add_in_source, check_experts, finish_in_linear, stack_linears
from quantkit.kernels.gpu.packing import runs_in_8_bits
from quantkit.kernels.gpu.target import Target
from quantkit.kernels.graph import Node
from quantkit.kernels.optimise import Rule
from quantkit.models.layers import FeedForward, Projection
from quantkit.models.weights import WeightSource

# All of these are the row kernel.
ROW_OPS = (
    "lookup",
    "select",
    "affine",
    "norm",
    "activate",
    "soft_cap",
    "add",
    "multiply",
    "quantize",
)


@dataclass(frozen=True)
class Rounding:
    """How a result is stored for the tensor cores that read it."""

    dtype: torch.dtype
    grid: str | None = None  # "int" or "float": 8-bit codes, whatever holds them, and a row's scale
    input_scale: float | None = None  # calibrated, in place of each row's own

    def __str__(self) -> str:
        stored = str(self.dtype).removeprefix("torch.")
        if not self.grid:
            return stored
        scale = "calibrated" if self.input_scale else "by token"
        return f"8-bit {self.grid} {scale} in {stored}"


FLOAT32 = Rounding(torch.float32)


def operand(
    weights: WeightSource, target: Target, dtype: torch.dtype, projections: tuple[Projection, ...]
) -> Rounding:
    scheme, half = weights.scheme(projections[0]), target.half(dtype)
    if scheme is None and dtype == torch.float32:
        return FLOAT32
    # Inputs are not rounded by group: the products are in 16 bits, so that would only add error.
    if scheme is None or not scheme.activations or scheme.input_group:
        return Rounding(half)
    narrow = scheme.input_number.dtype
    scale = max(map(weights.input_scale, projections)) if scheme.activations == "static" else None
    return Rounding(narrow if runs_in_8_bits(scheme, target) else half, scheme.kind, scale)


def _check_alike(weights: WeightSource, experts: Sequence[FeedForward]) -> None:
    """One launch multiplies by a site of every expert."""
    check_experts(weights, experts)
    for sites in zip(*((expert.gate_up, expert.down) for expert in experts), strict=True):
        schemes = [weights.scheme(site.projections[0]) or "float" for site in sites]
        for site, scheme in zip(sites, schemes, strict=True):
            if scheme != schemes[0]:
                raise QuantkitError(
                    "The GPU kernels need one scheme for all of a layer's experts, but "
                    f"{sites[0].name} is {schemes[0]} and {site.name} is {scheme}. Use --device "
                    "cpu, or run `quantkit quantize` on the float model that it was made from."
                )


def _round_inputs(weights: WeightSource, target: Target, dtype: torch.dtype) -> Rule:
    @cache  # a layer and its adapter share one
    def rounded(x: Node, rounding: Rounding) -> Node:
        return Node("quantize", x.width, {"x": x}, {"rounding": rounding})

    def rule(node: Node, shared: Container[Node]) -> Node | None:
        if node.op == "linear":
            rounding = operand(weights, target, dtype, node.attrs["projections"])
        elif node.op == "head_linear":  # it takes floats, whatever its site's scheme says
            rounding = operand(weights, target, dtype, node.attrs["layer"].site.projections)
            rounding = Rounding(target.half(dtype)) if rounding.grid else rounding
        elif node.op == "experts":
            _check_alike(weights, experts := node.attrs["experts"])
            rounding = operand(weights, target, dtype, experts[0].gate_up.projections)
            if rounding.input_scale is not None:  # each expert has its own, and rounds for itself
                return None
        else:
            return None
        if rounding == FLOAT32:
            return None
        return replace(node, inputs={**node.inputs, "x": rounded(node.inputs["x"], rounding)})

    return rule


def _route_in_float32(weights: WeightSource, node: Node, shared: Container[Node]) -> Node | None:
    """A float router's input is not rounded: that would change close choices, and save little."""
    if node.op != "route" or (router := node.inputs["x"]).op != "linear" or router in shared:
        return None
    if (x := router.inputs["x"]).op != "quantize" or weights.scheme(router.attrs["projections"][0]):
        return None
    router = replace(router, inputs={**router.inputs, "x": x.inputs["x"]})
    return replace(node, inputs={**node.inputs, "x": router})


def _round_in_source(node: Node, shared: Container[Node]) -> Node | None:
    """Any kernel can store 16 bits. A row's scale needs one that sees the whole row."""
    if node.op != "quantize" or (source := node.inputs["x"]) in shared:
        return None
    if node.attrs["rounding"].grid:
        norm = source.attrs.get("norm")
        able = source.op in ROW_OPS and (norm is None or norm.width // norm.groups == source.width)
    else:
        able = source.op in (*ROW_OPS, "linear", "head_linear", "attend")
    return replace(source, attrs={**source.attrs, **node.attrs}) if able else None


def _rotate_in_cache(node: Node, shared: Container[Node]) -> Node | None:
    """One kernel turns q and k, caches k and v, and leaves q in float16 for attention."""
    if node.op != "attend":
        return None
    store = node.inputs["cache"]
    inputs = {"q": node.inputs["x"], "k": store.inputs["x"], "v": store.inputs["y"]}
    for role in "qk":
        if (rotate := inputs[role]).op == "rotate":
            inputs |= {role: rotate.inputs["x"], "table": rotate.inputs["table"]}
    half = {"rounding": Rounding(torch.float16)}
    read = {"x": Node("cache", inputs["q"].width, inputs, {**store.attrs, **half})}
    read |= {role: x for role, x in node.inputs.items() if role == "sinks"}
    if absorbed := node.inputs.get("y"):
        read["absorbed"] = replace(absorbed, attrs={**absorbed.attrs, **half})
    return replace(node, inputs=read)


def _name_factor(node: Node, shared: Container[Node]) -> Node | None:
    """To the row kernel, `y` is always something to add. It can activate a factor, as a gate."""
    if node.op != "multiply":
        return None
    x, y = node.inputs["x"], node.inputs["y"]
    if y.op == "activate" and y not in shared and not y.attrs["activation"].gated:
        gate = y.attrs["activation"].function
        return replace(node, inputs={"x": x, "factor": y.inputs["x"]}, attrs={"gate": gate})
    return replace(node, inputs={"x": x, "factor": y})


def _multiply_in_norm(node: Node, shared: Container[Node]) -> Node | None:
    """Gated DeltaNet gates a norm's output, and Mamba2 its input."""
    x = node.inputs.get("x")
    if not x or x in shared or {node.op, x.op} != {"norm", "multiply"}:
        return None
    if "factor" in node.inputs and "factor" in x.inputs:
        return None
    attrs = {**node.attrs, **x.attrs, "factor_first": x.op == "multiply"}
    return Node("norm", node.width, {**node.inputs, **x.inputs}, attrs)


def _lay_out_constants(node: Node, shared: Container[Node]) -> Node | None:
    """The channels to select become a tensor, and a convolution's weight is read tap by tap."""

    def constant(value: Tensor) -> Node:
        return Node("constant", 0, attrs={"value": value})

    if node.op == "select":
        channels = constant(torch.tensor(node.attrs["channels"], dtype=torch.int32))
        return replace(node, inputs={**node.inputs, "channels": channels}, attrs={})
    if node.op == "convolve":
        weight = constant(node.inputs["weight"].attrs["value"].view(node.width, -1).T)
        return replace(node, inputs={**node.inputs, "weight": weight})
    return None


def rules(weights: WeightSource, target: Target, dtype: torch.dtype) -> list[Rule]:
    """`dtype` is the model's own."""
    return [
        partial(stack_linears, weights),
        finish_in_linear,
        _lay_out_constants,
        _name_factor,
        _multiply_in_norm,
        partial(add_in_source, ("norm", "affine", "multiply", "experts")),
        _round_inputs(weights, target, dtype),
        partial(_route_in_float32, weights),
        _round_in_source,
        _rotate_in_cache,
    ]

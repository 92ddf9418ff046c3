"""Fusion rules that suit every back end."""

from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import groupby

from quantkit.errors import QuantkitError
from quantkit.kernels.graph import Node, Tracer
from quantkit.models.layers import FeedForward
from quantkit.models.weights import WeightSource


def stack_linears(weights: WeightSource, node: Node, shared: Container[Node]) -> Node | None:
    """Neighbours in a site become one layer where they share a scheme."""
    parts = list(node.inputs.values())
    if node.op != "concat" or any(part.op != "linear" or part in shared for part in parts):
        return None
    if len({part.inputs["x"] for part in parts}) > 1:
        return None
    projections = (each for part in parts for each in part.attrs["projections"])
    runs = (tuple(run) for _, run in groupby(projections, lambda p: (weights.scheme(p), p.bias)))
    stacks = [
        Node("linear", sum(each.outputs for each in run), parts[0].inputs, {"projections": run})
        for run in runs
    ]
    return Tracer().concat(stacks) if len(stacks) > 1 else stacks[0]


def check_experts(weights: WeightSource, experts: Sequence[FeedForward]) -> None:
    """An expert's gate and up are always stacked."""
    for site in (expert.gate_up for expert in experts):
        if len(set(map(weights.scheme, site.projections))) > 1:
            raise QuantkitError(
                f"The gate and up of {site.name} have different schemes, which the kernels cannot "
                "fuse. Run `quantkit quantize` on the float model that this one was made from."
            )


def finish_in_linear(node: Node, shared: Container[Node]) -> Node | None:
    """A linear kernel can apply an activation, and then add a residual."""
    if node.op not in ("activate", "add"):
        return None
    linear = node.inputs["y" if node.op == "add" else "x"]
    if linear.op != "linear" or linear in shared or "y" in linear.inputs:
        return None
    if node.op == "add":
        return replace(linear, inputs={**linear.inputs, "y": node.inputs["x"]})
    if "activation" in linear.attrs:
        return None
    return replace(linear, width=node.width, attrs={**linear.attrs, **node.attrs})


def add_in_source(able: Container[str], node: Node, shared: Container[Node]) -> Node | None:
    """The kernels of the ops that are `able` to add a residual to their result."""
    if node.op != "add" or (source := node.inputs["y"]).op not in able:
        return None
    if source in shared or "y" in source.inputs:
        return None
    return replace(source, inputs={**source.inputs, "y": node.inputs["x"]})


def rotate_in_attention(node: Node, shared: Container[Node]) -> Node | None:
    """Keys turn on their way into the cache, and queries as they are loaded."""
    if node.op not in ("cache", "attend") or (rotate := node.inputs["x"]).op != "rotate":
        return None
    turned = {"x": rotate.inputs["x"], "table": rotate.inputs["table"]}
    return replace(node, inputs={**node.inputs, **turned})

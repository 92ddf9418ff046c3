"""ONNX Runtime's fusion rules. After them, a node is one of its fused operators, or a few plain."""

from collections.abc import Container
from dataclasses import replace
from functools import partial

from quantkit.kernels.fusion import stack_linears
from quantkit.kernels.graph import Node
from quantkit.kernels.optimise import Rule
from quantkit.models.model import Model
from quantkit.models.weights import WeightSource

_ROTARY_MULTIPLE = 8  # of the frequencies, for GroupQueryAttention to apply them itself


def _gather_inputs(
    model: Model, made: dict[tuple[Node, bytes], Node], node: Node, shared: Container[Node]
) -> Node | None:
    """A permuted layer reads its inputs in the order of its groups. q, k and v share theirs."""
    coding = model.coding(node.attrs["projections"][0]) if node.op == "linear" else None
    if coding is None or coding.order is None:
        return None
    x = node.inputs["x"]
    gather = Node("gather", x.width, {"x": x}, {"order": coding.order})
    return replace(node, inputs={"x": made.setdefault((x, coding.order.numpy().tobytes()), gather)})


def _fuse_attention(node: Node, shared: Container[Node]) -> Node | None:
    """One operator splits q, k and v, turns them, extends the cache and attends."""
    if node.op != "attend":
        return None
    cache, attention = node.inputs["cache"], node.attrs["attention"]
    q, k, v, turning = node.inputs["x"], cache.inputs["x"], cache.inputs["y"], {}
    if q.op == "rotate" and len(attention.rope.frequencies) % _ROTARY_MULTIPLE == 0:
        q, k, turning = q.inputs["x"], k.inputs["x"], {"table": q.inputs["table"]}
    packed = all(part.op == "slice" for part in (q, k, v)) and not attention.query_scaling
    parts = {"q": q.inputs["x"]} if packed else {"q": q, "k": k, "v": v}
    return replace(node, inputs=parts | turning)


def _add_in_norm(sums: dict[Node, Node], node: Node, shared: Container[Node]) -> Node:
    """A norm takes over the residual add before it, and the sum becomes its second output."""
    node = replace(node, inputs={role: sums.get(x, x) for role, x in node.inputs.items()})
    if node.op != "norm" or (add := node.inputs["x"]).op != "add":
        return node
    fused = replace(node, op="add_norm", inputs={**node.inputs, **add.inputs})
    sums[add] = Node("sum", add.width, {"x": fused})
    return fused


def rules(model: Model, weights: WeightSource) -> list[Rule]:
    return [
        partial(_gather_inputs, model, {}),
        partial(stack_linears, weights),
        _fuse_attention,
        partial(_add_in_norm, {}),
    ]

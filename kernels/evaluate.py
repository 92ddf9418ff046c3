"""Running traced nodes on the reference ops: part of a graph, or a node that has no kernel."""

import logging
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor

from quantkit.kernels.attention import attend_expanded
from quantkit.kernels.graph import Graph, Node
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.ops import Batch
from quantkit.models.weights import Weights

_log = logging.getLogger(__name__)


def evaluate(ops: ReferenceOps, node: Node, known: dict[Node, Any], batch: Batch[Tensor]) -> Any:
    """Compute only what lies between the `known` values and a traced `node`, and add it to them."""
    if node in known:
        return known[node]
    given = {role: evaluate(ops, each, known, batch) for role, each in node.inputs.items()}
    match node.op:
        case "tokens" | "positions":
            value = getattr(batch, node.op)
        case "slice":
            value = given["x"].narrow(1, node.attrs["start"], node.width)
        case "concat":
            value = ops.concat(list(given.values()))
        case "norm":
            value = ops.norm(given["x"], given.get("gain"), given.get("bias"), node.attrs["norm"])
        case "linear":
            value = ops.linear(given["x"], *node.attrs["projections"])
        case "cache":  # the reference ops write the cache as they attend
            value = given["x"], given["y"]
        case "attend":
            keys, values = given["cache"]
            value = ops.attend(given["x"], keys, values, node.attrs["attention"], batch)
        case "attend_latent":
            q, turned, expanded, key = (given[role] for role in ("x", "turned", "expanded", "key"))
            value = attend_expanded(q, turned, expanded, key, node.attrs["attention"], batch)
        case "convolve":
            value = ops.convolve(given["x"], node.attrs["convolution"], batch)
        case "recur":
            q, k, v, gates = (given[role] for role in ("x", "y", "values", "gates"))
            value = ops.recur(q, k, v, gates, node.attrs["recurrence"], batch)
        case _:
            value = getattr(ops, node.op)(**given, **node.attrs)
    return known.setdefault(node, value)


def run_in_torch(node: Node, view: Callable[[Node], Tensor], rows: int) -> None:
    """Run a node on the first rows of a back end's buffers. It must keep no state."""
    out = view(node)
    given = {
        role: view(each) if each.op == "constant" else view(each)[:rows]
        for role, each in node.inputs.items()
    }
    out[:rows] = getattr(ReferenceOps(Weights(), device=out.device), node.op)(**given, **node.attrs)


def without_kernels(graph: Graph, lowered: Container[str], backend: str) -> set[Node]:
    """The nodes that a back end must leave to the reference ops. The user is told."""
    nodes = {node for node in graph.nodes if node.op not in lowered}
    if ops := " or ".join(sorted({node.op for node in nodes})):
        _log.warning(f"There is no {backend} kernel for {ops}, so plain torch runs it, slowly.")
    return nodes

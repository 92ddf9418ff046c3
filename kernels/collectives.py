"""What compilers need to know of the nodes at which the ranks of one stage exchange rows."""

from collections.abc import Callable
from functools import partial
from typing import get_args

from torch import Tensor

from quantkit.kernels.graph import Graph, Node
from quantkit.models.ops import Collective, TpGroup

COLLECTIVES = get_args(Collective)


def scattered(graph: Graph) -> dict[Node, TpGroup]:
    """The results of which a rank has only its own rows: from a scatter to the next gather."""
    found: dict[Node, TpGroup] = {}
    for node in graph.nodes:
        if node.op == "reduce_scatter":
            found[node] = node.attrs["tp_group"]
        elif node.op != "all_gather" and (x := node.inputs.get("x")) in found:
            found[node] = found[x]
    return found


def overwrites(node: Node) -> bool:
    """Whether the result can take the place of its `x`. The residual so stays in one buffer."""
    residual = node.op == "add" and not node.attrs and node.inputs["y"].op in COLLECTIVES
    adapted = node.op == "adapt" and "rounding" not in node.attrs
    return residual or adapted or node.op == "all_reduce"


def bind(node: Node, x: Tensor, out: Tensor, rows: int) -> Callable[[], None]:
    """The call for a step of `rows`. Rows travel with their padding, so they need no copy."""
    group: TpGroup = node.attrs["tp_group"]
    own, stride = len(group.own(rows)), x.stride(0)
    x = x.as_strided((own if node.op == "all_gather" else rows, stride), (stride, 1))
    out = out.as_strided((own if node.op == "reduce_scatter" else rows, stride), (stride, 1))
    return partial(getattr(group, node.op), x, out)

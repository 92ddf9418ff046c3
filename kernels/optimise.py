"""Rewriting a graph: merging repeats, folding constants, fusing by rule, and sharing buffers."""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantkit.kernels.absorb import absorb
from quantkit.kernels.backend import MAX_STEP_TOKENS
from quantkit.kernels.collectives import overwrites, scattered
from quantkit.kernels.graph import Graph, Node
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.weights import Weights

Rule = Callable[[Node, Container[Node]], Node | None]
"""Takes a node and the nodes that have several readers. Gives its replacement, if there is one."""


def _rewrite(graph: Graph, rule: Rule) -> Graph:
    readers = Counter(source for node in graph.nodes for source in node.inputs.values())
    new: dict[Node, Node] = {}
    shared: set[Node] = set()
    for node in graph.nodes:
        rebuilt = replace(node, inputs={role: new[old] for role, old in node.inputs.items()})
        new[node] = rule(rebuilt, shared) or rebuilt
        if readers[node] > 1:
            shared.add(new[node])
    return Graph(new[graph.output])


def _merge_repeats(graph: Graph) -> Graph:
    seen: dict[Hashable, Node] = {}

    def rule(node: Node, shared: Container[Node]) -> Node:
        key = (node.op, node.width, *node.inputs.items(), *node.attrs.items())
        return seen.setdefault(key, node)

    return _rewrite(graph, rule)


def _fold_constants(graph: Graph, read: Callable[[str], Tensor]) -> Graph:
    ops = ReferenceOps(Weights())

    def rule(node: Node, shared: Container[Node]) -> Node | None:
        if node.op == "parameter":
            value = read(node.attrs["name"]).float().clone()  # the copy lets its file's mapping go
        elif node.op == "rotary_table" or {x.op for x in node.inputs.values()} == {"constant"}:
            inputs = {role: source.attrs["value"] for role, source in node.inputs.items()}
            value = getattr(ops, node.op)(**inputs, **node.attrs)
        else:
            return None
        return _constant(value)

    return _rewrite(graph, rule)


def _constant(value: Tensor) -> Node:
    return Node("constant", 0, attrs={"value": value})


def _simplify(node: Node, shared: Container[Node]) -> Node | None:
    """Spares the back ends a few forms of ops."""
    x, y = node.inputs.get("x"), node.inputs.get("y")
    if node.op == "norm" and "gain" not in node.inputs:
        ones = _constant(torch.ones(node.attrs["norm"].width, dtype=torch.float32))
        return replace(node, inputs={**node.inputs, "gain": ones})
    if node.op == "multiply" and x and y and y.op == "constant":
        return Node("affine", x.width, {"x": x}, {"scale": y.attrs["value"].item(), "shift": 0.0})
    return None


def _scale_in_norm(node: Node, shared: Container[Node]) -> Node | None:
    if node.op != "affine" or node.attrs["shift"] or (norm := node.inputs["x"]).op != "norm":
        return None
    if norm in shared or "bias" in norm.inputs:
        return None
    gain = _constant(norm.inputs["gain"].attrs["value"] * node.attrs["scale"])
    return replace(norm, inputs={**norm.inputs, "gain": gain})


def _skip_concat(node: Node, shared: Container[Node]) -> Node | None:
    """It comes last, or it would part q, k and v before a back end could stack them."""
    if node.op == "slice" and (x := node.inputs["x"]).op == "concat":
        start = node.attrs["start"]
        for part in x.inputs.values():
            if (start, part.width) == (0, node.width):
                return part
            if 0 <= start <= part.width - node.width:
                return replace(node, inputs={"x": part}, attrs={"start": start})
            start -= part.width
    return None


def optimise(graph: Graph, read: Callable[[str], Tensor], rules: Sequence[Rule]) -> Graph:
    """`read` gives stored tensors by name. Each of a back end's `rules` sweeps the graph once."""
    graph = _fold_constants(_merge_repeats(graph), read)
    for rule in absorb, _simplify, _scale_in_norm, *rules, _skip_concat:
        graph = _rewrite(graph, rule)
    return graph


@dataclass(frozen=True)
class BufferPlan:
    homes: dict[Node, int]  # the buffer that holds each result
    row_bytes: list[int]  # of each buffer, for each row of a step
    short: dict[Node, int]  # the most rows of each result that is scattered among ranks


def plan_buffers(graph: Graph, row_bytes: Callable[[Node], int]) -> BufferPlan:
    """A buffer is used again once its last reader has run. A slice lives in its source's."""

    def owner(node: Node) -> Node:
        return owner(node.inputs["x"]) if node.op == "slice" else node

    last_reader = {owner(source): node for node in graph.nodes for source in node.inputs.values()}
    short = {node: -(-MAX_STEP_TOKENS // group.size) for node, group in scattered(graph).items()}
    homes: dict[Node, int] = {}
    sizes: list[int] = []
    free: list[int] = []
    for node in sorted(graph.nodes, key=lambda node: node.op != "input"):  # inputs are there first
        if node.op == "slice":
            continue
        sources = dict.fromkeys(map(owner, node.inputs.values()))
        if overwrites(node) and last_reader.get(x := node.inputs["x"]) is node:
            homes[node] = homes[x]
            del sources[x]
        elif size := row_bytes(node):
            if node in short:
                size = -(-size * short[node] // (4 * MAX_STEP_TOKENS)) * 4
            if not free:
                free.append(len(sizes))
                sizes.append(0)
            home = min(free, key=lambda i: (sizes[i] < size, abs(sizes[i] - size)))
            free.remove(home)
            homes[node], sizes[home] = home, max(sizes[home], size)
        free += [homes[x] for x in sources if x in homes and last_reader[x] is node]
    return BufferPlan(homes, sizes, short)

"""A model's graphs before and after the CPU's optimiser, for `quantkit inspect --graph`."""

from collections import Counter
from typing import Any

from quantkit.kernels.cpu.backend import optimise_for_cpu
from quantkit.kernels.cpu.program import row_bytes
from quantkit.kernels.graph import Graph, trace_body, trace_head
from quantkit.kernels.optimise import plan_buffers
from quantkit.kernels.served import ServedWeights
from quantkit.models.model import Model


def _summary(graphs: list[Graph], buffers: list[int]) -> dict[str, Any]:
    nodes = [node for graph in graphs for node in graph.nodes]
    return {
        "nodes": len(nodes),
        "ops": dict(Counter(node.op for node in nodes)),
        "buffers": len(buffers),
        "buffer_bytes_per_token": sum(buffers),
        "body": graphs[0].listing(),
        "head": graphs[1].listing(),
    }


def describe_graphs(model: Model) -> dict[str, dict[str, Any]]:
    traced = [trace_body(model.spec), trace_head(model.spec)]
    optimised = [optimise_for_cpu(graph, ServedWeights(model)) for graph in traced]
    results = [
        node for graph in traced for node in graph.nodes if node.width and node.op != "slice"
    ]
    shared = [size for graph in optimised for size in plan_buffers(graph, row_bytes).row_bytes]
    return {
        "before": _summary(traced, [row_bytes(node) for node in results]),
        "after": _summary(optimised, shared),
    }

"""A model's graphs before and after a device's optimiser, for `quantkit inspect --graph`."""

from collections import Counter
from typing import Any

from quantkit.kernels.cpu import fusion, program
from quantkit.kernels.graph import Graph, trace_body, trace_head
from quantkit.kernels.optimise import optimise, plan_buffers
from quantkit.kernels.select import choose_build, serving_device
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


def describe_graphs(model: Model, device: str) -> dict[str, Any]:
    place, weights = serving_device(device), ServedWeights(model)
    if choose_build(place) != "triton":
        name, rules, row_bytes = "the CPU", fusion.rules(weights), program.row_bytes
    else:  # only this imports Triton
        from quantkit.kernels.gpu import fusion as gpu_fusion
        from quantkit.kernels.gpu import program as gpu_program
        from quantkit.kernels.gpu.target import Target

        target = Target.of(place)
        name, row_bytes = f"Triton on {target.name}", gpu_program.row_bytes
        rules = gpu_fusion.rules(weights, target, model.spec.dtype)
    traced = [trace_body(model.spec), trace_head(model.spec)]
    optimised = [optimise(graph, weights.tensor, rules) for graph in traced]
    results = [
        node for graph in traced for node in graph.nodes if node.width and node.op != "slice"
    ]
    shared = [size for graph in optimised for size in plan_buffers(graph, row_bytes).row_bytes]
    return {
        "target": name,
        "before": _summary(traced, [row_bytes(node) for node in results]),
        "after": _summary(optimised, shared),
    }

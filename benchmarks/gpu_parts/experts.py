"""A mixture of experts, at Qwen3-30B-A3B's shape."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpu_parts.bench import Bench, Source
from gpu_parts.layers import TIMED, checked
from quantkit.formats.weight import Scheme
from quantkit.kernels.gpu.program import Program
from quantkit.kernels.gpu.step import Shape
from quantkit.kernels.reference import by_expert
from quantkit.models.layers import Activation, FeedForward, Projection, Routing, Site
from quantkit.models.weights import Linear

_FULL = Routing(128, 8), 2048, 768  # then the width of the model, and of an expert
_TINY = Routing(3, 2), 128, 128
_TURNS = 16  # sets of routes that calls take in turn, so that few rows find no weights in L2


def _experts(
    bench: Bench, scheme: Scheme | None, count: int, width: int, inner: int
) -> tuple[tuple[FeedForward, ...], Source]:
    experts, weights = [], Source()
    for i in range(count):
        gate, up = (Projection(f"{i}.{name}", width, inner) for name in ("gate", "up"))
        down = Projection(f"{i}.down", inner, width)
        weights.linears |= {x.name: Linear(bench.weight(x, scheme)) for x in (gate, up, down)}
        first, second = Site(f"{i}.gate_up", (gate, up)), Site(down.name, (down,))
        experts.append(FeedForward(first, Activation("silu", True), second))
    return tuple(experts), weights


def _mix(routing: Routing, experts: tuple[FeedForward, ...], width: int, ops: Any, x: Any) -> Any:
    x, logits = ops.split(x, [width, routing.experts])
    return ops.experts(x, ops.route(logits, routing), experts)


def _ours(bench: Bench, program: Program, rows: int, logits: list[Tensor]) -> float:
    """From the logits to the weighted sum, with the copy that puts the logits in place."""
    launches, buffer = program.launches(Shape(rows)), program.inputs[0][:rows].normal_()

    def call(given: Tensor) -> None:
        buffer[:, -given.shape[1] :].copy_(given)
        for launch in launches:
            launch()

    return bench.time([partial(call, each) for each in logits])


def _cublas(bench: Bench, routing: Routing, width: int, inner: int, logits: list[Tensor]) -> float:
    """Two bare float16 products for each chosen expert, whose rows the host knows beforehand."""
    normal = partial(bench.normal, dtype=torch.float16)
    first = normal(routing.experts, width, 2 * inner).mul_(0.02)
    second = normal(routing.experts, inner, width).mul_(0.02)
    x, hidden = normal(len(logits[0]), width), normal(len(logits[0]), inner)

    def products(given: Tensor) -> Callable[[], None]:
        best = given.topk(routing.top_k)
        routes = torch.cat([best.indices, best.values], 1)
        counts = [len(rows) for rows, _ in by_expert(routes, routing.experts)]

        def call() -> None:
            for expert, count in enumerate(counts):
                if count:
                    torch.mm(x[:count], first[expert])
                    torch.mm(hidden[:count], second[expert])

        call()  # cuBLAS chooses its kernels before anything is recorded
        return call

    return bench.time([products(each) for each in logits])


def run(bench: Bench) -> None:
    routing, width, inner = _TINY if bench.dry else _FULL
    counts, turns = ((1, 32), 1) if bench.dry else ((1, 16, 64, 512), _TURNS)
    logits = {n: [bench.normal(n, routing.experts) for _ in range(turns)] for n in counts}
    theirs = {n: _cublas(bench, routing, width, inner, logits[n]) for n in counts}
    for form, scheme in (
        {"int4": TIMED["int4"]} if bench.dry else TIMED | {"16-bit": None}
    ).items():
        experts, weights = _experts(bench, scheme, routing.experts, width, inner)
        name, mix = (
            f"{form}, {routing.top_k} of {routing.experts} experts",
            partial(_mix, routing, experts, width),
        )
        # In 8 bits, what the second product reads may round the other way.
        tolerance = 5e-2 if scheme and scheme.activations else 2e-2
        for rows, program in checked(
            bench, name, mix, weights, width + routing.experts, counts, tolerance
        ):
            ours = _ours(bench, program, rows, logits[rows])
            bench.compare(f"{name}, {rows} rows", ours, "cuBLAS", theirs[rows])

"""The row kernel and the linear layers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from gpu_parts.bench import INT4, Bench, Source
from quantkit.formats.weight import Scheme
from quantkit.kernels.gpu.launch import compile_together
from quantkit.kernels.gpu.linear import linear as linear_kernel
from quantkit.kernels.gpu.program import Program
from quantkit.kernels.gpu.step import Shape
from quantkit.kernels.graph import Graph, Tracer
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.layers import Activation, Norm, Site
from quantkit.models.ops import normalize, project
from quantkit.models.weights import Linear

TIMED = {
    "int4": INT4,
    "w8a8": Scheme(8, activations="dynamic"),
    "fp8": Scheme(8, "float", activations="dynamic"),
}
OTHERS = {
    "int8 weights": Scheme(8, group_size=64),
    "fp8 weights": Scheme(8, "float"),
    "16-bit": None,
}
GOALS = {("int4", 1): 2.5, ("int4", 16): 2.5, ("w8a8", 2048): 1.5}


def checked(
    bench: Bench,
    name: str,
    run: Callable[[Any, Any], Any],
    weights: Source,
    width: int,
    counts: Sequence[int],
    tolerance: float,
) -> Iterator[tuple[int, Program]]:
    """`run(ops, x)` on the kernels and on the reference, for each count of rows."""
    tracer = Tracer()
    graph = Graph(run(tracer, tracer.input(width)))
    program = Program(graph, weights, bench.target, bench.dtype, max(counts))
    compile_together(call for count in counts for call in program.launches(Shape(count)))
    for count in counts:
        for _ in range(2):  # launched, then replayed on other inputs
            x = bench.normal(count, width)
            program.inputs[0][:count] = x
            program.run(Shape(count))
        expected = run(ReferenceOps(weights, device=bench.device), x)
        bench.check(f"{name}, {count} rows", program.output[:count], expected, tolerance)
        yield count, program


def rows(bench: Bench) -> None:
    width, weights = bench.spec.width, Source()
    weights.tensors = {"norm.weight": bench.normal(width), "norm.bias": bench.normal(width)}
    cases = {
        "RMSNorm": lambda ops, x: normalize(ops, Norm("norm", width, 1e-5), x),
        "LayerNorm": lambda ops, x: normalize(ops, Norm("norm", width, 1e-5, centered=True), x),
        "gated SiLU": lambda ops, x: ops.activate(x, Activation("silu", True)),
        "GELU, tanh": lambda ops, x: ops.activate(x, Activation("gelu_tanh", False)),
        "scale and add": lambda ops, x: ops.add(x, ops.affine(x, 1.5, 0.25)),
    }
    for name, run in cases.items():
        list(checked(bench, name, run, weights, width, [3 if bench.dry else 512], 1e-4))


def _site(
    bench: Bench, form: str, scheme: Scheme | None, site: Site, counts: Sequence[int]
) -> Iterator[tuple[int, Program]]:
    """With what the model fuses into it: the gated activation, or the residual."""
    weights, (attention, mlp) = Source(), (each.block for each in bench.spec.sublayers[:2])
    weights.linears = {each.name: Linear(bench.weight(each, scheme)) for each in site.projections}
    residual = site in (attention.out, mlp.down)

    def run(ops: Any, x: Any) -> Any:
        if residual:
            x, y = ops.split(x, [site.inputs, site.outputs])
            return ops.add(y, project(ops, site, x))
        h = project(ops, site, x)
        return ops.activate(h, mlp.activation) if site == mlp.gate_up else h

    # In 8 bits, an input near a tie may round the other way.
    rounds = bench.dtype == torch.bfloat16 or (scheme and scheme.activations)
    name, width = f"{form} {site.outputs} x {site.inputs}", site.inputs + residual * site.outputs
    return checked(bench, name, run, weights, width, counts, 2e-2 if rounds else 3e-3)


def _cublas(bench: Bench, site: Site, count: int) -> float:
    """The bare product, in float16."""
    x, shape = bench.normal(count, site.inputs).half(), (site.outputs, site.inputs)
    copies = bench.copies(2 * site.outputs * site.inputs)
    matrices = [bench.normal(*shape, dtype=torch.float16).mul_(0.02) for _ in range(copies)]
    return bench.time([partial(functional.linear, x, matrix) for matrix in matrices])


def linear(bench: Bench) -> None:
    sites, counts = bench.spec.sites[:4], (1,) if bench.dry else (1, 16, 64, 512, 2048)
    for form, scheme in OTHERS.items():
        list(_site(bench, form, scheme, sites[3], (2,) if bench.dry else (1, 32, 512)))
    theirs = {(site, count): _cublas(bench, site, count) for site in sites for count in counts}
    for form, scheme in TIMED.items():
        layer = Counter[int]()
        for site in sites:
            for count, program in _site(bench, form, scheme, site, counts):
                program.inputs[0].normal_()  # zeros would take less power, and so run faster
                *rounding, product = program.launches(Shape(count))
                assert product.kernel is linear_kernel
                for launch in rounding:  # not timed: in a model, most of it is part of a norm
                    launch()
                ours = bench.time(bench.in_turn([product], "weights"))
                name = f"{form} {site.outputs} x {site.inputs}, {count} rows"
                bench.compare(name, ours, "cuBLAS", theirs[site, count])
                layer[count] += ours
        for count, ours in layer.items():
            name = f"{form}, a layer's four products, {count} rows"
            total = sum(theirs[site, count] for site in sites)
            bench.compare(name, ours, "cuBLAS", total)
            if goal := GOALS.get((form, count)):
                bench.goal(f"{name}, {goal}x cuBLAS", f"{total / ours:.2f}x", total >= goal * ours)

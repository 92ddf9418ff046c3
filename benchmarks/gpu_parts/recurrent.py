"""The convolution and the recurrence of Gated DeltaNet and Mamba2."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gpu_parts.bench import Bench, Source
from quantkit.kernels.eager import ReferenceCache
from quantkit.kernels.gpu.cache import PagedCache
from quantkit.kernels.gpu.program import Program
from quantkit.kernels.gpu.step import Shape, Step
from quantkit.kernels.graph import Graph, Tracer
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.layers import Convolution, Recurrence
from quantkit.models.ops import Chunk, StateBlocks, pack

_FULL = (
    Recurrence("Gated DeltaNet", 16, 16, 128, 128, delta=True),
    Recurrence("Gated DeltaNet", 64, 16, 128, 128, delta=True),
    Recurrence("Mamba2", 128, 8, 128, 64, delta=False),
    Recurrence("Mamba2", 128, 1, 256, 64, delta=False),
)
_TINY = (Recurrence("Gated DeltaNet", 2, 1, 16, 16, delta=True),)
_ROWS = 512


class Layer:
    """A convolution and the recurrence after it, with room for `states` in shuffled blocks."""

    def __init__(self, bench: Bench, recurrence: Recurrence, states: int, skip: int = 0) -> None:
        """`skip` bytes of the pool lie unused before those blocks."""
        self._bench, target, self.weights = bench, bench.target, Source()
        self.layers = Convolution("conv", sum(recurrence.widths[:3]), 4, bias=True), recurrence
        vectors = (vector for layer in self.layers for vector in layer.vectors)
        self.weights.tensors = {vector.name: torch.randn(vector.shape) / 2 for vector in vectors}
        self.weights.tensors[recurrence.vectors[0].name] = torch.linspace(-5, 1, recurrence.heads)
        cache = PagedCache(target, [], "float", [], stateful=self.layers)
        order, skipped = torch.randperm(states * cache.states.blocks), skip // cache.block_bytes
        self.states = (skipped + order).view(states, -1).tolist()
        self.pool = cache.allocate(skipped + len(order)).fill_(0xFF)  # all NaN
        self._step = Step(target, [], _ROWS, 1, 2**20, states=cache.states)
        tracer = Tracer()
        graph = Graph(self.compute(tracer, tracer.input(sum(recurrence.widths)), tracer.batch))
        self.program = Program(graph, self.weights, target, bench.dtype, _ROWS, self._step, cache)

    def compute(self, ops: Any, x: Any, batch: Any) -> Any:
        convolution, layer = self.layers
        x, gates = ops.split(x, [convolution.width, layer.widths[3]])
        q, k, v = ops.split(ops.convolve(x, convolution, batch), layer.widths[:3])
        k = ops.affine(k, layer.key_dim**-0.5, 0.0)  # the delta rule diverges on long keys
        return ops.recur(q, k, v, gates, layer, batch)

    def run(self, chunks: list[Chunk]) -> tuple[Tensor, Shape]:
        """On random inputs, which it returns."""
        shape, (buffer,) = self._step.load(chunks, len(self.pool)), self.program.inputs
        x = buffer[: sum(len(chunk.tokens) for chunk in chunks)].normal_().to("cpu", copy=True)
        self.program.run(shape)
        return x, shape


def _chunk(start: int, count: int, source: list[int], saves: dict[int, list[int]]) -> Chunk:
    """`saves` is by the count of the chunk's own tokens."""
    state = StateBlocks(source, {start + after: blocks for after, blocks in saves.items()})
    return Chunk([0] * count, start, state=state)


def _check(bench: Bench, name: str, recurrence: Recurrence) -> None:
    """At offsets beyond 32 bits. The reference runs on the host, in a pool of its own."""
    layer = Layer(bench, recurrence, 4, skip=0 if bench.dry else 10**10)
    cache = ReferenceCache([], "float", [], stateful=layer.layers)
    blocks = len(cache.allocate(4 * cache.states.blocks))
    reference, n = ReferenceOps(layer.weights, cache), 10 if bench.dry else 500

    def steps(a: list[int], b: list[int], c: list[int], d: list[int]) -> dict[str, list[Chunk]]:
        return {
            "a prompt": [_chunk(0, n, [], {n // 2: b, n: a})],
            "a mixed step": [_chunk(n, 1, a, {1: a}), _chunk(n // 2, n, b, {n: b})],
            "drafts": [_chunk(n + 1, 3, a, {1: a, 2: c, 3: d})],
            "decoding": [_chunk(n, 1, state, {1: state}) for state in (a, b, c, d)],
        }

    theirs = steps(*torch.arange(blocks).view(4, -1).tolist())
    for kind, chunks in steps(*layer.states).items():
        x, _ = layer.run(chunks)
        expected = layer.compute(reference, x, pack(theirs[kind]))
        bench.check(f"{name}, {kind}", layer.program.output[: len(x)].cpu(), expected, 1e-3)


def _copy(bench: Bench, size: int) -> float:
    """Reading so many bytes and writing them back, which bounds decoding."""
    tensors = [bench.normal(size // 4) for _ in range(bench.copies(size))]
    return bench.time([tensor.neg_ for tensor in tensors])


def _cublas(bench: Bench, outputs: int, rows: int) -> float:
    """The bare product that would make a layer's inputs, in float16."""
    x, matrix = (bench.normal(n, bench.spec.width, dtype=torch.float16) for n in (rows, outputs))
    return bench.time([partial(functional.linear, x, matrix)])


def _time(bench: Bench, name: str, recurrence: Recurrence, batch: int, tokens: int) -> None:
    layer = Layer(bench, recurrence, batch)
    layer.pool.view(torch.float32).normal_()
    _, shape = layer.run([_chunk(1, tokens, state, {tokens: state}) for state in layer.states])
    ours = bench.time(bench.in_turn(layer.program.launches(shape), "pool"))
    name += f", {batch} x {tokens} tokens"
    if tokens == 1:
        size = batch * sum(each.state_bytes for each in layer.layers)
        bench.compare(name, ours, "a copy", _copy(bench, size))
    else:
        bench.compare(name, ours, "cuBLAS", _cublas(bench, sum(recurrence.widths), tokens))


def run(bench: Bench) -> None:
    for layer in _TINY if bench.dry else _FULL:
        name = f"{layer.name}, {layer.heads} x {layer.key_dim} x {layer.value_dim}"
        _check(bench, name, layer)
        for batch, tokens in [(2, 1), (1, 4)] if bench.dry else [(1, 1), (64, 1), (1, _ROWS)]:
            _time(bench, name, layer, batch, tokens)

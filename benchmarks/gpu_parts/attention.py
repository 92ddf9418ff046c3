"""RoPE, the cache write and attention."""

from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn import functional

from gpu_parts.bench import Bench, Source
from quantkit.kernels.backend import KvType
from quantkit.kernels.eager import ReferenceCache
from quantkit.kernels.gpu.cache import PagedCache
from quantkit.kernels.gpu.launch import compile_together
from quantkit.kernels.gpu.program import Program
from quantkit.kernels.gpu.step import Shape, Step
from quantkit.kernels.graph import Graph, Tracer
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.ops import BLOCK_TOKENS, Chunk, pack

_SCALES = [(0.02, 0.03)]
_GOAL = 0.9


class Layer:
    """One attention, from [q | k | v] on, with room for `lengths` in shuffled blocks."""

    def __init__(
        self,
        bench: Bench,
        kind: KvType,
        lengths: list[int],
        window: int | None = None,
        skip: int = 0,
    ) -> None:
        """`skip` bytes of the pool lie unused before those blocks."""
        spec, target, first = bench.spec, bench.target, bench.spec.sublayers[0]
        self.attention = replace(spec.attentions[0], window=window)
        self._block, self._bench = replace(first.block, attention=self.attention), bench
        self.max_rows = 128 if bench.dry else 2048
        cache = PagedCache(target, [self.attention], kind, _SCALES)
        counts = [-(-length // BLOCK_TOKENS) for length in lengths]
        self.tables = [part.tolist() for part in torch.randperm(sum(counts)).split(counts)]
        self._skipped = skip // cache.block_bytes
        self._blocks = len(cache.allocate(self._skipped + sum(counts)).fill_(0xFF))  # all NaN
        self._step = Step(target, [self.attention], self.max_rows, spec.vocabulary, spec.context)
        tracer = Tracer()
        graph = Graph(self.compute(tracer, tracer.input(first.block.qkv.outputs), tracer.batch))
        self.program = Program(
            graph, Source(), target, bench.dtype, self.max_rows, self._step, cache
        )
        shapes = self._step.usual_shapes()
        compile_together(call for shape in shapes for call in self.program.launches(shape))

    def compute(self, ops: Any, x: Any, batch: Any) -> Any:
        return self._block.attend(ops, x, batch)

    def run(self, chunks: list[Chunk]) -> tuple[Tensor, Shape]:
        """On random inputs, which it returns."""
        (buffer,) = self.program.inputs
        x = self._bench.normal(sum(len(chunk.tokens) for chunk in chunks), buffer.shape[1])
        buffer[: len(x)] = x
        moved = [replace(c, blocks=[self._skipped + block for block in c.blocks]) for c in chunks]
        self.program.run(shape := self._step.load(moved, self._blocks))
        return x, shape


def _check(bench: Bench, kind: KvType, window: int | None) -> None:
    """Prompts, decoding and drafts, apart and mixed, at offsets beyond 32 bits."""
    steps = [(1500, 1, 0), (1, 1, 1), (1, 1, 1), (700, 5, 37), (5, 1, 4)]
    steps = [(30, 1, 0), (1, 3, 1)] if bench.dry else steps
    lengths, starts = [sum(counts) for counts in zip(*steps, strict=True)], [0, 0, 0]
    layer = Layer(bench, kind, lengths, window, skip=0 if bench.dry else 5 * 10**9)
    cache = ReferenceCache([layer.attention], kind, _SCALES)
    with bench.device:
        cache.allocate(sum(map(len, layer.tables)))
    reference = ReferenceOps(Source(), cache, bench.device)
    for counts in steps:
        spans = zip(counts, starts, layer.tables, strict=True)
        chunks = [Chunk([0] * count, start, table) for count, start, table in spans if count]
        starts = [start + count for start, count in zip(starts, counts, strict=True)]
        x, _ = layer.run(chunks)
        with bench.device:
            expected = layer.compute(reference, x, pack(chunks, bench.device))
        name = f"attention, {kind} cache{', window' * bool(window)}, chunks of {counts}"
        # In 8 bits, a key near a tie may round the other way.
        tolerance = 3e-3 if kind == "float" else 3e-2
        bench.check(name, layer.program.output[: len(x)], expected, tolerance)


def _ours(bench: Bench, kind: KvType, batch: int, queries: int, keys: int) -> float:
    layer = Layer(bench, kind, [keys] * batch)
    for table in layer.tables:
        for start in range(0, keys, layer.max_rows):
            layer.run([Chunk([0] * min(layer.max_rows, keys - start), start, table)])
    _, shape = layer.run([Chunk([0] * queries, keys - queries, table) for table in layer.tables])
    rotate, *attend = layer.program.launches(shape)  # SDPA has no RoPE and no cache write
    layer.program.inputs[0].normal_()
    rotate()
    return bench.time(bench.in_turn(attend, "codes"))


def _sdpa(bench: Bench, batch: int, queries: int, keys: int) -> float:
    """On contiguous float16 tensors, with whichever kernel torch picks."""
    layer = bench.spec.attentions[0]
    q = bench.normal(batch, layer.heads, queries, layer.head_dim, dtype=torch.float16)
    shape = torch.Size((2, batch, layer.kv_heads, keys, layer.head_dim))
    caches = [bench.normal(*shape, dtype=q.dtype) for _ in range(bench.copies(2 * shape.numel()))]
    sdpa = partial(functional.scaled_dot_product_attention, is_causal=queries > 1, enable_gqa=True)
    return bench.time([partial(sdpa, q, k, v) for k, v in caches])


def run(bench: Bench) -> None:
    for kind in get_args(KvType):
        _check(bench, kind, None)
    _check(bench, "float", 20 if bench.dry else 512)
    cases = [(1, 512, 512), (1, 2048, 2048), (1, 1, 8192), (16, 1, 2048), (64, 1, 2048)]
    for batch, queries, keys in [(1, 32, 32), (2, 1, 20)] if bench.dry else cases:
        theirs = _sdpa(bench, batch, queries, keys)
        for kind in get_args(KvType):
            name = f"attention, {kind} cache, {batch} x {queries} queries, {keys} keys"
            ours = _ours(bench, kind, batch, queries, keys)
            bench.compare(name, ours, "SDPA", theirs)
            if kind == "float":
                bench.goal(
                    f"{name}, {_GOAL}x SDPA", f"{theirs / ours:.2f}x", theirs >= _GOAL * ours
                )

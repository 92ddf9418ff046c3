"""A model compiled for the C++ kernels."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.kernels.backend import MAX_LOGIT_ROWS, MAX_STEP_TOKENS, KvType, output_rows
from quantkit.kernels.cpu import fusion, library
from quantkit.kernels.cpu.cache import PagedCache
from quantkit.kernels.cpu.memory import release_freed
from quantkit.kernels.cpu.program import Program
from quantkit.kernels.graph import Graph, trace_body, trace_head
from quantkit.kernels.optimise import optimise
from quantkit.models.model import Model
from quantkit.models.ops import Chunk
from quantkit.models.spec import Projection
from quantkit.models.weights import Linear

_log = logging.getLogger(__name__)
_HEAD_SLICE = 256  # rows rounded at a time, so that their float32 copy stays in cache


class ServedWeights:
    """A checkpoint's weights, with the dense head of a quantized model rounded to int8.

    That costs little beside what the checkpoint has lost, and halves the head's share of a step.
    """

    def __init__(self, model: Model) -> None:
        self._model, spec = model, model.spec
        self.tensor, self.input_scale = model.tensor, model.input_scale
        quantized = any(model.scheme(each) for site in spec.sites for each in site.projections)
        dense_head = model.scheme(spec.head.projection) is None
        self._rounded = spec.head.projection if quantized and dense_head else None
        group = next((size for size in (64, 32) if spec.width % size == 0), None)
        self._scheme = Scheme(8, group_size=group)

    def scheme(self, projection: Projection) -> Scheme | None:
        return self._scheme if projection == self._rounded else self._model.scheme(projection)

    def linear(self, projection: Projection) -> Linear:
        layer = self._model.linear(projection)
        if projection != self._rounded or not isinstance(layer.weight, Tensor):
            return layer
        groups = layer.weight.unflatten(1, (-1, self._scheme.group_size or projection.inputs))
        codes = torch.empty(groups.shape, dtype=torch.int8)
        scales = torch.empty(*groups.shape[:2], 1)
        for start in range(0, len(groups), _HEAD_SLICE):
            rows = slice(start, start + _HEAD_SLICE)
            part = groups[rows].to(torch.float32, copy=True)
            scales[rows] = (part.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
            codes[rows] = part.div_(scales[rows]).round_()
        zeros = torch.zeros(groups.shape[:2], dtype=torch.int8)
        weight = QuantizedWeight(codes.flatten(1), scales[..., 0], zeros, self._scheme)
        return Linear(weight, layer.bias)

    def optimise(self, graph: Graph) -> Graph:
        return optimise(graph, self.tensor, fusion.rules(self))


class CpuBackend:
    def __init__(
        self,
        model: Model,
        kv_type: KvType,
        kv_scales: Sequence[tuple[float, float]],
        build: str,
        threads: int,
    ) -> None:
        spec, weights, kernels = model.spec, ServedWeights(model), library.load(build)
        self._threads = min(threads, kernels.qk_max_threads())
        if self._threads == 1 < threads:
            _log.warning(
                "The kernels were built without OpenMP, so they run on one thread. "
                "Install quantkit again with a compiler that has it, such as GCC."
            )
        self.name = f"C++ {build} kernels on {self._threads} thread{'s' * (self._threads > 1)}"
        self.kv_type = kv_type
        self._cache = PagedCache(spec.attentions, kv_type, kv_scales, spec.vocabulary, spec.context)
        self.block_bytes = self._cache.block_bytes
        # The head goes first: rounding it takes the most passing memory.
        head, body = weights.optimise(trace_head(spec)), weights.optimise(trace_body(spec))
        self._head = Program(head, weights, kernels, MAX_LOGIT_ROWS)
        self._body = Program(body, weights, kernels, MAX_STEP_TOKENS, self._cache)
        # Rows are copied by NumPy. torch would use a team of its own size, and OpenMP starts and
        # ends threads whenever the size changes.
        self._states, self._head_input = self._body.output.numpy(), self._head.inputs[0].numpy()
        release_freed()

    def allocate(self, blocks: int) -> Tensor:
        return self._cache.allocate(blocks)

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        rows = sum(len(chunk.tokens) for chunk in chunks)
        self._body.run(rows, self._threads, chunks)
        return torch.from_numpy(self._states[output_rows(chunks)])

    def logits(self, hidden: Tensor) -> Tensor:
        rows = hidden.shape[0]
        self._head_input[:rows] = hidden.numpy()
        self._head.run(rows, self._threads)
        return self._head.output[:rows]

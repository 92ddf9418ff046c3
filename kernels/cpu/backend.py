"""A model compiled for the C++ kernels."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from quantkit.formats.weight import Scheme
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
from quantkit.models.weights import Linear, int8_scheme, round_to_int8

_log = logging.getLogger(__name__)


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
        self._scheme = int8_scheme(spec.width)

    def scheme(self, projection: Projection) -> Scheme | None:
        return self._scheme if projection == self._rounded else self._model.scheme(projection)

    def linear(self, projection: Projection) -> Linear:
        layer = self._model.linear(projection)
        if projection != self._rounded or not isinstance(layer.weight, Tensor):
            return layer
        return Linear(round_to_int8(layer.weight), layer.bias)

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
        self.device, self.kv_type = torch.device("cpu"), kv_type
        self._cache = PagedCache(spec.attentions, kv_type, kv_scales, spec.vocabulary, spec.context)
        self.block_bytes = self._cache.block_bytes
        # The head goes first: rounding it takes the most passing memory.
        head, body = weights.optimise(trace_head(spec)), weights.optimise(trace_body(spec))
        self._head = Program(head, weights, kernels, MAX_LOGIT_ROWS)
        tied = {spec.head.projection.name: self._head.packed[-1]} if spec.tied else None
        self._body = Program(body, weights, kernels, MAX_STEP_TOKENS, self._cache, tied)
        # Rows are copied by NumPy. torch would use a team of its own size, and OpenMP starts and
        # ends threads whenever the size changes.
        self._states, self._head_input = self._body.output.numpy(), self._head.inputs[0].numpy()
        self._features = self._body.inputs[0].numpy() if spec.intake else None
        release_freed()

    def allocate(self, blocks: int) -> Tensor:
        return self._cache.allocate(blocks)

    def forward(self, chunks: Sequence[Chunk], features: Tensor | None = None) -> Tensor:
        rows = sum(len(chunk.tokens) for chunk in chunks)
        if self._features is not None:
            assert features is not None, "a draft head needs features"
            self._features[:rows] = features.numpy()
        self._body.run(rows, self._threads, chunks)
        return torch.from_numpy(self._states[output_rows(chunks)])

    def logits(self, hidden: Tensor) -> Tensor:
        rows = hidden.shape[0]
        self._head_input[:rows] = hidden.numpy()
        self._head.run(rows, self._threads)
        return self._head.output[:rows]

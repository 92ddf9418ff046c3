"""A model compiled for the Triton kernels."""

import logging
from collections.abc import Hashable, Sequence
from functools import partial
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.table import PackedTable
from quantkit.kernels.backend import MAX_LOGIT_ROWS, MAX_STEP_TOKENS, KvScales, KvType, output_rows
from quantkit.kernels.gpu.cache import PagedCache
from quantkit.kernels.gpu.launch import compile_together
from quantkit.kernels.gpu.program import Program, place_table
from quantkit.kernels.gpu.replay import release_memory
from quantkit.kernels.gpu.step import Shape, Step
from quantkit.kernels.gpu.target import Target, bucket, buckets
from quantkit.kernels.graph import trace_body, trace_embedding, trace_head
from quantkit.kernels.layer_groups import ONE_GROUP, LayerGroups
from quantkit.kernels.served import ServedWeights
from quantkit.models.layers import Table
from quantkit.models.model import Model
from quantkit.models.ops import Chunk

_log = logging.getLogger(__name__)
_tables: WeakValueDictionary[Hashable, Tensor | PackedTable] = WeakValueDictionary()


def _shared_table(model: Model, device: torch.device, table: Table) -> Tensor | PackedTable:
    """A model and its draft heads read one embedding, which can be a gigabyte."""
    key = model.files, table.name, table.rows, device  # a rank may have a slice of it
    if (rows := _tables.get(key)) is None:
        rows = _tables[key] = place_table(ServedWeights(model), device, table)
    return rows


class GpuBackend:
    def __init__(
        self,
        model: Model,
        kv_type: KvType,
        kv_scales: KvScales,
        target: Target,
        groups: LayerGroups = ONE_GROUP,
        warm: bool = True,
    ) -> None:
        """Unless it is to be `warm`, a kernel is compiled only when a step needs it."""
        self._warm = warm and target.device.type == "cuda"
        spec, weights = model.spec, ServedWeights(model)
        self.name = f"Triton kernels on {target.name}"
        self._target, self.device, self.kv_type = target, target.device, kv_type
        if any((x := weights.scheme(layer)) and x.input_group for layer in spec.site_projections):
            _log.info("The GPU runs FP8 by block weight-only: its inputs stay in 16 bits.")
        if self.device.type == "cuda":  # a closed model may still hold the GPU's memory
            release_memory()
        try:
            self._cache = PagedCache(
                target, spec.attentions, kv_type, kv_scales, groups, spec.stateful
            )
            limits = MAX_STEP_TOKENS, spec.vocabulary, spec.context
            self._step = Step(
                target, spec.attentions, *limits, groups, self._cache.states, len(spec.adapters)
            )
            common = weights, target, spec.dtype
            self._head = None
            if spec.head in spec.parts:
                self._head = Program(trace_head(spec), *common, MAX_LOGIT_ROWS)
            tables = partial(_shared_table, model, self.device)
            of_a_step = *common, MAX_STEP_TOKENS, self._step, self._cache, tables
            self._body, self._embedding = Program(trace_body(spec), *of_a_step), None
            if spec.separate_embedding:
                self._embedding = Program(trace_embedding(spec.separate_embedding), *of_a_step)
        except torch.OutOfMemoryError:
            raise QuantkitError(
                f"{model.source.name} does not fit in the free memory of {target.name}. "
                "Free some, quantize the model to fewer bits, or use --device cpu."
            ) from None
        self.block_bytes, self.state_blocks = self._cache.block_bytes, self._cache.states.blocks
        if self.device.type == "cuda":  # what repacking took, so that the pool can have it
            release_memory()

    def allocate(self, blocks: int) -> Tensor:
        self._body.forget()
        pool = self._cache.allocate(blocks)
        if self._warm:
            self.warm_up()
        return pool

    def usual_steps(self) -> list[tuple[Program, Shape]]:
        """Between them, they launch every kernel that any step does."""
        steps = [(self._body, shape) for shape in self._step.usual_shapes()]
        for program, most in (self._embedding, MAX_STEP_TOKENS), (self._head, MAX_LOGIT_ROWS):
            steps += [(program, Shape(rows)) for rows in buckets(most) if program]
        return steps

    def warm_up(self) -> None:
        """Compile and record the usual steps, on padding alone, so that no request waits."""
        _log.info("Preparing the GPU kernels. The first time for a model, Triton compiles them.")
        self._step.load([], 0)
        steps = self.usual_steps()
        with self._target.current():
            compile_together(call for program, shape in steps for call in program.launches(shape))
        for program, shape in steps:
            program.run(shape)

    def forward(self, chunks: Sequence[Chunk], hidden_states: Tensor | None = None) -> Tensor:
        shape = self._step.load(chunks, len(self._cache.pool))
        for buffer in self._body.inputs:
            assert hidden_states is not None, "a draft head or a shard needs hidden states"
            buffer[: len(hidden_states)].copy_(hidden_states)
        self._body.run(shape)
        rows = output_rows(chunks)
        if not rows or rows[-1] == len(rows) - 1:  # the first rows, as when all are decoding
            return self._body.output[: len(rows)].clone()
        return self._body.output[torch.tensor(rows).to(self.device, non_blocking=True)]

    def embed(self, chunks: Sequence[Chunk]) -> Tensor:
        assert self._embedding, "only a shard embeds apart from its body"
        self._embedding.run(Shape(self._step.load(chunks, len(self._cache.pool)).rows))
        return self._embedding.output[: sum(len(chunk.tokens) for chunk in chunks)]

    def logits(self, hidden: Tensor) -> Tensor:
        assert self._head, "only the last stage has the head"
        rows = len(hidden)
        self._head.inputs[0][:rows].copy_(hidden)
        self._head.run(Shape(bucket(rows)))
        return self._head.output[:rows]

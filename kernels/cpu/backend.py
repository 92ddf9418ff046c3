"""A model compiled for the C++ kernels."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from quantkit.kernels.backend import MAX_LOGIT_ROWS, MAX_STEP_TOKENS, KvScales, KvType
from quantkit.kernels.cpu import library
from quantkit.kernels.cpu.cache import PagedCache, Stored
from quantkit.kernels.cpu.memory import loading
from quantkit.kernels.cpu.program import Program
from quantkit.kernels.cpu.threads import shared_thread_count
from quantkit.kernels.graph import trace_body, trace_embedding, trace_head
from quantkit.kernels.layer_groups import ONE_GROUP, LayerGroups
from quantkit.kernels.served import ServedWeights
from quantkit.models.model import Model
from quantkit.models.ops import Chunk


class _Views(dict[int, Tensor]):
    """The first rows of a buffer, by their count."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def __missing__(self, rows: int) -> Tensor:
        return self.setdefault(rows, self._buffer[:rows])


def _stored_type(model: Model, kv_type: KvType, build: str) -> Stored:
    """A quantized model's 16-bit cache holds integers, where those multiply twice as fast."""
    rounded = model.quantization.has_codes and not model.checkpoint.is_original
    latent = any(each.latent for each in model.spec.attentions)
    fast = rounded and build in library.FAST_IN_INT16 and not latent
    return "int16" if kv_type == "float" and fast else kv_type


class CpuBackend:
    @loading()
    def __init__(
        self,
        model: Model,
        kv_type: KvType,
        kv_scales: KvScales,
        build: str,
        threads: int,
        groups: LayerGroups = ONE_GROUP,
    ) -> None:
        spec, weights, kernels = model.spec, ServedWeights(model), library.load(build)
        most = min(threads, kernels.qk_max_threads())
        self.name = f"C++ {build} kernels on {most} thread{'s' * (most > 1)}"
        self._threads = shared_thread_count(most)
        self.device, self.kv_type = torch.device("cpu"), kv_type
        self._cache = PagedCache(
            spec.attentions,
            _stored_type(model, kv_type, build),
            kv_scales,
            spec.vocabulary,
            spec.context,
            groups,
            spec.stateful,
        )
        self.block_bytes, self.state_blocks = self._cache.block_bytes, self._cache.states.blocks
        tied = None
        if spec.head in spec.parts:  # it goes first: rounding it takes the most passing memory
            self._head = Program(trace_head(spec), weights, kernels, MAX_LOGIT_ROWS)
            self._head_input, self._logits = self._head.inputs[0].numpy(), _Views(self._head.output)
            tied = {spec.head.projection.name: self._head.packed[-1]} if spec.tied else None
        of_a_step = weights, kernels, MAX_STEP_TOKENS, self._cache, tied
        self._body = Program(trace_body(spec), *of_a_step)
        if spec.separate_embedding:
            self._embedding = Program(trace_embedding(spec.separate_embedding), *of_a_step)
        # NumPy copies the rows, since torch would wake threads of its own. Views are kept: a step
        # leaves the caches cold, and a call into torch then takes longer than some kernels.
        self._states = self._body.output.numpy()
        self._wanted = np.empty((MAX_STEP_TOKENS, self._states.shape[1]), np.float32)
        self._hidden = _Views(torch.from_numpy(self._wanted))
        self._hidden_states = self._body.inputs[0].numpy() if self._body.inputs else None

    def allocate(self, blocks: int) -> Tensor:
        return self._cache.allocate(blocks)

    def forward(self, chunks: Sequence[Chunk], hidden_states: Tensor | None = None) -> Tensor:
        rows = sum(len(chunk.tokens) for chunk in chunks)
        if self._hidden_states is not None:
            assert hidden_states is not None, "a draft head or a shard needs hidden states"
            self._hidden_states[:rows] = hidden_states.numpy()
        self._run(self._body, rows, chunks)
        end = wanted = 0
        for chunk in chunks:
            end += len(chunk.tokens)
            self._wanted[wanted : wanted + chunk.outputs] = self._states[end - chunk.outputs : end]
            wanted += chunk.outputs
        return self._hidden[wanted]

    def embed(self, chunks: Sequence[Chunk]) -> Tensor:
        rows = sum(len(chunk.tokens) for chunk in chunks)
        self._run(self._embedding, rows, chunks)
        return self._embedding.output[:rows]

    def logits(self, hidden: Tensor) -> Tensor:
        rows = hidden.shape[0]
        own = hidden is self._hidden[rows]
        self._head_input[:rows] = self._wanted[:rows] if own else hidden.numpy()
        self._run(self._head, rows)
        return self._logits[rows]

    def _run(self, program: Program, rows: int, chunks: Sequence[Chunk] = ()) -> None:
        start = time.perf_counter()
        program.run(rows, self._threads.size, chunks)
        self._threads.record(time.perf_counter() - start - program.waited)

"""Carries out the scheduler's plans on a back end."""

import logging
from collections import abc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quantkit.kernels.backend import MAX_LOGIT_ROWS, Backend
from quantkit.kernels.free_memory import free_on
from quantkit.runtime.cache.sequence import Swap
from quantkit.runtime.params import SamplingParams
from quantkit.runtime.request import Sequence
from quantkit.runtime.sampling.device import sample_on_device
from quantkit.runtime.sampling.sampler import SampledToken, SamplingInput, sample
from quantkit.runtime.scheduler import StepPlan

_log = logging.getLogger(__name__)

# For each chunk, a sampled token for each of its outputs, up to the first that rejects a draft
# token; or None if its logits were not finite.
StepResult = list[list[SampledToken] | None]
_ANY = SamplingInput(SamplingParams(), None, None)  # for a row whose token is not used


def indexable(tensor: Tensor) -> Any:
    """On the CPU, rows are copied by NumPy: torch would wake a thread pool of its own."""
    return tensor if tensor.is_cuda else tensor.numpy()


def _copy(to: Tensor, source: Tensor) -> None:
    if to.is_cuda or source.is_cuda:
        to.copy_(source, non_blocking=True)  # the stream keeps it in order with the kernels
    else:
        to.numpy()[:] = source.numpy()  # as in `indexable`


def _on_host(logits: Tensor, batch: list[SamplingInput]) -> Callable[[int], SampledToken | None]:
    """Samples a row on demand, since those after a rejected draft token are not needed."""
    rows = logits.cpu().numpy()
    return lambda row: sample(rows[row], batch[row])


def _on_device(logits: Tensor, batch: list[SamplingInput]) -> Callable[[int], SampledToken | None]:
    """Only the rows that need rejection sampling come to the host."""
    sampled = sample_on_device(logits, batch)
    drawn = [row for row, inputs in enumerate(batch) if inputs.draft and inputs.draft.source]
    if not drawn:
        return sampled.__getitem__
    verified = _on_host(logits[drawn], [batch[row] for row in drawn])
    return lambda row: verified(drawn.index(row)) if row in drawn else sampled[row]


class Worker:
    """Holds a back end and, after `allocate`, its KV pool and the swap pool in host memory."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._row_sampler = _on_host if backend.device.type == "cpu" else _on_device
        self._swapped: list[tuple[Tensor, Tensor]] = []  # each pool, with its swap pool

    def free_bytes(self) -> int:
        return free_on(self.backend.device)

    def allocate(self, blocks: int, swap_slots: int) -> None:
        self.pool, self.swap_slots = self.backend.allocate(blocks), swap_slots
        self.add_swap_pool(self.pool)

    def add_swap_pool(self, pool: Tensor) -> None:
        """From now on, swap the rows of `pool`, which has one for each block of the KV pool."""
        shape = self.swap_slots, *pool.shape[1:]
        try:
            swap = torch.empty(shape, dtype=pool.dtype, pin_memory=pool.is_cuda)
        except RuntimeError:
            swap = torch.empty(shape, dtype=pool.dtype)
            _log.warning("Host memory could not be pinned, so swapping requests out is slower.")
        self._swapped.append((pool, swap))

    def swap_blocks(self, swaps: abc.Sequence[Swap]) -> None:
        for out, block, slot in swaps:
            for pool, swap in self._swapped:
                if out:
                    _copy(swap[slot], pool[block])
                else:
                    _copy(pool[block], swap[slot])

    def sample(self, hidden: Tensor, plan: StepPlan[Sequence]) -> StepResult:
        """`hidden` has a row for each output of the plan's chunks."""
        sequences, drafts = plan.sequences, plan.drafts
        rows = [
            (i, chunk.start + len(chunk.tokens) - back)
            for i, chunk in enumerate(plan.chunks)
            for back in range(chunk.outputs, 0, -1)
        ]
        result: StepResult = [[] for _ in sequences]
        ended = -1  # the last chunk to need no more of its rows
        for first in range(0, len(rows), MAX_LOGIT_ROWS):
            part = slice(first, first + MAX_LOGIT_ROWS)
            logits = self.backend.logits(hidden if len(rows) <= MAX_LOGIT_ROWS else hidden[part])
            batch = [
                sequences[i].sampler.input_at(position, drafts.get(sequences[i], ()))
                for i, position in rows[part]
            ]
            sample_row = self._row_sampler(logits, [inputs or _ANY for inputs in batch])
            for row, (i, _) in enumerate(rows[part]):
                if i == ended or (sampled := result[i]) is None:
                    continue
                if (inputs := batch[row]) is None:
                    sampled.append(SampledToken(None, None))
                elif new := sample_row(row):
                    sampled.append(new)
                    if inputs.draft and inputs.draft.token != new.token:
                        ended = i
                elif sampled and sampled[-1].token is not None:
                    ended = i  # the answer may stop before this row. If not, it fails next step.
                else:
                    result[i] = None
        return result

"""Carries out the scheduler's plans on a back end."""

from collections.abc import Sequence

import torch

from quantkit.kernels.backend import MAX_LOGIT_ROWS, Backend
from quantkit.models.ops import Chunk
from quantkit.runtime.sampling import NotFiniteError, Pick, Sampler
from quantkit.runtime.scheduler import Swap

# For each chunk, a pick for each of its outputs; or None if its logits were not finite.
StepResult = list[list[Pick] | None]


class Worker:
    def __init__(self, backend: Backend, blocks: int, swap_slots: int) -> None:
        self.backend = backend
        self.pool = backend.allocate(blocks)
        self.swap = torch.empty(swap_slots, backend.block_bytes, dtype=torch.uint8)

    def run(
        self, swaps: Sequence[Swap], chunks: Sequence[Chunk], samplers: Sequence[Sampler]
    ) -> StepResult:
        for out, block, slot in swaps:
            pool, swap = self.pool.numpy(), self.swap.numpy()  # torch's copy would wake its threads
            if out:
                swap[slot] = pool[block]
            else:
                pool[block] = swap[slot]
        hidden = self.backend.forward(chunks)
        rows = [
            (i, chunk.start + len(chunk.tokens) - back)
            for i, chunk in enumerate(chunks)
            for back in range(chunk.outputs, 0, -1)
        ]
        result: StepResult = [[] for _ in chunks]
        for first in range(0, len(rows), MAX_LOGIT_ROWS):
            part = slice(first, first + MAX_LOGIT_ROWS)
            states = hidden if len(rows) <= MAX_LOGIT_ROWS else hidden[part]
            logits = self.backend.logits(states).numpy()
            for row, (i, position) in enumerate(rows[part]):
                if (picks := result[i]) is not None:
                    try:
                        picks.append(samplers[i].pick(logits[row], position))
                    except NotFiniteError:
                        result[i] = None
        return result

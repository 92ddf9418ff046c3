"""The proposer of an EAGLE-3 head, and the back end that gives it the model's features."""

from collections import abc
from dataclasses import replace

import torch
from torch import Tensor

from quantkit.kernels.backend import Backend
from quantkit.models.ops import Chunk
from quantkit.runtime.request import Sequence
from quantkit.runtime.speculation.cached import Eagle
from quantkit.runtime.worker import indexable


class TappedBackend:
    """For a `TappedSpec`. The engine gets only the hidden states, which are `width` wide."""

    def __init__(self, whole: Backend, width: int) -> None:
        self._whole, self._width = whole, width
        self.name, self.device, self.kv_type = whole.name, whole.device, whole.kv_type
        self.block_bytes, self.state_blocks = whole.block_bytes, whole.state_blocks
        self.allocate, self.embed, self.logits = whole.allocate, whole.embed, whole.logits

    def forward(self, chunks: abc.Sequence[Chunk], hidden_states: Tensor | None = None) -> Tensor:
        rows = self._whole.forward(chunks, hidden_states)
        self.features = rows[:, self._width :]
        return rows[:, : self._width]


class Eagle3(Eagle):
    """It was trained with no entry for the first token, so each entry lies one slot early.

    Sequences that part at a block's edge then share one slot, which can cost a draft and no more.
    """

    described = "an EAGLE-3 head"

    def room(self, sequence: Sequence) -> int:
        return super().room(sequence) if len(sequence.tokens) > 1 else 0

    def _features(self, target: Backend, hidden: Tensor) -> Tensor:
        assert isinstance(target, TappedBackend)
        return target.features

    def _forward(self, chunks: list[Chunk], hidden_states: Tensor) -> Tensor:
        moved, rows, row = [], list[int](), 0
        for chunk in chunks:
            skipped = int(chunk.start == 0)
            tokens, start = chunk.tokens[skipped:], chunk.start + skipped - 1
            moved.append(replace(chunk, tokens=tokens, start=start))
            rows += range(row + skipped, row := row + len(chunk.tokens))
        return self._backend.forward(moved, torch.as_tensor(indexable(hidden_states)[rows]))

"""Medusa: a head for each place ahead. All read the newest token and the features that chose it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantkit.kernels.backend import Backend
from quantkit.models.ops import Chunk
from quantkit.runtime.filters import Ids
from quantkit.runtime.jobs import Choice
from quantkit.runtime.scheduler import StepPlan
from quantkit.runtime.speculation.proposer import Learned
from quantkit.runtime.speculation.verifier import Guess
from quantkit.runtime.worker import StepResult, Worker, indexable


class Medusa(Learned):
    copies = False

    def __init__(self, heads: Sequence[Backend], shortlist: Ids, width: int) -> None:
        self.name, self.shortlist = f"{len(heads)} Medusa heads", shortlist
        self._heads, self._width = heads, width
        self._hidden = torch.empty(0)  # of the last step
        self._rows: dict[Choice, int] = {}

    def allocate(self, worker: Worker) -> None:
        for head in self._heads:
            head.allocate(1)

    def room(self, choice: Choice) -> int:
        return len(self._heads) if choice in self._rows else 0

    def guess(self, choices: Sequence[Choice], depth: int) -> list[Guess | None]:
        head = self._heads[depth]
        features = indexable(self._hidden)[[self._rows[choice] for choice in choices]]
        chunks = [Chunk(choice.tokens[-1:], 0, [0]) for choice in choices]
        return self._read(head, head.forward(chunks, torch.as_tensor(features)), choices)

    def rehearse(self, rows: int, guessing: bool) -> None:
        self._rehearse(self._heads[0], self._width, rows, guessing)

    def settle(self, plan: StepPlan[Choice], hidden: Tensor, result: StepResult) -> None:
        self._hidden, self._rows, first = hidden, {}, 0
        for choice, chunk, picks in zip(plan.tracks, plan.chunks, result, strict=True):
            if picks and picks[-1].token is not None:
                self._rows[choice] = first + len(picks) - 1
            first += chunk.outputs

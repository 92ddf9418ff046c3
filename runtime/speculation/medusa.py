"""Medusa: a head for each place ahead. All read the newest token and the last hidden state."""

import torch
from torch import Tensor

from quantkit.kernels.backend import Backend
from quantkit.models.ops import Chunk
from quantkit.models.spec import ModelSpec
from quantkit.runtime.request import Sequence
from quantkit.runtime.sampling.filters import Ids
from quantkit.runtime.sampling.rejection import DraftToken
from quantkit.runtime.scheduler import StepPlan
from quantkit.runtime.speculation.proposer import Drafts, LearnedProposer
from quantkit.runtime.worker import StepResult, Worker, indexable


class Medusa(LearnedProposer):
    copies = False

    def __init__(self, heads: list[Backend], spec: ModelSpec, draft_vocabulary: Ids) -> None:
        super().__init__(f"{len(heads)} Medusa heads", heads[0], spec, draft_vocabulary)
        self._heads = heads
        self._hidden = torch.empty(0)  # of the last step
        self._rows: dict[Sequence, int] = {}

    def allocate(self, worker: Worker) -> None:
        for head in self._heads:
            head.allocate(1)

    def room(self, sequence: Sequence) -> int:
        return len(self._heads) if sequence in self._rows else 0

    def propose(
        self, sequences: list[Sequence], drafts: Drafts, depth: int
    ) -> list[DraftToken | None]:
        head = self._heads[depth]
        hidden_states = indexable(self._hidden)[[self._rows[sequence] for sequence in sequences]]
        chunks = [Chunk(sequence.tokens[-1:], 0, [0]) for sequence in sequences]
        hidden = head.forward(chunks, torch.as_tensor(hidden_states))
        return self._sample(head, hidden, sequences, drafts)

    def after_step(self, plan: StepPlan[Sequence], hidden: Tensor, result: StepResult) -> None:
        self._hidden, self._rows, first = hidden, {}, 0
        for sequence, chunk, sampled in zip(plan.sequences, plan.chunks, result, strict=True):
            if sampled and sampled[-1].token is not None:
                self._rows[sequence] = first + len(sampled) - 1
            first += chunk.outputs

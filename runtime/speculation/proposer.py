"""What the speculator asks of every kind of proposer."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from quantkit.kernels.backend import MAX_LOGIT_ROWS, Backend
from quantkit.models.ops import Chunk
from quantkit.runtime.request import Sequence
from quantkit.runtime.sampling.filters import Ids
from quantkit.runtime.sampling.rejection import DraftToken
from quantkit.runtime.scheduler import StepPlan
from quantkit.runtime.speculation.policy import MAX_DRAFT
from quantkit.runtime.worker import StepResult, Worker


class Proposer(ABC):
    """Whatever it guesses, answers stay right: a fault here can only cost speed."""

    name: str  # for people
    copies = True  # from the context. Heads hardly can: they are slim, and know only common tokens

    @abstractmethod
    def propose(self, sequences: list[Sequence], depth: int) -> list[DraftToken | None]:
        """What follows the `depth` guesses of each. They are among those of the last depth."""

    def room(self, sequence: Sequence) -> int:
        """The most guesses that it could make now."""
        return MAX_DRAFT

    def lag(self, sequence: Sequence) -> int:
        """Tokens to catch up on before a guess, beside the newest."""
        return 0

    def forward(self, worker: Worker, plan: StepPlan[Sequence]) -> Tensor:
        """Run the model, whose hidden states a proposer may need more of than the plan does."""
        return worker.backend.forward(plan.chunks)


class LearnedProposer(Proposer):
    """A proposer with weights, whose logits are for the ascending `shortlist` of tokens."""

    draft_vocabulary: Ids
    block_bytes = 0  # what it keeps beside each block of the KV pool

    @abstractmethod
    def allocate(self, worker: Worker) -> None: ...

    @abstractmethod
    def profile(self, rows: int, guessing: bool) -> None:
        """To be timed: the work of guessing for so many sequences, or of so many tokens' lag."""

    def prepare(self, plan: StepPlan[Sequence]) -> None:
        """Called before the guesses of every step, even if there are none."""

    @abstractmethod
    def settle(self, plan: StepPlan[Sequence], hidden: Tensor, result: StepResult) -> None:
        """Called after every step, before the scheduler hears of it."""

    def _profile(self, backend: Backend, width: int | None, rows: int, guessing: bool) -> None:
        """`width` is that of the features, if it takes any."""
        features = torch.ones(rows, width, device=backend.device) if width else None
        hidden = backend.forward([Chunk([0], 0, [0])] * rows, features)
        backend.logits(hidden[: MAX_LOGIT_ROWS if guessing else 1]).cpu()

    def _read(
        self, backend: Backend, hidden: Tensor, sequences: list[Sequence]
    ) -> list[DraftToken | None]:
        if len(sequences) > MAX_LOGIT_ROWS:
            first, rest = slice(MAX_LOGIT_ROWS), slice(MAX_LOGIT_ROWS, None)
            guesses = self._read(backend, hidden[first], sequences[first])
            return guesses + self._read(backend, hidden[rest], sequences[rest])
        rows = backend.logits(hidden).cpu().numpy() if sequences else ()
        return [
            c.sampler.sample_draft(row, self.draft_vocabulary)
            for c, row in zip(sequences, rows, strict=True)
        ]

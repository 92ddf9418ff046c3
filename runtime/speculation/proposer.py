"""What the speculator asks of every kind of proposer."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from quantkit.kernels.backend import MAX_LOGIT_ROWS, Backend
from quantkit.models.ops import Chunk
from quantkit.models.spec import ModelSpec
from quantkit.runtime.request import Sequence
from quantkit.runtime.sampling.filters import Ids
from quantkit.runtime.sampling.rejection import DraftToken
from quantkit.runtime.scheduler import StepPlan
from quantkit.runtime.speculation.costs import varied_tokens
from quantkit.runtime.speculation.policy import MAX_DRAFT
from quantkit.runtime.worker import StepResult, Worker

Drafts = dict[Sequence, list[DraftToken]]  # as in a StepPlan


class Proposer(ABC):
    """Whatever it drafts, answers stay right: a fault here can only cost speed."""

    name: str  # for people
    copies = True  # from the context, which heads, with few weights and tokens, hardly can
    timed = True  # whether start-up waits for the model's steps to be timed
    block_bytes = 0  # what it keeps beside each block of the KV pool

    @abstractmethod
    def propose(
        self, sequences: list[Sequence], drafts: Drafts, depth: int
    ) -> list[DraftToken | None]:
        """The next token of drafts that have `depth` so far, all from its last call."""

    def reserve(self, most: int, sequences: int) -> int:
        """The bytes that it takes from the KV pool for itself: up to `most`, if that is enough."""
        return 0

    def room(self, sequence: Sequence) -> int:
        """The most tokens that it could draft now."""
        return MAX_DRAFT

    def lag(self, sequence: Sequence) -> int:
        """The tokens that it must prefill before it can draft, beside the newest."""
        return 0

    def run_target(self, target: Backend, chunks: list[Chunk]) -> Tensor:
        """The target's forward pass, from which a proposer may keep more hidden states."""
        return target.forward(chunks)

    def before_step(self, plan: StepPlan[Sequence]) -> None:  # noqa: B027
        """Called before every step's drafting, even if there is none."""

    def finished(self, sequence: Sequence) -> None:  # noqa: B027
        """Called once for each answer that has ended."""

    def forget(self) -> None:  # noqa: B027
        """Drop what it remembers of those."""

    def after_step(self, plan: StepPlan[Sequence], hidden: Tensor, result: StepResult) -> None:  # noqa: B027
        """Called after every step, before the scheduler is updated."""


class LearnedProposer(Proposer):
    """A proposer with weights, whose logits are for the ascending `draft_vocabulary`."""

    def __init__(self, name: str, backend: Backend, spec: ModelSpec, draft_vocabulary: Ids) -> None:
        self.name, self.draft_vocabulary = name, draft_vocabulary
        self._backend, self.spec = backend, spec

    @abstractmethod
    def allocate(self, worker: Worker) -> None: ...

    def profile(self, rows: int, decode: bool) -> None:
        """A pass to be timed: it drafts for so many sequences, or prefills so many tokens."""
        backend, given = self._backend, None
        if self.spec.takes_hidden_states:
            given = torch.ones(rows, self.spec.width, device=backend.device)
        hidden = backend.forward(self._timed_chunks(rows, decode), given)
        backend.logits(hidden[: MAX_LOGIT_ROWS if decode else 1]).cpu()

    def _timed_chunks(self, rows: int, decode: bool) -> list[Chunk]:
        return [Chunk([token], 0, [0]) for token in varied_tokens(self.spec, rows)]

    def _sample(
        self, backend: Backend, hidden: Tensor, sequences: list[Sequence], drafts: Drafts
    ) -> list[DraftToken | None]:
        tokens: list[DraftToken | None] = []
        for first in range(0, len(sequences), MAX_LOGIT_ROWS):
            part = slice(first, first + MAX_LOGIT_ROWS)
            logits = backend.logits(hidden if len(sequences) <= MAX_LOGIT_ROWS else hidden[part])
            tokens += [
                each.sampler.sample_draft(row, self.draft_vocabulary, drafts.get(each, ()))
                for each, row in zip(sequences[part], logits.cpu().numpy(), strict=True)
            ]
        return tokens

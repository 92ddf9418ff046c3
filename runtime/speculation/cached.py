"""Proposers that attend: a draft model, and an EAGLE head.

The block table of the target's first group of layers indexes their cache too, so a shared prefix is
prefilled once. That cache is filled only when a draft is wanted, so prompts, and steps that do not
draft, pay nothing for it. It may be filled from the start at any time, so that group frees nothing.
"""

from collections import abc
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from quantkit.kernels.backend import MAX_STEP_TOKENS, Backend, output_rows
from quantkit.models.ops import BLOCK_TOKENS, Chunk, blocks_for
from quantkit.models.spec import ModelSpec
from quantkit.runtime.request import Sequence
from quantkit.runtime.sampling.filters import Ids
from quantkit.runtime.sampling.rejection import DraftToken
from quantkit.runtime.scheduler import StepPlan
from quantkit.runtime.speculation.proposer import Drafts, LearnedProposer
from quantkit.runtime.worker import StepResult, Worker, indexable


class DraftModel(LearnedProposer):
    """A smaller model with the same tokenizer."""

    def __init__(self, name: str, backend: Backend, spec: ModelSpec, draft_vocabulary: Ids) -> None:
        super().__init__(name, backend, spec, draft_vocabulary)
        self.block_bytes = backend.block_bytes
        # For each block, how many of its first slots are valid for its present tokens. This is
        # kept by block, so sharing, swapping and preemption need no other record.
        self._filled = bytearray()
        self._written: dict[Sequence, int] = {}  # by this step's drafting, rejected or not

    def allocate(self, worker: Worker) -> None:
        self._allocate(len(worker.pool))

    def room(self, sequence: Sequence) -> int:
        return self.spec.context + 1 - len(sequence.tokens)

    def lag(self, sequence: Sequence) -> int:
        return sequence.computed - self._first_missing(sequence)

    def propose(
        self, sequences: list[Sequence], drafts: Drafts, depth: int
    ) -> list[DraftToken | None]:
        if depth:
            chunks = {
                each: Chunk([drafts[each][-1].token], each.computed + depth, each.blocks)
                for each in sequences
            }
        else:
            chunks = self._prefill(sequences)
        ready = [sequence for sequence, chunk in chunks.items() if chunk.outputs]
        tokens = self._sample(self._backend, self._run(chunks, depth), ready, drafts)
        made = dict(zip(ready, tokens, strict=True))
        return [made.get(sequence) for sequence in sequences]

    def before_step(self, plan: StepPlan[Sequence]) -> None:
        for swap in plan.swaps:  # it is cheap to fill again, so it is not swapped
            if not swap.out:
                self._filled[swap.block] = 0

    def after_step(self, plan: StepPlan[Sequence], hidden: Tensor, result: StepResult) -> None:
        for sequence, chunk, sampled in zip(plan.sequences, plan.chunks, result, strict=True):
            written = self._written.pop(sequence, 0)
            if not sequence.tables:  # it was aborted while the step was in a pipeline
                continue
            for i in range(blocks_for(chunk.start), blocks_for(chunk.start + len(chunk.tokens))):
                self._filled[sequence.blocks[i]] = 0  # the target has begun this block anew
            if written and sampled:
                stop = min(written, chunk.start + len(sampled))
                self._mark(sequence.blocks, chunk.start, stop)

    def _allocate(self, blocks: int) -> None:
        self._backend.allocate(blocks)
        self._filled = bytearray(blocks)

    def _first_block(self, sequence: Sequence) -> int:
        """The first block that the next draft token depends on."""
        return 0

    def _first_missing(self, sequence: Sequence) -> int:
        filled, blocks = self._filled, sequence.blocks
        for i in range(self._first_block(sequence), len(blocks)):
            if filled[blocks[i]] < BLOCK_TOKENS:
                return min(i * BLOCK_TOKENS + filled[blocks[i]], sequence.computed)
        return sequence.computed

    def _mark(self, blocks: abc.Sequence[int], start: int, stop: int) -> None:
        for i in range(start // BLOCK_TOKENS, blocks_for(stop)):
            count = min(stop - i * BLOCK_TOKENS, BLOCK_TOKENS)
            self._filled[blocks[i]] = max(self._filled[blocks[i]], count)

    def _prefill(self, sequences: list[Sequence]) -> dict[Sequence, Chunk]:
        """A long prompt takes several steps, so that it holds up no stream for long."""
        chunks, budget = {}, MAX_STEP_TOKENS
        for sequence in sequences:
            start = self._first_missing(sequence)
            stop = min(len(sequence.tokens), start + budget)
            if stop > start:
                tokens, outputs = sequence.tokens[start:stop], int(stop == len(sequence.tokens))
                chunks[sequence] = Chunk(tokens, start, sequence.blocks, outputs)
                self._mark(sequence.blocks, start, min(stop, sequence.computed))
                budget -= stop - start
                if outputs:
                    self._written[sequence] = stop
        return chunks

    def _run(self, chunks: dict[Sequence, Chunk], depth: int) -> Tensor:
        known, runs = self.spec.vocabulary, []
        for sequence, chunk in chunks.items():
            if depth:
                self._written[sequence] += 1
            if max(chunk.tokens) >= known:  # the target's table is padded further than this one
                chunk = replace(chunk, tokens=[token * (token < known) for token in chunk.tokens])
            runs.append(chunk)
        return self._backend.forward(runs)


def _slots(blocks: abc.Sequence[int], positions: Iterable[int]) -> list[int]:
    """Rows of the target's hidden states. Position -1 has the last row, which is zero."""
    size = BLOCK_TOKENS
    return [blocks[p // size] * size + p % size if p >= 0 else -1 for p in positions]


class Eagle(DraftModel):
    """A token's KV entry is made from it and the target's hidden state one position before.

    So it depends on no later token, and is valid for all who share its block. Those hidden states
    are kept by block as well, since they cannot be had again without running the target.
    """

    copies, described = False, "an EAGLE head"

    def __init__(self, backend: Backend, spec: ModelSpec, draft_vocabulary: Ids) -> None:
        super().__init__(self.described, backend, spec, draft_vocabulary)
        self.block_bytes += BLOCK_TOKENS * spec.width * 4
        self._window = spec.attentions[0].window or spec.context
        # Its own last hidden states, which stand in for those that the target has not made yet.
        self._hidden = torch.empty(0)
        self._rows: dict[Sequence, int] = {}

    def allocate(self, worker: Worker) -> None:
        super().allocate(worker)
        slots = len(worker.pool) * BLOCK_TOKENS
        hidden_states = torch.empty(slots + 1, self.spec.width, device=self._backend.device)
        hidden_states[-1] = 0
        worker.add_swap_pool(hidden_states[:-1].view(len(worker.pool), -1))
        self._target_hidden = indexable(hidden_states)

    def run_target(self, target: Backend, chunks: list[Chunk]) -> Tensor:
        whole, slots = [], []
        for chunk in chunks:
            count = len(chunk.tokens)
            whole.append(chunk if chunk.outputs == count else replace(chunk, outputs=count))
            slots += _slots(chunk.tables[0].blocks, range(chunk.start, chunk.start + count))
        hidden = target.forward(whole)
        self._target_hidden[slots] = indexable(self._features(target, hidden))
        if whole == chunks:
            return hidden
        return torch.as_tensor(indexable(hidden)[output_rows(chunks)])

    def _features(self, target: Backend, hidden: Tensor) -> Tensor:
        """What the head reads of the target's last pass."""
        return hidden

    def _forward(self, chunks: list[Chunk], hidden_states: Tensor) -> Tensor:
        return self._backend.forward(chunks, hidden_states)

    def _first_block(self, sequence: Sequence) -> int:
        # With one layer, an entry does not depend on those before it, so older ones can be missing.
        return max(len(sequence.tokens) - self._window, 0) // BLOCK_TOKENS

    def _run(self, chunks: dict[Sequence, Chunk], depth: int) -> Tensor:
        if depth:
            hidden_states = indexable(self._hidden)[[self._rows[sequence] for sequence in chunks]]
        else:
            slots = []
            for chunk in chunks.values():
                before = chunk.start - 1
                slots += _slots(chunk.blocks, range(before, before + len(chunk.tokens)))
            hidden_states = self._target_hidden[slots]
        self._hidden = self._forward([*chunks.values()], torch.as_tensor(hidden_states))
        ready = (sequence for sequence, chunk in chunks.items() if chunk.outputs)
        self._rows = {sequence: row for row, sequence in enumerate(ready)}
        return self._hidden

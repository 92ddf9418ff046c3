"""The acceptance rate of stored heads, on the kernels that will serve them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from quantkit.kernels.backend import Backend
from quantkit.kernels.select import open_backend
from quantkit.models.draft import DraftHeads
from quantkit.models.ops import Chunk, blocks_for
from quantkit.training.draft.samples import DistillationSample

DRAFT_TOKENS = 3  # in a row


@dataclass(frozen=True)
class Acceptance:
    rates: list[float]  # of each draft token, where those before it were accepted
    tokens_per_step: float  # that the target would gain by verifying whole drafts, its own included
    tokens: int  # that a draft was made after


def _accepted_tokens(
    heads: DraftHeads, backends: list[Backend], samples: Sequence[DistillationSample], place: int
) -> dict[int, int]:
    """By sample, how many draft tokens in a row are accepted after its token at `place`."""
    recurrent, device = heads.method == "eagle", backends[0].device
    blocks = blocks_for(max(len(sample.tokens) for sample in samples))
    live = [i for i, sample in enumerate(samples) if place < len(sample.tokens)]
    inputs = torch.stack([samples[i].hidden_states[place - 1] for i in live]).float().to(device)
    right = dict.fromkeys(live, 0)
    for depth in range(DRAFT_TOKENS):
        backend, at = (backends[0], place + depth) if recurrent else (backends[depth], place)
        chunks = [
            Chunk([int(samples[i].tokens[at])], at - 1, range(i * blocks, (i + 1) * blocks))
            for i in live
        ]
        hidden = backend.forward(chunks, inputs)
        drafted = heads.tokens[backend.logits(hidden).argmax(1).cpu()].tolist()
        after = place + depth + 1
        kept = [
            row
            for row, (i, token) in enumerate(zip(live, drafted, strict=True))
            if samples[i].tokens[after : after + 1].tolist() == [token]
        ]
        live, inputs = [live[row] for row in kept], (hidden if recurrent else inputs)[kept]
        for i in live:
            right[i] += 1
        if not live:
            break
    return right


def measure_acceptance(
    heads: DraftHeads, samples: Sequence[DistillationSample], device: str, threads: int | None
) -> Acceptance:
    """On the replies in `samples`, which are greedy, and few enough for one call of `logits`."""
    longest = max(len(sample.tokens) for sample in samples)
    backends = [open_backend(model, device, threads) for model in heads.models]
    for backend in backends:
        backend.allocate(len(samples) * blocks_for(longest))
    tried, accepted, steps, gained = [0] * DRAFT_TOKENS, [0] * DRAFT_TOKENS, 0, 0
    next_step = [0] * len(samples)  # the place where the target would next ask for a draft
    for place in range(1, longest):
        for i, right in _accepted_tokens(heads, backends, samples, place).items():
            left = len(samples[i].tokens) - 1 - place
            if not (left and samples[i].reply[place]):
                continue
            for depth in range(min(right + 1, left, DRAFT_TOKENS)):
                tried[depth] += 1
                accepted[depth] += depth < right
            if place >= next_step[i]:
                next_step[i] = place + right + 1
                steps, gained = steps + 1, gained + right
    rates = [hits / max(count, 1) for hits, count in zip(accepted, tried, strict=True)]
    return Acceptance(rates, 1 + gained / max(steps, 1), tried[0])

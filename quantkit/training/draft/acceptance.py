"""How often stored heads guess right, on the kernels that will serve them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from quantkit.calibration.transcripts import Transcript
from quantkit.kernels.backend import Backend
from quantkit.kernels.select import open_backend
from quantkit.models.draft import DraftHeads
from quantkit.models.ops import Chunk, blocks_for

GUESSES = 3  # in a row


@dataclass(frozen=True)
class Acceptance:
    rates: list[float]  # of each guess, where those before it were right
    tokens_per_step: float  # that a verifier of all the guesses would gain, its own included
    tokens: int  # that a guess was made after


def _right_guesses(
    heads: DraftHeads, backends: Sequence[Backend], texts: Sequence[Transcript], place: int
) -> dict[int, int]:
    """By text, how many guesses in a row are right after its token at `place`."""
    recurrent, device = heads.method == "eagle", backends[0].device
    share = blocks_for(max(len(text.tokens) for text in texts))
    live = [i for i, text in enumerate(texts) if place < len(text.tokens)]
    features = torch.stack([texts[i].features[place - 1] for i in live]).to(device, torch.float32)
    right = dict.fromkeys(live, 0)
    for depth in range(GUESSES):
        backend, at = (backends[0], place + depth) if recurrent else (backends[depth], place)
        chunks = [
            Chunk([int(texts[i].tokens[at])], at - 1, range(i * share, (i + 1) * share))
            for i in live
        ]
        hidden = backend.forward(chunks, features)
        guesses = heads.tokens[backend.logits(hidden).argmax(1).cpu()].tolist()
        after = place + depth + 1
        kept = [
            row
            for row, (i, guess) in enumerate(zip(live, guesses, strict=True))
            if texts[i].tokens[after : after + 1].tolist() == [guess]
        ]
        live, features = [live[row] for row in kept], (hidden if recurrent else features)[kept]
        for i in live:
            right[i] += 1
        if not live:
            break
    return right


def measure_acceptance(
    heads: DraftHeads, texts: Sequence[Transcript], device: str, threads: int | None
) -> Acceptance:
    """On the replies in `texts`, which are greedy, and few enough for one call of `logits`."""
    longest = max(len(text.tokens) for text in texts)
    backends = [open_backend(model, device, threads) for model in heads.models]
    for backend in backends:
        backend.allocate(len(texts) * blocks_for(longest))
    tried, accepted, steps, gained = [0] * GUESSES, [0] * GUESSES, 0, 0
    next_step = [0] * len(texts)  # the place where a verifier would next ask for guesses
    for place in range(1, longest):
        for i, right in _right_guesses(heads, backends, texts, place).items():
            left = len(texts[i].tokens) - 1 - place
            if not (left and texts[i].reply[place]):
                continue
            for depth in range(min(right + 1, left, GUESSES)):
                tried[depth] += 1
                accepted[depth] += depth < right
            if place >= next_step[i]:
                next_step[i] = place + right + 1
                steps, gained = steps + 1, gained + right
    rates = [hits / max(count, 1) for hits, count in zip(accepted, tried, strict=True)]
    return Acceptance(rates, 1 + gained / max(steps, 1), tried[0])

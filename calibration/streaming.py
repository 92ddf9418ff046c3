"""Running a model on some rows with only one sublayer's weights in memory."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from quantkit.kernels.reference import ReferenceOps
from quantkit.models import forward
from quantkit.models.model import Model
from quantkit.models.ops import Batch, Chunk, pack

Rows = Sequence[Sequence[int]]
SLICE_TOKENS = 1024


def slice_rows(rows: Rows, limit: int, device: torch.device) -> list[Batch[Tensor]]:
    """Whole rows, packed into batches of about `limit` tokens."""
    slices: list[list[Chunk]] = []
    room = 0
    for row in rows:
        if len(row) > room:
            slices.append([])
            room = limit
        slices[-1].append(Chunk(row))
        room -= len(row)
    return [pack(chunks, device) for chunks in slices]


def spread_rows(rows: Rows, tokens: int) -> Rows:
    """Evenly spaced ones, of about that many tokens in all."""
    return rows[:: -(-sum(map(len, rows)) // tokens)]


def hidden_states(
    model: Model, batches: Sequence[Batch[Tensor]], device: torch.device
) -> Iterator[list[Tensor]]:
    """Each batch's after the embedding, and then after each sublayer, which overwrites them."""
    spec = model.spec
    ops = ReferenceOps(model.load(spec.embedding, device=device), device=device)
    states = [forward.embed(ops, spec.embedding, batch) for batch in batches]
    yield states
    for sublayer in spec.sublayers:
        ops = ReferenceOps(model.load(sublayer, device=device), device=device)
        for batch, x in zip(batches, states, strict=True):
            x.copy_(forward.run_sublayers(ops, [sublayer], x, batch))
        yield states

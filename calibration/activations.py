"""Calibration samples in batches, and the cache that holds their activations."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from quantkit.models.ops import Batch, Chunk, pack

Rows = Sequence[Sequence[int]]
BATCH_TOKENS = 1024


def batch_rows(rows: Rows, limit: int, device: torch.device) -> list[Batch[Tensor]]:
    """Whole rows, packed into batches of about `limit` tokens."""
    batches: list[list[Chunk]] = []
    room = 0
    for row in rows:
        if len(row) > room:
            batches.append([])
            room = limit
        batches[-1].append(Chunk(row))
        room -= len(row)
    return [pack(chunks, device) for chunks in batches]


def spread_rows(rows: Rows, tokens: int) -> Rows:
    """Evenly spaced rows, with about that many tokens in all."""
    count = min(len(rows), -(-tokens * len(rows) // sum(map(len, rows))))
    return [rows[i * len(rows) // count] for i in range(count)]


class ActivationCache:
    """A float32 [tokens, width] for each batch, in a file, so that memory does not grow with them.

    Reads copy, and no mapping outlasts a call, since mapped pages would stay resident.
    """

    def __init__(self, path: Path, width: int, batches: Sequence[Batch[Tensor]]) -> None:
        self._path, self._width, self._batches = path, width, batches

    @property
    def complete(self) -> bool:
        size = 4 * self._width * sum(len(batch.tokens) for batch in self._batches)
        return (self._path.stat().st_size if self._path.exists() else 0) == size

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)

    def append(self, x: Tensor) -> None:
        with self._path.open("ab") as file:
            file.write(x.cpu().contiguous().numpy().data)

    def gather(self, rows: Tensor) -> Tensor:
        """These rows, counted over all batches."""
        return self._mapped().index_select(0, rows.cpu()).to(rows.device)

    def scatter_add(self, rows: Tensor, x: Tensor) -> Tensor:
        """Add to these distinct rows, and return what they were."""
        mapped, index = self._mapped(), rows.cpu()
        before = mapped.index_select(0, index)
        mapped.index_copy_(0, index, before + x.cpu())
        return before.to(rows.device)

    def _mapped(self) -> Tensor:
        return torch.from_numpy(np.memmap(self._path, np.float32, "r+")).view(-1, self._width)

    def __iter__(self) -> Iterator[Tensor]:
        if not self._batches:
            return
        with self._path.open("rb") as file:
            for batch in self._batches:
                x = torch.empty(len(batch.tokens), self._width, dtype=torch.float32)
                if file.readinto(x.numpy().data) != x.nbytes:
                    raise OSError(f"{self._path} ends early")
                yield x.to(batch.tokens.device)

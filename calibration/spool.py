"""Activations kept in a file, so that memory does not grow with the number of samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor


@dataclass(frozen=True)
class Spool:
    """Slices of [tokens, width] in float32. Reads copy, since mapped pages would stay resident."""

    path: Path
    width: int
    lengths: Sequence[int]  # tokens in each slice
    device: torch.device

    @property
    def whole(self) -> bool:
        size = 4 * self.width * sum(self.lengths)
        return (self.path.stat().st_size if self.path.exists() else 0) == size

    def clear(self) -> None:
        self.path.unlink(missing_ok=True)

    def append(self, x: Tensor) -> None:
        with self.path.open("ab") as file:
            file.write(x.cpu().contiguous().numpy().data)

    def __iter__(self) -> Iterator[Tensor]:
        if not self.lengths:
            return
        with self.path.open("rb") as file:
            for length in self.lengths:
                x = torch.empty(length, self.width, dtype=torch.float32)
                if file.readinto(x.numpy().data) != x.nbytes:
                    raise OSError(f"{self.path} ends early")
                yield x.to(self.device)

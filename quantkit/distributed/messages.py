"""What passes between two ranks: rows of floats, and rank 0's orders as lists of integers."""

from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from quantkit.models.ops import Chunk

_FIRST_WORDS = 512  # most orders fit in one message of this size


class Order(IntEnum):
    MEASURE = 1  # answered with the bytes of a block, and those free
    ALLOCATE = 2  # blocks, swap slots
    SWAP = 3  # three words for each
    START = 4  # chunks. All stages but a pipeline's last run them at once
    FINISH = 5  # the last stage runs the oldest that it has
    LOGITS = 6  # the count of the rows that follow


class Line:
    """To one other member of a group. Up to `depth` sends are under way before one is awaited."""

    def __init__(self, group: Any, peer: int, depth: int) -> None:
        self._group, self._peer, self._depth = group, peer, depth
        self._sending: deque[Any] = deque()

    def send(self, tensor: Tensor) -> None:
        """It must be contiguous, and not change afterwards."""
        if len(tensor):
            self._sending.append(self._group.send([tensor], self._peer, 0))
            if len(self._sending) > self._depth:
                self._sending.popleft().wait()

    def receive(self, into: Tensor) -> Tensor:
        if len(into):
            self._group.recv([into], self._peer, 0).wait()
        return into

    def send_words(self, words: Sequence[int]) -> None:
        padded = array("q", [len(words), *words, *[0] * (_FIRST_WORDS - 1 - len(words))])
        whole = torch.frombuffer(padded, dtype=torch.int64)
        self.send(whole[:_FIRST_WORDS])
        self.send(whole[_FIRST_WORDS:])

    def receive_words(self) -> list[int]:
        count, *words = self.receive(torch.empty(_FIRST_WORDS, dtype=torch.int64)).tolist()
        rest = self.receive(torch.empty(max(count - len(words), 0), dtype=torch.int64))
        return [*words[:count], *rest.tolist()]


def write_chunks(chunks: Sequence[Chunk]) -> Iterator[int]:
    for chunk in chunks:
        yield from (chunk.start, len(chunk.tokens), len(chunk.blocks))
        yield from chunk.tokens
        yield from chunk.blocks


def read_chunks(words: Sequence[int], wanted: bool) -> list[Chunk]:
    """Either all their hidden states are `wanted`, or none."""
    stream, chunks = iter(words), []
    for start in stream:
        count, held = islice(stream, 2)
        tokens, blocks = list(islice(stream, count)), list(islice(stream, held))
        chunks.append(Chunk(tokens, start, blocks, count * wanted))
    return chunks

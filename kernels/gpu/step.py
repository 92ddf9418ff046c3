"""A step's chunks as integers in one buffer on the device, at addresses that never change.

Kernels learn all about a batch from there, so that one CUDA graph serves every step of a `Shape`.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from quantkit.kernels.gpu.target import Target, ceil_div, power_of_two
from quantkit.models.layers import Attention
from quantkit.models.ops import BLOCK_TOKENS, Chunk

# An attention tile's queries are consecutive (token, head) pairs of one chunk and one KV head.
SHORT_TILE = 16
MOST_SPLITS = 32  # of a short tile's keys
_MOST_SHORT = 3 * SHORT_TILE  # a chunk with more queries takes long tiles
_LEAST_KEYS = 128  # of a split
_RESIDENT = 2  # short programs for each multiprocessor. With fewer, keys are split
_ROW_STEP = 128


class Task(NamedTuple):
    """The work of one attention program for each KV head. All zeros is no work."""

    queries: int  # of the whole chunk
    first: int  # query of this tile
    row: int  # of the chunk's first token
    start: int  # its position
    table: int  # where the chunk's blocks are listed
    split: int
    splits: int


TASK_WORDS = len(Task._fields)


class Shape(NamedTuple):
    """What the launches of a step depend on. Each count is rounded up, and padded with no work."""

    rows: int
    short_tasks: int = 0
    long_tasks: int = 0


def bucket(count: int) -> int:
    """Tiles are of these sizes too, so padding to them costs little."""
    return count and min(power_of_two(count), ceil_div(count, _ROW_STEP) * _ROW_STEP)


def buckets(most: int) -> list[int]:
    return sorted({bucket(count) for count in range(1, most + 1)})


class Step:
    def __init__(
        self,
        target: Target,
        attention: Attention | None,
        max_rows: int,
        vocabulary: int,
        context: int,
    ) -> None:
        self._vocabulary, self._context, self._max_rows = vocabulary, context, max_rows
        self._group = attention.heads // attention.kv_heads if attention else 0
        kv_heads = attention.kv_heads if attention else 1
        self.programs = max(1, _RESIDENT * target.multiprocessors // kv_heads)
        # Before Hopper a tile's queries sit in registers, which long heads would overflow.
        roomy = target.hopper or not attention or attention.head_dim <= 128
        self.long_tile = 128 if roomy else 32
        rows = bucket(max_rows)
        tasks = bucket(rows * ceil_div(self._group, SHORT_TILE)) + self.programs
        tables = rows * ceil_div(context, BLOCK_TOKENS)
        sizes = [rows, rows, rows, tasks * TASK_WORDS, tasks * TASK_WORDS, tables]
        sizes = [ceil_div(size, 4) * 4 for size in sizes]  # alignment is compiled into kernels
        self._starts = [0, *accumulate(sizes[:-1])]
        self._words = torch.zeros(sum(sizes), dtype=torch.int32, device=target.device)
        parts = self._words.split(sizes)
        self.tokens, self.positions = parts[:2]
        self.slots = parts[2]  # a row's block plus one, so that a padding row has none
        self.short_tasks, self.long_tasks, self.tables = parts[3:]

    def load(self, chunks: Sequence[Chunk], blocks: int) -> Shape:
        """Send `chunks` to the device, whose pool has `blocks`."""
        tokens, positions, slots, tables = (array("i") for _ in range(4))
        short: list[Task] = []
        long: list[Task] = []
        for chunk in chunks:
            span = range(chunk.start, chunk.start + len(chunk.tokens))
            if span.start < 0 or span.stop > self._context:
                raise ValueError("a chunk has a position that is out of range")
            if queries := len(span) * self._group:
                needed = ceil_div(span.stop, BLOCK_TOKENS)
                if len(chunk.blocks) < needed:
                    raise ValueError("a chunk has a position that is out of range of its blocks")
                tasks, size = (
                    (short, SHORT_TILE) if queries <= _MOST_SHORT else (long, self.long_tile)
                )
                for first in range(0, queries, size):
                    tasks.append(Task(queries, first, len(tokens), chunk.start, len(tables), 0, 1))
                tables.extend(array("i", chunk.blocks[:needed]))
                slots.extend([chunk.blocks[position // BLOCK_TOKENS] + 1 for position in span])
            tokens.extend(chunk.tokens)
            positions.extend(span)
        if len(tokens) > self._max_rows:
            raise ValueError(f"{len(tokens)} rows are more than the {self._max_rows} of one call")
        if not (_within(tokens, self._vocabulary) and _within(tables, blocks)):
            raise ValueError("a chunk has a token or a block that is out of range")
        for tasks in short, long:  # the slowest go first
            tasks.sort(key=lambda task: (task.start, task.first), reverse=True)
        words = array("i")
        parts = tokens, positions, slots, _flat(self._split(short)), _flat(long), tables
        for start, part in zip(self._starts, parts, strict=True):
            words.frombytes(bytes(words.itemsize * (start - len(words))))
            words.extend(part)
        # From pageable memory the driver takes a copy at once, and does not wait for the device.
        host = torch.frombuffer(words, dtype=torch.int32)
        self._words[: len(words)].copy_(host, non_blocking=True)
        return self._shape(len(tokens), len(short), len(long))

    def usual_shapes(self) -> list[Shape]:
        """Decoding at each bucket of rows, and a full prompt."""
        counts = buckets(self._max_rows)
        shapes = [self._shape(n, n * ceil_div(self._group, SHORT_TILE), 0) for n in counts]
        return [
            *shapes,
            self._shape(counts[-1], 0, ceil_div(counts[-1] * self._group, self.long_tile)),
        ]

    def _shape(self, rows: int, short: int, long: int) -> Shape:
        tiles = bucket(short)
        return Shape(bucket(rows), min(tiles + self.programs, tiles * MOST_SPLITS), bucket(long))

    def _split(self, tiles: list[Task]) -> list[tuple[int, ...]]:
        """A tile gets tasks by its share of the keys. Only the first `programs` can be splits."""
        total = sum(tile.start + 1 for tile in tiles)
        tasks: list[tuple[int, ...]] = []
        for tile in tiles:
            keys = tile.start + 1
            share = min(keys * self.programs // total, ceil_div(keys, _LEAST_KEYS), MOST_SPLITS)
            splits = max(1, share)
            tasks += [(*tile[:-2], split, splits) for split in range(splits)]
        return tasks


def _flat(tasks: Sequence[tuple[int, ...]]) -> "array[int]":
    return array("i", [word for task in tasks for word in task])


def _within(values: "array[int]", limit: int) -> bool:
    return not values or int(np.frombuffer(values, np.uint32).max()) < limit  # -1 is large

"""A step's chunks as integers in one buffer on the device, at addresses that never change.

Kernels learn all about a batch from there, so that one CUDA graph serves every step of a `Shape`.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from quantkit.kernels.gpu.scans import SCAN_WORDS, Scans, most_listed
from quantkit.kernels.gpu.target import Target, bucket, buckets, ceil_div
from quantkit.kernels.gpu.tasks import TASK_WORDS, Planner, Span, TaskCounts
from quantkit.kernels.layer_groups import ONE_GROUP, LayerGroups, first_block
from quantkit.kernels.state_layout import StateLayout
from quantkit.models.layers import Attention
from quantkit.models.ops import BLOCK_TOKENS, Chunk, rows_by_adapter

ADAPTER_ROWS = 16  # in a tile of rows that share an adapter
_NO_STATES = StateLayout((), 0)


class Shape(NamedTuple):
    """What the launches of a step depend on. Each count is rounded up, and padded with no work."""

    rows: int
    tasks: tuple[TaskCounts, ...] = ()  # for each of the step's planners
    chunks: int = 0  # counted only where there are recurrent layers
    adapted: bool = False  # whether any row has chosen an adapter


class Step:
    def __init__(
        self,
        target: Target,
        attentions: Sequence[Attention],
        max_rows: int,
        vocabulary: int,
        context: int,
        groups: LayerGroups = ONE_GROUP,
        states: StateLayout = _NO_STATES,
        adapters: int = 0,
    ) -> None:
        self._adapters = adapters
        self._vocabulary, self._context, self._max_rows = vocabulary, context, max_rows
        self.planners = list(dict.fromkeys(Planner.of(target, layer) for layer in attentions))
        self.groups, self._states, rows = groups, states, bucket(max_rows)
        tasks = [each.most_tasks(rows) * TASK_WORDS for each in self.planners for _ in range(2)]
        tables = rows * (groups.peak_blocks(context, max_rows) + len(groups))
        tables += most_listed(states, rows)
        scans = rows * SCAN_WORDS if states.blocks else 0
        adapted = self.most_adapter_tiles(rows) * (1 + ADAPTER_ROWS) if adapters else 0
        sizes = [1, rows, rows, *[rows] * len(groups), *tasks, adapted, scans, tables]
        sizes = [ceil_div(size, 4) * 4 for size in sizes]  # alignment is compiled into kernels
        self._starts = [0, *accumulate(sizes[:-1])]
        self._words = torch.zeros(sum(sizes), dtype=torch.int32, device=target.device)
        self.live, *parts = self._words.split(sizes)  # the count of rows that are not padding
        self.tokens, self.positions, *parts, self.adapter_tiles, self.scans, self.tables = parts
        # For each group, a row's block plus one, so that a padding row has none.
        self.slots, parts = parts[: len(groups)], parts[len(groups) :]
        self.short_tasks, self.long_tasks = parts[::2], parts[1::2]  # for each planner

    def load(self, chunks: Sequence[Chunk], blocks: int) -> Shape:
        """Send `chunks` to the device, whose pool has `blocks`."""
        tokens, positions, tables, origins = (array("i") for _ in range(4))
        slots = [array("i") for _ in self.slots]
        spans: list[Span] = []
        for chunk in chunks:
            span = range(chunk.start, chunk.start + len(chunk.tokens))
            if span.start < 0 or span.stop > self._context:
                raise ValueError("a chunk has a position that is out of range")
            if span and self.planners:
                spans.append(Span(len(span), len(tokens), chunk.start, len(origins)))
                own = zip(self.groups.tables(chunk), self.groups.windows, slots, strict=True)
                for table, window, written in own:
                    first = first_block(window, span.start)
                    seen = table.between(first, ceil_div(span.stop, BLOCK_TOKENS))
                    origins.append(len(tables) - first)
                    tables.extend(array("i", seen))
                    written.extend([seen[at // BLOCK_TOKENS - first] + 1 for at in span])
            tokens.extend(chunk.tokens)
            positions.extend(span)
        if len(tokens) > self._max_rows:
            raise ValueError(f"{len(tokens)} rows are more than the {self._max_rows} of one call")
        scans = Scans(self._states, chunks, len(tables))
        tables.extend(scans.blocks)
        if not (_within(tokens, self._vocabulary) and _within(tables, blocks)):
            raise ValueError("a chunk has a token or a block that is out of range")
        tables.extend(scans.saves)
        if len(self.groups) == 1:
            spans = [Span(*span[:-1], origins[span.table]) for span in spans]
        else:  # layers of all groups share the tasks, so each looks up its own table
            spans = [Span(*span[:-1], len(tables) + span.table) for span in spans]
            tables.extend(origins)
        parts, counts = [array("i", [len(tokens)]), tokens, positions, *slots], []
        for planner in self.planners:
            short, long = planner.tiles(spans)
            parts += [_flat(planner.split(short)), _flat(long)]
            counts.append(planner.counts(len(short), len(long)))
        parts += [adapted := self._tile_by_adapter(chunks), _flat(scans.tasks), tables]
        words = array("i")
        for start, part in zip(self._starts, parts, strict=True):
            words.frombytes(bytes(words.itemsize * (start - len(words))))
            words.extend(part)
        # From pageable memory the driver takes a copy at once, and does not wait for the device.
        host = torch.frombuffer(words, dtype=torch.int32)
        self._words[: len(words)].copy_(host, non_blocking=True)
        return Shape(bucket(len(tokens)), tuple(counts), bucket(scans.chunks), bool(adapted))

    def most_adapter_tiles(self, rows: int) -> int:
        return min(rows, rows // ADAPTER_ROWS + self._adapters)

    def usual_shapes(self) -> list[Shape]:
        """Decoding at each bucket of rows, and a full prompt."""

        def shape(chunks: int, tokens: int) -> Shape:
            spans = [Span(tokens, 0, 0, 0)] * chunks
            counts = (each.counts(*map(len, each.tiles(spans))) for each in self.planners)
            return Shape(chunks * tokens, tuple(counts), chunks if self._states.blocks else 0)

        sizes = buckets(self._max_rows)
        shapes = [*(shape(rows, 1) for rows in sizes), shape(1, sizes[-1])]
        return shapes + [each._replace(adapted=True) for each in shapes if self._adapters]

    def _tile_by_adapter(self, chunks: Sequence[Chunk]) -> "array[int]":
        """Each tile is an adapter and its rows, all plus one, so that padding has none."""
        tiles = array("i")
        for adapter, rows in rows_by_adapter(chunks).items():
            if not 0 <= adapter < self._adapters:
                raise ValueError("a chunk has an adapter that is out of range")
            rows += [-1] * (-len(rows) % ADAPTER_ROWS)
            for first in range(0, len(rows), ADAPTER_ROWS):
                tiles.extend(each + 1 for each in (adapter, *rows[first : first + ADAPTER_ROWS]))
        return tiles


def _flat(tasks: Sequence[tuple[int, ...]]) -> "array[int]":
    return array("i", [word for task in tasks for word in task])


def _within(values: "array[int]", limit: int) -> bool:
    return not values or int(np.frombuffer(values, np.uint32).max()) < limit  # -1 is large

"""Groups of layers that share a block table, so that those with a window can free old blocks.

All groups take their blocks from one pool. A block holds BLOCK_TOKENS positions of the layers of
one group, and is as large as the largest group needs.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Self

from quantkit.models.layers import Attention
from quantkit.models.ops import BLOCK_TOKENS, BlockTable, Chunk, blocks_for
from quantkit.models.spec import ModelSpec

_GROUP_COST = 0.02  # a further table to keep is as bad as this share of padding


def first_block(window: int | None, position: int) -> int:
    """The oldest block that the token at `position` sees."""
    return max(position + 1 - window, 0) // BLOCK_TOKENS if window else 0


@dataclass(frozen=True)
class LayerGroups:
    """By default all layers are one group, which keeps every block."""

    windows: tuple[int | None, ...] = (None,)  # of each group. Those with none come first
    members: Mapping[str, int] = field(default_factory=dict)  # each layer's group, by its name

    @classmethod
    def for_model(cls, spec: ModelSpec, context: int) -> Self:
        """A model with only recurrent layers reads no block again, as if its window were 1.

        Its blocks still show the prefix cache where one prompt parts from another.
        """
        if spec.stateful and not spec.attentions:
            return cls((1,))
        return cls.by_window(spec.attentions, context)

    @classmethod
    def by_window(cls, attentions: Sequence[Attention], context: int) -> Self:
        """Few groups, of nearly equal size. Give a whole model's layers, so that ranks agree."""
        if not attentions:
            return cls()
        kinds: dict[int, list[Attention]] = {}
        for layer in attentions:
            kinds.setdefault(min(layer.window or context, context), []).append(layer)
        counts = _count_groups([[layer.kv_width for layer in kind] for kind in kinds.values()])
        windows: list[int | None] = []
        members: dict[str, int] = {}
        for window, count in sorted(zip(kinds, counts, strict=True), reverse=True):
            # They are dealt in turn, which spreads each group evenly over a pipeline's stages.
            members |= {each.name: len(windows) + i % count for i, each in enumerate(kinds[window])}
            windows += [window if window < context else None] * count
        return cls(tuple(windows), members)

    def __len__(self) -> int:
        return len(self.windows)

    def of(self, layer: Attention) -> int:
        return self.members.get(layer.name, 0)

    def with_whole_first(self) -> Self:
        """The same layout, in which the first group keeps every block even if it has a window."""
        return replace(self, windows=(None, *self.windows[1:]))

    def lay_out(self, layers: Sequence[Attention], sizes: Sequence[int]) -> tuple[list[int], int]:
        """Where layers of these sizes start in their blocks, and the size of a block."""
        starts, ends = [], [0] * len(self)
        for layer, size in zip(layers, sizes, strict=True):
            starts.append(ends[self.of(layer)])
            ends[self.of(layer)] += size
        return starts, max(ends)

    def tables(self, chunk: Chunk) -> Sequence[BlockTable]:
        if len(tables := chunk.block_tables) != len(self.windows):
            raise ValueError(f"a chunk has {len(tables)} block tables for {len(self)} groups")
        return tables

    def peak_blocks(self, length: int, step: int, start: int = 0) -> int:
        """The most that a sequence holds as it grows from `start` to `length` tokens.

        It grows by up to `step` at a time, and keeps the window before its last full block's end.
        """
        whole, edge = blocks_for(length), start // BLOCK_TOKENS * BLOCK_TOKENS
        ahead = blocks_for(BLOCK_TOKENS - 1 + step)
        return sum(
            min(whole - first_block(window, edge), blocks_for(window - 1) + ahead)
            if window
            else whole
            for window in self.windows
        )

    def longest(self, blocks: int, step: int, context: int) -> int:
        """The most tokens, up to `context`, that one sequence can reach in so many blocks."""
        lengths = range(1, context + 1)
        return bisect_right(lengths, blocks, key=lambda length: self.peak_blocks(length, step))


ONE_GROUP = LayerGroups()


def _count_groups(kinds: Sequence[Sequence[int]]) -> list[int]:
    """How many groups to make of each kind of layer, given the layers' sizes."""

    def counts(block: int) -> list[int]:
        return [-(-len(sizes) // (block // max(sizes))) for sizes in kinds]

    def cost(block: int) -> float:
        pairs = zip(counts(block), kinds, strict=True)
        return sum(count * (block / sum(sizes) + _GROUP_COST) for count, sizes in pairs)

    blocks = {block for sizes in kinds for block in accumulate([max(sizes)] * len(sizes))}
    largest = max(map(max, kinds))
    return counts(min((block for block in sorted(blocks) if block >= largest), key=cost))

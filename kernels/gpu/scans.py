"""Dividing a step's convolutions and recurrences into tasks, which all such layers share."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

from quantkit.kernels.state_layout import StateLayout
from quantkit.models.ops import Chunk

SCAN_TILE = 8  # tokens of one program of a convolution
_SAVE_WORDS = 2  # after how many of the chunk's tokens, and where the state's blocks are listed


class Scan(NamedTuple):
    """A tile of a chunk. A recurrence takes a whole chunk with its first. All zeros is no work."""

    tokens: int  # of the whole chunk
    first: int  # token of this tile
    row: int  # of the chunk's first token
    source: int  # where the blocks of the state before the chunk are listed, or -1 for zeros
    saves: int  # where the chunk's saves are listed, in order
    save_count: int


SCAN_WORDS = len(Scan._fields)


def most_listed(states: StateLayout, rows: int) -> int:
    """The words that `Scans` lists if every row is a chunk that saves apart from its source."""
    return states.blocks and rows * (2 * states.blocks + _SAVE_WORDS)


class Scans:
    """A step's tasks, and the lists that they point to: `blocks`, and then `saves`."""

    def __init__(self, states: StateLayout, chunks: Iterable[Chunk], origin: int) -> None:
        """The lists will start at `origin` in the step's tables."""
        self.blocks, self.saves = array("i"), array("i")
        whole, row = [], 0
        for chunk in chunks if states.blocks else ():
            source, saves = states.source(chunk), states.saves(chunk)
            if not chunk.tokens:
                continue
            listed = origin + len(self.blocks) if source else -1
            self.blocks.extend(array("i", source))
            whole.append(Scan(len(chunk.tokens), 0, row, listed, len(self.saves), len(saves)))
            for after, blocks in saves:
                if blocks == source:  # as when decoding, which halves what the host must send
                    self.saves.extend((after, listed))
                else:
                    self.saves.extend((after, origin + len(self.blocks)))
                    self.blocks.extend(array("i", blocks))
            row += len(chunk.tokens)
        origin += len(self.blocks)
        self.chunks = len(whole)
        # The first tiles come first, for the recurrences, and the slowest of them before the rest.
        self.tasks = sorted((x._replace(saves=origin + x.saves) for x in whole), reverse=True)
        self.tasks += [
            task._replace(first=first)
            for task in self.tasks
            for first in range(SCAN_TILE, task.tokens, SCAN_TILE)
        ]


def most_tiles(rows: int, chunks: int) -> int:
    return min(rows, chunks + rows // SCAN_TILE)

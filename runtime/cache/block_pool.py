"""Reference counts for the blocks of the KV pool, and the prefix cache. No tensors."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile


def block_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """A chained hash: of a full block's tokens and, through its parent, of all before them."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=32).digest()


class BlockPool:
    """A block is held, idle (with no reference, but still a cached prefix) or empty.

    A pool can be far larger than what is ever used, and its memory is touched only when written.
    So blocks never used have no record, and are taken last: once `idle_limit` blocks are idle,
    the least recently used of them goes first.
    """

    def __init__(self, size: int, idle_limit: int | None = None) -> None:
        self.size = size
        self.touched = 0  # blocks from this one on have never been taken
        self._idle_limit = size if idle_limit is None else max(idle_limit, 1)
        self._references: dict[int, int] = {}
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._blocks: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._references)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def free(self) -> int:
        return self.size - len(self._references)

    def references(self, block: int) -> int:
        return self._references.get(block, 0)

    def allocate(self) -> int:
        """A block to write. One must be free."""
        if self._empty:
            block = self._empty.pop()
        elif self.touched < self.size and len(self._idle) < self._idle_limit:
            block = self.touched
            self.touched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._blocks[self._hashes.pop(block)]
        self._references[block] = 1
        return block

    def add_reference(self, block: int) -> None:
        self._idle.pop(block, None)
        self._references[block] = self.references(block) + 1

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prefix outlives what follows it
            self._references[block] -= 1
            if not self._references[block]:
                del self._references[block]
                if block in self._hashes:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks that hold the longest cached run of `hashes`."""
        return [self._blocks[digest] for digest in takewhile(self._blocks.__contains__, hashes)]

    def cache(self, block: int, digest: bytes) -> int:
        """Add a full block to the prefix cache. Returns it, or an equal one to hold instead."""
        first = self._blocks.setdefault(digest, block)
        if first == block:
            self._hashes[block] = digest
        else:
            self.add_reference(first)
            self.release([block])
        return first

"""Reference counts for the blocks of the KV pool, and the prefix cache. No tensors."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from itertools import takewhile


def block_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """A chained hash: of a full block's tokens and, through its parent, of all before them."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=32).digest()


class BlockPool:
    """A block is held, idle (with no reference, but still a cached prefix) or empty.

    A pool can be far larger than what is ever used, and its memory is touched only when written.
    So blocks never used have no record, and are taken last: once `idle_limit` blocks are idle,
    the least recently used of them goes first. An idle block can be spared: it then does not count
    towards that limit, and goes only when no other is left.
    """

    def __init__(self, size: int, idle_limit: int | None = None) -> None:
        self.size = size
        self.touched = 0  # blocks from this one on have never been taken
        self._idle_limit = size if idle_limit is None else max(idle_limit, 1)
        self._references: dict[int, int] = {}
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._spared: dict[int, None] = {}
        self._sparers: Counter[Hashable] = Counter()  # by key
        self._blocks: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._blocks

    @property
    def held(self) -> int:
        return len(self._references)

    @property
    def idle(self) -> int:
        return len(self._idle) + len(self._spared)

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
            block, _ = self._idle.popitem(last=False) if self._idle else self._spared.popitem()
            del self._blocks[self._keys.pop(block)]
        self._references[block] = 1
        return block

    def add_reference(self, block: int) -> None:
        self._idle.pop(block, None)
        self._spared.pop(block, None)
        self._references[block] = self.references(block) + 1

    def is_spared(self, block: int) -> bool:
        return block in self._spared

    def spare(self, key: Hashable) -> None:
        """Its block is spared when it is released, until as many calls of `stop_sparing`."""
        self._sparers[key] += 1

    def stop_sparing(self, key: Hashable) -> None:
        self._sparers[key] -= 1
        if not self._sparers[key]:
            del self._sparers[key]

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prefix outlives what follows it
            self._references[block] -= 1
            if not self._references[block]:
                del self._references[block]
                if block in self._keys:
                    spare = self._keys[block] in self._sparers
                    (self._spared if spare else self._idle)[block] = None
                else:
                    self._empty.append(block)

    def lookup(self, keys: Iterable[Hashable]) -> list[int]:
        """The blocks that hold the longest cached run of `keys`."""
        return [self._blocks[key] for key in takewhile(self._blocks.__contains__, keys)]

    def cache(self, block: int, key: Hashable) -> int:
        """Add a full block to the prefix cache. Returns it, or an equal one to hold instead."""
        first = self._blocks.setdefault(key, block)
        if first == block:
            self._keys[block] = key
        else:
            self.add_reference(first)
            self.release([block])
        return first

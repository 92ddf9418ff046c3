"""Who holds which block of the KV pool, and which prefixes the blocks hold. No tensors."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def block_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full block by its tokens and, through its parent's key, all that came before."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=32).digest()


class BlockPool:
    """A block is held, idle (held by nobody, but still a cached prefix) or empty.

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
        self._keys: dict[int, bytes] = {}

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

    def take(self) -> int:
        """A block to write. One must be free."""
        if self._empty:
            block = self._empty.pop()
        elif self.touched < self.size and len(self._idle) < self._idle_limit:
            block = self.touched
            self.touched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._blocks[self._keys.pop(block)]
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
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks that hold the longest cached run of `keys`."""
        found = []
        for key in keys:
            if key not in self._blocks:
                break
            found.append(self._blocks[key])
        return found

    def publish(self, block: int, key: bytes) -> int:
        """Offer a full block to others. Returns the one to hold: an equal one, if there is one."""
        first = self._blocks.setdefault(key, block)
        if first == block:
            self._keys[block] = key
        else:
            self.add_reference(first)
            self.release([block])
        return first

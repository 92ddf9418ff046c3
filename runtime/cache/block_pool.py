"""Reference counts for the blocks of the KV pool, and the prefix cache. No tensors."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from itertools import takewhile


def block_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """A chained hash: of a full block's tokens and, through its parent, of all before them."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=32).digest()


class _Unheld:
    """Cached blocks and states that nobody holds, in the order of their release."""

    def __init__(self) -> None:
        self.sizes: OrderedDict[int, int] = OrderedDict()
        self.blocks = 0

    def add(self, block: int, size: int) -> None:
        self.sizes[block] = size
        self.blocks += size

    def discard(self, block: int) -> None:
        self.blocks -= self.sizes.pop(block, 0)


class BlockPool:
    """A block is held, idle (with no reference, but still a cached prefix) or empty.

    A pool can be far larger than what is ever used, and its memory is touched only when written.
    So blocks never used have no record, and are taken last: once `idle_limit` blocks are idle,
    the least recently used of them goes first. An idle block can be spared: it then does not count
    towards that limit, and goes only when no other is left.

    A recurrent state is `state_blocks` blocks. Its first stands for them all, so it is held, cached
    and evicted whole, with no more work than one block takes.
    """

    def __init__(self, size: int, idle_limit: int | None = None, state_blocks: int = 0) -> None:
        self.size, self.state_blocks = size, state_blocks
        self.touched = 0  # blocks from this one on have never been taken
        self.held_states = 0
        self._idle_limit = size if idle_limit is None else max(idle_limit, 1)
        self._references: dict[int, int] = {}
        self._states: dict[int, array[int]] = {}  # all the blocks of each
        self._empty = array("i")
        self._idle, self._spared = _Unheld(), _Unheld()
        self._sparers: Counter[Hashable] = Counter()  # by key
        self._blocks: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._blocks

    @property
    def held(self) -> int:
        return len(self._references) + self.held_states * (self.state_blocks - 1)

    @property
    def idle(self) -> int:
        return self._idle.blocks + self._spared.blocks

    @property
    def spared(self) -> int:
        return self._spared.blocks

    @property
    def free(self) -> int:
        return self.size - self.held

    @property
    def cached_states(self) -> int:
        return sum(state in self._keys for state in list(self._states))  # safe in any thread

    def references(self, block: int) -> int:
        return self._references.get(block, 0)

    def blocks_of(self, state: int) -> Sequence[int]:
        return self._states[state]

    def allocate(self) -> int:
        """A block to write. One must be free."""
        self._make_empty(1)
        self._references[block := self._empty.pop()] = 1
        return block

    def allocate_state(self) -> int:
        """A state to write. Enough blocks must be free."""
        self._make_empty(self.state_blocks)
        blocks = self._empty[-self.state_blocks :]
        del self._empty[-self.state_blocks :]
        self._states[blocks[0]], self._references[blocks[0]] = blocks, 1
        self.held_states += 1
        return blocks[0]

    def add_reference(self, block: int) -> None:
        if block not in self._references:
            self._idle.discard(block)
            self._spared.discard(block)
            self.held_states += block in self._states
        self._references[block] = self.references(block) + 1

    def is_spared(self, block: int) -> bool:
        return block in self._spared.sizes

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
                self.held_states -= block in self._states
                self._set_aside(block)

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

    def uncache(self, block: int) -> None:
        """Take a held block out of the prefix cache, so that it can be written."""
        del self._blocks[self._keys.pop(block)]

    def discard(self, key: Hashable) -> None:
        """Evict its block now, unless that is held or spared."""
        block = self._blocks.get(key)
        if block is not None and block not in self._references and key not in self._sparers:
            self._evict(block)

    def _set_aside(self, block: int) -> None:
        """Make a block that nobody holds idle, or empty if it is not cached."""
        size = self.state_blocks if block in self._states else 1
        if block not in self._keys:
            self._empty.extend(self._states.pop(block, (block,)))
        elif sparers := self._sparers[self._keys[block]]:
            self._spared.add(block, size)
            self._spared.sizes.move_to_end(block, last=sparers == 1)  # the shared are evicted last
        else:
            self._idle.add(block, size)

    def _evict(self, block: int) -> None:
        self._idle.discard(block)
        self._spared.discard(block)
        self.uncache(block)
        self._set_aside(block)

    def _make_empty(self, count: int) -> None:
        while (missing := count - len(self._empty)) > 0:
            if self.touched < self.size and self._idle.blocks < self._idle_limit:
                first, self.touched = self.touched, min(self.touched + missing, self.size)
                self._empty.extend(range(first, self.touched))
            else:
                self._evict(next(iter(self._idle.sizes or reversed(self._spared.sizes))))

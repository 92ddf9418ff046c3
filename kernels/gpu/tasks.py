"""Dividing a step's attention into tasks, for the layers that have one shape of heads."""

from collections.abc import Iterable
from typing import NamedTuple

from quantkit.kernels.gpu.target import Target, bucket, ceil_div
from quantkit.models.layers import Attention

# An attention tile's queries are consecutive (token, head) pairs of one chunk and one KV head.
SHORT_TILE = 16
MOST_SPLITS = 32  # of a short tile's keys
_MOST_SHORT = 3 * SHORT_TILE  # a chunk with more queries takes long tiles
_MOST_DRAFTED = 8  # or with more tokens, where one token's queries are more than a tile
_LEAST_KEYS = 128  # of a split
_RESIDENT = 2  # short programs for each multiprocessor. With fewer, keys are split


class Span(NamedTuple):
    """A chunk, as attention sees it."""

    tokens: int
    row: int  # of its first token
    start: int  # the position of that token
    table: int  # where its block 0 would be listed, or a list of that for several layer groups


class Task(NamedTuple):
    """The work of one attention program for each KV head. All zeros is no work."""

    queries: int  # of the whole chunk
    first: int  # query of this tile
    row: int  # these three are the chunk's `Span`
    start: int
    table: int
    split: int
    splits: int


TASK_WORDS = len(Task._fields)


class TaskCounts(NamedTuple):
    short: int
    long: int


class Planner(NamedTuple):
    """Layers whose planners are equal share their tasks."""

    group: int  # query heads for each KV head
    programs: int  # short ones that fill the GPU, for each KV head
    long_tile: int

    @staticmethod
    def of(target: Target, layer: Attention) -> "Planner":
        programs = max(1, _RESIDENT * target.multiprocessors // layer.kv_heads)
        # A tile's sums sit in registers, as do its queries before Hopper. Long heads overflow them.
        roomy = layer.head_dim <= (256 if target.hopper else 128)
        return Planner(layer.heads // layer.kv_heads, programs, 128 if roomy else 32)

    def most_tasks(self, rows: int) -> int:
        return bucket(rows * ceil_div(self.group, SHORT_TILE)) + self.programs

    def tiles(self, spans: Iterable[Span]) -> tuple[list[Task], list[Task]]:
        """The short and the long, with the slowest first."""
        short: list[Task] = []
        long: list[Task] = []
        most = _MOST_SHORT if self.group <= SHORT_TILE else _MOST_DRAFTED * self.group
        for tokens, *place in spans:
            queries = tokens * self.group
            tasks, size = (short, SHORT_TILE) if queries <= most else (long, self.long_tile)
            tasks += [Task._make((queries, i, *place, 0, 1)) for i in range(0, queries, size)]
        for tasks in short, long:
            tasks.sort(key=lambda task: (task.start, task.first), reverse=True)
        return short, long

    def split(self, tiles: list[Task]) -> list[tuple[int, ...]]:
        """A tile gets tasks by its share of the keys. Only the first `programs` can be splits."""
        total = sum(tile.start + 1 for tile in tiles)
        tasks: list[tuple[int, ...]] = []
        for tile in tiles:
            keys = tile.start + 1
            share = min(keys * self.programs // total, ceil_div(keys, _LEAST_KEYS), MOST_SPLITS)
            splits = max(1, share)
            tasks += [(*tile[:-2], split, splits) for split in range(splits)]
        return tasks

    def counts(self, short_tiles: int, long_tiles: int) -> TaskCounts:
        """Rounded up, with room for any splits."""
        tiles = bucket(short_tiles)
        return TaskCounts(min(tiles + self.programs, tiles * MOST_SPLITS), bucket(long_tiles))

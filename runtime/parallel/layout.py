"""Which slice of which layer each rank holds. It needs only a model's config.

Each block says how it is cut among the ranks of a stage. The head and the token table are cut by
token.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise

from quantkit.errors import QuantkitError
from quantkit.models.sharding import SchemeOf, Sharder, divide
from quantkit.models.spec import ModelSpec, PerLayerEmbedding

UNCUT = "uncut."  # before the name of a tensor, for the whole of it where a rank also has a slice


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered stage by stage, from the last, since the driver needs the head."""

    tp: int = 1
    pp: int = 1
    sp: bool = False

    def __post_init__(self) -> None:
        if self.sp and self.tp == 1:
            raise QuantkitError("--sp divides tokens among the ranks of --tp. Give --tp 2 or more.")

    @property
    def size(self) -> int:
        return self.tp * self.pp

    def stage(self, rank: int) -> int:
        return (rank // self.tp - 1) % self.pp

    def ranks(self, stage: int) -> range:
        first = (stage + 1) % self.pp * self.tp
        return range(first, first + self.tp)

    def embedding_stage(self, spec: ModelSpec) -> int:
        """A tied table stays with the head, so that it is held once and has the head's rounding."""
        return self.pp - 1 if spec.tied else 0


def divide_stages(spec: ModelSpec, stages: int) -> list[range]:
    """Each stage's part of `spec.sublayers`: whole layers, and at least one.

    The last stage also runs the head, so it gets fewer. The busiest does as little as it can.
    """
    layers = [sublayer.layer for sublayer in spec.sublayers]
    starts = [layers.index(layer) for layer in dict.fromkeys(layers)]
    if stages > len(starts):
        raise QuantkitError(
            f"--pp is {stages}, and the model has {len(starts)} layers. Give at most that."
        )
    blocks = [sublayer.block for sublayer in spec.sublayers]
    made = {each: index for index, block in enumerate(blocks) for each in block.leaves}
    ways = [(made[x], i) for i, block in enumerate(blocks) for x in block.reads if x in made]
    starts = [start for start in starts if not any(a < start <= b for a, b in ways)]
    if stages > len(starts):
        raise QuantkitError(
            f"--pp is {stages}, and the model's layers that share keys and values must be on one "
            f"stage. Give at most {len(starts)}."
        )
    edges = [*starts, len(layers)]
    parts = (replace(spec, sublayers=spec.sublayers[a:b]) for a, b in pairwise(edges))
    work = [part.active_parameters for part in parts]  # a token's multiplies
    work[-1] += spec.width * spec.vocabulary
    return [range(edges[a], edges[b]) for a, b in pairwise(_balance(tuple(work), stages))]


@cache
def _balance(work: tuple[int, ...], stages: int) -> tuple[int, ...]:
    """The edges of the runs whose largest sum is least, then their next largest, and so on."""
    before = list(accumulate(work, initial=0))

    @cache
    def best(start: int, runs: int) -> tuple[list[int], tuple[int, ...]]:
        """Of all from `start` on: the sums in falling order, and the edges."""
        if runs == 1:
            return [before[-1] - before[start]], (start, len(work))
        options = []
        for stop in range(len(work) - runs + 1, start, -1):  # a tie gives the first run more
            sums, edges = best(stop, runs - 1)
            sums = sorted([before[stop] - before[start], *sums], reverse=True)
            options.append((sums, (start, *edges)))
        return min(options, key=lambda option: option[0])

    return best(0, stages)[1]


def divide_tokens(vocabulary: int, tp: int) -> list[range]:
    return divide(vocabulary, tp, (64, 8))


def _on_every_rank(whole: PerLayerEmbedding, sharder: Sharder) -> PerLayerEmbedding:
    """Each rank makes the per-layer inputs from the tokens, so they never travel."""
    tokens = replace(whole.embedding.tokens, name=UNCUT + whole.embedding.tokens.name)
    embedding = replace(whole.embedding, tokens=tokens)
    return replace(whole, embedding=embedding, projection=sharder.whole(whole.projection))


class Slices:
    """One rank's `sublayers`, `head` and `embedding`, and the slices behind them `by_module`."""

    def __init__(self, spec: ModelSpec, layout: Layout, rank: int, scheme_of: SchemeOf) -> None:
        sharder = Sharder(rank % layout.tp, layout.tp, scheme_of)
        self.stage, self.by_module = layout.stage(rank), sharder.slices
        whole = (spec.sublayers[i] for i in divide_stages(spec, layout.pp)[self.stage])
        self.sublayers = tuple(replace(sub, block=sub.block.shard(sharder)) for sub in whole)
        self.tokens = divide_tokens(spec.vocabulary, layout.tp)[sharder.rank]
        self.spans = sharder.spans | {spec.embedding.tokens.tensor_name: [self.tokens]}
        self.head = replace(spec.head, site=sharder.by_outputs(spec.head.site, [self.tokens]))
        self.has_head = self.stage == layout.pp - 1
        table = replace(spec.embedding.tokens, rows=len(self.tokens))
        embeds = self.stage == layout.embedding_stage(spec)
        self.embedding = replace(spec.embedding, tokens=table) if embeds else None
        self.per_layer = spec.per_layer and _on_every_rank(spec.per_layer, sharder)

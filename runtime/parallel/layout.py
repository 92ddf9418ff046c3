"""Which slice of which layer each rank holds. It needs only a model's config.

Each block says how it is cut among the ranks of a stage. The head and the token table are cut by
token.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

from quantkit.errors import QuantkitError
from quantkit.models.sharding import SchemeOf, Sharder, divide
from quantkit.models.spec import ModelSpec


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
    layer = spec.site_parameters / len(starts)
    head = spec.width * spec.vocabulary / layer  # its multiplies, in layers
    counts = [1] * stages
    for _ in range(len(starts) - stages):
        counts[min(range(stages), key=lambda i: counts[i] + head * (i == stages - 1))] += 1
    edges = [starts[sum(counts[:i])] for i in range(stages)]
    return [range(*pair) for pair in pairwise([*edges, len(layers)])]


def divide_tokens(vocabulary: int, tp: int) -> list[range]:
    return divide(vocabulary, tp, (64, 8))


class Slices:
    """One rank's `sublayers`, `head` and `embedding`, and the slices behind them `by_module`."""

    def __init__(self, spec: ModelSpec, layout: Layout, rank: int, scheme_of: SchemeOf) -> None:
        sharder = Sharder(rank % layout.tp, layout.tp, scheme_of)
        self.stage, self.by_module = layout.stage(rank), sharder.slices
        whole = (spec.sublayers[i] for i in divide_stages(spec, layout.pp)[self.stage])
        self.sublayers = tuple(replace(sub, block=sub.block.shard(sharder)) for sub in whole)
        self.tokens = divide_tokens(spec.vocabulary, layout.tp)[sharder.rank]
        self.spans = sharder.spans | {spec.embedding.tokens.tensor_name: self.tokens}  # by tensor
        self.head = replace(spec.head, site=sharder.by_outputs(spec.head.site, [self.tokens]))
        self.has_head = self.stage == layout.pp - 1
        table = replace(spec.embedding.tokens, rows=len(self.tokens))
        embeds = self.stage == layout.embedding_stage(spec)
        self.embedding = replace(spec.embedding, tokens=table) if embeds else None

"""Which slice of which layer each rank holds. It needs only a model's config.

As in Megatron, `linear_in` is cut by outputs and `linear_out` by inputs, so a sublayer's result is
a sum over the ranks of its stage. The head and the token table are cut by token.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from quantkit.errors import QuantkitError
from quantkit.formats.weight import GROUP_MULTIPLE, Scheme
from quantkit.models.spec import Attention, ModelSpec, Projection, Site, Sublayer

SchemeOf = Callable[[Projection], Scheme | None]
_SLACK = 1.05  # a rank may get this much more, for the sake of a coarser cut


@dataclass(frozen=True)
class Layout:
    """Ranks go stage by stage, starting with the last: rank 0 picks the tokens, by the head."""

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


@dataclass(frozen=True)
class Cut:
    """A slice of a linear layer."""

    whole: Projection
    rows: tuple[range, ...]  # several in a tensor that fuses q, k and v, or gate and up
    columns: range
    bias: bool  # of the ranks whose results are summed, only one adds it

    @property
    def projection(self) -> Projection:
        outputs = sum(map(len, self.rows))
        return replace(self.whole, inputs=len(self.columns), outputs=outputs, bias=self.bias)

    def regrouped(self, scheme: Scheme | None) -> Scheme | None:
        """A cut inside a group leaves smaller groups, which repeat its scale and zero point."""
        if not (scheme and (group := scheme.group_size)):
            return scheme
        start, stop = self.columns.start, self.columns.stop
        run = math.gcd(group, start, stop)
        if run == group or run % GROUP_MULTIPLE == 0:
            return replace(scheme, group_size=run)
        if start // group == (stop - 1) // group:
            return replace(scheme, group_size=None)
        raise QuantkitError(
            f"This --tp would cut {self.whole.name} at its inputs {start} and {stop}, which the "
            f"kernels cannot do with groups of {group}. Use another --tp, or --pp."
        )


def divide(count: int, parts: int, units: Iterable[int] = ()) -> list[range]:
    """Near-equal parts, at multiples of the first of `units` that is about as fair as any.

    The smaller ones come first, since rank 0 has other work too.
    """
    options = [
        [*(count // unit * i // parts * unit for i in range(parts)), count]
        for unit in [each for each in units if count // each >= parts] or [1]
    ]
    largest = [max(b - a for a, b in pairwise(edges)) for edges in options]
    chosen = next(e for e, n in zip(options, largest, strict=True) if n <= _SLACK * min(largest))
    return [range(*pair) for pair in pairwise(chosen)]


def divide_stages(spec: ModelSpec, stages: int) -> list[range]:
    """Each stage's part of `spec.sublayers`: whole layers, and at least one.

    The last stage also runs the head, so it gets fewer. The busiest does as little as it can.
    """
    sublayers = spec.sublayers
    starts = [i for i, sublayer in enumerate(sublayers) if isinstance(sublayer.mix, Attention)]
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
    return [range(*pair) for pair in pairwise([*edges, len(sublayers)])]


def divide_tokens(vocabulary: int, tp: int) -> list[range]:
    return divide(vocabulary, tp, (64, 8))


def _times(span: range, factor: int, offset: int = 0) -> range:
    return range(offset + span.start * factor, offset + span.stop * factor)


def _divide_heads(
    attention: Attention, tp: int, grains: Sequence[int]
) -> list[tuple[range, range]]:
    """Each rank's query heads and KV heads. With too few KV heads, several ranks cache each."""
    sharing = attention.heads // attention.kv_heads

    def units(width: int) -> list[int]:
        return [math.lcm(width, grain) // width for grain in grains]

    if tp <= attention.kv_heads:
        parts = divide(attention.kv_heads, tp, units(sharing * attention.head_dim))
        return [(_times(kv, sharing), kv) for kv in parts]
    return [
        (_times(queries, 1, kv * sharing), range(kv, kv + 1))
        for kv, ranks in enumerate(divide(tp, attention.kv_heads))
        for queries in divide(sharing, len(ranks), units(attention.head_dim))
    ]


class Slices:
    """One rank's `sublayers` and `head`, and the `cuts` behind their layers, by name."""

    def __init__(self, spec: ModelSpec, layout: Layout, rank: int, scheme_of: SchemeOf) -> None:
        self._tp, self._part, self._scheme_of = layout.tp, rank % layout.tp, scheme_of
        if layout.tp > (heads := spec.attentions[0].heads):
            raise QuantkitError(
                f"--tp is {layout.tp}, and the model has {heads} attention heads. Give at most "
                "that, and spread the rest with --pp."
            )
        self.stage = layout.stage(rank)
        self.cuts: dict[str, Cut] = {}
        whole = [spec.sublayers[i] for i in divide_stages(spec, layout.pp)[self.stage]]
        self.layers = [sub.mix.layer for sub in whole if isinstance(sub.mix, Attention)]
        self.sublayers = tuple(map(self._sublayer, whole))
        self.tokens = divide_tokens(spec.vocabulary, layout.tp)[self._part]
        self.head = replace(spec.head, projection=self._cut(spec.head.projection, [self.tokens]))
        self.has_head = self.stage == layout.pp - 1
        table = replace(spec.embedding.tokens, rows=len(self.tokens))
        embeds = self.stage == layout.embedding_stage(spec)
        self.embedding = replace(spec.embedding, tokens=table) if embeds else None

    def _sublayer(self, sublayer: Sublayer) -> Sublayer:
        mix, inner = sublayer.mix, sublayer.linear_out.inputs
        scheme = self._scheme_of(sublayer.linear_out.projections[0])
        group = scheme and scheme.group_size
        grains = (group, 64, GROUP_MULTIPLE) if group else (128, 64, 32, 8)
        if isinstance(mix, Attention):
            queries, kv = _divide_heads(mix, self._tp, grains if group else ())[self._part]
            columns, size = _times(queries, mix.head_dim), mix.head_dim
            rows = [columns, _times(kv, size, inner), _times(kv, size, inner + mix.widths[1])]
            layer = self.layers.index(mix.layer)
            mix = replace(mix, layer=layer, heads=len(queries), kv_heads=len(kv))
        else:
            columns = divide(inner, self._tp, grains)[self._part]
            rows = [columns, _times(columns, 1, inner)][: 1 + mix.gated]
        return replace(
            sublayer,
            linear_in=self._by_outputs(sublayer.linear_in, rows),
            mix=mix,
            linear_out=self._by_inputs(sublayer.linear_out, columns),
        )

    def _by_outputs(self, site: Site, rows: Sequence[range]) -> Site:
        parts, first = [], 0
        for each in site.projections:
            inside = [_times(r, 1, -first) for r in rows if 0 <= r.start - first < each.outputs]
            parts.append(self._cut(each, inside))
            first += each.outputs
        adapter = site.adapter and (self._cut(site.adapter[0]), self._cut(site.adapter[1], rows))
        return Site(site.name, tuple(parts), adapter)

    def _by_inputs(self, site: Site, columns: range) -> Site:
        bias = self._part == 0
        parts = tuple(self._cut(each, columns=columns, bias=bias) for each in site.projections)
        for each in parts:
            cut = self.cuts[each.name]
            cut.regrouped(self._scheme_of(cut.whole))  # so that a bad cut shows before any loading
        if site.adapter is None:
            return Site(site.name, parts)
        down, up = site.adapter
        return Site(site.name, parts, (self._cut(down, columns=columns), self._cut(up, bias=bias)))

    def _cut(
        self,
        whole: Projection,
        rows: Sequence[range] = (),
        columns: range | None = None,
        bias: bool = True,
    ) -> Projection:
        spans = tuple(rows) or (range(whole.outputs),)
        cut = Cut(whole, spans, columns or range(whole.inputs), bias and whole.bias)
        self.cuts[whole.name] = cut
        return cut.projection

"""Slicing linear layers for tensor parallelism, from their sizes alone.

As in Megatron, a block's first site is cut by outputs and its last by inputs, so the block's result
is a sum over the ranks.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from quantkit.errors import QuantkitError
from quantkit.formats.weight import GROUP_MULTIPLE, Scheme
from quantkit.models.layers import Convolution, Projection, Recurrence, Site, Vector

SchemeOf = Callable[[Projection], Scheme | None]
_SLACK = 1.05  # a rank may get this much more, for the sake of a coarser cut


def divide(total: int, parts: int, units: Iterable[int] = ()) -> list[range]:
    """Near-equal parts, at multiples of the first of `units` that is about as fair as any.

    The smaller ones come first, since rank 0 has other work too.
    """
    options = [
        [*(total // unit * i // parts * unit for i in range(parts)), total]
        for unit in [each for each in units if total // each >= parts] or [1]
    ]
    largest = [max(b - a for a, b in pairwise(edges)) for edges in options]
    chosen = next(e for e, n in zip(options, largest, strict=True) if n <= _SLACK * min(largest))
    return [range(*pair) for pair in pairwise(chosen)]


def stretch(span: range, factor: int, offset: int = 0) -> range:
    return range(offset + span.start * factor, offset + span.stop * factor)


def in_each(span: range, count: int, widths: Sequence[int]) -> list[range]:
    """The channels of some of `count` heads, in parts of these widths that lie side by side."""
    starts = accumulate(widths, initial=0)
    return [stretch(span, width // count, next(starts)) for width in widths]


@dataclass(frozen=True)
class Slice:
    """A rank's part of a linear layer."""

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
        if not (scheme and (group := scheme.group_size)) or not scheme.cuttable:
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


class Sharder:
    """Cuts sites for one `rank` of `size`, and keeps the `slices` that it made, by module name."""

    def __init__(self, rank: int, size: int, scheme_of: SchemeOf) -> None:
        self.rank, self.size, self._scheme_of = rank, size, scheme_of
        self.slices: dict[str, Slice] = {}
        self.spans: dict[str, Sequence[range]] = {}  # of the vectors that were cut, by name
        self.heads: dict[str, tuple[range, range]] = {}  # its query and KV heads, by attention name

    def group_units(self, site: Site) -> tuple[int, ...]:
        """If a site's inputs are in groups, the multiples at which to cut them, best first."""
        scheme = self._scheme_of(site.projections[0])
        group = scheme and scheme.cuttable and scheme.group_size
        return (group, 64, GROUP_MULTIPLE) if group else ()

    def own_heads(self, count: int, out: Site) -> range:
        """This rank's part of so many heads, whose outputs `out` reads."""
        if self.size > count:
            raise QuantkitError(
                f"--tp is {self.size}, and {out.name} reads {count} heads. Give at most that, and "
                "spread the rest with --pp."
            )
        width = out.inputs // count
        units = [math.lcm(width, unit) // width for unit in self.group_units(out)]
        return divide(count, self.size, units)[self.rank]

    def convolution(self, whole: Convolution, channels: Sequence[range]) -> Convolution:
        for vector in whole.vectors:
            self.part(vector, *channels)
        return replace(whole, width=sum(map(len, channels)))

    def recurrence(self, whole: Recurrence, key_heads: range) -> Recurrence:
        heads = stretch(key_heads, whole.heads // whole.key_heads)
        for vector in whole.vectors:
            self.part(vector, heads)
        return replace(whole, heads=len(heads), key_heads=len(key_heads))

    def whole(self, layer: Projection) -> Projection:
        """One that every rank holds."""
        return self._cut(layer)

    def whole_site(self, site: Site) -> Site:
        return self.by_outputs(site, [range(site.outputs)])

    def summed(self, layer: Projection) -> Projection:
        """One that every rank runs on its own term of a sum, so that only one adds the bias."""
        return self._cut(layer, bias=self.rank == 0)

    def part(self, vector: Vector, *spans: range) -> Vector:
        self.spans[vector.name] = spans
        return replace(vector, width=sum(map(len, spans)))

    def by_outputs(self, site: Site, rows: Sequence[range]) -> Site:
        """Column parallelism, in Megatron's words."""
        parts, first = [], 0
        for each in site.projections:
            inside = [stretch(r, 1, -first) for r in rows if 0 <= r.start - first < each.outputs]
            parts.append(self._cut(each, inside))
            first += each.outputs
        site = site.map_terms(lambda down, up: (self._cut(down), self._cut(up, rows)))
        return replace(site, projections=tuple(parts))

    def by_inputs(self, site: Site, columns: range) -> Site:
        """Row parallelism, in Megatron's words."""
        bias = self.rank == 0
        parts = tuple(self._cut(each, columns=columns, bias=bias) for each in site.projections)
        for each in site.projections:  # so that a bad cut shows before any loading
            self.slices[each.name].regrouped(self._scheme_of(each))
        return replace(site, projections=parts).map_terms(
            lambda down, up: (self._cut(down, columns=columns), self._cut(up, bias=bias))
        )

    def _cut(
        self,
        whole: Projection,
        rows: Sequence[range] = (),
        columns: range | None = None,
        bias: bool = True,
    ) -> Projection:
        spans = tuple(rows) or (range(whole.outputs),)
        part = Slice(whole, spans, columns or range(whole.inputs), bias and whole.bias)
        self.slices[whole.name] = part
        return part.projection

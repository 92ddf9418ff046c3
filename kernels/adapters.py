"""The weights of an `adapt` node, as the compiled back ends read them."""

from quantkit.kernels.absorb import HeadLinear
from quantkit.models.layers import Site
from quantkit.models.weights import Linear, WeightSource

Term = tuple[Linear, Linear]


def load_terms(layer: Site | HeadLinear, weights: WeightSource) -> tuple[int, list[Term | None]]:
    """A count of heads, and for each adapter in turn, each head's term, or None.

    Heads take equal parts of the inputs and of the outputs. A whole site counts as one head.
    """
    site, heads = (layer, 1) if isinstance(layer, Site) else (layer.site, layer.heads)
    terms: list[Term | None] = []
    for term in site.adapters:
        if term is None:
            terms += [None] * heads
        else:
            down, up = map(weights.linear, term)
            terms += [(down, up)] if isinstance(layer, Site) else layer.by_head(down, up)
    return heads, terms

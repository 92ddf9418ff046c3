"""The mixture of experts whose routed experts work in fewer channels than the model has."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from quantkit.models.blocks.base import OutputRows
from quantkit.models.blocks.experts import Experts
from quantkit.models.layers import Norm, Projection, Site
from quantkit.models.ops import Ops, T
from quantkit.models.sharding import Sharder


@dataclass(frozen=True, kw_only=True)
class LatentExperts(Experts):
    """The router and the shared expert still read the block's input."""

    in_stream: ClassVar[bool] = False

    # All routed experts go through these two, which stay in float.
    to_latent: Projection
    from_latent: Projection

    @property
    def pooled(self) -> Site:
        layers = (layer for mlp in self.routed for layer in mlp.gate_up.projections)
        return replace(super().pooled, projections=tuple(layers))

    @property
    def entry(self) -> None:
        """No site has all three of the layers that read its input."""

    def run_routed(self, ops: Ops[T], x: T, routes: T) -> T:
        y = super().run_routed(ops, ops.linear(x, self.to_latent), routes)
        return ops.linear(y, self.from_latent)

    def fold_target(self, site: Site) -> Norm | OutputRows | None:
        if site.pooled:
            return OutputRows(self.to_latent, (1, 1, site.inputs))
        return super().fold_target(site)

    def shard(self, sharder: Sharder) -> Self:
        to_latent, from_latent = sharder.whole(self.to_latent), sharder.summed(self.from_latent)
        return replace(super().shard(sharder), to_latent=to_latent, from_latent=from_latent)

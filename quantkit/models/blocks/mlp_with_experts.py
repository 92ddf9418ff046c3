"""The block in which a dense MLP and a mixture of experts run side by side."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from quantkit.models.blocks.base import Block, OutputRows
from quantkit.models.blocks.experts import Experts
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.layers import Norm, Site
from quantkit.models.ops import Batch, Ops, T, normalize
from quantkit.models.sharding import Sharder


@dataclass(frozen=True, kw_only=True)
class MlpWithExperts(Block):
    """Each of the two has its own norms before and after it, and their results are added."""

    partial_sums: ClassVar[int] = 2

    mlp_norm: Norm
    mlp: Mlp
    mlp_post_norm: Norm
    experts: Experts
    experts_post_norm: Norm

    @property
    def calibrated(self) -> tuple[Site, ...]:
        return *self.mlp.calibrated, *self.experts.calibrated

    def forward(self, ops: Ops[T], x: T, batch: Batch[T]) -> T:
        dense = self.mlp.forward(ops, normalize(ops, self.mlp_norm, x), batch)
        return ops.concat([dense, self.experts.forward(ops, x, batch)])

    def finish(self, ops: Ops[T], sums: T) -> T:
        dense, routed = ops.split(sums, [self.mlp.down.outputs] * 2)
        dense = normalize(ops, self.mlp_post_norm, dense)
        return ops.add(dense, normalize(ops, self.experts_post_norm, routed))

    def fold_target(self, site: Site) -> Norm | OutputRows | None:
        if site.name == self.mlp.gate_up.name:
            return self.mlp_norm
        return self.mlp.fold_target(site) or self.experts.fold_target(site)

    def shard(self, sharder: Sharder) -> Self:
        return replace(self, mlp=self.mlp.shard(sharder), experts=self.experts.shard(sharder))

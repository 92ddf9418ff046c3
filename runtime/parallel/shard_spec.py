"""The spec of one rank's shard: its slices of a model, and the collectives between them."""

from dataclasses import dataclass
from typing import ClassVar

from quantkit.models.ops import Batch, Ops, T, TpGroup
from quantkit.models.spec import Embedding, ModelSpec, Part, Sublayer


def _reduce(ops: Ops[T], x: T, group: TpGroup | None, batch: Batch[T]) -> T:
    if group is None:
        return x
    return ops.collective("reduce_scatter" if group.sequence else "all_reduce", x, group, batch)


def _gather(ops: Ops[T], x: T, group: TpGroup | None, batch: Batch[T]) -> T:
    return ops.collective("all_gather", x, group, batch) if group and group.sequence else x


@dataclass(frozen=True)
class ParallelSublayer(Sublayer):
    tp_group: TpGroup | None = None

    def run_block(self, ops: Ops[T], x: T, batch: Batch[T]) -> T:
        x = _gather(ops, x, self.tp_group, batch)
        return _reduce(ops, super().run_block(ops, x, batch), self.tp_group, batch)


@dataclass(frozen=True)
class ShardSpec(ModelSpec):
    """It starts from the sum of its TP group's hidden states, and all of them get one result."""

    takes_hidden_states: ClassVar[bool] = True

    own_embedding: Embedding | None  # with this rank's rows of the token table, if it has any
    has_head: bool
    tp_group: TpGroup | None

    def forward(self, ops: Ops[T], batch: Batch[T]) -> T:
        return _gather(ops, super().forward(ops, batch), self.tp_group, batch)

    def first_states(self, ops: Ops[T], batch: Batch[T]) -> T:
        assert batch.hidden_states is not None, "a shard starts from hidden states"
        return _reduce(ops, batch.hidden_states, self.tp_group, batch)

    @property
    def parts(self) -> tuple[Part, ...]:
        head = self.head if self.has_head else None
        parts = self.own_embedding, self.per_layer, *self.sublayers, head
        return tuple(part for part in parts if part)

    @property
    def separate_embedding(self) -> Embedding | None:
        return self.own_embedding

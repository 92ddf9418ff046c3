"""What a sublayer reads beside the residual stream, for a runner that holds no other's weights.

Shared keys and values wait in files, as hidden states do. A per-layer input depends on the token
alone, so it is computed when its sublayer comes, once for each distinct token.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from quantkit.calibration.activations import BATCH_TOKENS, ActivationCache
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.layers import Carried, Table
from quantkit.models.model import Model
from quantkit.models.ops import Batch
from quantkit.models.spec import ModelSpec
from quantkit.models.weights import Linear, Weights


class _OneLayer(ReferenceOps):
    """Looks up only a `span` of the channels of the per-layer `table`."""

    def __init__(self, weights: Weights, table: Table, span: slice) -> None:
        super().__init__(weights)
        self._table, self._span = table, span

    def lookup(self, table: Table, index: Tensor) -> Tensor:
        channels = self._span if table == self._table else slice(None)
        return self.weights.table(table)[index, channels].float()


def per_layer_input(model: Model, wanted: Carried, tokens: Tensor) -> Tensor:
    """[tokens, width], from only that layer's part of the weights, which stay on the CPU."""
    whole = model.spec.per_layer
    assert whole, "only a model with per-layer embeddings has such inputs"
    start = whole.inputs.index(wanted) * wanted.width
    span, weights = slice(start, start + wanted.width), model.load(whole)
    projection = whole.projection.name
    weights.linears[projection] = Linear(weights.linears[projection].matrix[span])
    one, ops = replace(whole, inputs=(wanted,)), _OneLayer(weights, whole.table, span)
    batches = (Batch(some, torch.zeros_like(some)) for some in tokens.cpu().split(BATCH_TOKENS))
    return torch.cat([one.forward(ops, batch)[wanted] for batch in batches]).to(tokens.device)


def carried_width(spec: ModelSpec) -> int:
    """Of all that sublayers leave for later ones."""
    return sum(each.width for sublayer in spec.sublayers for each in sublayer.block.leaves)


class CarriedValues:
    """Of these `batches`. Each `stream` of hidden states has its own keys and values."""

    def __init__(self, spec: ModelSpec, batches: Sequence[Batch[Tensor]], folder: Path) -> None:
        self._batches, self._folder = batches, folder
        blocks = [sublayer.block for sublayer in spec.sublayers]
        last = {each: index for index, block in enumerate(blocks) for each in block.reads}
        # The sublayers at whose start each must be on disk.
        self._lifetimes = {
            each: range(index + 1, last.get(each, index) + 1)
            for index, block in enumerate(blocks)
            for each in block.leaves
        }
        self._tables: dict[Carried, tuple[Tensor, Tensor]] = {}

    def cache(self, carried: Carried, stream: str) -> ActivationCache:
        path = self._folder / f"{stream}-{carried.name}.activations"
        return ActivationCache(path, carried.width, self._batches)

    def alive(self, index: int) -> list[Carried]:
        """What earlier sublayers have left for this one or later ones."""
        return [each for each, lifetime in self._lifetimes.items() if index in lifetime]

    def supply(self, carried: Carried, tokens: Tensor, rows: Tensor) -> None:
        """A per-layer input's `rows` for the sorted `tokens`. It replaces the one before."""
        self._tables = {carried: (tokens, rows)}

    def read(self, carried: Carried, stream: str) -> Iterator[Tensor]:
        """For each batch."""
        if carried in self._lifetimes:
            return iter(self.cache(carried, stream))
        tokens, rows = self._tables[carried]
        return (rows[torch.searchsorted(tokens, batch.tokens)] for batch in self._batches)

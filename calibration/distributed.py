"""The data-parallel runner: each rank takes a shard of the samples through the model.

The driver gets the sums of all ranks' statistics, solves for the new weights, and broadcasts them.
So the workers read no weights, and all go on with the very same ones.
"""

from collections.abc import Iterable
from dataclasses import asdict
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.calibration.activations import BATCH_TOKENS, Rows, batch_rows
from quantkit.calibration.carried import per_layer_input
from quantkit.calibration.runner import Runner
from quantkit.calibration.statistics import Statistics, StatsLevel
from quantkit.distributed.group import ProcessGroup
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.models.layers import Carried, Projection, Site
from quantkit.models.model import Model
from quantkit.models.spec import ModelSpec
from quantkit.models.weights import Linear, Weights


def _to_message(layer: Linear) -> list[Any]:
    if isinstance(weight := layer.weight, Tensor):
        return [weight, layer.bias]
    return [vars(weight) | {"scheme": asdict(weight.scheme)}, layer.bias]


def _from_message(weight: Any, bias: Tensor | None) -> Linear:
    if isinstance(weight, Tensor):
        return Linear(weight, bias)
    return Linear(QuantizedWeight(**weight | {"scheme": Scheme(**weight["scheme"])}), bias)


class ShardedRunner(Runner):
    """Its methods are collectives. As in a broadcast, a worker's `Weights` are filled in place.

    The shards are consecutive rows, with about equal numbers of tokens. One rank has them all.
    """

    def __init__(
        self, group: ProcessGroup, spec: ModelSpec, rows: Rows, level: StatsLevel, folder: Path
    ) -> None:
        *starts, total = accumulate(map(len, rows), initial=0)
        own = [i for i, at in enumerate(starts) if at * group.size // total == group.rank]
        batches = batch_rows([rows[i] for i in own], BATCH_TOKENS, group.device)
        super().__init__(spec, batches, level, folder, group.device)
        self._group, self._rows = group, rows

    def resume(self, index: int) -> bool:
        return all(self._group.all_gather(super().resume(index)))

    def start(self, embedding: Weights) -> None:
        self._broadcast(embedding, ())
        super().start(embedding)

    def observe(self, site: Site, original: Weights, changed: Weights) -> Statistics:
        """Only the driver's result covers all the samples."""
        sites = self.sublayer.block.calibrated
        if place := [each.name for each in sites].index(site.name):
            self._broadcast(changed, sites[place - 1].projections)
        else:  # nothing has changed yet
            self._broadcast(original, self.sublayer.projections)
            if not self._group.is_driver:
                changed.tensors, changed.linears = original.tensors, dict(original.linears)
        statistics = super().observe(site, original, changed)
        for tensor in statistics.sums:
            self._group.reduce(tensor)
        rest = {"peak": statistics.peak, "sample": statistics.sample, "first": statistics.first}
        rest |= statistics.kv_peaks
        for part in self._group.gather(rest)[1:]:
            statistics.extend(**{name: x.to(self.device) for name, x in part.items()})
        return statistics

    def advance(self, changed: Weights, original: Weights | None = None) -> float:
        self._broadcast(changed, self.sublayer.sites[-1].projections)
        error = super().advance(changed, original)
        self._group.barrier()  # a sublayer is done only once every rank can resume after it
        return error

    def _per_layer_rows(self, model: Model, wanted: Carried) -> tuple[Tensor, Tensor]:
        """The driver computes them for the tokens of all ranks."""
        tokens = torch.tensor(
            sorted({token for row in self._rows for token in row}), device=self.device
        )
        rows = per_layer_input(model, wanted, tokens) if self._group.is_driver else None
        return tokens, self._group.broadcast(rows)

    def _broadcast(self, weights: Weights, projections: Iterable[Projection]) -> None:
        """The norms and tables, and these linear layers with their channel scales."""
        if self._group.is_driver:
            layers = {p.name: _to_message(weights.linears[p.name]) for p in projections}
            scales = {name: x for name, x in weights.channel_scales.items() if name in layers}
            self._group.broadcast([weights.tensors, scales, layers])
        else:
            weights.tensors, scales, layers = self._group.broadcast()
            weights.channel_scales |= scales
            weights.linears |= {name: _from_message(*layer) for name, layer in layers.items()}

    def _statistics(self, site: Site, targets: int, tokens: int) -> Statistics:
        counts = self._group.all_gather(tokens)
        before = sum(counts[: self._group.rank])
        return Statistics(site.inputs, targets, sum(counts), self.level, self.device, before)

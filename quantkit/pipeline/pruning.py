"""Making the smaller float model that the rest of a recipe then works on."""

import hashlib
import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.calibration.influence import measure_influence
from quantkit.calibration.sequential import Calibration, SequentialPipeline
from quantkit.calibration.statistics import Statistics
from quantkit.formats.files import write_json
from quantkit.formats.writer import write_checkpoint
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.layers import Site
from quantkit.models.model import Model
from quantkit.models.spec import Sublayer
from quantkit.models.weights import Linear
from quantkit.passes.prune import drop_columns
from quantkit.pipeline.plan import Plan
from quantkit.pipeline.pruned_shape import PrunedShape
from quantkit.pipeline.sublayer import SublayerQuantizer

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pruned:
    folder: Path  # a float model
    errors: dict[str, float]  # by the original's sublayers
    record: dict[str, Any]  # for the metadata file


class _SublayerPruner(SublayerQuantizer):
    """Pruned weights are zeros during calibration, and are removed only when they are stored."""

    def __init__(
        self,
        model: Model,
        shape: PrunedShape,
        dropped: list[int],
        sublayer: Sublayer,
        device: torch.device,
    ) -> None:
        super().__init__(model, Plan(model.spec, (shape.step,), schemes={}), sublayer, device)
        self.shape, self.removed = shape, sublayer.layer in dropped
        self.new_layer = sublayer.layer - sum(layer < sublayer.layer for layer in dropped)
        self.channels: Tensor | None = None  # the indices of those that stay

    def _solve(self, site: Site, statistics: Statistics | None) -> Tensor:
        problem = self._problem(site, self._weight(site.projections), statistics)
        linears = self.changed.linears
        if self.removed:
            if problem.is_last:
                linears[site.projections[0].name] = Linear(problem.weight.zero_())
            return problem.scales
        self.shape.step.apply(problem)
        if isinstance(self.sublayer.block, Mlp) and problem.is_last and self.shape.step.channels:
            self.channels = drop_columns(
                problem, site.inputs - self.shape.kept(self.sublayer.block)
            )
        parts = problem.weight.to(self.dtype).split([p.outputs for p in site.projections])
        for projection, weight in zip(site.projections, parts, strict=True):
            linears[projection.name] = Linear(weight, linears[projection.name].bias)
        return problem.scales

    def _store_weights(self) -> None:
        if self.removed:
            return
        if self.channels is not None and isinstance(self.sublayer.block, Mlp):
            _narrow(self.sublayer.block, self.changed.linears, self.channels)
            self.output.notes["channels"] = self.channels.tolist()
        super()._store_weights()
        self.output.tensors = {
            name.replace(f".{self.sublayer.layer}.", f".{self.new_layer}.", 1): tensor
            for name, tensor in self.output.tensors.items()
        }


def _narrow(mlp: Mlp, linears: dict[str, Linear], channels: Tensor) -> None:
    def rows(tensor: Tensor) -> Tensor:
        """gate and up may be the two halves of one tensor."""
        return torch.unflatten(tensor, 0, (-1, mlp.down.inputs))[:, channels].flatten(0, 1)

    for name in (projection.name for projection in mlp.gate_up.projections):
        bias = linears[name].bias
        linears[name] = Linear(rows(linears[name].dense), None if bias is None else rows(bias))
    name = mlp.down.projections[0].name
    linears[name] = Linear(linears[name].dense[:, channels], linears[name].bias)


def prune(model: Model, shape: PrunedShape, calibration: Calibration) -> Pruned:
    dropped: list[int] = []
    if shape.step.layers:
        measure = partial(measure_influence, model, calibration)
        influence = calibration.group.on_driver(calibration.workspace.once, "layers", measure)
        dropped = sorted(torch.tensor(influence).argsort(stable=True)[: shape.step.layers].tolist())
        _log.info(f"Removing the layers that change least: {', '.join(map(str, dropped))}.")

    layers = SequentialPipeline(calibration, model, shape.step.stats_level, "Pruning", "pruned")
    for sublayer in layers:
        pruner = _SublayerPruner(model, shape, dropped, sublayer, calibration.group.device)
        layers.save(sublayer, pruner.run(layers.runner))
    config = shape.config(model.source.config, dropped)
    if not calibration.group.is_driver:  # a worker's model is only ever a config
        write_json(layers.folder / "config.json", config)
        return Pruned(layers.folder, {}, {})
    modules = {norm.name for sub in model.spec.sublayers for norm in sub.norms}
    modules |= {part.name for sub in model.spec.sublayers for part in sub.projections}
    inside = {model.stored_name(n) for n, _ in model.shapes() if n.rpartition(".")[0] in modules}
    write_checkpoint(layers.folder, model.source, layers.files("weights"), inside, config)
    # An adapter fits only the choice of channels that it was trained on.
    choice = str([record.get("channels") for record in layers.records.values()])
    record: dict[str, Any] = {"mlp_channels": shape.channels, "removed_layers": dropped}
    record["sha256"] = hashlib.sha256(choice.encode()).hexdigest()
    return Pruned(layers.folder, layers.errors, record)

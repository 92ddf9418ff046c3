"""The walk on several ranks, each of which carries a share of the samples.

Rank 0 gets the sums of all ranks' statistics, solves for the new weights, and sends them out. So
the others read no weights for the walk, and all carry on with the very same ones.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.calibration.statistics import Detail, Statistics
from quantkit.calibration.streaming import Rows
from quantkit.calibration.walk import KvRanges, Walk
from quantkit.distributed.group import ProcessGroup
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.formats.workspace import Workspace
from quantkit.models.families import read_spec
from quantkit.models.model import Model
from quantkit.models.spec import ModelSpec, Site
from quantkit.models.weights import Linear, Weights


def _send(group: ProcessGroup, weights: Weights, site: Site | None = None) -> None:
    """The norms and tables, and the linear layers of `site`, or all of them."""
    names = [projection.name for projection in site.projections] if site else weights.linears
    group.broadcast_tensors(weights.tensors)
    group.broadcast({name: (s := weights.linears[name].scheme) and asdict(s) for name in names})
    for layer in (weights.linears[name] for name in names):
        weight = layer.weight
        parts = {"weight": weight} if isinstance(weight, Tensor) else vars(weight)
        parts = parts | {"bias": layer.bias}
        group.broadcast_tensors(
            {key: part for key, part in parts.items() if isinstance(part, Tensor)}
        )


def _receive(group: ProcessGroup, others: Weights | None = None) -> Weights:
    """What `_send` sends, with the linear layers of `others` for those that it leaves out."""
    weights = Weights(group.broadcast_tensors({}), dict(others.linears) if others else {})
    for name, scheme in group.broadcast().items():
        parts = group.broadcast_tensors({})
        bias = parts.pop("bias", None)
        weight = QuantizedWeight(**parts, scheme=Scheme(**scheme)) if scheme else parts["weight"]
        weights.linears[name] = Linear(weight, bias)
    return weights


class _Share(Walk):
    """A run of the rows, of about as many tokens as any other rank's. Rank 0 has the first."""

    def __init__(
        self, group: ProcessGroup, spec: ModelSpec, rows: Rows, detail: Detail, folder: Path
    ) -> None:
        *starts, self._total = accumulate(map(len, rows), initial=0)
        mine = [
            i for i, start in enumerate(starts) if start * group.size // self._total == group.rank
        ]
        super().__init__(spec, [rows[i] for i in mine], detail, folder, group.device)
        self.group, self._before = group, starts[mine[0]] if mine else 0

    def resume(self, index: int) -> bool:
        return all(self.group.all_gather(super().resume(index)))

    def inputs(self, original: Weights) -> Statistics:
        return self._add_up(super().inputs(original))

    def inner(self, original: Weights, changed: Weights) -> tuple[Statistics, KvRanges]:
        statistics, ranges = super().inner(original, changed)
        seen = {"keys": ranges.keys, "values": ranges.values}
        for part in self.group.gather_tensors({k: x for k, x in seen.items() if x is not None})[1:]:
            if part:
                ranges.note(part["keys"].to(self.device), part["values"].to(self.device))
        return self._add_up(statistics), ranges

    def advance(self, original: Weights, changed: Weights, channel_scales: Tensor) -> float:
        error = super().advance(original, changed, channel_scales)
        # A sublayer counts as done only once every rank can resume after it.
        self.group.all_gather()
        return error

    def _statistics(self, width: int) -> Statistics:
        statistics = Statistics(width, self._total, self.detail, self.device, self._before)
        if self.paired:  # even on a rank that has no rows
            statistics.cross = torch.zeros(self.spec.width, width, device=self.device)
        return statistics

    def _add_up(self, statistics: Statistics) -> Statistics:
        for tensor in statistics.sums:
            self.group.reduce(tensor)
        for part in self.group.gather_tensors(
            {"peak": statistics.peak, "sample": statistics.sample}
        )[1:]:
            statistics.extend(part["peak"].to(self.device), part["sample"].to(self.device))
        return statistics


class _Lead(_Share):
    """Rank 0's. `follow_walk` is the other side of each call."""

    def resume(self, index: int) -> bool:
        self.group.broadcast(index)
        return super().resume(index)

    def start(self, embedding: Weights) -> None:
        self.group.broadcast("start")
        _send(self.group, embedding)
        super().start(embedding)

    def inputs(self, original: Weights) -> Statistics:
        self.group.broadcast("sublayer")
        _send(self.group, original)
        return super().inputs(original)

    def inner(self, original: Weights, changed: Weights) -> tuple[Statistics, KvRanges]:
        _send(self.group, changed, self._sublayer.linear_in)
        return super().inner(original, changed)

    def advance(self, original: Weights, changed: Weights, channel_scales: Tensor) -> float:
        _send(self.group, changed, self._sublayer.linear_out)
        self.group.broadcast_tensors({"scales": channel_scales})
        return super().advance(original, changed, channel_scales)


def follow_walk(
    group: ProcessGroup,
    workspace: Workspace,
    config: Any,
    context: int,
    rows: Rows,
    detail: int,
    name: str,
) -> None:
    """Another rank's part of `open_walk`."""
    folder = workspace.folder / name
    folder.mkdir(exist_ok=True)
    walk = _Share(group, read_spec(config, context), rows, Detail(detail), folder)

    def sublayer() -> None:
        original = _receive(group)
        walk.inputs(original)
        changed = _receive(group, original)
        walk.inner(original, changed)
        walk.advance(original, _receive(group, changed), group.broadcast_tensors({})["scales"])

    while (step := group.broadcast()) is not None:
        if step == "start":
            walk.start(_receive(group))
        elif step == "sublayer":
            walk.forget(walk.index - 1)  # only now is it sure that rank 0 has saved that one
            sublayer()
        else:
            walk.resume(step)
    walk.forget(walk.index - 1)
    walk.forget(walk.index)


@contextmanager
def open_walk(
    group: ProcessGroup, model: Model, rows: Rows, detail: Detail, folder: Path
) -> Iterator[Walk | None]:
    """None if no statistics are wanted."""
    if not detail or group.size == 1:
        yield Walk(model.spec, rows, detail, folder, group.device) if detail else None
        return
    spec = {"config": model.source.config, "context": model.spec.context}
    group.order(follow_walk, **spec, rows=rows, detail=detail, name=folder.name)
    yield _Lead(group, model.spec, rows, detail, folder)
    group.broadcast(None)

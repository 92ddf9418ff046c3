"""The runner on several ranks, each of which carries a shard of the samples.

The driver gets the sums of all ranks' statistics, solves for the new weights, and broadcasts them.
So the workers read no weights, and all carry on with the very same ones.
"""

from dataclasses import asdict
from itertools import accumulate
from pathlib import Path
from typing import Any

from torch import Tensor

from quantkit.calibration.activations import BATCH_TOKENS, Rows, batch_rows
from quantkit.calibration.runner import Runner
from quantkit.calibration.statistics import Detail, Statistics
from quantkit.distributed.group import ProcessGroup
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.formats.workspace import Workspace
from quantkit.models.families import read_family
from quantkit.models.layers import Site
from quantkit.models.model import Model
from quantkit.models.spec import ModelSpec
from quantkit.models.weights import Linear, Weights


def _send(group: ProcessGroup, weights: Weights, site: Site | None = None) -> None:
    """The norms and tables, and the linear layers of `site`, or all of them."""
    names = [projection.name for projection in site.projections] if site else weights.linears
    group.broadcast_tensors(weights.tensors)
    group.broadcast_tensors(weights.channel_scales)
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
    linears = dict(others.linears) if others else {}
    weights = Weights(group.broadcast_tensors({}), linears, group.broadcast_tensors({}))
    for name, scheme in group.broadcast().items():
        parts = group.broadcast_tensors({})
        bias = parts.pop("bias", None)
        weight = QuantizedWeight(**parts, scheme=Scheme(**scheme)) if scheme else parts["weight"]
        weights.linears[name] = Linear(weight, bias)
    return weights


class _Shard(Runner):
    """A run of the rows, of about as many tokens as any other rank's. The driver has the first."""

    def __init__(
        self, group: ProcessGroup, spec: ModelSpec, rows: Rows, detail: Detail, folder: Path
    ) -> None:
        *starts, self._total = accumulate(map(len, rows), initial=0)
        mine = [
            i for i, start in enumerate(starts) if start * group.size // self._total == group.rank
        ]
        batches = batch_rows([rows[i] for i in mine], BATCH_TOKENS, group.device)
        super().__init__(spec, batches, detail, folder, group.device)
        self.group, self._before = group, starts[mine[0]] if mine else 0

    def resume(self, index: int) -> bool:
        return all(self.group.all_gather(super().resume(index)))

    def observe(self, site: Site, original: Weights, changed: Weights) -> Statistics:
        statistics = super().observe(site, original, changed)
        for tensor in statistics.sums:
            self.group.reduce(tensor)
        rest = {"peak": statistics.peak, "sample": statistics.sample, **statistics.kv_peaks}
        for part in self.group.gather_tensors(rest)[1:]:
            statistics.extend(**{name: x.to(self.device) for name, x in part.items()})
        return statistics

    def advance(self, changed: Weights, original: Weights | None = None) -> float:
        error = super().advance(changed, original)
        self.group.all_gather()  # a sublayer is done only once every rank can resume after it
        return error

    def _statistics(self, site: Site, targets: int) -> Statistics:
        return Statistics(site.inputs, targets, self._total, self.detail, self.device, self._before)


class _Driver(_Shard):
    """`follow_runner` is the other side of each call."""

    def resume(self, index: int) -> bool:
        self.group.broadcast(index)
        return super().resume(index)

    def start(self, embedding: Weights) -> None:
        self.group.broadcast("start")
        _send(self.group, embedding)
        super().start(embedding)

    def observe(self, site: Site, original: Weights, changed: Weights) -> Statistics:
        if place := self.sublayer.sites.index(site):
            _send(self.group, changed, self.sublayer.sites[place - 1])
        else:
            self.group.broadcast("sublayer")
            _send(self.group, original)
        return super().observe(site, original, changed)

    def advance(self, changed: Weights, original: Weights | None = None) -> float:
        _send(self.group, changed, self.sublayer.sites[-1])
        return super().advance(changed, original)

    def close(self) -> None:
        super().close()
        self.group.broadcast(None)


def follow_runner(
    group: ProcessGroup,
    workspace: Workspace,
    config: Any,
    context: int,
    rows: Rows,
    detail: int,
    name: str,
) -> None:
    """A worker's part of `open_runner`."""
    folder = workspace.folder / name
    folder.mkdir(exist_ok=True)
    runner = _Shard(group, read_family(config, context).spec(), rows, Detail(detail), folder)

    def sublayer() -> None:
        original = changed = _receive(group)
        for site in runner.sublayer.sites:
            runner.observe(site, original, changed)
            changed = _receive(group, changed)
        runner.advance(changed)

    while (step := group.broadcast()) is not None:
        if step == "start":
            runner.start(_receive(group))
        elif step == "sublayer":
            runner.forget(
                runner.index - 1
            )  # only now is it sure that the driver has saved that one
            sublayer()
        else:
            runner.resume(step)
    runner.forget(runner.index - 1)
    runner.close()


def open_runner(
    group: ProcessGroup, model: Model, rows: Rows, detail: Detail, folder: Path
) -> Runner:
    if group.size == 1:
        batches = batch_rows(rows, BATCH_TOKENS, group.device)
        return Runner(model.spec, batches, detail, folder, group.device)
    spec = {"config": model.source.config, "context": model.spec.context}
    group.order(follow_runner, **spec, rows=rows, detail=detail, name=folder.name)
    return _Driver(group, model.spec, rows, detail, folder)

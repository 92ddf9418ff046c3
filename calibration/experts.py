"""Taking the samples through a layer's routed experts, one expert at a time.

So only one expert's statistics are ever in memory, and each can make up for those before it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from quantkit.calibration.activations import BATCH_TOKENS, ActivationCache
from quantkit.calibration.statistics import Statistics
from quantkit.kernels.reference import ReferenceOps, by_expert
from quantkit.models.layers import FeedForward, Site
from quantkit.models.ops import Batch, expand, feed_forward, project

_LEAST_WEIGHT = 1e-6  # of a router, to divide by
MakeStatistics = Callable[[Site, int, int], Statistics]  # from a site, its targets and its tokens


class ExpertRunner:
    """`append` each batch, `observe` the experts' sites in order, and `finish`.

    With `float_ops`, the float model runs beside the quantized one, and both take its routes.
    A token that changed experts would leave a difference that no refitting can undo.
    """

    def __init__(
        self,
        experts: Sequence[FeedForward],
        batches: Sequence[Batch[Tensor]],
        folder: Path,
        float_ops: ReferenceOps | None,
    ) -> None:
        def cache(name: str, width: int = experts[0].gate_up.inputs) -> ActivationCache:
            self._caches.append(ActivationCache(folder / f"{name}.activations", width, batches))
            self._caches[-1].clear()
            return self._caches[-1]

        self._experts, self._float_ops = experts, float_ops
        self._caches: list[ActivationCache] = []
        self._x, self._exact_x = cache("experts-input"), cache("experts-float-input")
        self.output, self.exact_output = cache("experts-output"), cache("experts-float-output")
        self._drift, self._inner = cache("experts-drift"), cache("expert", experts[0].down.inputs)
        self._routes: list[Tensor] = []
        self._emphases: list[Tensor] = []
        self._index = -1  # of the expert that is being observed

    def append(self, x: Tensor, routes: Tensor) -> None:
        self._x.append(x)
        self.output.append(torch.zeros_like(x))
        self._routes.append(routes)

    def append_float(self, x: Tensor, drift: Tensor, emphasis: Tensor) -> None:
        """`drift` is what the experts must add to their output to bring the stream back."""
        self._exact_x.append(x)
        self.exact_output.append(torch.zeros_like(x))
        self._drift.append(drift)
        self._emphases.append(emphasis)

    def observe(self, site: Site, ops: ReferenceOps, make: MakeStatistics) -> Statistics:
        """Each token counts by the router's weight, which multiplies the error that it gets."""
        if self._index >= 0 and site.name == self._experts[self._index].down.name:
            return self._observe_down(ops, make)
        self.finish(ops)
        self._index += 1
        statistics = make(site, site.inputs, len(self._assigned[self._index][0]))
        scales = ops.weights.channel_scales.get(site.projections[0].name, 1)
        for rows, weights in self._slices():
            target = self._exact_x.gather(rows) if self._float_ops else None
            statistics.add(self._x.gather(rows).mul_(scales), target, weights)
        return statistics

    def finish(self, ops: ReferenceOps) -> None:
        """Add the output of the expert that was last observed, as it now is."""
        if self._index < 0:
            return
        expert, start = self._experts[self._index], 0
        scales = ops.weights.channel_scales.get(expert.down.projections[0].name, 1)
        for rows, weights in self._slices():
            x = self._inner.gather(torch.arange(start, start := start + len(rows)).to(rows.device))
            self.output.scatter_add(rows, project(ops, expert.down, x.div_(scales)).mul_(weights))
        self._inner.clear()
        for each in ops, self._float_ops or ops:
            each.weights.forget_floats(expert)

    def clear(self) -> None:
        for cache in self._caches:
            cache.clear()

    def _observe_down(self, ops: ReferenceOps, make: MakeStatistics) -> Statistics:
        """Its targets are the float outputs, and whatever the stream still lacks."""
        expert = self._experts[self._index]
        statistics = make(expert.down, expert.down.outputs, len(self._assigned[self._index][0]))
        for rows, weights in self._slices():
            self._inner.append(x := expand(ops, expert, self._x.gather(rows)))
            if not self._float_ops:
                statistics.add(x, None, weights)
                continue
            exact = feed_forward(self._float_ops, expert, self._exact_x.gather(rows))
            lack = self.exact_output.scatter_add(rows, weights * exact)
            lack.sub_(self.output.gather(rows)).add_(self._drift.gather(rows))
            target = exact.addcdiv_(
                lack, weights.where(weights.abs() > _LEAST_WEIGHT, _LEAST_WEIGHT)
            )
            layer = self._float_ops.weights.linears[expert.down.projections[0].name]
            if layer.bias is not None:
                target -= layer.bias
            statistics.add(x, target, weights * self._emphasis[rows])
        return statistics

    def _slices(self) -> Iterator[tuple[Tensor, Tensor]]:
        rows, weights = self._assigned[self._index]
        for start in range(0, len(rows), BATCH_TOKENS):
            yield rows[start : start + BATCH_TOKENS], weights[start : start + BATCH_TOKENS]

    @cached_property
    def _assigned(self) -> list[tuple[Tensor, Tensor]]:
        routes = torch.cat(self._routes) if self._routes else torch.zeros(0, 2)  # a rank's share
        return list(by_expert(routes, len(self._experts)))

    @cached_property
    def _emphasis(self) -> Tensor:
        return torch.cat(self._emphases)

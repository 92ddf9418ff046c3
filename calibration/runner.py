"""The one runner that takes samples through a model with one sublayer's weights in memory.

Hidden states wait in files between sublayers, so a run can start again from any boundary. Each
sublayer is traced, and run as far as one site's input at a time. That input is cached, and the
next stretch starts from it, so no product is computed twice.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.calibration.activations import ActivationCache
from quantkit.calibration.carried import CarriedValues, carried_width, per_layer_input
from quantkit.calibration.experts import ExpertRunner
from quantkit.calibration.ops import CalibrationOps
from quantkit.calibration.statistics import Statistics, StatsLevel, emphasis, relative_error
from quantkit.kernels.evaluate import evaluate
from quantkit.kernels.graph import Graph, Node, Tracer
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.layers import Carried, Site
from quantkit.models.model import Model
from quantkit.models.ops import Batch, pack
from quantkit.models.spec import ModelSpec, Sublayer
from quantkit.models.weights import Weights


def cache_bytes(spec: ModelSpec, tokens: int, level: StatsLevel) -> int:
    """The most disk that a runner takes. Hidden states are there before and after a sublayer."""
    streams = 2 if level >= StatsLevel.FLOAT_OUTPUTS else 1

    def inner(sublayer: Sublayer) -> int:
        dense = sum(site.inputs for site in sublayer.block.calibrated[1:] if not site.experts)
        routed = (3 * streams - 1) * spec.width + sublayer.sites[-1].inputs
        return dense + routed * bool(sublayer.experts)

    kept = streams * (2 * spec.width + carried_width(spec))
    return 4 * tokens * (kept + max(map(inner, spec.sublayers))) if level else 0


def _emphasis(normed_next: Tensor, batch: Batch[Tensor]) -> Tensor:
    return emphasis(normed_next, [len(chunk.tokens) for chunk in batch.chunks])


class _Trace:
    """A sublayer's graph, from its `input` to the `branch` that it adds to the residual stream."""

    def __init__(self, sublayer: Sublayer, width: int) -> None:
        tracer = Tracer()
        self.input = tracer.input(width)
        self.reads = {each: tracer.input(each.width) for each in sublayer.block.reads}
        tracer.batch.carried.update(self.reads)
        self.branch = sublayer.branch(tracer, self.input, tracer.batch)
        self.leaves = {each: tracer.batch.carried[each] for each in sublayer.block.leaves}
        self.output = sublayer.join(tracer, self.input, self.branch)
        nodes = Graph(self.branch).nodes
        self._linears = {n.attrs["projections"][0]: n for n in nodes if n.op == "linear"}
        self.experts = next((node for node in nodes if node.op == "experts"), None)

    def linear(self, site: Site) -> Node:
        return self._linears[site.projections[0]]

    def input_of(self, site: Site) -> Node:
        return (self.experts if self.experts and site.pooled else self.linear(site)).inputs["x"]


@dataclass(eq=False)
class Runner:
    """For each sublayer in turn, `observe` its sites if statistics are wanted, and then `advance`.

    The sites come in the order of `Block.calibrated`.

    `original` weights are the float model's, and `changed` ones those as quantized so far. With
    `StatsLevel.FLOAT_OUTPUTS`, the float model's hidden states are carried beside the others.
    """

    spec: ModelSpec
    batches: Sequence[Batch[Tensor]]
    level: StatsLevel
    folder: Path
    device: torch.device
    on_routes: Callable[[Tensor], object] | None = (
        None  # shown each batch's, if nothing is observed
    )

    def __post_init__(self) -> None:
        self.paired = self.level >= StatsLevel.FLOAT_OUTPUTS
        self.index = 0  # of the sublayer that comes next
        self._inputs: dict[Site, ActivationCache] = {}  # of its sites that have been observed
        self._experts: ExpertRunner | None = None  # once the first of its experts has been
        self._carried = CarriedValues(self.spec, self.batches, self.folder)
        self._stream_names = ("quantized", "float") if self.paired else ("quantized",)

    @property
    def sublayer(self) -> Sublayer:
        return self.spec.sublayers[self.index]

    def hidden_states(self, index: int, stream: str = "quantized") -> ActivationCache:
        """The input of sublayer `index`. One past the last sublayer, it is the head's."""
        path = self.folder / f"{stream}-{index}.activations"
        return ActivationCache(path, self.spec.width, self.batches)

    def start(self, embedding: Weights) -> None:
        self.index = 0
        self.forget(0)
        for batch in self.batches:
            hidden = self.spec.embedding.forward(self._ops(embedding), batch)
            for cache in self._streams(0):
                cache.append(hidden)

    def resume(self, index: int) -> bool:
        """Go to the start of a sublayer, if an earlier run left its hidden states."""
        caches = *self._streams(index), *self._carried_caches(self._carried.alive(index))
        found = all(cache.complete for cache in caches)
        self.index = index if found else 0
        return found

    def forget(self, index: int) -> None:
        for cache in self._streams(index):
            cache.clear()
        self.forget_carried(index)

    def forget_carried(self, index: int) -> None:
        """Remove what no sublayer reads after this one."""
        later = self._carried.alive(index + 1)
        for cache in self._carried_caches(x for x in self._carried.alive(index) if x not in later):
            cache.clear()

    def embed_per_layer(self, model: Model) -> None:
        """Call it before each sublayer, which may read a per-layer input."""
        inputs = self.spec.per_layer.inputs if self.spec.per_layer else ()
        for wanted in (each for each in self.sublayer.block.reads if each in inputs):
            self._carried.supply(wanted, *self._per_layer_rows(model, wanted))

    def _per_layer_rows(self, model: Model, wanted: Carried) -> tuple[Tensor, Tensor]:
        """The distinct tokens in order, and the input for each."""
        tokens = torch.cat([batch.tokens for batch in self.batches]).unique()
        return tokens, per_layer_input(model, wanted, tokens)

    def observe(self, site: Site, original: Weights, changed: Weights) -> Statistics:
        """What a site reads. The targets in its `cross` are the float model's inputs to it.

        For the last site, they are the outputs that would bring the stream back to the float one.
        """
        if site.experts:
            return self._observe_expert(site, original, changed)
        sublayer, trace = self.sublayer, _Trace(self.sublayer, self.spec.width)
        ops, float_ops, last = self._ops(changed), self._ops(original), site == sublayer.sites[-1]
        tokens = sum(len(batch.tokens) for batch in self.batches)
        statistics = self._statistics(site, self.spec.width if last else site.inputs, tokens)
        cache = ActivationCache(self.folder / f"{site.name}.activations", site.inputs, self.batches)
        cache.clear()
        exact_states, exact_after = self._given(trace, "float"), self._results(trace, "float")
        cached = not site.pooled and site != sublayer.sites[0]  # a norm is cheap
        pooled_scales = changed.channel_scales.get(site.projections[0].name)
        for batch, known in self._known(trace, changed):
            hidden, x = known[trace.input], evaluate(ops, trace.input_of(site), known, batch)
            for node in (node for node in known if node.op == "cache"):
                # Other servers read a shared cache with the scales of the layer that reads it.
                each = node.attrs["attention"]
                statistics.add_kv(replace(each, name=each.borrower or each.name), *known[node])
            known.clear()
            if pooled_scales is not None:  # statistics are in the source's basis
                x = x * pooled_scales
            if cached:
                cache.append(x)
            if self.paired:
                known |= next(exact_states)
            if not (self.paired and last):
                exact_x = (
                    evaluate(float_ops, trace.input_of(site), known, batch) if self.paired else None
                )
                statistics.add(x, exact_x)
                statistics.keep_first(x, exact_x, batch.positions == 0)
                continue
            exact = known[trace.input] + evaluate(float_ops, trace.branch, known, batch)
            for result, after in exact_after.items():
                after.append(evaluate(float_ops, result, known, batch))
            if sublayer.post_norm:  # which hides the output's size, so that cannot undo the drift
                target = normed_next = known[trace.linear(site)]
            else:
                target, normed_next = (exact - hidden) / sublayer.scale, exact
            known.clear()
            if (bias := original.linears[site.projections[0].name].bias) is not None:
                target = target - bias
            statistics.add(x, target, _emphasis(normed_next, batch))
        if cached:
            self._inputs[site] = cache
        return statistics

    def _observe_expert(self, site: Site, original: Weights, changed: Weights) -> Statistics:
        self._experts = experts = self._experts or self._route(original, changed)
        statistics = experts.observe(site, self._ops(changed), self._statistics)
        if self.paired and site.name == self.sublayer.sites[-1].name:
            trace, ops = _Trace(self.sublayer, self.spec.width), self._ops(original)
            before, results = self._given(trace, "float"), self._results(trace, "float")
            assert trace.experts
            for batch, known, y in zip(self.batches, before, experts.exact_output, strict=True):
                known[trace.experts] = y
                for result, after in results.items():
                    after.append(evaluate(ops, result, known, batch))
        return statistics

    def _route(self, original: Weights, changed: Weights) -> ExpertRunner:
        """Take the samples as far as the sublayer's routed experts."""
        sublayer, trace = self.sublayer, _Trace(self.sublayer, self.spec.width)
        ops, float_ops, node = self._ops(changed), self._ops(original), trace.experts
        assert node
        assert sublayer.experts
        routed, inputs = node.attrs["experts"], (node.inputs["x"], node.inputs["routes"])
        experts = ExpertRunner(
            routed, self.batches, self.folder, float_ops if self.paired else None
        )
        exact_states = self._given(trace, "float")
        for batch, known in self._known(trace, changed):
            if not self.paired:
                experts.append(*(evaluate(ops, each, known, batch) for each in inputs))
                continue
            float_known = next(exact_states)
            exact_x, routes = (evaluate(float_ops, each, float_known, batch) for each in inputs)
            experts.append(evaluate(ops, inputs[0], known, batch), routes)
            known[node] = float_known[node] = nothing = torch.zeros_like(exact_x)
            if sublayer.post_norm or not sublayer.experts.in_stream:  # they cannot undo the drift
                experts.append_float(exact_x, nothing, torch.ones_like(nothing[:, :1]))
                continue
            exact = float_known[trace.input] + evaluate(float_ops, trace.branch, float_known, batch)
            hidden = known[trace.input] + evaluate(ops, trace.branch, known, batch)
            experts.append_float(
                exact_x, (exact - hidden) / sublayer.scale, _emphasis(exact, batch)
            )
        return experts

    def advance(self, changed: Weights, original: Weights | None = None) -> float:
        """Finish the sublayer. With `original`, return its relative error on the first row."""
        trace = _Trace(self.sublayer, self.spec.width)
        results = self._results(trace, "quantized")
        error = 0.0  # a rank may have no rows
        if self._experts:
            self._experts.finish(self._ops(changed))
        outputs = iter(self._experts.output if self._experts else ())
        for batch, known in self._known(trace, changed):
            if trace.experts and self._experts:
                known[trace.experts] = next(outputs)
            added = evaluate(self._ops(changed), trace.branch, known, batch)
            if trace.experts and self.on_routes:
                self.on_routes(known[trace.experts.inputs["routes"]])
            if original and batch is self.batches[0]:
                row = pack(batch.chunks[:1], self.device)
                first = {
                    x: known[x][: len(row.tokens)] for x in (trace.input, *trace.reads.values())
                }
                exact = evaluate(self._ops(original), trace.branch, first, row)
                error = relative_error(added[: len(exact)], exact)
            for result, after in results.items():
                after.append(evaluate(self._ops(changed), result, known, batch))
        while self._inputs:
            self._inputs.popitem()[1].clear()
        if self._experts:
            self._experts.clear()
            self._experts = None
        self.index += 1
        return error

    def _known(
        self, trace: _Trace, changed: Weights
    ) -> Iterator[tuple[Batch[Tensor], dict[Node, Any]]]:
        """For each batch, the values that need no computing again."""
        given = self._given(trace, "quantized")
        for batch, known, *inputs in zip(self.batches, given, *self._inputs.values(), strict=True):
            for site, x in zip(self._inputs, inputs, strict=True):
                scales = changed.channel_scales.get(site.projections[0].name, 1)
                known[trace.input_of(site)] = x.div_(scales)
            yield batch, known

    def _given(self, trace: _Trace, stream: str) -> Iterator[dict[Node, Any]]:
        """For each batch, all that the sublayer reads."""
        carried = {node: self._carried.read(each, stream) for each, node in trace.reads.items()}
        for hidden in self.hidden_states(self.index, stream):
            yield {trace.input: hidden} | {node: next(rows) for node, rows in carried.items()}

    def _results(self, trace: _Trace, stream: str) -> dict[Node, ActivationCache]:
        """Empty caches for all that the sublayer gives."""
        results = {node: self._carried.cache(each, stream) for each, node in trace.leaves.items()}
        results[trace.output] = self.hidden_states(self.index + 1, stream)
        for cache in results.values():
            cache.clear()
        return results

    def _streams(self, index: int) -> list[ActivationCache]:
        return [self.hidden_states(index, name) for name in self._stream_names]

    def _carried_caches(self, carried: Iterable[Carried]) -> list[ActivationCache]:
        return [self._carried.cache(each, name) for each in carried for name in self._stream_names]

    def _statistics(self, site: Site, targets: int, tokens: int) -> Statistics:
        return Statistics(site.inputs, targets, tokens, self.level, self.device)

    def _ops(self, weights: Weights) -> ReferenceOps:
        return CalibrationOps(weights, device=self.device)


def run_unchanged(
    model: Model,
    batches: Sequence[Batch[Tensor]],
    folder: Path,
    device: torch.device,
    on_routes: Callable[[Tensor], object] | None = None,
) -> Iterator[ActivationCache]:
    """The hidden states after the embedding and after each sublayer, for the caller to clear."""
    runner = Runner(model.spec, batches, StatsLevel.NONE, folder, device, on_routes)
    runner.start(model.load(model.spec.embedding, device=device))
    for sublayer in model.spec.sublayers:
        runner.embed_per_layer(model)
        runner.advance(model.load(sublayer, device=device))
        runner.forget_carried(runner.index - 1)
        yield runner.hidden_states(runner.index - 1)
    yield runner.hidden_states(runner.index)

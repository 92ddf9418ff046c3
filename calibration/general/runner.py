"""The runner of the general path. It has `Runner`'s interface, and gathers the same statistics."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.calibration.activations import BATCH_TOKENS, Rows
from quantkit.calibration.experts import ExpertRunner
from quantkit.calibration.general.branch import Join
from quantkit.calibration.general.replay import LAYER_BYTES, Records, needs_all_outputs
from quantkit.calibration.ops import CalibrationOps
from quantkit.calibration.statistics import Statistics, StatsLevel, emphasis, relative_error
from quantkit.kernels.general.weights import StoredWeights, rounded_inputs
from quantkit.kernels.products import linear
from quantkit.models.general.experts import FusedExperts, ModuleActivation
from quantkit.models.general.layers import DecoderLayer
from quantkit.models.general.model import GeneralModel
from quantkit.models.general.skeleton import Stop
from quantkit.models.general.supply import Supply, Wrapper, tensors_in
from quantkit.models.layers import Activation, Projection, Site
from quantkit.models.model import Model
from quantkit.models.ops import Batch
from quantkit.models.spec import Sublayer
from quantkit.models.weights import Weights

_MIXTURE_TOKENS = 4096  # in a batch. Each turns every expert into float32 anew
_SAMPLE_TOKENS = 16


class ExpertOps(CalibrationOps):
    """They can also run the activation of a transformers module."""

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if isinstance(activation, ModuleActivation):
            return activation.apply(x)
        return super().activate(x, activation)


def batch_tokens(model: GeneralModel) -> int:
    return _MIXTURE_TOKENS if model.experts else BATCH_TOKENS


def stack_rows(rows: Rows, limit: int) -> list[Tensor]:
    """Batches of about `limit` tokens. Each has rows of one length, so that none needs padding."""
    alike = (torch.tensor(list(group)) for _, group in groupby(sorted(rows, key=len), len))
    return [batch for each in alike for batch in each.split(max(1, limit // each.shape[1]))]


class LayerWeights(Wrapper):
    """`weights` in the place of the stored ones."""

    def __init__(self, stored: Supply, weights: Weights) -> None:
        super().__init__(stored)
        self.weights, self._in_experts = weights, False

    def tensor(self, name: str) -> Tensor:
        module, _, key = name.rpartition(".")
        if layer := self.weights.linears.get(module):
            return layer.bias if key == "bias" and layer.bias is not None else layer.dense
        return self.weights.tensors[name] if name in self.weights.tensors else super().tensor(name)

    def part(self, name: str, index: Any) -> Tensor:
        own = name in self.weights.tensors or name.rpartition(".")[0] in self.weights.linears
        return self.tensor(name)[index] if own else super().part(name, index)

    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        if not (layer := self.weights.linears.get(projection.name)):
            return super().linear(x, projection)
        # Float32 copies of all of a layer's experts would take too much memory.
        dense = layer.floats().float() if self._in_experts else layer.dense
        return linear(rounded_inputs(x, layer), dense, layer.bias)

    def experts(self, experts: FusedExperts, x: Tensor, routes: Tensor) -> Tensor:
        self._in_experts = True
        y = super().experts(experts, x, routes)
        self._in_experts = False
        return y


class _Observer(LayerWeights):
    """Runs a layer as far as a site. It can go on, to see what the site's output is added to."""

    def __init__(self, stored: Supply, weights: Weights, site: Site, follow: str | None) -> None:
        """`follow` is "output", or "zeros" to follow those in its place."""
        super().__init__(stored, weights)
        self._site, self._follow = site, follow
        self.x: Tensor | None = None
        self.routes: Tensor | None = None
        self.join: Join | None = None

    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        if self.x is not None or projection != self._site.projections[0]:
            return super().linear(x, projection)
        self._see(x)
        if self._follow == "output":
            return self._followed(super().linear(x, projection))
        return self._followed(x.new_zeros(*x.shape[:-1], projection.outputs))

    def experts(self, experts: FusedExperts, x: Tensor, routes: Tensor) -> Tensor:
        if self.x is not None or experts.mlps[0].down.unit != self._site.name:
            return super().experts(experts, x, routes)
        self.routes = routes
        self._see(x)
        return self._followed(torch.zeros_like(x))

    def _see(self, x: Tensor) -> None:
        self.x = x.reshape(-1, x.shape[-1]).clone()
        if not self._follow:
            raise Stop

    def _followed(self, y: Tensor) -> Tensor:
        self.join = Join(y.reshape(-1, y.shape[-1]))
        return self.join.follow(y)


def _emphasis(total: Tensor, tokens: Tensor) -> Tensor:
    """A site may have other rows than the batch's tokens, which then count as one sample."""
    whole = len(total) == tokens.numel()
    return emphasis(total, [tokens.shape[1]] * len(tokens) if whole else [len(total)])


class GeneralRunner:
    def __init__(
        self, model: GeneralModel, rows: Rows, level: StatsLevel, folder: Path, device: torch.device
    ) -> None:
        self.model, self.level, self.folder, self.device = model, level, folder, device
        self.paired, self.index = level >= StatsLevel.FLOAT_OUTPUTS, 0
        # The first batch is a short one, on which folds are tried. It counts in no statistics.
        self._batches = [torch.tensor([max(rows, key=len)[:_SAMPLE_TOKENS]])]
        self._batches += stack_rows(rows, batch_tokens(model))
        keeps_all = needs_all_outputs(model, device)
        streams = ("quantized", "float") if self.paired else ("quantized",)
        self._records = {x: Records(model, folder, x, keeps_all, device) for x in streams}
        self._stored = StoredWeights(model, device, LAYER_BYTES)
        self._experts: ExpertRunner | None = None

    @property
    def sublayer(self) -> Sublayer:
        return self.model.spec.sublayers[self.index]

    def start(self, embedding: Weights) -> None:
        """The model's own forward pass embeds the tokens each time."""
        self.index = 0

    def embed_per_layer(self, model: Model) -> None:
        """And it makes the layers' own inputs."""

    def resume(self, index: int) -> bool:
        found = all(each.complete(index, len(self._batches)) for each in self._records.values())
        self.index = index if found else 0
        return found

    def forget(self, index: int) -> None:
        for records in self._records.values():
            if index == len(self.model.spec.sublayers):
                records.clear()
            else:
                records.forget(index - 1)

    def run_sample(self, weights: Weights) -> Mapping[str, list[Tensor]]:
        """The layer on a few tokens: what each linear layer gives, and as "", its own result."""
        seen: dict[str, list[Tensor]] = {}

        class Recorder(LayerWeights):
            def linear(self, x: Tensor, projection: Projection) -> Tensor:
                y = super().linear(x, projection)
                seen.setdefault(projection.name, []).append(y.clone())
                return y

        result = self._run(0, "quantized", Recorder(self._stored, weights))
        return seen | {"": tensors_in(result)}

    def observe(self, site: Site, original: Weights, changed: Weights) -> Statistics:
        """As `Runner.observe`. Each site's input is computed from the layer's start."""
        if site.experts:
            assert self._experts, "the pooled site comes first"
            return self._experts.observe(site, ExpertOps(changed, device=self.device), self._new)
        if site.pooled:
            return self._route(site, original, changed)
        block = self.sublayer.block
        last = self.paired and isinstance(block, DecoderLayer) and block.ends_branch(site)
        statistics = self._new(site, site.outputs if last else site.inputs, self._tokens)
        follow = ("zeros", "output") if last else (None, None)
        for tokens, ours, exact in self._observed(site, original, changed, *follow):
            assert ours.x is not None
            if not (exact and ours.join and exact.join):
                statistics.add(ours.x, exact_x := exact.x if exact else None)
                if len(ours.x) == tokens.numel():
                    statistics.keep_first(ours.x, exact_x, slice(None, None, tokens.shape[1]))
            else:
                target = (exact.join.total - ours.join.total) / exact.join.scale
                if (bias := original.linears[site.projections[0].name].bias) is not None:
                    target -= bias
                statistics.add(ours.x, target, _emphasis(exact.join.total, tokens))
        return statistics

    def _route(self, site: Site, original: Weights, changed: Weights) -> Statistics:
        """Observe what all the experts read, and keep it for each to be observed in turn."""
        block, batches = self.sublayer.block, list[Batch[Tensor]]()
        assert isinstance(block, DecoderLayer)
        self._drop_experts()
        mlps = [mlp for mlp in block.mlps if mlp.down.unit == site.name]
        float_ops = ExpertOps(original, device=self.device) if self.paired else None
        self._experts = experts = ExpertRunner(mlps, batches, self.folder, float_ops)
        statistics = self._new(site, site.inputs, self._tokens)
        follow = "zeros" if self.paired else None
        for tokens, ours, exact in self._observed(site, original, changed, follow, follow):
            x, routes = ours.x, (exact or ours).routes
            assert x is not None
            assert routes is not None
            rows = torch.empty(len(x), device=self.device)
            batches.append(Batch(rows, rows))  # from which the caches take their sizes
            statistics.add(x, exact.x if exact else None)
            experts.append(x, routes)
            if exact and exact.x is not None and exact.join and ours.join:
                drift = (exact.join.total - ours.join.total) / exact.join.scale
                even = torch.ones_like(x[:, :1])
                weights = _emphasis(exact.join.total, tokens) if exact.join.added else even
                experts.append_float(exact.x, drift, weights)
        return statistics

    def _observed(
        self, site: Site, original: Weights, changed: Weights, *follow: str | None
    ) -> Iterator[tuple[Tensor, _Observer, _Observer | None]]:
        """For each batch that reaches the site, what each stream brings there."""
        for batch, tokens in list(enumerate(self._batches))[1:]:
            self._run(batch, "quantized", ours := _Observer(self._stored, changed, site, follow[0]))
            if ours.x is None or not len(ours.x):
                continue
            if not self.paired:
                yield tokens, ours, None
                continue
            self._run(batch, "float", exact := _Observer(self._stored, original, site, follow[1]))
            if exact.x is None or exact.x.shape != ours.x.shape:  # it routed other tokens here
                exact = _Observer(self._stored, original, site, follow[1])
                self._run(batch, "quantized", exact)
            if exact.x is not None and exact.x.shape == ours.x.shape:
                yield tokens, ours, exact

    def advance(self, changed: Weights, original: Weights | None = None) -> float:
        """Finish the layer, and return the relative error of what it adds, on the first samples."""
        assert original
        self._drop_experts()
        records, tokens = self._records["quantized"], self._batches[1]
        call = records.reach(self._stored, self.index, 1, tokens)
        before = tensors_in((call.args, call.kwargs))[0].clone()
        exact = tensors_in(call.run(self.model.skeleton, LayerWeights(self._stored, original)))[0]
        for stream, weights in zip(self._records, (changed, original), strict=False):
            for batch in range(len(self._batches)):
                result = self._run(batch, stream, LayerWeights(self._stored, weights))
                self._records[stream].write(self.index, batch, *result)
        actual = tensors_in(records.read(self.index, 1, is_last=True))[0]
        if before.shape == exact.shape:
            actual, exact = actual - before, exact - before
        self.index += 1
        self._stored = StoredWeights(self.model, self.device, LAYER_BYTES)
        return relative_error(actual.flatten(0, -2), exact.flatten(0, -2))

    @property
    def _tokens(self) -> int:
        return sum(batch.numel() for batch in self._batches[1:])

    def _run(self, batch: int, stream: str, supply: Supply) -> tuple[Any, Any]:
        call = self._records[stream].reach(self._stored, self.index, batch, self._batches[batch])
        return call.run(self.model.skeleton, supply)

    def _new(self, site: Site, targets: int, tokens: int) -> Statistics:
        return Statistics(site.inputs, targets, tokens, self.level, self.device)

    def _drop_experts(self) -> None:
        if self._experts:
            self._experts.clear()
        self._experts = None

"""Quantizing a model one sublayer at a time: each site goes through the plan's passes."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from quantkit.calibration.general.runner import GeneralRunner
from quantkit.calibration.runner import Runner
from quantkit.calibration.sequential import Calibration, SequentialPipeline, SublayerOutput
from quantkit.calibration.statistics import Statistics, relative_error
from quantkit.errors import QuantkitError
from quantkit.formats import compressed
from quantkit.formats.numbers.base import NumberFormat
from quantkit.formats.numbers.fp8 import FP8
from quantkit.formats.table import PackedTable
from quantkit.formats.weight import QuantizedWeight
from quantkit.kernels.reference import fake_quantize
from quantkit.models.blocks.base import OutputRows
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.general.layers import DecoderLayer, FoldTarget
from quantkit.models.layers import Projection, Site
from quantkit.models.model import Model
from quantkit.models.spec import Sublayer
from quantkit.models.weights import Linear, Weights
from quantkit.passes.base import Pass, Stage
from quantkit.passes.fold import make_fold
from quantkit.passes.problem import Problem
from quantkit.passes.rounding import Gptq
from quantkit.pipeline.curvature import UNMEASURED, Curvature
from quantkit.pipeline.dtypes import scale_dtype
from quantkit.pipeline.folds import find_folds
from quantkit.pipeline.plan import Plan
from quantkit.pipeline.priors import shrink

_log = logging.getLogger(__name__)
_POOLED_ROWS = 2048  # of all the experts', on which their shared channel scales are chosen


class SublayerQuantizer:
    def __init__(
        self,
        model: Model,
        plan: Plan,
        sublayer: Sublayer,
        device: torch.device,
        curvature: Curvature = UNMEASURED,
    ) -> None:
        self.model, self.plan, self.sublayer, self.curvature = model, plan, sublayer, curvature
        self.original = model.load(sublayer, device=device)
        self.changed = Weights(dict(self.original.tensors), dict(self.original.linears))
        self.output = SublayerOutput(notes={"static": {}})  # errors of static activations, by site
        self.dtype = scale_dtype(model, sublayer.projections)
        self._squared_error = self._squared_size = 0.0
        self._tensors: dict[str, Tensor] = {}  # to store, by the spec's names
        mlps = sublayer.block.find(Mlp)
        self._experts = {site.name: mlp for mlp in mlps for site in mlp.sites if site.experts}
        self._found: dict[str, FoldTarget] = {}  # by site, if they are found by trial
        self._pooled: Statistics | None = None

    def run(self, runner: Runner | GeneralRunner | None) -> SublayerOutput:
        for name, tensor in self._float_tensors(self.original).items():
            if not all(extreme.isfinite() for extreme in tensor.aminmax()):
                raise QuantkitError(
                    f"{name} in {self.model.source.name} holds NaN or infinity. "
                    "Copy or download the model again."
                )
        if isinstance(runner, GeneralRunner) and any(
            x.stage == Stage.SCALE for x in self.plan.passes
        ):
            self._find_folds(runner)
        for site in self.sublayer.block.calibrated:
            statistics = runner.observe(site, self.original, self.changed) if runner else None
            if site.pooled:
                self._run_pooled(site, statistics)
            elif site.experts:
                self._run_expert(site, statistics)
            else:
                self._run_site(site, statistics)
        if runner:
            self.output.error = runner.advance(self.changed, self.original)
        else:
            self.output.error = (self._squared_error / (self._squared_size or 1)) ** 0.5
        self._store_weights()
        return self.output

    def _find_folds(self, runner: GeneralRunner) -> None:
        block = self.sublayer.block
        assert isinstance(block, DecoderLayer)
        self._found = find_folds(runner, block, self.original)
        sites = (site for site in block.sites if self.plan.scheme(site))
        unscaled = (site for site in sites if not self._fold_target(site))
        names = (f"{x.unit}.{x.name.rpartition('.')[2]}" if x.experts else x.name for x in unscaled)
        self.output.notes["unscaled"] = list(dict.fromkeys(names))

    def _fold_target(self, site: Site) -> FoldTarget | None:
        return self._found.get(site.name) or self.sublayer.fold_target(site)

    def _is_last(self, site: Site) -> bool:
        """Whether the site's targets are outputs, as those of the last of a branch are."""
        if site.experts:
            return site.name == self._experts[site.name].down.name
        if isinstance(block := self.sublayer.block, DecoderLayer):
            return block.ends_branch(site)
        return site.name == self.sublayer.sites[-1].name

    def _run_pooled(self, site: Site, statistics: Statistics | None) -> None:
        """Choose and fold the channel scales that the experts and their router share."""
        self._pooled, linears = statistics, self.original.linears
        floats = self.sublayer.block.float_layers
        stride = -(-site.outputs // _POOLED_ROWS)
        rows = [
            linears[p.name].floats()[::stride].clone() for p in site.projections if p not in floats
        ]
        problem = self._problem(site, torch.cat(rows).float(), statistics)
        for step in self._passes(site):
            if step.stage == Stage.SCALE:
                step.apply(problem)
        if problem.fold and (problem.scales != 1).any():
            problem.fold.apply(problem.scales)
            self.output.channel_scales[site.name] = problem.scales.cpu().clone()
            self.changed.channel_scales |= {p.name: problem.scales for p in site.projections}
            self._scale_floats([p for p in site.projections if p in floats], problem.scales)

    def _run_expert(self, site: Site, statistics: Statistics | None) -> None:
        expert, notes = self._experts[site.name], self.output.notes
        if statistics and self._pooled:
            notes["fewest_tokens"] = min(statistics.total, notes.get("fewest_tokens", math.inf))
            shrink(statistics, site, expert, self._pooled, self.changed)
        self._solve(site, statistics)
        self.original.forget_floats(expert)

    def _run_site(self, site: Site, statistics: Statistics | None) -> None:
        target, weight = self._fold_target(site), self.curvature.first_token_weights.get(site.name)
        if statistics and weight and not self._is_last(site):  # whose tokens have an emphasis
            statistics.stress_first_tokens(weight)
        scales = self._solve(site, statistics)
        if statistics and self.plan.kv_scales:
            if isinstance(target, OutputRows) and target.cached_in:  # V is now divided by scales
                statistics.kv_peaks[f"{target.cached_in.name}.v_scale"] /= target.by_row(scales)
            for name, peaks in statistics.kv_peaks.items():
                self._store(name, self._scale(peaks, FP8))

    def _passes(self, site: Site) -> list[Pass]:
        """A site that is ignored stays as it is, unless the recipe does nothing but scale."""
        scales_only = not self.plan.schemes
        scheme, passes = self.plan.scheme(site), self.plan.passes
        return [step for step in passes if scheme or (step.stage == Stage.SCALE and scales_only)]

    def _weight(self, projections: Sequence[Projection]) -> Tensor:
        return torch.cat([self.original.linears[p.name].dense for p in projections])

    def _problem(self, site: Site, weight: Tensor, statistics: Statistics | None) -> Problem:
        if statistics:
            self._check_range(site, statistics.peak.max().item())
        solver = next((step for step in self.plan.passes if isinstance(step, Gptq)), Gptq())
        return Problem(
            site.name,
            weight.contiguous(),
            self.plan.scheme(site),
            self.dtype,
            statistics,
            make_fold(self._fold_target(site), self.changed, self.dtype),
            is_last=self._is_last(site),
            damping=solver.damping,
            act_order=solver.act_order,
        )

    def _solve(self, site: Site, statistics: Statistics | None) -> Tensor:
        """Put the site's new weights into `changed`, and return its channel scales."""
        scheme, linears = self.plan.scheme(site), self.original.linears
        coded = [p for p in site.projections if not scheme or p.name in self.plan.schemes]
        problem = self._problem(site, self._weight(coded), statistics)
        if hessians := self.curvature.hessians:
            problem.output_hessians = hessians.read(site, coded)
        # A pooled site may have chosen them already.
        problem.scales = self.changed.channel_scales.get(coded[0].name, problem.scales)
        for step in self._passes(site):
            step.apply(problem)
        scales, result = problem.scales, problem.result
        if (scales != 1).any():
            self._scale_floats(site.projections, scales)
            if problem.fold:
                problem.fold.apply(scales)
                for name in (p.name for p in site.projections):
                    self.changed.channel_scales[name] = scales
                    self.output.channel_scales[name] = scales.cpu().clone()
        if result is not None:
            if result.scheme.activations == "static":
                result = replace(result, input_scale=self._input_scale(problem, result))
            if statistics is None:
                self._squared_error += result.dequantize().dist(problem.weight).item() ** 2
                self._squared_size += problem.weight.norm().item() ** 2
            start = 0
            for p in coded:
                part = result.rows(start, start := start + p.outputs)
                self.changed.linears[p.name] = Linear(part, linears[p.name].bias)
        return scales

    def _scale_floats(self, projections: Sequence[Projection], scales: Tensor) -> None:
        for name in (p.name for p in projections if p.name not in self.plan.schemes):
            layer = self.original.linears[name]
            # Some 16-bit models keep their routers in float32.
            dtype = self.dtype if layer.scheme else layer.matrix.dtype
            self.changed.linears[name] = Linear((layer.dense * scales).to(dtype), layer.bias)

    def _check_range(self, site: Site, peak: float) -> None:
        if not peak < torch.inf:
            raise QuantkitError(
                f"The inputs of {site.name} reach {peak} on the calibration data. "
                f"Check that {self.model.source.name} runs before it is quantized."
            )
        if self.dtype == torch.float16 and peak > torch.finfo(torch.float16).max:
            _log.warning(
                f"The inputs of {site.name} reach {peak:.3g}, which overflows float16, this "
                "model's dtype. Load it in bfloat16 or float32 in other runtimes."
            )

    def _scale(self, peaks: Tensor, number: NumberFormat) -> Tensor:
        return number.round_scales(peaks.max().view(1) / number.high, self.dtype)

    def _input_scale(self, problem: Problem, weight: QuantizedWeight) -> Tensor:
        statistics, scheme = problem.statistics, weight.scheme
        scale = self._scale(statistics.peak / problem.scales, scheme.input_number)
        x = statistics.sample / problem.scales
        error = relative_error(fake_quantize(x, scheme.input_number, scale), x)
        self.output.notes["static"][problem.name] = error
        return scale

    def _float_tensors(self, weights: Weights) -> dict[str, Tensor]:
        tensors = dict(weights.tensors)
        for projection in self.sublayer.projections:
            linear = weights.linears[projection.name]
            if isinstance(weight := linear.weight, Tensor):
                tensors[f"{projection.name}.weight"] = weight.T if projection.transposed else weight
            if linear.bias is not None:
                tensors[f"{projection.name}.bias"] = linear.bias
        return tensors

    def _store_weights(self) -> None:
        for name, tensor in self._float_tensors(self.changed).items():
            stored = self.model.checkpoint.shape(name)  # an MXFP4 layer has no such tensor
            self._store(name, tensor.to(self.model.tensor(name).dtype if stored else self.dtype))
        for module, linear in self.changed.linears.items():
            if isinstance(linear.weight, Tensor):
                continue
            if module in self.plan.schemes:
                for key, tensor in compressed.encode(linear.weight).items():
                    self._store(f"{module}.{key}", tensor)
            else:  # the source's own codes, which the recipe leaves alone
                self._store(f"{module}.weight", linear.floats().to(self.dtype))
        self.output.tensors = self.model.checkpoint.as_stored(self._tensors)

    def _store(self, name: str, tensor: Tensor) -> None:
        if name.endswith("_scale") and not tensor.float().isfinite().all():
            raise QuantkitError(
                f"{name} overflows {self.dtype}. Save the model in bfloat16 or float32 first."
            )
        self._tensors[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def quantize_layers(
    model: Model,
    plan: Plan,
    calibration: Calibration,
    curvature: Curvature,
    embedding: PackedTable | None = None,
) -> SequentialPipeline:
    layers = SequentialPipeline(
        calibration, model, plan.stats_level, "Quantizing", embedding=embedding
    )
    for sublayer in layers:
        quantizer = SublayerQuantizer(model, plan, sublayer, calibration.group.device, curvature)
        layers.save(sublayer, quantizer.run(layers.runner))
    static = {site: e for record in layers.records.values() for site, e in record["static"].items()}
    if static:
        worst = max(static, key=static.__getitem__)
        _log.warning(
            f"Static activation scales lose most at {worst}, whose inputs change by "
            f"{static[worst]:.0%}. If the KL is high, use dynamic ones, as `smoothquant` does."
        )
    return layers


def fewest_expert_tokens(layers: SequentialPipeline) -> int | None:
    """None if no expert was calibrated."""
    counts = (record.get("fewest_tokens") for record in layers.records.values())
    return min((count for count in counts if count is not None), default=None)


def unscaled_sites(layers: SequentialPipeline) -> list[str]:
    """Those of the general path for whose channel scales no place was found."""
    return [name for record in layers.records.values() for name in record.get("unscaled", ())]

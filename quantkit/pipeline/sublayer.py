"""Quantizing a model one sublayer at a time: each site goes through the plan's passes."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from quantkit.calibration.runner import Runner
from quantkit.calibration.sequential import Calibration, SequentialPipeline, SublayerOutput
from quantkit.calibration.statistics import Statistics, relative_error
from quantkit.errors import QuantkitError
from quantkit.formats import compressed
from quantkit.formats.numbers.base import NumberFormat
from quantkit.formats.numbers.fp8 import FP8
from quantkit.formats.weight import QuantizedWeight
from quantkit.kernels.reference import fake_quantize
from quantkit.models.blocks.base import OutputRows
from quantkit.models.layers import Projection, Site
from quantkit.models.model import Model
from quantkit.models.spec import Sublayer
from quantkit.models.weights import Linear, Weights
from quantkit.passes.base import Stage
from quantkit.passes.fold import make_fold
from quantkit.passes.problem import Problem
from quantkit.passes.rounding import Gptq
from quantkit.pipeline.plan import Plan

_log = logging.getLogger(__name__)


class SublayerQuantizer:
    def __init__(self, model: Model, plan: Plan, sublayer: Sublayer, device: torch.device) -> None:
        self.model, self.plan, self.sublayer = model, plan, sublayer
        self.original = model.load(sublayer, device=device)
        self.changed = Weights(dict(self.original.tensors), dict(self.original.linears))
        self.output = SublayerOutput(notes={"static": {}})  # errors of static activations, by site
        # Loaders cast scales to the config's dtype, so they must survive that.
        self.dtype = model.spec.dtype
        if self.dtype == torch.float32:
            self.dtype = model.tensor(f"{sublayer.projections[0].name}.weight").dtype
        self._squared_error = self._squared_size = 0.0

    def run(self, runner: Runner | None) -> SublayerOutput:
        for name, tensor in self._float_tensors(self.original).items():
            if not all(extreme.isfinite() for extreme in tensor.aminmax()):
                raise QuantkitError(
                    f"{name} in {self.model.source.name} holds NaN or infinity. "
                    "Copy or download the model again."
                )
        for site in self.sublayer.sites:
            self._run_site(site, runner)
        if runner:
            self.output.error = runner.advance(self.changed, self.original)
        else:
            self.output.error = (self._squared_error / (self._squared_size or 1)) ** 0.5
        self._store_weights()
        return self.output

    def _run_site(self, site: Site, runner: Runner | None) -> None:
        statistics = runner.observe(site, self.original, self.changed) if runner else None
        target = self.sublayer.fold_target(site)
        scales = self._solve(site, statistics)
        if statistics and self.plan.kv_scales:
            if isinstance(target, OutputRows) and target.cached_in:  # V is now divided by scales
                statistics.kv_peaks[f"{target.cached_in.name}.v_scale"] /= target.by_row(scales)
            for name, peaks in statistics.kv_peaks.items():
                self._store(name, self._scale(peaks, FP8))

    def _problem(
        self, site: Site, projections: Sequence[Projection], statistics: Statistics | None
    ) -> Problem:
        if statistics:
            self._check_range(site, statistics.peak.max().item())
        solver = next((step for step in self.plan.passes if isinstance(step, Gptq)), Gptq())
        return Problem(
            site.name,
            torch.cat([self.original.linears[p.name].dense for p in projections]).contiguous(),
            self.plan.scheme(site),
            self.dtype,
            statistics,
            make_fold(self.sublayer.fold_target(site), self.changed, self.dtype),
            is_last=site == self.sublayer.sites[-1],
            damping=solver.damping,
            act_order=solver.act_order,
        )

    def _solve(self, site: Site, statistics: Statistics | None) -> Tensor:
        """Put the site's new weights into `changed`, and return its channel scales."""
        scheme, linears = self.plan.scheme(site), self.original.linears
        coded = [p for p in site.projections if not scheme or p.name in self.plan.schemes]
        problem = self._problem(site, coded, statistics)
        for step in self.plan.passes:
            # A site that is ignored stays as it is, unless the recipe does nothing but scale.
            if scheme or (step.stage == Stage.SCALE and not self.plan.schemes):
                step.apply(problem)
        scales, result = problem.scales, problem.result
        if problem.fold and (scales != 1).any():
            problem.fold.apply(scales)
            for name in (p.name for p in site.projections):
                self.changed.channel_scales[name] = scales
                self.output.channel_scales[name] = scales.cpu().clone()
                if name not in self.plan.schemes:
                    weight = (linears[name].dense * scales).to(self.dtype)
                    self.changed.linears[name] = Linear(weight, linears[name].bias)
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
            self._store(name, tensor.to(self.model.tensor(name).dtype))
        for module, linear in self.changed.linears.items():
            if isinstance(linear.weight, QuantizedWeight):
                for key, tensor in compressed.encode(linear.weight).items():
                    self._store(f"{module}.{key}", tensor)

    def _store(self, name: str, tensor: Tensor) -> None:
        if name.endswith("_scale") and not tensor.isfinite().all():
            raise QuantkitError(
                f"{name} overflows {self.dtype}. Save the model in bfloat16 or float32 first."
            )
        copy = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self.output.tensors[self.model.stored_name(name)] = copy


def quantize_layers(model: Model, plan: Plan, calibration: Calibration) -> SequentialPipeline:
    layers = SequentialPipeline(calibration, model, plan.stats_level, "Quantizing")
    for sublayer in layers:
        quantizer = SublayerQuantizer(model, plan, sublayer, calibration.group.device)
        layers.save(sublayer, quantizer.run(layers.runner))
    static = {site: e for record in layers.records.values() for site, e in record["static"].items()}
    if static:
        worst = max(static, key=static.__getitem__)
        _log.warning(
            f"Static activation scales lose most at {worst}, whose inputs change by "
            f"{static[worst]:.0%}. If the KL is high, use dynamic ones, as `smoothquant` does."
        )
    return layers

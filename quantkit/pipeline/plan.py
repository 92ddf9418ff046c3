"""A recipe fitted to one model. Only the choice of bits in mixed precision needs its weights."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from quantkit.calibration.general.sensitivity import measure_general_sensitivity
from quantkit.calibration.sensitivity import measure_sensitivity
from quantkit.calibration.sequential import Calibration
from quantkit.calibration.statistics import StatsLevel
from quantkit.errors import QuantkitError
from quantkit.formats.weight import Scheme
from quantkit.models.general.model import GeneralModel
from quantkit.models.in_transformers import LoadingFault, loading_fault
from quantkit.models.layers import Projection, Site
from quantkit.models.loading import where_it_loads
from quantkit.models.model import Model
from quantkit.models.spec import ModelSpec, Sublayer
from quantkit.passes.base import Pass, Stage
from quantkit.passes.grid import Grid
from quantkit.passes.prune import Prune
from quantkit.passes.rounding import Rtn
from quantkit.phrases import describe_floats, name_some
from quantkit.pipeline.pruned_shape import PrunedShape
from quantkit.pipeline.schemes import assign_schemes, channel_group, misfits
from quantkit.pipeline.tables import table_schemes
from quantkit.recipe import RecipeSettings

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    spec: ModelSpec
    passes: tuple[Pass, ...]  # the last one rounds
    schemes: Mapping[str, Scheme]  # by module, with any tables and head; the rest stay in float
    kv_scales: bool = False
    pruning: PrunedShape | None = None  # it comes first, so `spec` is that of the pruned model
    spare_bits: float = 0  # still to be spent on raising 4-bit sites to 8

    @cached_property
    def stats_level(self) -> StatsLevel:
        """What calibration must gather."""
        ranges = self.kv_scales or any(s.activations == "static" for s in self.schemes.values())
        least = StatsLevel.RANGES if ranges else StatsLevel.NONE
        return max(least, *(step.stats_level for step in self.passes))

    @property
    def needs_ranking(self) -> bool:
        return 0 < self.spare_bits < 4 * sum(self._narrow_units.values())

    @property
    def needs_data(self) -> bool:
        return self.stats_level > StatsLevel.NONE or self.needs_ranking or self.pruning is not None

    @property
    def treatment(self) -> str:
        """What is done to the model, in the words of its card."""
        return "quantized" if not self.pruning else "pruned" + " and quantized" * bool(self.schemes)

    @property
    def loading_fault(self) -> LoadingFault | None:
        return loading_fault(self.spec, self.schemes, self.kv_scales)

    @property
    def loads_in(self) -> dict[str, str]:
        return where_it_loads(self.spec, self.schemes, self.kv_scales)

    @property
    def floats(self) -> dict[str, str]:
        """By module, why each matrix that the general path cannot quantize stays in float."""
        odd = (p.name for site in misfits(self.spec) for p in site.projections)
        unfit = {
            name: "no group size divides the inputs" for name in odd if name not in self.schemes
        }
        return {**self.spec.floats, **unfit}

    def scheme(self, site: Site) -> Scheme | None:
        """The scheme that all of the site's quantized layers share."""
        return next(
            (self.schemes[p.name] for p in site.projections if p.name in self.schemes), None
        )

    def size(self, site: Site) -> int:
        return sum(p.inputs * p.outputs for p in site.projections if p.name in self.schemes)

    @property
    def bits(self) -> int:
        """The total over all quantized weights, without scales and zero points."""
        return sum(s.bits * self.size(site) for site in self.spec.sites if (s := self.scheme(site)))

    @property
    def mean_bits(self) -> float | None:
        weights = sum(map(self.size, self.spec.sites))
        return self.bits / weights if weights else None

    def spend(self, divergence: Mapping[str, float]) -> "Plan":
        """Greedily raise to 8 bits the sites with most KL for their size, while bits are spare."""
        sizes, spare, raised = self._narrow_units, self.spare_bits, set()
        for unit in sorted(sizes, key=lambda unit: -divergence.get(unit, 0) / sizes[unit]):
            if 4 * sizes[unit] <= spare:
                spare -= 4 * sizes[unit]
                raised.add(unit)
        schemes = dict(self.schemes)
        for site in (site for site in self.spec.sites if site.unit in raised):
            for name in (p.name for p in site.projections if p.name in schemes):
                # vLLM's kernels take 8 bits only without zero points.
                schemes[name] = replace(schemes[name], bits=8, symmetric=True)
        return replace(self, schemes=schemes, spare_bits=0)

    @property
    def _narrow_units(self) -> Counter[str]:
        """The sizes of what has 4 bits, by `Site.unit`."""
        sizes: Counter[str] = Counter()
        for site in self.spec.sites:
            if (scheme := self.scheme(site)) and scheme.bits == 4:
                sizes[site.unit] += self.size(site)
        return sizes


def _unscalable(sublayer: Sublayer) -> list[str]:
    """The sites that have nowhere to fold channel scales. One expert stands for all."""
    sites = sublayer.block.calibrated
    pooled = {layer.name for site in sites if site.pooled for layer in site.projections}
    own = [site for site in sites if site.pooled or site.projections[0].name not in pooled]
    by_unit = {(site.unit, site.pooled): site for site in own}
    return [site.unit for site in by_unit.values() if not sublayer.fold_target(site)]


def _check_general(model: GeneralModel, recipe: RecipeSettings) -> None:
    if any(isinstance(step, Prune) for step in recipe.passes):
        raise model.refuse("The pass prune")
    if recipe.kv_cache:
        raise model.refuse("Calibrating the KV cache (--kv fp8)")
    if not recipe.scheme and not recipe.overrides:
        raise QuantkitError("The recipe has no scheme, so it would quantize nothing. Give it one.")
    # With FP8, transformers lets float tensors through its conversions.
    if model.spec.unloadable and not (recipe.scheme and recipe.scheme.type == "float"):
        raise QuantkitError(
            f"transformers could not load {name_some(model.spec.unloadable)} from a checkpoint of "
            "integer codes, since it converts that tensor as it reads it. Use the recipe fp8."
        )
    if not model.spec.sites:
        raise QuantkitError(
            f"No layer of {model.source.name} can be quantized, so use it in float. "
            f"{'; '.join(describe_floats(model.spec.floats))}."
        )


def make_plan(model: Model, recipe: RecipeSettings) -> Plan:
    spec = model.spec
    if not model.checkpoint.is_original:
        raise QuantkitError(
            f"{model.source.name} is already quantized. Give the float model that it was made from."
        )
    if isinstance(model, GeneralModel):
        _check_general(model, recipe)
    elif recipe.kv_cache and not spec.attentions:
        raise QuantkitError(
            f"{model.source.name} has no attention, and so no KV cache to calibrate. Leave out "
            "--kv, and `kv_cache` in a recipe."
        )
    stages = [step.stage for step in recipe.passes]
    passes = recipe.passes if Stage.ROUND in stages else (*recipe.passes, Rtn())
    pruning = None
    if isinstance(passes[0], Prune):
        pruning = PrunedShape(passes[0], spec, channel_group(spec, recipe))
        spec, passes = pruning.spec(model.source.config), passes[1:]
    schemes = assign_schemes(spec, recipe) | table_schemes(model, recipe)
    plan = Plan(spec, passes, schemes, recipe.kv_cache is not None, pruning)
    if recipe.mean_bits:
        spare = recipe.mean_bits * sum(map(plan.size, spec.sites)) - plan.bits
        if spare < 0:
            raise QuantkitError(
                f"The recipe's 8-bit sites already make a mean of {plan.mean_bits:.2f} bits. "
                "Raise --bits, or remove an override."
            )
        plan = replace(plan, spare_bits=spare)
    if model.is_general:  # where its scales go is found as it is calibrated
        _log.info(f"transformers will run the layers one at a time, since {model.reason}.")
        for line in describe_floats(plan.floats):
            _log.info(f"Left in float: {line}.")
    elif Stage.SCALE in stages and (
        unscaled := [name for sublayer in spec.sublayers for name in _unscalable(sublayer)]
    ):
        _log.info(f"{name_some(unscaled)} get no channel scales: nothing before them can take one.")
    if plan.loading_fault:
        _log.warning(plan.loading_fault.advice)
    return plan


def allocate_bits(model: Model, plan: Plan, calibration: Calibration, seed: int) -> Plan:
    """Mixed precision: give 8 bits to the sites whose plain rounding would cost the most KL."""
    if not plan.needs_ranking:
        return plan.spend({})
    rows, workspace, group, progress = calibration

    def rounding_error(projection: Projection, weight: Tensor) -> Tensor:
        scheme = plan.schemes.get(projection.name)
        if scheme is None:
            return torch.zeros_like(weight)
        return Grid.covering(weight, scheme, torch.float32).error(weight).flatten(1)

    def measure() -> dict[str, float]:
        if isinstance(model, GeneralModel):
            return measure_general_sensitivity(
                model, rows, rounding_error, seed, group.device, progress
            )
        return measure_sensitivity(
            model, rows, rounding_error, seed, workspace.folder, group.device, progress
        )

    spent = plan.spend(group.on_driver(workspace.once, "ranking", measure))
    if group.is_driver and spent.loading_fault and not plan.loading_fault:
        _log.warning(spent.loading_fault.advice)
    return spent

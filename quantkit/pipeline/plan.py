"""A recipe fitted to one model. It needs no weights."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from quantkit.calibration.statistics import StatsLevel
from quantkit.errors import QuantkitError
from quantkit.formats.weight import Scheme
from quantkit.models.general.model import GeneralModel
from quantkit.models.in_transformers import LoadingFault, loading_fault
from quantkit.models.layers import Site
from quantkit.models.loading import where_it_loads
from quantkit.models.model import Model
from quantkit.models.spec import ModelSpec, Sublayer
from quantkit.passes.base import Pass, Stage
from quantkit.passes.prune import Prune
from quantkit.passes.rounding import Rtn, TwoSided
from quantkit.phrases import describe_floats, name_some
from quantkit.pipeline.budget import Budget, make_budget
from quantkit.pipeline.pruned_shape import PrunedShape
from quantkit.pipeline.schemes import assign_schemes, channel_group, misfits
from quantkit.pipeline.tables import table_layers, table_schemes
from quantkit.recipe import RecipeSettings

_log = logging.getLogger(__name__)
_LEAST_GRADIENT_TOKENS = 4096


@dataclass(frozen=True)
class Plan:
    spec: ModelSpec
    passes: tuple[Pass, ...]  # the last one rounds
    schemes: Mapping[str, Scheme]  # by module, with any tables and head; the rest stay in float
    kv_scales: bool = False
    pruning: PrunedShape | None = None  # it comes first, so `spec` is that of the pruned model
    budget: Budget | None = None  # what is still to choose among the `schemes`

    @cached_property
    def stats_level(self) -> StatsLevel:
        """What calibration must gather."""
        ranges = self.kv_scales or any(s.activations == "static" for s in self.schemes.values())
        least = StatsLevel.RANGES if ranges else StatsLevel.NONE
        return max(least, *(step.stats_level for step in self.passes))

    @property
    def needs_ranking(self) -> bool:
        return self.budget is not None and self.budget.has_choice

    @property
    def two_sided(self) -> TwoSided | None:
        return next((step for step in self.passes if isinstance(step, TwoSided)), None)

    def gradient_tokens(self, tokens: int) -> int:
        """How many of the samples' `tokens` the backward pass takes."""
        share = self.two_sided.gradient_share if self.two_sided else 0
        least = _LEAST_GRADIENT_TOKENS if self.two_sided or self.needs_ranking else 0
        return min(tokens, max(least, round(share * tokens)))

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

    @property
    def widths(self) -> dict[str, dict[str, int]]:
        """For each table, and each kind of site: how many have each scheme."""
        tables = {x.name: self.schemes.get(x.name) for x in table_layers(self.spec)}
        names = {
            self.spec.embedding.tokens.name: "embedding",
            self.spec.head.projection.name: "head",
        }
        if self.spec.tied:
            names[self.spec.head.projection.name] = "embedding and head"
        units = {site.unit: self.scheme(site) for site in self.spec.sites}
        kinds: dict[str, Counter[str]] = {}
        for name, scheme in (units | tables).items():
            kind = names.get(name, name.rpartition(".")[2])
            kinds.setdefault(kind, Counter())[scheme.number.name if scheme else "float"] += 1
        return {kind: dict(sorted(counts.items())) for kind, counts in kinds.items()}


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
    budget = make_budget(model, spec, recipe, schemes)
    plan = Plan(spec, passes, schemes, recipe.kv_cache is not None, pruning, budget)
    if model.is_general:  # where its scales go is found as it is calibrated
        _log.info(f"transformers will run the layers one at a time, since {model.reason}.")
        for line in describe_floats(plan.floats):
            _log.info(f"Left in float: {line}.")
    elif Stage.SCALE in stages and (
        unscaled := [name for sublayer in spec.sublayers for name in _unscalable(sublayer)]
    ):
        _log.info(f"{name_some(unscaled)} get no channel scales: nothing before them can take one.")
    return plan

"""A recipe fitted to one model, from its config alone."""

import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

from quantkit.calibration.statistics import Detail
from quantkit.errors import QuantkitError
from quantkit.formats.coding import HEAD
from quantkit.formats.weight import Scheme
from quantkit.models.model import Model
from quantkit.models.spec import ModelSpec, Site
from quantkit.passes.base import Pass, Stage
from quantkit.passes.fold import RowFold
from quantkit.passes.prune import Prune
from quantkit.passes.rounding import Rtn
from quantkit.phrases import name_some
from quantkit.pipeline.cut import Cut
from quantkit.recipe import RecipeSettings, SchemeSettings

_log = logging.getLogger(__name__)
_GROUP_SIZES = (128, 64, 32)


@dataclass(frozen=True)
class Plan:
    spec: ModelSpec
    passes: tuple[Pass, ...]  # the last one rounds
    schemes: Mapping[str, Scheme]  # by module; the rest stay in float
    kv_scales: bool
    spare_bits: float  # still to be spent on raising 4-bit sites to 8
    cut: Cut | None = None  # made first; `spec` is what it leaves

    @property
    def detail(self) -> Detail:
        """What the walk must gather."""
        ranges = self.kv_scales or any(s.activations == "static" for s in self.schemes.values())
        least = Detail.RANGES if ranges else Detail.NONE
        return max(least, *(step.detail for step in self.passes))

    @property
    def needs_ranking(self) -> bool:
        return 0 < self.spare_bits < 4 * sum(map(self.size, self._narrow_sites))

    @property
    def needs_data(self) -> bool:
        return self.detail > Detail.NONE or self.needs_ranking or self.cut is not None

    @property
    def treatment(self) -> str:
        """For people."""
        return "quantized" if not self.cut else "pruned" + " and quantized" * bool(self.schemes)

    def scheme(self, site: Site) -> Scheme | None:
        """The one that all of the site's quantized layers share."""
        return next(
            (self.schemes[p.name] for p in site.projections if p.name in self.schemes), None
        )

    def size(self, site: Site) -> int:
        return sum(p.inputs * p.outputs for p in site.projections if p.name in self.schemes)

    @property
    def bits(self) -> int:
        """Of all the codes together."""
        return sum(s.bits * self.size(site) for site in self.spec.sites if (s := self.scheme(site)))

    @property
    def mean_bits(self) -> float | None:
        return self.bits / sum(map(self.size, self.spec.sites)) if self.schemes else None

    def spend(self, divergence: Mapping[str, float]) -> "Plan":
        """Raise the sites that lose most for their size, as far as the spare bits go."""
        schemes, spare = dict(self.schemes), self.spare_bits
        for site in sorted(
            self._narrow_sites, key=lambda s: -divergence.get(s.name, 0) / self.size(s)
        ):
            if 4 * self.size(site) <= spare:
                spare -= 4 * self.size(site)
                for name in (p.name for p in site.projections if p.name in schemes):
                    # vLLM's kernels take 8 bits only without zero points.
                    schemes[name] = replace(schemes[name], bits=8, symmetric=True)
        return replace(self, schemes=schemes, spare_bits=0)

    @property
    def _narrow_sites(self) -> list[Site]:
        return [site for site in self.spec.sites if (s := self.scheme(site)) and s.bits == 4]


def _matches(pattern: str, name: str) -> bool:
    """A glob matches any run of a name's dotted parts. A regular expression matches its start."""
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")
    try:
        return bool(re.match(pattern[3:], name))
    except re.error as error:
        raise QuantkitError(f"The pattern {pattern!r} is not valid: {error}. Mend it.") from None


def _select(spec: ModelSpec, patterns: Iterable[str], key: str) -> set[str]:
    """The modules that the patterns name, by their own name or their site's."""
    names = {p.name: site.name for site in spec.sites for p in site.projections}
    selected: set[str] = set()
    for pattern in patterns:
        found = {n for n, site in names.items() if _matches(pattern, n) or _matches(pattern, site)}
        # The head always stays in float, but recipes written for other tools say so.
        if not found and not (key == "ignore" and _matches(pattern, HEAD)):
            known = [*names, *names.values(), *{name.rpartition(".")[2] for name in names}]
            [nearest] = get_close_matches(pattern, known, 1, 0)
            raise QuantkitError(
                f"The pattern {pattern!r} under `{key}` matches no linear layer of this model. "
                f"Mend or remove it; the nearest name is {nearest}."
            )
        selected |= found
    return selected


def _names(sites: Sequence[Site]) -> str:
    return name_some([site.name for site in sites])


def _fitting(sites: Sequence[Site]) -> list[int]:
    return [n for n in _GROUP_SIZES if not any(site.inputs % n for site in sites)]


def _fit(settings: SchemeSettings, sites: list[Site]) -> Scheme:
    size = "row" if settings.by_row else settings.group_size
    fitting = _fitting(sites)
    if size == "auto":
        size = fitting[0] if fitting else _GROUP_SIZES[-1]
    group_size = size if isinstance(size, int) else None
    if misfits := [site for site in sites if group_size and site.inputs % group_size]:
        alike = [site for site in misfits if site.inputs == misfits[0].inputs]
        fix = f"Set --group-size to {' or '.join(map(str, fitting))}, which fits every layer."
        raise QuantkitError(
            f"The group size {size} does not divide the {alike[0].inputs} inputs of "
            f"{_names(alike)}. "
            + (fix if fitting else "No size does: set `group_size: row` in a recipe file.")
        )
    return Scheme(
        settings.bits, settings.type, settings.symmetric, group_size, settings.activations
    )


def _assign(spec: ModelSpec, recipe: RecipeSettings) -> dict[str, Scheme]:
    ignored = _select(spec, recipe.ignore, "ignore")
    chosen = dict.fromkeys(spec.sites, recipe.scheme)
    for override in recipe.overrides:
        selected = _select(spec, override.sites, "sites")
        sites = [site for site in spec.sites if any(p.name in selected for p in site.projections)]
        chosen |= dict.fromkeys(sites, override.scheme)
        if partly := [s for s in sites if any(p.name not in selected for p in s.projections)]:
            _log.warning(
                f"An override names only part of {_names(partly)}. "
                "Servers fuse the layers of a site, so it applies to all of them."
            )
    wanted: dict[SchemeSettings, list[Site]] = {}
    for site, settings in chosen.items():
        if settings and any(p.name not in ignored for p in site.projections):
            wanted.setdefault(settings, []).append(site)
    schemes: dict[str, Scheme] = {}
    split = []
    for settings, sites in wanted.items():
        scheme = _fit(settings, sites)
        schemes |= {p.name: scheme for s in sites for p in s.projections if p.name not in ignored}
        split += [site for site in sites if any(p.name in ignored for p in site.projections)]
    if split:
        _log.warning(
            f"`ignore` leaves only part of {_names(split)} in float. vLLM and other servers "
            "fuse q/k/v and gate/up, and will refuse this checkpoint. Ignore the whole site."
        )
    if (recipe.scheme or recipe.overrides) and not schemes:
        raise QuantkitError(
            "`ignore` matches every layer, so nothing would be quantized. Narrow it."
        )
    return schemes


def _channel_group(spec: ModelSpec, recipe: RecipeSettings) -> int:
    """What the MLP's width must stay a multiple of, for the recipe's groups or later ones."""
    schemes = (recipe.scheme, *(override.scheme for override in recipe.overrides))
    sizes = [scheme.group_size for scheme in schemes if scheme] or ["auto"]
    usual = max(_fitting(spec.sites), default=_GROUP_SIZES[-1])
    return math.lcm(*(size if isinstance(size, int) else usual for size in sizes))


def make_plan(model: Model, recipe: RecipeSettings) -> Plan:
    spec = model.spec
    if model.source.config.get("quantization_config"):
        raise QuantkitError(
            f"{model.source.name} is already quantized. Give the float model that it was made from."
        )
    stages = [step.stage for step in recipe.passes]
    passes = recipe.passes if Stage.ROUND in stages else (*recipe.passes, Rtn())
    cut = None
    if isinstance(passes[0], Prune):
        cut = Cut.fit(passes[0], spec, _channel_group(spec, recipe))
        spec, passes = cut.spec(model.source.config), passes[1:]
    plan = Plan(spec, passes, _assign(spec, recipe), recipe.kv_cache is not None, 0, cut)
    if recipe.mean_bits:
        spare = recipe.mean_bits * sum(map(plan.size, spec.sites)) - plan.bits
        if spare < 0:
            raise QuantkitError(
                f"The recipe's 8-bit sites already make a mean of {plan.mean_bits:.2f} bits. "
                "Raise --bits, or remove an override."
            )
        plan = replace(plan, spare_bits=spare)
    unscaled = [sub.linear_out for sub in spec.sublayers if not RowFold.possible(sub)]
    if Stage.SCALE in stages and unscaled:
        _log.info(f"{_names(unscaled)} get no channel scales: none can pass the activation.")
    if spec.family == "gpt2" and plan.schemes:
        _log.warning(
            "Stock transformers cannot load a quantized GPT-2: it silently gives packed layers "
            "random weights. Run this checkpoint with quantkit, or write plain weights for other "
            "tools with `quantkit export --format dense`."
        )
    return plan

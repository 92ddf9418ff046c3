"""Which scheme a recipe gives each linear layer of a model."""

import logging
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import product, starmap

from quantkit.errors import QuantkitError
from quantkit.formats.coding import HEAD
from quantkit.formats.k_quants import K_QUANTS, SUPER_BLOCK
from quantkit.formats.weight import NVFP4_GROUP, Scheme
from quantkit.models.general.model import GeneralSpec
from quantkit.models.layers import Site
from quantkit.models.spec import ModelSpec
from quantkit.passes.scheme import SchemeSettings
from quantkit.phrases import name_some
from quantkit.recipe import RecipeSettings

_log = logging.getLogger(__name__)
_GROUP_SIZES = (128, 64, 32)
_WIDEST_GROUP = {2: 32, 3: 64}  # by bits, for `auto`: few codes cannot span a wide range


def _matches(pattern: str, name: str) -> bool:
    """A glob matches any run of a name's dotted parts. A regular expression matches its start."""
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")
    try:
        return bool(re.match(pattern[3:], name))
    except re.error as error:
        raise QuantkitError(f"The pattern {pattern!r} is not valid: {error}. Mend it.") from None


def is_ignored(recipe: RecipeSettings, *names: str) -> bool:
    """For a module that is in no site, and goes by any of these names."""
    return any(_matches(pattern, name) for pattern in recipe.ignore for name in names)


def overridden_sites(spec: ModelSpec, recipe: RecipeSettings) -> set[str]:
    """By `Site.unit`."""
    patterns = [pattern for override in recipe.overrides for pattern in override.sites]
    names = {site: (site.name, *(p.name for p in site.projections)) for site in spec.sites}
    return {x.unit for x in spec.sites if any(starmap(_matches, product(patterns, names[x])))}


def _select(spec: ModelSpec, patterns: Iterable[str], key: str) -> set[str]:
    """The modules that the patterns name, by their own name or their site's."""
    names = {p.name: site.name for site in spec.sites for p in site.projections}
    # These are in no site, but ignoring them keeps `--size` away, and other tools' recipes do it.
    floats = [HEAD, *(x.name for x in spec.tables), *(p.name for p in spec.float_layers)]
    floats += spec.floats
    selected: set[str] = set()
    for pattern in patterns:
        found = {n for n, site in names.items() if _matches(pattern, n) or _matches(pattern, site)}
        if not found and not (key == "ignore" and any(_matches(pattern, n) for n in floats)):
            known = [*names, *names.values(), *{name.rpartition(".")[2] for name in names}]
            [nearest] = get_close_matches(pattern, known, 1, 0)
            raise QuantkitError(
                f"The pattern {pattern!r} under `{key}` matches no linear layer of this model. "
                f"Mend or remove it; the nearest name is {nearest}."
            )
        selected |= found
    return _with_fellow_experts(spec, selected, key)


def _with_fellow_experts(spec: ModelSpec, selected: set[str], key: str) -> set[str]:
    units: dict[str, set[str]] = {}
    for site in (site for site in spec.sites if site.experts):
        units.setdefault(site.unit, set()).update(p.name for p in site.projections)
    for unit, modules in units.items():
        if modules & selected and modules - selected:
            _log.warning(
                f"`{key}` names only part of {unit}. Servers take one scheme "
                "for all of a layer's experts, so it applies to all of them."
            )
            selected |= modules
    return selected


def _names(sites: Sequence[Site]) -> str:
    return name_some(list(dict.fromkeys(site.unit for site in sites)))


def _fitting(sites: Sequence[Site]) -> list[int]:
    return [n for n in _GROUP_SIZES if not any(site.inputs % n for site in sites)]


def misfits(spec: ModelSpec) -> list[Site]:
    """The general path's sites that no group divides, with their fellow experts.

    They stay in float. In a family, such a width is an error.
    """
    odd = {site.unit for site in spec.sites if site.inputs % _GROUP_SIZES[-1]}
    return [site for site in spec.sites if site.unit in odd and isinstance(spec, GeneralSpec)]


def _has_groups(settings: SchemeSettings) -> bool:
    return not settings.by_row and settings.group_size != "row"


def _group_size(settings: SchemeSettings, fitting: Sequence[int]) -> int | None:
    if not _has_groups(settings):
        return None
    if isinstance(settings.group_size, int):
        return settings.group_size
    if settings.is_fp4:
        return NVFP4_GROUP
    widest = _WIDEST_GROUP.get(settings.bits, _GROUP_SIZES[0])
    return next((size for size in fitting if size <= widest), _GROUP_SIZES[-1])


def _fit_k_quant(settings: SchemeSettings, sites: Sequence[Site]) -> Scheme:
    """Other widths take the nearest of llama.cpp's types whose blocks have 32 weights."""
    wanted, bits = K_QUANTS[settings.bits], {5: 5, 6: 8}.get(settings.bits, 4)
    if not any(site.inputs % SUPER_BLOCK for site in sites):
        return wanted
    if odd := [site for site in sites if site.inputs % _GROUP_SIZES[-1]]:
        raise QuantkitError(
            f"None of llama.cpp's blocks divides the {odd[0].inputs} inputs of {_names(odd)}. "
            "Put them under `ignore` in a recipe file."
        )
    _log.info(
        f"{wanted} needs inputs that {SUPER_BLOCK} divides, so {_names(sites)} will be Q{bits}_0."
    )
    return Scheme(bits, group_size=_GROUP_SIZES[-1])


def fit_scheme(settings: SchemeSettings, sites: Sequence[Site]) -> Scheme:
    """The one scheme that these settings give to all these sites."""
    if settings.is_k_quant:
        return _fit_k_quant(settings, sites)
    fitting = _fitting(sites)
    size = _group_size(settings, fitting)
    if odd := [site for site in sites if size and site.inputs % size]:
        alike = [site for site in odd if site.inputs == odd[0].inputs]
        if not settings.any_group:
            fix = "Put them under `ignore` in a recipe file, or use the recipe fp8."
        elif fitting:
            fix = f"Set --group-size to {' or '.join(map(str, fitting))}, which fits every layer."
        else:
            fix = "No size does: set `group_size: row` in a recipe file."
        raise QuantkitError(
            f"The group size {size} does not divide the {alike[0].inputs} inputs of "
            f"{_names(alike)}. {fix}"
        )
    scheme = Scheme(settings.bits, settings.type, settings.symmetric, size, settings.activations)
    if size and settings.group_size == "block":
        # A site is rounded as one matrix, and none of its blocks may lie across two layers.
        heights = (p.outputs for site in sites for p in site.projections[:-1] if not p.sensitive)
        return replace(scheme, block_rows=math.gcd(size, *heights))
    return scheme


def assign_schemes(spec: ModelSpec, recipe: RecipeSettings) -> dict[str, Scheme]:
    """By module. Those that it leaves out stay in float."""
    ignored = _select(spec, recipe.ignore, "ignore")
    sensitive = {layer.name for layer in spec.site_projections if layer.sensitive}
    floats = ignored | sensitive
    # Neither transformers nor most of vLLM's kernels take experts with zero points.
    for_experts = recipe.scheme and recipe.scheme.model_copy(update={"symmetric": True})
    chosen = {site: for_experts if site.experts else recipe.scheme for site in spec.sites}
    for override in recipe.overrides:
        selected = _select(spec, override.sites, "sites")
        sites = [site for site in spec.sites if any(p.name in selected for p in site.projections)]
        chosen |= dict.fromkeys(sites, override.scheme)
        if partly := [s for s in sites if {p.name for p in s.projections} - selected - sensitive]:
            _log.warning(
                f"An override names only part of {_names(partly)}. "
                "Servers fuse the layers of a site, so it applies to all of them."
            )
    if for_experts != recipe.scheme and any(s.experts and chosen[s] is for_experts for s in chosen):
        _log.info(
            "Routed experts get no zero points, which other runtimes cannot load. "
            "To give them some, name `experts` in an override."
        )
    chosen |= {site: None for site in misfits(spec) if (x := chosen[site]) and _has_groups(x)}
    wanted: dict[tuple[SchemeSettings, bool], list[Site]] = {}
    for site, settings in chosen.items():
        if settings and any(p.name not in floats for p in site.projections):
            misfit = settings.is_k_quant and site.inputs % SUPER_BLOCK != 0
            wanted.setdefault((settings, misfit), []).append(site)
    schemes: dict[str, Scheme] = {}
    split = []
    for (settings, _), sites in wanted.items():
        if settings.is_k_quant and isinstance(spec, GeneralSpec):
            raise QuantkitError(
                f"K-quants are for GGUF, which quantkit cannot write for {spec.family} on "
                "transformers. Use the recipe int4."
            )
        scheme = fit_scheme(settings, sites)
        schemes |= {p.name: scheme for s in sites for p in s.projections if p.name not in floats}
        split += [s for s in sites if ignored & {p.name for p in s.projections if not p.sensitive}]
    if split:
        _log.warning(
            f"`ignore` leaves only part of {_names(split)} in float. vLLM and other servers "
            "fuse q/k/v and gate/up, and will refuse this checkpoint. Ignore the whole site."
        )
    if (recipe.scheme or recipe.overrides) and not schemes:
        raise QuantkitError(
            "`ignore` matches every layer, so nothing would be quantized. Narrow it."
            if recipe.ignore
            else f"No group size divides the inputs of {_names(spec.sites)}, so nothing would be "
            "quantized. Set `group_size: row` in a recipe file."
        )
    return schemes


def channel_group(spec: ModelSpec, recipe: RecipeSettings) -> int:
    """What the MLP's width must stay a multiple of, for the recipe's groups or later ones."""
    schemes = (recipe.scheme, *(override.scheme for override in recipe.overrides))
    sizes = [scheme.group_size for scheme in schemes if scheme] or ["auto"]
    usual = max(_fitting(spec.sites), default=_GROUP_SIZES[-1])
    return math.lcm(*(size if isinstance(size, int) else usual for size in sizes))

"""Mixed precision: what may take which widths, and the choice that loses least within a limit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from statistics import median
from typing import NamedTuple

from quantkit.formats.coding import HEAD
from quantkit.formats.layouts import stored_bytes
from quantkit.formats.weight import Scheme
from quantkit.models.layers import Projection, Site
from quantkit.models.model import Model
from quantkit.models.spec import ModelSpec
from quantkit.passes.scheme import SchemeSettings
from quantkit.pipeline.schemes import fit_scheme, is_ignored, overridden_sites
from quantkit.pipeline.tables import table_layers
from quantkit.recipe import RecipeSettings

# Until it is measured: a weight's sensitivity, against that of one in a dense layer.
_ASSUMED = {"dense": 1.0, "expert": 0.3, "embedding": 0.5, "head": 4.0}


class Option(NamedTuple):
    scheme: Scheme | None  # None is float
    cost: int  # in bytes under a size, and in bits of codes under a mean


@dataclass(frozen=True)
class Unit:
    """Layers that must share a scheme: a site, all of a layer's experts, or a table."""

    name: str
    layers: tuple[Projection, ...]
    kind: str  # a key of _ASSUMED
    options: tuple[Option, ...]  # from the cheapest

    @property
    def is_table(self) -> bool:
        return self.kind in ("embedding", "head")

    @property
    def assumed_noise(self) -> float:
        return _ASSUMED[self.kind] * sum(layer.inputs * layer.outputs for layer in self.layers)


def _loss(option: Option, noise: float) -> float:
    return noise / ((1 << option.scheme.bits) - 1) ** 2 if option.scheme else 0.0


class _Upgrade(NamedTuple):
    unit: str
    pick: int  # the index among the unit's options of the one that it leads to
    gain: float
    cost: int


def _upgrades(units: Sequence[Unit], noise: Mapping[str, float]) -> list[_Upgrade]:
    """With most gain for their cost first. Each bit gains less than the one before it."""
    upgrades = [
        _Upgrade(
            unit.name,
            index,
            _loss(a, noise[unit.name]) - _loss(b, noise[unit.name]),
            b.cost - a.cost,
        )
        for unit in units
        for index, (a, b) in enumerate(pairwise(unit.options), 1)
    ]
    return sorted(upgrades, key=lambda upgrade: (-upgrade.gain / upgrade.cost, upgrade.pick))


@dataclass(frozen=True)
class Budget:
    units: tuple[Unit, ...]
    size: int | None  # of the weight files
    mean_bits: float | None  # of the sites' codes

    @property
    def has_choice(self) -> bool:
        return any(len(unit.options) > 1 for unit in self.units)

    def schemes(self, picks: Mapping[str, int]) -> dict[str, Scheme | None]:
        """By module, given the index of each unit's option. The default is the cheapest."""
        chosen = ((unit, unit.options[picks.get(unit.name, 0)]) for unit in self.units)
        return {layer.name: option.scheme for unit, option in chosen for layer in unit.layers}

    def with_assumed(self, measured: Mapping[str, float]) -> dict[str, float]:
        """Every unit's noise. One that was not measured is as sensitive as the median one."""
        ratios = [measured[x.name] / x.assumed_noise for x in self.units if x.name in measured]
        typical = median(ratios or [0]) or 1
        return {x.name: measured.get(x.name, typical * x.assumed_noise) for x in self.units}

    def choose(self, noise: Mapping[str, float], spare: float) -> dict[str, int]:
        """The options with the least loss, for `spare` more than the cheapest options cost."""
        return min(self._candidates(noise, spare), key=lambda pair: pair[0])[1]

    def _candidates(
        self, noise: Mapping[str, float], spare: float
    ) -> Iterator[tuple[float, dict[str, int]]]:
        """Sites are many and small, and go greedily. Tables are too large, so all are tried."""
        tables = [unit for unit in self.units if unit.is_table]
        upgrades = _upgrades([unit for unit in self.units if not unit.is_table], noise)
        for chosen in product(*(enumerate(table.options) for table in tables)):
            picks, loss, left = {}, 0.0, spare
            for table, (index, option) in zip(tables, chosen, strict=True):
                picks[table.name] = index
                loss += _loss(option, noise[table.name])
                left -= option.cost - table.options[0].cost
            if left < 0:
                continue
            for upgrade in upgrades:
                if upgrade.cost <= left and picks.get(upgrade.unit, 0) == upgrade.pick - 1:
                    picks[upgrade.unit] = upgrade.pick
                    loss, left = loss - upgrade.gain, left - upgrade.cost
            yield loss, picks


def _at_width(settings: SchemeSettings, bits: int, symmetric: bool) -> SchemeSettings:
    # vLLM's kernels take 8 bits, experts and tables only without zero points.
    symmetric = symmetric or settings.symmetric or bits == 8
    return settings.model_copy(update={"bits": bits, "symmetric": symmetric})


def make_budget(
    model: Model, spec: ModelSpec, recipe: RecipeSettings, schemes: Mapping[str, Scheme]
) -> Budget | None:
    """`schemes` are the recipe's. What it overrides, ignores or gives its own key stays so."""
    if not (settings := recipe.scheme) or not (recipe.size or recipe.mean_bits):
        return None

    def unit(name: str, layers: Sequence[Projection], kind: str, *fitted: Scheme | None) -> Unit:
        def cost(scheme: Scheme | None, layer: Projection) -> int:
            if scheme and not recipe.size:
                return scheme.bits * layer.outputs * layer.inputs
            return stored_bytes(scheme, layer.outputs, layer.inputs, spec.dtype)

        options: list[Option] = []
        for each in (Option(x, sum(cost(x, layer) for layer in layers)) for x in fitted):
            # Smaller groups can make fewer bits cost as much as more.
            options = [*(other for other in options if other.cost < each.cost), each]
        return Unit(name, tuple(layers), kind, tuple(options))

    def fit(sites: Sequence[Site], symmetric: bool) -> list[Scheme]:
        return [fit_scheme(_at_width(settings, x, symmetric), sites) for x in recipe.choices]

    pinned, layers = overridden_sites(spec, recipe), dict[tuple[str, bool], list[Projection]]()
    free = [
        site
        for site in spec.sites
        if site.unit not in pinned and any(layer.name in schemes for layer in site.projections)
    ]
    for site in free:
        coded = (layer for layer in site.projections if layer.name in schemes)
        layers.setdefault((site.unit, bool(site.experts)), []).extend(coded)
    # As in the recipe's own scheme, dense sites share a group size, and so do experts.
    fitted = {x: fit([site for site in free if bool(site.experts) == x], x) for x in (False, True)}
    units = [
        unit(name, own, "expert" if routed else "dense", *fitted[routed])
        for (name, routed), own in layers.items()
    ]
    for table in table_layers(spec) if recipe.size and not model.is_general else ():
        is_head = table == spec.head.projection
        if table.name not in schemes and not is_ignored(recipe, table.name, *[HEAD] * is_head):
            widths = fit([Site(table.name, (table,))], symmetric=True)
            units.append(
                unit(table.name, [table], "head" if is_head else "embedding", *widths, None)
            )
    return Budget(tuple(units), recipe.size, recipe.mean_bits)

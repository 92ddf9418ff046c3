"""The decoder layers that a forward pass showed, each as one sublayer with its sites."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from torch import nn

from quantkit.models.blocks.base import Block, OutputRows
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.general.experts import FusedExperts
from quantkit.models.general.names import Names
from quantkit.models.general.skeleton import Skeleton
from quantkit.models.general.watch import Watched
from quantkit.models.layers import Norm, Projection, Site
from quantkit.models.ops import Batch, Ops, T
from quantkit.models.sharding import Sharder
from quantkit.models.spec import Sublayer

FoldTarget = Norm | OutputRows
_FEWEST_OUTPUTS = 8  # a layer with fewer gives gates, and is too small to matter
_ROW_CANDIDATES = 3  # of the linear layers before a site, how many are tried for its scales
_ROUTER = "routers choose the experts"


@dataclass(frozen=True)
class DecoderLayer(Block):
    """It has no forward pass over `Ops`: transformers runs the `module` of this name."""

    module: str
    steps: tuple[Site | FusedExperts, ...]  # in the order that they run
    # By site, what may be able to take its channel scales. Only a trial on the weights can tell.
    candidates: Mapping[str, tuple[FoldTarget, ...]] = field(hash=False)
    last_sites: frozenset[str]  # those whose output may go to the residual stream
    mlps: tuple[Mlp, ...] = field(repr=False)  # of all its routed experts

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        return tuple(site for site in self.calibrated if not site.pooled)

    @cached_property
    def calibrated(self) -> tuple[Site, ...]:
        sites: list[Site] = []
        for step in self.steps:
            if isinstance(step, Site):
                sites.append(step)
                continue
            layers = tuple(layer for mlp in step.mlps for layer in mlp.gate_up.projections)
            sites.append(Site(step.mlps[0].down.unit, layers, pooled=True))
            sites += (site for mlp in step.mlps for site in (mlp.gate_up, mlp.down))
        return tuple(sites)

    @property
    def norms(self) -> tuple[Norm, ...]:
        found = (each for targets in self.candidates.values() for each in targets)
        return tuple({each.name: each for each in found if isinstance(each, Norm)}.values())

    def ends_branch(self, site: Site) -> bool:
        return site.name in self.last_sites

    def fold_target(self, site: Site) -> FoldTarget | None:
        """Only that of an expert is known without the weights."""
        return next((mlp.fold_target(site) for mlp in self.mlps if mlp.down is site), None)

    def forward(self, ops: Ops[T], x: T, batch: Batch[T]) -> T:
        raise NotImplementedError("only transformers can run this layer")

    def shard(self, sharder: Sharder) -> Self:
        raise NotImplementedError("only transformers can run this layer")


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _short_name(layers: Sequence[Projection]) -> str:
    """Such as qkv, gate_up or fc1."""
    words = [layer.name.rpartition(".")[2].removesuffix("_proj") for layer in layers]
    return ("" if all(len(word) == 1 for word in words) else "_").join(words)


class LayerFinder:
    """`floats` then gives, by module, why each of the layers' other matrices stays in float."""

    def __init__(
        self,
        skeleton: Skeleton,
        watched: Watched,
        names: Names,
        experts: Mapping[str, FusedExperts],
        width: int,
    ) -> None:
        self._skeleton, self._calls, self._names = skeleton, watched.calls, names
        self._experts, self._width, self._read = experts, width, watched.read
        self.floats: dict[str, str] = {}
        module = skeleton.module
        kept = *(module._keep_in_fp32_modules or ()), *(module._keep_in_fp32_modules_strict or ())
        self._exact = re.compile("|".join(rf"(^|\.){each}(\.|$)" for each in kept) or "$^")
        self.sublayers = tuple(map(self._sublayer, range(len(watched.layers)), watched.layers))

    @property
    def routers(self) -> tuple[str, ...]:
        return tuple(name for name, reason in self.floats.items() if reason is _ROUTER)

    def _sublayer(self, index: int, layer: str) -> Sublayer:
        own = dict(
            self._skeleton.modules[layer].named_modules(prefix=layer, remove_duplicate=False)
        )
        called = [name for name in self._calls if name in own and layer in self._calls[name].within]
        groups: dict[Hashable, list[str]] = {}
        for name in called:
            if name in self._experts:
                groups[name] = [name]
            elif name in self._skeleton.linears and not self._obstacle(name):
                groups.setdefault(self._calls[name].input, []).append(name)
        taken = {name for group in groups.values() for name in group}
        for name, module in own.items():
            if name not in taken and (reason := self._why_float(name, module)):
                self.floats[name] = reason

        steps: dict[str, Site | FusedExperts] = {}
        for group in groups.values():
            if group[0] in self._experts:
                steps[group[0]] = self._experts[group[0]]
                continue
            layers = tuple(self._skeleton.linears[name] for name in group)
            name = f"layers.{index}.{_short_name(layers)}"
            if name in steps:
                home = _parent(group[0]).removeprefix(layer)
                name = f"layers.{index}{home}.{_short_name(layers)}"
            steps[name] = Site(name, layers)
        sites = [step for step in steps.values() if isinstance(step, Site)]
        mlps = tuple(m for step in steps.values() if not isinstance(step, Site) for m in step.mlps)
        block = DecoderLayer(
            layer,
            tuple(steps.values()),
            {
                site.name: (*self._norms(site, called), *self._rows(site, sites[:place]))
                for place, site in enumerate(sites)
            },
            frozenset(site.name for site in sites if self._is_last(site, called)),
            mlps,
        )
        return Sublayer(f"layers.{index}.layer", index, None, block)

    def _obstacle(self, name: str) -> str | None:
        """What keeps a linear layer in float, although it is called."""
        projection, beside = self._skeleton.linears[name], self._skeleton.modules[_parent(name)]
        mixture = any("expert" in key for key, _ in beside.named_children())
        if f"{name}.weight" in self._skeleton.tied:
            return "the weight is shared with another module"
        if re.search(r"router|\.gate\.|\.wg$", name) or (mixture and name.endswith(".gate")):
            return _ROUTER
        if projection.outputs < _FEWEST_OUTPUTS:
            return f"there are fewer than {_FEWEST_OUTPUTS} outputs"
        if self._exact.search(name):
            return "transformers keeps the weight in float32"
        if not self._names.takes_codes(name, name):
            saved = self._names.saved(f"{name}.weight", (projection.outputs, projection.inputs))
            if not any(self._names.takes_codes(_parent(key), name) for key in saved):
                return "transformers rearranges the weight as it loads it"
        return None

    def _why_float(self, name: str, module: nn.Module) -> str | None:
        """None for a module that has no matrix, such as a norm or a convolution."""
        if name in self._skeleton.linears:
            if f"{name}.weight" in self._read:
                return self._obstacle(name) or "the model uses the weight, and not the layer"
            return self._obstacle(name) or "the model does not use the layer on text alone"
        matrices = [x for x in module.parameters(False) if x.dim() > 1 and sorted(x.shape)[-2] > 1]
        kind = type(module).__name__
        if not matrices or (isinstance(module, nn.Conv1d) and module.groups > 1):
            return None
        if "Router" in kind or "Gate" in kind.removeprefix("Gated") or name.endswith(".gate"):
            return _ROUTER if "Gated" not in kind else None
        if "Expert" in kind:
            return "transformers loads such experts only as float tensors"
        if isinstance(module, nn.Linear | nn.Embedding) or not any(module.children()):
            return f"compressed-tensors has no quantized {kind}"
        return None

    def _is_last(self, site: Site, called: Sequence[str]) -> bool:
        """Whether it gives the model's width, and no linear layer beside it runs later."""
        [layer, *others] = site.projections
        later = called[called.index(layer.name) + 1 :]
        beside = (
            x for x in later if x in self._skeleton.linears and _parent(x) == _parent(layer.name)
        )
        return layer.outputs == self._width and not others and not any(beside)

    def _norms(self, site: Site, called: Sequence[str]) -> Iterator[Norm]:
        """The modules with a gain for each channel whose output the site reads."""
        shapes, wanted = self._skeleton.shapes, self._calls[site.projections[0].name].input
        for name in (name for name in called if self._calls[name].output == wanted):
            tensors = [key for key in (f"{name}.weight", f"{name}.bias") if key in shapes]
            fits = all(shapes[x].shape == (site.inputs,) and self._writable(x) for x in tensors)
            if fits and f"{name}.weight" in tensors:
                for offset in 0.0, 1.0:
                    yield Norm(name, site.inputs, 0.0, centered=len(tensors) > 1, offset=offset)

    def _writable(self, name: str) -> bool:
        return (
            name not in self._skeleton.tied
            and (self._names.target(name) or (name, None))[1] is None
        )

    def _rows(self, site: Site, before: Sequence[Site]) -> Iterator[OutputRows]:
        """The last rows of the linear layers beside it, such as v or up, the latest first."""
        home = _parent(site.projections[0].name)
        earlier = [p for each in before for p in each.projections if _parent(p.name) == home]
        module: Any = self._skeleton.modules[home]
        shapes = [(1, 1, site.inputs)]
        group = getattr(module, "num_key_value_groups", 1)
        size = getattr(module, "v_head_dim", None) or getattr(module, "head_dim", None)
        if size and group > 1 and site.inputs % (group * size) == 0:
            shapes = [(site.inputs // (group * size), group, size)]
        for layer in earlier[: -_ROW_CANDIDATES - 1 : -1]:
            targets = (OutputRows(layer, shape) for shape in shapes)
            yield from (target for target in targets if target.count <= layer.outputs)

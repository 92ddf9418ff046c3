"""Output-side Hessians: how the model's KL divergence weighs errors in each site's outputs.

They are sums of g'g over the gradients g, in diagonal blocks, and they wait on disk.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor

from quantkit.formats.files import sync
from quantkit.kernels.products import add_gram_, mirror_
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.layers import Projection, Site, Table
from quantkit.models.spec import ModelSpec

BLOCK_ROWS = 1024
# How many ordinary tokens a sample's first one counts as. Every later token attends to it, and the
# layers that give it its huge activations are more brittle than their gradients show.
_FIRST_TOKEN_WEIGHTS = (30.0, 2000.0)


@cache
def _row_blocks(heights: tuple[int, ...], most: int) -> list[Tensor]:
    """Each has the same part of every layer, so that a channel's gate and up stay together."""
    count = -(-sum(heights) // most)
    ends = zip(accumulate(heights), heights, strict=True)
    parts = (torch.arange(end - height, end).tensor_split(count) for end, height in ends)
    return [torch.cat(block) for block in zip(*parts, strict=True)]


def row_blocks(site: Site) -> list[Tensor]:
    return _row_blocks(tuple(layer.outputs for layer in site.projections), BLOCK_ROWS)


def hessian_names(spec: ModelSpec) -> dict[Site, str]:
    """The sites that have one. A layer's experts write to one stream, so their `down` shares one.

    Their other sites see too few tokens for their own.
    """
    downs = {mlp.down for sublayer in spec.sublayers for mlp in sublayer.block.find(Mlp)}
    return {site: site.unit for site in spec.sites if not site.experts or site in downs}


def site_bytes(site: Site) -> int:
    return 4 * sum(len(block) ** 2 for block in row_blocks(site))


def fisher_bytes(spec: ModelSpec) -> int:
    """On disk."""
    sites = {name: site for site, name in hessian_names(spec).items()}.values()
    return sum(map(site_bytes, sites))


def held_bytes(spec: ModelSpec) -> int:
    """In memory, while they are summed. That is one sublayer's."""
    names = hessian_names(spec)
    held = ({names[x]: site_bytes(x) for x in each.sites if x in names} for each in spec.sublayers)
    return max(sum(each.values()) for each in held)


@dataclass(frozen=True)
class OutputHessian:
    rows: Tensor  # of the site's weight
    matrix: Tensor


class OutputHessians:
    def __init__(self, spec: ModelSpec, folder: Path) -> None:
        self._names, self._folder = hessian_names(spec), folder
        self._shared: dict[Path, dict[str, Tensor]] = {}  # the last that experts read, if any

    def path(self, site: Site) -> Path:
        return self._folder / f"{self._names[site]}.fisher"

    def read(self, site: Site, layers: Container[Projection]) -> list[OutputHessian]:
        """For the weight of these of the site's `layers`. Empty if no gradient reached it."""
        if site not in self._names or not self.path(site).exists():
            return []
        kept = torch.cat([torch.full((x.outputs,), x in layers) for x in site.projections])
        path, places = self.path(site), kept.cumsum(0) - 1
        stored = self._shared.get(path) or load(path.read_bytes())
        self._shared = {path: stored} if site.experts else {}
        return [
            OutputHessian(places[block[own]], stored[str(number)][own][:, own])
            for number, block in enumerate(row_blocks(site))
            if (own := kept[block]).any()
        ]


class FisherObserver(OutputHessians):
    def __init__(self, spec: ModelSpec, folder: Path) -> None:
        super().__init__(spec, folder)
        self._sites = {layer: site for site in self._names for layer in site.projections}
        self._homes = {site: each.name for each in spec.sublayers for site in each.sites}
        self._home = ""  # the sublayer whose sums are in memory
        self._waiting: dict[Projection, Tensor] = {}  # for the rest of their site
        self._sums: dict[Path, list[Tensor]] = {}
        # By site: the squared gradients of first tokens and of all, and how many there were.
        self._energies: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, 2))
        self.clear()

    def clear(self) -> None:
        for site in self._names:
            self.path(site).unlink(missing_ok=True)

    def lookup(self, table: Table, tokens: Tensor, gradient: Tensor, column: int) -> None:
        """A table's rows are too many, and each is read by too few tokens."""

    def linear(self, layer: Projection, x: Tensor, gradient: Tensor, first: Tensor) -> None:
        if (site := self._sites.get(layer)) is None:
            return
        if self._homes[site] != self._home:
            self._flush()
            self._home = self._homes[site]
        self._waiting[layer] = gradient
        if all(len(self._waiting.get(each, ())) == len(gradient) > 0 for each in site.projections):
            self._add(
                site, torch.cat([self._waiting.pop(each) for each in site.projections], 1), first
            )

    def _add(self, site: Site, gradient: Tensor, first: Tensor) -> None:
        energy = gradient.square().sum(1)
        if not site.experts and len(first) == len(energy):
            parts = energy[first], energy[~first]
            self._energies[site.name] += torch.tensor([[x.sum(), len(x)] for x in parts])
        # A few tokens have huge gradients. Halving the exponent keeps them from owning the sum.
        gradient = gradient.mul_(energy.clamp(min=1e-30).pow(-0.25)[:, None])
        if (path := self.path(site)) not in self._sums:
            self._sums[path] = [gradient.new_zeros(len(x), len(x)) for x in row_blocks(site)]
        for block, total in zip(row_blocks(site), self._sums[path], strict=True):
            add_gram_(total, gradient.index_select(1, block.to(gradient.device)))

    def finish(self) -> None:
        self._flush()
        for path in filter(Path.exists, {*map(self.path, self._names)}):
            sync(path)

    def _flush(self) -> None:
        """Add what is in memory to the files."""
        self._waiting.clear()  # what still waits is of a site, part of which got no gradient
        while self._sums:
            path, sums = self._sums.popitem()
            earlier = load(path.read_bytes()) if path.exists() else {}
            totals = {str(i): mirror_(x).cpu() + earlier.get(str(i), 0) for i, x in enumerate(sums)}
            path.write_bytes(save(totals))

    @property
    def first_token_weights(self) -> dict[str, float]:
        """By site, how much more its input Hessian should count the first token of a sample."""
        means = {name: sums[:, 0] / sums[:, 1] for name, sums in self._energies.items()}
        ratios = {name: (first / rest).nan_to_num(1) for name, (first, rest) in means.items()}
        return {name: float(ratio.clamp(*_FIRST_TOKEN_WEIGHTS)) for name, ratio in ratios.items()}

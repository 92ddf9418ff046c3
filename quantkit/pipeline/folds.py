"""Where a layer of the general path can take channel scales, found by trying each place.

A norm may also feed a router or the residual stream, and an activation or a clamp may lie between
two linear layers. Then the layer's results change, and the site goes without scales.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from quantkit.calibration.general.runner import GeneralRunner
from quantkit.models.blocks.base import OutputRows
from quantkit.models.general.layers import DecoderLayer, FoldTarget
from quantkit.models.general.watch import difference
from quantkit.models.layers import Site
from quantkit.models.weights import Linear, Weights
from quantkit.passes.fold import make_fold

_TOLERANCE = 1e-4
# The trial's scales are powers of two, which round nothing. The smallest make values far larger
# than any pass would, so that they meet any clamp.
_LEAST_POWER, _MOST_POWER = -12, 2


def find_folds(
    runner: GeneralRunner, block: DecoderLayer, original: Weights
) -> dict[str, FoldTarget]:
    """By site, the first of its candidates that leaves the layer's results as they are."""
    expected, folds = runner.run_sample(original), {}
    for site in (step for step in block.steps if isinstance(step, Site)):
        for target in block.candidates[site.name]:
            actual = runner.run_sample(_folded(site, target, original))
            scaled = target.projection.name if isinstance(target, OutputRows) else None
            if _same(actual, expected, scaled):
                folds[site.name] = target
                break
    return folds


def _folded(site: Site, target: FoldTarget, original: Weights) -> Weights:
    weights = Weights(dict(original.tensors), dict(original.linears))
    fold = make_fold(target, weights, torch.float32)
    assert fold
    generator = torch.Generator().manual_seed(0)
    shape = target.shape if isinstance(target, OutputRows) else (1, 1, site.inputs)
    powers = torch.randint(
        _LEAST_POWER, _MOST_POWER + 1, (shape[0], 1, shape[2]), generator=generator
    )
    layers = {p.name: original.linears[p.name] for p in site.projections}
    scales = (2.0**powers).expand(shape).flatten().to(next(iter(layers.values())).dense.device)
    fold.apply(scales)
    weights.linears |= {name: Linear(x.dense * scales, x.bias) for name, x in layers.items()}
    return weights


def _same(
    actual: Mapping[str, list[Tensor]], expected: Mapping[str, list[Tensor]], scaled: str | None
) -> bool:
    """But for the outputs of the layer whose rows were `scaled`."""
    return actual.keys() == expected.keys() and all(
        len(actual[name]) == len(results)
        and all(difference(*pair) < _TOLERANCE for pair in zip(actual[name], results, strict=True))
        for name, results in expected.items()
        if name != scaled
    )

"""How much each layer changes the hidden states, which says how much it would be missed."""

from itertools import pairwise

import torch

from quantkit.calibration.activations import BATCH_TOKENS, batch_rows, spread_rows
from quantkit.calibration.runner import run_unchanged
from quantkit.calibration.sequential import Calibration
from quantkit.models.model import Model

_TOKENS = 4096


@torch.no_grad()
def measure_influence(model: Model, calibration: Calibration) -> list[float]:
    """By layer, the mean over tokens of |what it adds|^2 / |its input|^2.

    Squared, so that the layer which makes the first token an attention sink ranks high, even if
    it does little for the others.
    """
    spec, (rows, workspace, group, progress) = model.spec, calibration
    batches = batch_rows(spread_rows(rows, _TOKENS), BATCH_TOKENS, group.device)
    caches = run_unchanged(model, batches, workspace.folder, group.device)
    layers = [-1, *(sublayer.layer for sublayer in spec.sublayers), spec.depth]
    influence: list[float] = []
    x = None
    for cache, (layer, next_layer) in zip(caches, pairwise(layers), strict=True):
        if layer != next_layer:
            before, x = x, torch.cat(list(cache))
            if before is not None:
                ratios = (x - before).square().sum(1) / before.square().sum(1).clamp(min=1e-20)
                influence.append(ratios.mean().item())
                progress("Ranking layers", len(influence), spec.depth)
        cache.clear()
    return influence

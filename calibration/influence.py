"""How much each layer changes the hidden states, which says how much it would be missed."""

from itertools import pairwise
from pathlib import Path

import torch

from quantkit.calibration.activations import BATCH_TOKENS, Rows, batch_rows, spread_rows
from quantkit.calibration.runner import run_unchanged
from quantkit.models.model import Model
from quantkit.progress import Progress

_TOKENS = 4096


@torch.no_grad()
def measure_influence(
    model: Model, rows: Rows, folder: Path, device: torch.device, progress: Progress
) -> list[float]:
    """By layer, the mean over tokens of |what it adds|^2 / |its input|^2.

    Squared, so that the layer which makes the first token huge, for attention to rest on, ranks
    high even if it does little for the others.
    """
    batches, spec = batch_rows(spread_rows(rows, _TOKENS), BATCH_TOKENS, device), model.spec
    layers = [-1, *(sublayer.layer for sublayer in spec.sublayers), spec.depth]
    influence: list[float] = []
    x = None
    for cache, (done, due) in zip(
        run_unchanged(model, batches, folder, device), pairwise(layers), strict=True
    ):
        if done != due:
            before, x = x, torch.cat(list(cache))
            if before is not None:
                ratios = (x - before).square().sum(1) / before.square().sum(1).clamp(min=1e-20)
                influence.append(ratios.mean().item())
                progress("Ranking layers", len(influence), spec.depth)
        cache.clear()
    return influence

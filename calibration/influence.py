"""How much each layer changes the hidden states, which says how much it would be missed."""

from collections.abc import Sequence

import torch

from quantkit.calibration.walk import SLICE_TOKENS, slice_rows, spread_rows
from quantkit.kernels.reference import ReferenceOps
from quantkit.models import forward
from quantkit.models.model import Model
from quantkit.progress import Progress

_TOKENS = 4096


@torch.no_grad()
def measure_influence(
    model: Model, rows: Sequence[Sequence[int]], device: torch.device, progress: Progress
) -> list[float]:
    """By layer, the mean over tokens of |what it adds|^2 / |its input|^2.

    Squared, so that the layer which makes the first token huge, for attention to rest on, ranks
    high even if it does little for the others.
    """
    spec, batches = model.spec, slice_rows(spread_rows(rows, _TOKENS), SLICE_TOKENS, device)
    ops = ReferenceOps(model.load(spec.embedding, device=device), device=device)
    states = [forward.embed(ops, spec.embedding, batch) for batch in batches]
    layers = list(zip(spec.sublayers[::2], spec.sublayers[1::2], strict=True))
    influence = []
    for done, layer in enumerate(layers, 1):
        ops, shares = ReferenceOps(model.load(*layer, device=device), device=device), []
        for batch, x in zip(batches, states, strict=True):
            after = forward.run_sublayers(ops, layer, x, batch)
            shares.append((after - x).square().sum(1) / x.square().sum(1).clamp(min=1e-20))
            x.copy_(after)
        influence.append(torch.cat(shares).mean().item())
        progress("Ranking layers", done, len(layers))
    return influence

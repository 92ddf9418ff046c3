"""How much each layer changes the hidden states, which says how much it would be missed."""

from itertools import islice, pairwise

import torch

from quantkit.calibration.streaming import (
    SLICE_TOKENS,
    Rows,
    hidden_states,
    slice_rows,
    spread_rows,
)
from quantkit.models.model import Model
from quantkit.progress import Progress

_TOKENS = 4096


@torch.no_grad()
def measure_influence(
    model: Model, rows: Rows, device: torch.device, progress: Progress
) -> list[float]:
    """By layer, the mean over tokens of |what it adds|^2 / |its input|^2.

    Squared, so that the layer which makes the first token huge, for attention to rest on, ranks
    high even if it does little for the others.
    """
    batches = slice_rows(spread_rows(rows, _TOKENS), SLICE_TOKENS, device)
    between_layers = islice(hidden_states(model, batches, device), 0, None, 2)
    influence = []
    for x, after in pairwise(torch.cat(states) for states in between_layers):
        shares = (after - x).square().sum(1) / x.square().sum(1).clamp(min=1e-20)
        influence.append(shares.mean().item())
        progress("Ranking layers", len(influence), len(model.spec.attentions))
    return influence

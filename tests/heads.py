"""Untrained draft heads for any model."""

import torch

from quantkit.models.draft import save_heads
from quantkit.models.draft_spec import HeadShape, head_specs
from quantkit.models.model import Model

SHAPES = {
    "eagle": HeadShape(
        method="eagle", heads=1, inner=64, attention_heads=2, head_dim=32, rotary_dim=16, window=24
    ),
    "medusa": HeadShape(method="medusa", heads=3, inner=64),
}


def save_untrained(folder, model, method, tokens=None):
    """Write random heads for the model in the folder `model`. `tokens` is their vocabulary."""
    target, shape = Model(model), SHAPES[method]
    tokens = torch.tensor(sorted(range(2, 259, 2) if tokens is None else tokens))
    generator, tensors = torch.Generator().manual_seed(0), {}
    for spec in head_specs(target.spec, shape, len(tokens)):
        for name, size in spec.stored_shapes().items():
            noise = torch.randn(size, generator=generator)
            gain = name.endswith("norm.weight")
            tensors[name] = gain + noise * (0.2 if len(size) == 1 else size[1] ** -0.5)
    folder.mkdir(parents=True, exist_ok=True)
    save_heads(folder, target, shape, tokens, tensors)
    return folder

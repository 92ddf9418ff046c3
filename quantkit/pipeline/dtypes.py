"""The dtypes in which a checkpoint holds its float tensors and its scales."""

from collections.abc import Sequence

import torch

from quantkit.formats.tensors import DTYPES
from quantkit.models.layers import Projection
from quantkit.models.model import Model


def stored_dtype(model: Model, name: str) -> torch.dtype:
    """From the files' headers, where they tell. A tensor that they lack has the config's."""
    checkpoint = model.checkpoint
    if checkpoint.shape(name) is None:
        return model.spec.dtype
    if keys := checkpoint.holders(name):
        return DTYPES[checkpoint.files.entries[keys[0]].dtype]
    return checkpoint.tensor(name).dtype


def scale_dtype(model: Model, layers: Sequence[Projection]) -> torch.dtype:
    """Loaders cast scales to the config's dtype, so they must survive that."""
    if model.spec.dtype != torch.float32 or not layers or not model.source.has_weights:
        return model.spec.dtype
    layer = next(each for each in layers if not model.scheme(each))
    return stored_dtype(model, f"{layer.name}.weight")

"""How a checkpoint's routers choose, beside the original's."""

import torch
from torch import Tensor


class Choices:
    """The experts that every router chose for every token. Call it with each batch's routes."""

    def __init__(self) -> None:
        self._batches: list[Tensor] = []

    def __call__(self, routes: Tensor) -> None:
        self._batches.append(routes.chunk(2, -1)[0].to("cpu", torch.int32))

    def changed_from(self, other: "Choices") -> float:
        """The fraction of the choices that went to an expert which the other did not choose."""
        pairs = zip(self._batches, other._batches, strict=True)
        kept = [(ours[..., None] == theirs[:, None]).any(-1).flatten() for ours, theirs in pairs]
        return 1 - torch.cat(kept).double().mean().item()

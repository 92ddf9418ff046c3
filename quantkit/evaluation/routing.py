"""How a checkpoint's routers choose, beside the original's."""

import torch
from torch import Tensor

from quantkit.calibration.activations import Rows
from quantkit.kernels.general.weights import StoredWeights
from quantkit.models.general.experts import FusedExperts
from quantkit.models.general.model import GeneralModel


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


@torch.no_grad()
def general_choices(model: GeneralModel, rows: Rows, device: torch.device, budget: int) -> Choices:
    """Of a model that transformers runs."""
    choices = Choices()

    class Watching(StoredWeights):
        def experts(self, experts: FusedExperts, x: Tensor, routes: Tensor) -> Tensor:
            choices(routes)
            return super().experts(experts, x, routes)

    weights = Watching(model, device, budget)
    for row in rows:
        model.skeleton.run(weights, torch.tensor([row]))
    return choices

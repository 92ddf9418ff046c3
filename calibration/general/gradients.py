"""`calibration.gradients` for the general path, by autograd through transformers' own code."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from quantkit.calibration.activations import Rows
from quantkit.calibration.general.replay import LAYER_BYTES
from quantkit.calibration.general.runner import stack_rows
from quantkit.calibration.gradients import (
    GRADIENT_BATCH_TOKENS,
    GRADIENTS_STAGE,
    Observer,
    drawn_loss,
    tapped,
)
from quantkit.kernels.general.weights import StoredWeights
from quantkit.models.general.model import GeneralModel
from quantkit.models.layers import Projection
from quantkit.progress import Progress


class _Taps(StoredWeights):
    def __init__(
        self, model: GeneralModel, device: torch.device, observers: Sequence[Observer]
    ) -> None:
        super().__init__(model, device, LAYER_BYTES)
        self._observers = observers
        self.first = torch.zeros(0, dtype=torch.bool)  # as `Observer` takes it

    def part(self, name: str, index: Any) -> Tensor:
        rows = super().part(name, index)
        embedded = name == self.model.spec.embedding.tokens.tensor_name
        return rows.requires_grad_().clone() if embedded else rows

    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        rows, read = x.reshape(-1, x.shape[-1]), partial(self.layer_weights, projection)
        y = tapped(rows, projection, read, self._observers, self.first)
        return y.view(*x.shape[:-1], y.shape[1]).clone()  # which the model may change in place

    def layer(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Only one layer's activations are held, if it can be run again: if it fills no cache."""
        if any(
            isinstance(each, dict | list)
            or hasattr(each, "items")
            or hasattr(each, "get_seq_length")
            for each in (*args, *kwargs.values())
        ):
            return forward(*args, **kwargs)
        return checkpoint(
            lambda *given: self.model.skeleton.within(self, forward, *given, **kwargs),
            *args,
            use_reentrant=False,
        )


@torch.inference_mode(False)  # which turns gradients on, whatever the caller has set
def backpropagate_general(
    model: GeneralModel,
    rows: Rows,
    observers: Sequence[Observer],
    seed: int,
    device: torch.device,
    progress: Progress,
) -> None:
    batches, taps = stack_rows(rows, GRADIENT_BATCH_TOKENS), _Taps(model, device, observers)
    generator = torch.Generator().manual_seed(seed % 2**64)
    for done, batch in enumerate(batches):
        progress(GRADIENTS_STAGE, done, len(batches))
        taps.first = torch.arange(batch.numel(), device=device) % batch.shape[1] == 0
        loss = drawn_loss(model.skeleton.run(taps, batch).logits.flatten(0, 1), generator)
        model.skeleton.call(taps, loss.backward)
    progress(GRADIENTS_STAGE, len(batches), len(batches))

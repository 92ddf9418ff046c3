"""One backward pass that shows observers every linear layer's inputs and output gradients.

The loss is that of tokens which are drawn from the model itself. The gradients' second moments are
then the Fisher information, which is the Hessian of the KL divergence from the model. Like the
forward passes, it holds one sublayer at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from quantkit.calibration.activations import ActivationCache, Rows, batch_rows
from quantkit.calibration.carried import per_layer_input
from quantkit.calibration.ops import CalibrationOps
from quantkit.calibration.runner import run_unchanged
from quantkit.errors import QuantkitError
from quantkit.kernels.products import linear, product
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.layers import Projection, Table
from quantkit.models.model import Model
from quantkit.models.ops import Batch
from quantkit.models.spec import Head, Sublayer
from quantkit.models.weights import Linear, Weights
from quantkit.progress import Progress

GRADIENTS_STAGE = "Taking gradients"
GRADIENT_BATCH_TOKENS = 512
_BACKWARD_WORK = 3
ROUND_TOKENS = 4096  # go through the model together, and every sublayer's inputs wait on disk
MOST_LOGITS = 1 << 25  # at a time


class Observer(Protocol):
    def linear(self, layer: Projection, x: Tensor, gradient: Tensor, first: Tensor) -> None:
        """`first` marks the batch's tokens that start a sample. An expert sees fewer tokens."""

    def lookup(self, table: Table, tokens: Tensor, gradient: Tensor, column: int) -> None:
        """The gradient is that of the tokens' rows, from this `column` on."""


class TappedLinear(torch.autograd.Function):
    """A linear layer whose backward pass reads the weight again, so that no copy is held."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, read: Callable[[], Linear], show: Callable[[Tensor, Tensor], None]
    ) -> Tensor:
        context.save_for_backward(x)
        context.read, context.show, layer = read, show, read()
        return linear(x, layer.floats().float(), layer.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        context.show(context.saved_tensors[0].detach(), gradient)
        return product(gradient, context.read().floats().float()), None, None


def tapped(
    x: Tensor,
    layer: Projection,
    read: Callable[[], Linear],
    observers: Sequence[Observer],
    first: Tensor,
) -> Tensor:
    def show(x: Tensor, gradient: Tensor) -> None:
        for observer in observers:
            observer.linear(layer, x, gradient, first)

    y: Tensor = TappedLinear.apply(x, read, show)  # type: ignore[no-untyped-call]
    return y


class _TappedOps(ReferenceOps):
    def __init__(self, weights: Weights, observers: Sequence[Observer], first: Tensor) -> None:
        super().__init__(weights, device=first.device)
        self._observers, self._first = observers, first

    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        read = partial(self.weights.linears.__getitem__, projection.name)
        return tapped(x, projection, read, self._observers, self._first)


def drawn_loss(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Of tokens that are drawn from the logits themselves."""
    totals = logits.detach().softmax(-1).cumsum_(-1)
    if not totals[:, -1].isfinite().all():
        raise QuantkitError(
            "The model predicts NaN or infinity on the calibration data. "
            "Check that it runs before it is quantized."
        )
    points = torch.rand(len(logits), 1, generator=generator).to(logits.device) * totals[:, -1:]
    return functional.cross_entropy(
        logits, torch.searchsorted(totals, points)[:, 0], reduction="sum"
    )


def _head_gradient(ops: ReferenceOps, head: Head, x: Tensor, generator: torch.Generator) -> Tensor:
    loss = drawn_loss(head.forward(ops, x.requires_grad_()), generator)
    return torch.autograd.grad(loss, x)[0]


class _BackwardPass:
    def __init__(
        self, model: Model, batches: list[Batch[Tensor]], observers: Sequence[Observer]
    ) -> None:
        self._model, self._observers, self._batches = model, observers, batches
        self._device = batches[0].tokens.device
        self._gradients: list[Tensor] = []  # of the residual stream, for each batch

    def run(self, folder: Path, generator: torch.Generator) -> Iterator[int]:
        """It yields the work of each step, in forward passes of a sublayer."""
        sublayers, caches = self._model.spec.sublayers, list[ActivationCache]()
        for cache in run_unchanged(self._model, self._batches, folder, self._device):
            yield bool(caches)
            caches.append(cache)
        for sublayer, inputs in zip(sublayers, caches, strict=False):
            if sublayer.block.leaves:
                self._lend(sublayer, inputs)
        self._head(caches[-1], generator)
        caches.pop().clear()
        for sublayer in reversed(sublayers):
            self._sublayer(sublayer, caches[-1])
            caches.pop().clear()
            yield _BACKWARD_WORK
        self._embedding()

    def _lend(self, sublayer: Sublayer, inputs: ActivationCache) -> None:
        """Put what a sublayer leaves for later ones into the batches, ready to take gradients."""
        ops = CalibrationOps(self._model.load(sublayer, device=self._device), device=self._device)
        for batch, x in zip(self._batches, inputs, strict=True):
            sublayer.forward(ops, x, batch)
            for each in sublayer.block.leaves:
                batch.carried[each] = batch.carried[each].detach().requires_grad_()

    def _head(self, inputs: ActivationCache, generator: torch.Generator) -> None:
        head = self._model.spec.head
        weights = self._model.load(head, device=self._device)
        weights.linears = {name: Linear(x.dense, x.bias) for name, x in weights.linears.items()}
        self._gradients, count = list(inputs), max(1, MOST_LOGITS // head.projection.outputs)
        for batch, states in zip(self._batches, self._gradients, strict=True):
            firsts = (batch.positions == 0).split(count)
            for x, first in zip(states.split(count), firsts, strict=True):
                ops = _TappedOps(weights, self._observers, first)
                x.copy_(_head_gradient(ops, head, x.clone(), generator))

    def _sublayer(self, sublayer: Sublayer, inputs: ActivationCache) -> None:
        model, per_layer = self._model, self._model.spec.per_layer
        weights = model.load(sublayer, device=self._device)
        own = [each for each in sublayer.block.reads if per_layer and each in per_layer.inputs]
        for batch, x, gradient in zip(self._batches, inputs, self._gradients, strict=True):
            for each in own:
                batch.carried[each] = per_layer_input(model, each, batch.tokens).requires_grad_()
            # Keys and values that it lent have gathered the gradients of the layers that used them.
            lent = {each: batch.carried[each].grad for each in sublayer.block.leaves}
            ops = _TappedOps(weights, self._observers, batch.positions == 0)
            output = sublayer.forward(ops, x.requires_grad_(), batch)
            results = [output, *(batch.carried.pop(each) for each in lent)]
            torch.autograd.backward(results, [gradient, *lent.values()])
            gradient.copy_(_gradient_of(x))
            for each in own:
                assert per_layer
                of_rows = _gradient_of(batch.carried.pop(each)) * (each.width / 2) ** 0.5
                column = per_layer.inputs.index(each) * each.width
                self._show_lookup(per_layer.table, batch, of_rows, column)

    def _embedding(self) -> None:
        embedding = self._model.spec.embedding
        for batch, gradient in zip(self._batches, self._gradients, strict=True):
            self._show_lookup(embedding.tokens, batch, gradient * embedding.scale, 0)

    def _show_lookup(
        self, table: Table, batch: Batch[Tensor], gradient: Tensor, column: int
    ) -> None:
        for observer in self._observers:
            observer.lookup(table, batch.tokens, gradient, column)


def _gradient_of(leaf: Tensor) -> Tensor:
    assert leaf.grad is not None
    return leaf.grad


@torch.inference_mode(False)  # which turns gradients on, whatever the caller has set
def backpropagate(
    model: Model,
    rows: Rows,
    observers: Sequence[Observer],
    seed: int,
    folder: Path,
    device: torch.device,
    progress: Progress,
) -> None:
    generator = torch.Generator().manual_seed(seed % 2**64)
    count = max(1, ROUND_TOKENS * len(rows) // sum(map(len, rows)))
    rounds = [rows[start : start + count] for start in range(0, len(rows), count)]
    done, total = 0, len(rounds) * len(model.spec.sublayers) * (1 + _BACKWARD_WORK)
    for some in rounds:
        backward = _BackwardPass(model, batch_rows(some, GRADIENT_BATCH_TOKENS, device), observers)
        for work in backward.run(folder, generator):
            progress(GRADIENTS_STAGE, done := done + work, total)

"""How much a change to each site's weights would move the model's predictions.

To second order, the KL divergence is half the mean of (gradient . change in output)^2, with
the gradient of the log-probability of tokens drawn from the model itself, if errors at
different tokens are taken to be independent. One backward pass gives that for every site, and it
too holds one sublayer at a time.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from quantkit.calibration.activations import ActivationCache, Rows, batch_rows, spread_rows
from quantkit.calibration.carried import per_layer_input
from quantkit.calibration.runner import run_unchanged
from quantkit.errors import QuantkitError
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.layers import Projection
from quantkit.models.model import Model
from quantkit.models.ops import Batch
from quantkit.models.spec import Head, Sublayer
from quantkit.models.weights import Linear, Weights
from quantkit.progress import Progress

SENSITIVITY_TOKENS = 4096
_BATCH_TOKENS = 512
_LOGIT_ROWS = 128
RANKING_STAGE = "Ranking sites"


def _linear(x: Tensor, layer: Linear) -> Tensor:
    return functional.linear(x, layer.floats().float(), layer.bias)


class _Taps(ReferenceOps):
    """Adds each change in output times a zero, whose gradient is the product that we want."""

    def __init__(self, weights: Weights, changes: dict[str, Tensor], device: torch.device) -> None:
        super().__init__(weights, device=device)
        self.changes = changes
        self.taps: dict[str, Tensor] = {}

    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        if projection.name not in self.changes:  # a router
            return super().linear(x, projection)
        tap = self.taps[projection.name] = x.new_zeros(len(x), 1, requires_grad=True)
        # The backward pass widens the weight again, or it would hold every expert's in float32.
        y: Tensor = checkpoint(
            _linear, x, self.weights.linears[projection.name], use_reentrant=False
        )
        return y + tap * (x.detach() @ self.changes[projection.name].float().T)


def drawn_loss(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Of tokens that are drawn from the logits themselves."""
    if not logits.detach().sum().isfinite():
        raise QuantkitError(
            "The model predicts NaN or infinity on the calibration data. "
            "Check that it runs before it is quantized."
        )
    drawn = torch.multinomial(logits.detach().softmax(-1).cpu(), 1, generator=generator)
    return functional.cross_entropy(logits, drawn[:, 0].to(logits.device), reduction="sum")


def _head_gradient(ops: ReferenceOps, head: Head, x: Tensor, generator: torch.Generator) -> Tensor:
    loss = drawn_loss(head.forward(ops, x.requires_grad_()), generator)
    return torch.autograd.grad(loss, x)[0]


def _lend(
    ops: ReferenceOps, sublayer: Sublayer, inputs: ActivationCache, batches: list[Batch[Tensor]]
) -> None:
    """Put what a sublayer leaves for later ones into the batches, ready to take gradients."""
    for batch, x in zip(batches, inputs, strict=True):
        sublayer.forward(ops, x, batch)
        for each in sublayer.block.leaves:
            batch.carried[each] = batch.carried[each].detach().requires_grad_()


@torch.inference_mode(False)  # which turns gradients on, whatever the caller has set
def measure_sensitivity(
    model: Model,
    rows: Rows,
    change: Callable[[Projection, Tensor], Tensor],
    seed: int,
    folder: Path,
    device: torch.device,
    progress: Progress,
) -> dict[str, float]:
    """By `Site.unit`, the KL divergence from adding `change(projection, weight)` to the weights."""
    spec, depth = model.spec, len(model.spec.sublayers)
    batches = batch_rows(spread_rows(rows, SENSITIVITY_TOKENS), _BATCH_TOKENS, device)
    tokens = sum(len(batch.tokens) for batch in batches)
    divergence = dict.fromkeys((site.unit for site in spec.sites), 0.0)

    per_layer = set(spec.per_layer.inputs if spec.per_layer else ())

    def backward(sublayer: Sublayer, inputs: ActivationCache, gradients: list[Tensor]) -> None:
        sites, weights = sublayer.sites, model.load(sublayer, device=device)
        changes = {
            p.name: change(p, weights.linears[p.name].floats().float()).to(
                torch.bfloat16 if site.experts else torch.float32  # all of a layer's are held
            )
            for site in sites
            for p in site.projections
        }
        ops = _Taps(weights, changes, device)
        for batch, x, gradient in zip(batches, inputs, gradients, strict=True):
            for each in per_layer.intersection(sublayer.block.reads):
                batch.carried[each] = per_layer_input(model, each, batch.tokens)
            # Keys and values that it lent have gathered the gradients of the layers that used them.
            lent = {each: batch.carried[each].grad for each in sublayer.block.leaves}
            output = sublayer.forward(ops, x.requires_grad_(), batch)
            results = [output, *(batch.carried.pop(each) for each in lent)]
            torch.autograd.backward(results, [gradient, *lent.values()])
            for each in per_layer.intersection(sublayer.block.reads):
                del batch.carried[each]
            for site in (site for site in sites if site.projections[0].name in ops.taps):
                taps = [ops.taps.pop(part.name).grad for part in site.projections]
                products = torch.stack([tap for tap in taps if tap is not None]).sum(0)
                divergence[site.unit] += products.square().sum().item() / (2 * tokens)
            assert x.grad is not None
            gradient.copy_(x.grad)

    caches: list[ActivationCache] = []
    for cache in run_unchanged(model, batches, folder, device):
        progress(RANKING_STAGE, len(caches), 4 * depth)  # going back costs three times as much
        caches.append(cache)
    for sublayer, inputs in zip(spec.sublayers, caches, strict=False):
        if sublayer.block.leaves:
            _lend(
                ReferenceOps(model.load(sublayer, device=device), device=device),
                sublayer,
                inputs,
                batches,
            )
    states = list(caches[-1])  # what the head reads. From here on they hold gradients
    caches.pop().clear()
    ops = ReferenceOps(model.load(spec.head, device=device), device=device)
    generator = torch.Generator().manual_seed(seed % 2**64)
    for x in (part for state in states for part in state.split(_LOGIT_ROWS)):
        x.copy_(_head_gradient(ops, spec.head, x.clone(), generator))
    del ops
    for done, sublayer in enumerate(reversed(spec.sublayers)):
        backward(sublayer, caches[-1], states)
        caches.pop().clear()
        progress(RANKING_STAGE, depth + 3 * (done + 1), 4 * depth)
    return divergence

"""`calibration.sensitivity` for the general path, by autograd through transformers' own code."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from quantkit.calibration.activations import Rows, spread_rows
from quantkit.calibration.general.replay import LAYER_BYTES
from quantkit.calibration.general.runner import stack_rows
from quantkit.calibration.sensitivity import RANKING_STAGE, SENSITIVITY_TOKENS, drawn_loss
from quantkit.kernels.general.weights import StoredWeights
from quantkit.models.general.model import GeneralModel
from quantkit.models.layers import Projection
from quantkit.progress import Progress

_BATCH_TOKENS = 512
Change = Callable[[Projection, Tensor], Tensor]


class _Product(torch.autograd.Function):
    """A linear layer whose backward pass reads the weight again, so that none is held."""

    @staticmethod
    def forward(context: Any, x: Tensor, taps: "_Taps", projection: Projection) -> Tensor:
        context.save_for_backward(x)
        context.taps, context.projection = taps, projection
        return StoredWeights.linear(taps, x, projection)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        [x], taps, projection = context.saved_tensors, context.taps, context.projection
        weight = taps.layer_weights(projection).dense
        if projection.name in taps.sites:
            moved = functional.linear(x, taps.change(projection, weight))
            products = (gradient * moved).sum(-1).flatten()
            taps.products[taps.sites[projection.name], len(products)] += products
        return gradient @ weight, None, None


class _Taps(StoredWeights):
    def __init__(self, model: GeneralModel, device: torch.device, change: Change) -> None:
        super().__init__(model, device, LAYER_BYTES)
        self.change = change
        self.sites = {
            layer.name: site.name for site in model.spec.sites for layer in site.projections
        }
        # By site and count of rows: each row's gradient times the change in its output.
        self.products: dict[tuple[str, int], Any] = defaultdict(float)

    def part(self, name: str, index: Any) -> Tensor:
        rows = super().part(name, index)
        embedded = name == self.model.spec.embedding.tokens.tensor_name
        return rows.requires_grad_().clone() if embedded else rows

    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        y: Tensor = _Product.apply(x, self, projection)  # type: ignore[no-untyped-call]
        return y.clone()  # which the model may change in place

    def layer(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Only one layer's activations are held, if it can be run again."""
        if any(
            isinstance(each, dict | list) or hasattr(each, "items")
            for each in (*args, *kwargs.values())
        ):
            return forward(*args, **kwargs)
        return checkpoint(
            lambda *given: self.model.skeleton.within(self, forward, *given, **kwargs),
            *args,
            use_reentrant=False,
        )


@torch.inference_mode(False)  # which turns gradients on, whatever the caller has set
def measure_general_sensitivity(
    model: GeneralModel,
    rows: Rows,
    change: Change,
    seed: int,
    device: torch.device,
    progress: Progress,
) -> dict[str, float]:
    """By `Site.unit`, the KL divergence from adding `change(projection, weight)` to the weights."""
    batches = stack_rows(spread_rows(rows, SENSITIVITY_TOKENS), _BATCH_TOKENS)
    tokens, units = sum(x.numel() for x in batches), {x.name: x.unit for x in model.spec.sites}
    divergence, taps = dict.fromkeys(units.values(), 0.0), _Taps(model, device, change)
    generator = torch.Generator().manual_seed(seed % 2**64)
    for done, batch in enumerate(batches):
        progress(RANKING_STAGE, done, len(batches))
        loss = drawn_loss(model.skeleton.run(taps, batch).logits.flatten(0, 1), generator)
        model.skeleton.call(taps, loss.backward)
        while taps.products:
            (site, _), products = taps.products.popitem()
            divergence[units[site]] += products.square().sum().item() / (2 * tokens)
    progress(RANKING_STAGE, len(batches), len(batches))
    return divergence

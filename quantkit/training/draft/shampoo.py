"""An optimiser for matrices, which needs a fraction of Adam's steps."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

_MOMENTUM = 0.9
_MEMORY = 0.9  # of the covariance, from one sample of it to the next
_SAMPLE_EVERY, _INVERT_EVERY = 4, 16
_DAMPING = 1e-2  # of the mean eigenvalue


class Shampoo(Optimizer):
    """One-sided Shampoo: momentum, whitened on the side of the inputs, at a fixed size.

    Its steps are like Muon's, whose singular values are all the learning rate. torch's Muon takes
    fifteen products in bf16 for each, which on a CPU cost more than the gradient. This takes one.
    """

    def __init__(self, matrices: ParamsT, lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                direction = _direction(weight.grad, self.state[weight])
                size = len(weight) ** 0.5 / direction.norm().clamp(min=1e-30)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.addcmul_(direction, size, value=-group["lr"])


def _direction(gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
    if not state:
        inputs = gradient.shape[1]
        state["step"], state["momentum"] = torch.zeros(()), torch.zeros_like(gradient)
        state["covariance"] = gradient.new_zeros(inputs, inputs)
    step = int(state["step"].add_(1))
    early = step < _INVERT_EVERY and step.bit_count() == 1  # the gradient changes fast at first
    if early or step % _SAMPLE_EVERY == 0:
        state["covariance"].addmm_(gradient.T, gradient, beta=_MEMORY)
    if early or step % _INVERT_EVERY == 0:
        covariance = state["covariance"]
        values, vectors = torch.linalg.eigh(covariance / covariance.diag().mean().clamp(min=1e-30))
        state["whitener"] = vectors * (values.clamp(min=0) + _DAMPING).rsqrt() @ vectors.T
    momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
    return gradient.lerp(momentum, _MOMENTUM) @ state["whitener"]

"""Learning one layer's codes and scales by straight-through gradients of its output's error."""

from dataclasses import replace

import torch
from torch import Tensor

from quantkit.formats.weight import QuantizedWeight

_STEPS = 30
_CODE_RATE = 0.04  # in steps of the grid
_SCALE_RATE = 0.005  # relative
# A latent weight on a boundary would flip for ever, so it is pulled towards its code. At a pull of
# 1 a code changes only if that change alone would lower the loss.
_FIRST_PULL, _LAST_PULL = 0.3, 0.85


def scaled(scales: Tensor, log_gain: Tensor) -> Tensor:
    """Learnt scales, rounded as they will be stored. They keep their signs."""
    limit = torch.finfo(scales.dtype).max
    return (scales.float() * log_gain.detach().exp()).clamp(-limit, limit).to(scales.dtype)


@torch.no_grad()
def learn_rounding(
    given: QuantizedWeight, exact: Tensor, hessian: Tensor, miss: Tensor
) -> QuantizedWeight:
    """Lower the sum over rows of E H E' / 2 - E miss', where E is the weight less `exact`.

    That is the squared error on every calibration token at once, so the gradient has no noise.
    Rows do not affect each other, and each keeps the best state that it has been in.
    """
    (low, high), groups = given.scheme.code_range, (*given.scales.shape, -1)
    zeros, start = given.zeros.float()[..., None], given.codes.float().view(groups)
    # Starting from the float weight, the codes that are cheapest to change are the first to.
    offsets = (exact.view(groups) / given.scales.float()[..., None] + zeros - start).nan_to_num_()
    latent, log_gain = start + offsets.clamp_(-0.49, 0.49), torch.zeros_like(zeros[..., 0])
    optimizer = torch.optim.Adam([log_gain], betas=(0.0, 0.99), eps=1e-20)  # momentum overshoots
    curvature = hessian.diagonal().view(groups[1:])
    best = replace(given, codes=given.codes.clone(), scales=given.scales.clone())
    least = torch.full_like(exact[:, 0], torch.inf)
    for done in torch.linspace(0, 1, _STEPS).tolist():
        codes = latent.clamp_(low - 0.49, high + 0.49).round()
        scales = scaled(given.scales, log_gain)
        weight = (codes - zeros).mul_(scales.float()[..., None]).flatten(1)
        error = weight - exact
        gradient = torch.addmm(miss, error, hessian, beta=-1)
        losses = error.mul_(gradient - miss).sum(1)
        rows = (losses < least).nonzero()[:, 0]
        least[rows], best.scales[rows] = losses[rows], scales[rows]
        best.codes[rows] = codes[rows].flatten(1).to(torch.int8)

        log_gain.grad = weight.mul_(gradient).view(groups).sum(-1)
        optimizer.param_groups[0]["lr"] = _SCALE_RATE * (1 - done)
        optimizer.step()
        # In steps of the grid. A group of zeros has a tiny scale, and must not own its row's step.
        step = gradient.view(groups).div_(scales.float()[..., None]).div_(curvature)
        step.nan_to_num_().clamp_(low - high, high - low)
        step.sub_(codes.sub_(latent), alpha=_FIRST_PULL + (_LAST_PULL - _FIRST_PULL) * done)
        size = step.flatten(1).norm(dim=1).clamp(min=1e-20) / exact.shape[1] ** 0.5
        latent.addcdiv_(step, size[:, None, None], value=-_CODE_RATE * (1 - done))
    return best

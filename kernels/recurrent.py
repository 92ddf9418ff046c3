"""The reference's convolution and linear recurrence, in differentiable torch.

Each takes a layer, its vectors, sequences of one length as [sequences, tokens, channels], and the
states that they start from. It also gives the states that they end in.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from quantkit.models.layers import Convolution, Recurrence

_SPAN = 64  # tokens that are solved together


def convolve(
    convolution: Convolution, vectors: Sequence[Tensor], x: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, seen = x.shape[1], torch.cat([state[:, 0], x], 1)
    y = vectors[1] if convolution.bias else x.new_zeros(())
    for tap, column in enumerate(vectors[0].flatten(1).T):
        y = torch.addcmul(y, seen[:, tap : tap + tokens], column)
    return functional.silu(y) if convolution.silu else y, seen[:, None, tokens:]


def recur(
    recurrence: Recurrence, vectors: Sequence[Tensor], x: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """`x` is q, k, v and the gates side by side."""
    heads, (log_rate, step_bias, *skip) = recurrence.heads, vectors
    q, k, v, gates = x.split(list(recurrence.widths), -1)
    q, k = (each.unflatten(-1, (recurrence.key_heads, -1)) for each in (q, k))
    q, k = (each.repeat_interleave(heads // recurrence.key_heads, 2) for each in (q, k))
    v = v.unflatten(-1, (heads, -1))
    step = functional.softplus(gates[..., :heads] + step_bias).clamp(*recurrence.step_limits)
    strength = gates[..., heads:].sigmoid() if recurrence.delta else step
    inputs = q, k, v, (-log_rate.exp() * step)[..., None], strength[..., None]
    parts = []
    with torch.autocast(x.device.type, enabled=False):  # the state's errors add up over tokens
        for span in zip(*(each.transpose(1, 2).split(_SPAN, 2) for each in inputs), strict=True):
            y, state = _recur_span(recurrence.delta, state, *span)
            parts.append(y)
    y = torch.cat(parts, 2).transpose(1, 2)
    return (y + skip[0][:, None] * v if skip else y).flatten(2), state


def _recur_span(
    delta: bool, state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """The chunkwise form of linear attention, on [sequences, heads, tokens, channels]."""
    tokens = q.shape[2]
    # Summed from each token on, since a difference of two running sums would lose small decays.
    between = log_decay.expand(-1, -1, -1, tokens).tril(-1).cumsum(2).exp().tril()
    since_start = log_decay.cumsum(2).exp()
    updates = strength * (v - since_start * (k @ state) if delta else v)
    if delta:  # each token also takes off what the earlier ones of the span have written
        overlaps = strength * between * (k @ k.mT)
        updates = torch.linalg.solve_triangular(overlaps, updates, upper=False, unitriangular=True)
    y = since_start * (q @ state) + (between * (q @ k.mT)) @ updates
    return y, since_start[:, :, -1:] * state + (k.mT * between[:, :, -1:]) @ updates

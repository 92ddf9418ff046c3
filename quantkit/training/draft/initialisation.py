"""Closed-form starting weights for a draft head: ridge regression, and an induction head."""

from collections.abc import Iterable

import torch
from torch import Tensor

from quantkit.models.layers import Attention

_RIDGE = 1500  # the penalty, in tokens' worth of variance
_DAMPING = 0.1  # added to unit variances before whitening


def ridge(covariance: Tensor, cross: Tensor, tokens: int) -> Tensor:
    """The [outputs, inputs] weights of least squares, for inputs of about unit variance."""
    penalty = torch.eye(len(covariance), device=cross.device) * _RIDGE / tokens
    weights: Tensor = torch.linalg.solve(covariance + penalty, cross)
    return weights.T


def _whitener(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance)
    whitener: Tensor = vectors * (values + _DAMPING).rsqrt() @ vectors.T
    return whitener


class Moments:
    """Means and correlations of rows of [embedding | hidden state | later state to predict].

    Matrices made here act on standardised channels: (x - mean) / spread.
    """

    def __init__(self, batches: Iterable[Tensor], width: int, device: torch.device) -> None:
        products = torch.zeros(3 * width, 3 * width, device=device)
        sums, self._tokens = torch.zeros(3 * width, device=device), 0
        for rows in batches:
            products.addmm_(rows.T, rows)
            sums += rows.sum(0)
            self._tokens += len(rows)
        self.mean = sums / self._tokens
        covariance = products / self._tokens - self.mean.outer(self.mean)
        variance = covariance.diag()
        self.spread = variance.clamp(min=0.01 * variance.median().item() + 1e-6).sqrt()
        self._correlation = covariance / self.spread.outer(self.spread)
        self._width = width
        self._token, self._hidden, self._later = (
            slice(i * width, (i + 1) * width) for i in range(3)
        )

    def least_squares(self) -> Tensor:
        """The weights that best predict the later state from [embedding | hidden state]."""
        inputs = self._correlation[: 2 * self._width]
        return ridge(inputs[:, : 2 * self._width], inputs[:, self._later], self._tokens)

    def lookup(self, attention: Attention) -> Tensor:
        """Weights for [q | k | v] that find a token's earlier uses, and fetch what followed.

        Replies repeat their prompt and themselves, and gradients take far more text than we have
        to discover that. A token and the state that it leads to are correlated, and that state
        is the next row's input. So the canonical directions of the two make queries and keys.
        """
        of, dims = self._correlation, attention.head_dim
        left, right = (_whitener(of[part, part]) for part in (self._token, self._later))
        u, _, v = torch.linalg.svd(left @ of[self._token, self._later] @ right)
        q, k, values = weights = of.new_zeros(3, attention.heads, dims, 2 * self._width)
        # RoPE turns the first channels, so those get the weakest pairs.
        order = torch.arange(dims).flip(0) % self._width
        q[..., self._token], k[..., self._hidden] = (left @ u).T[order], (v @ right)[order]
        # Two heads in three fetch the token, and the third the state, by principal components.
        for part, wanted in ((self._token, True), (self._hidden, False)):
            sizes, axes = torch.linalg.eigh(of[part, part])
            components = (axes * (sizes + _DAMPING).rsqrt()).T.flip(0)
            heads = [head for head in range(attention.heads) if (head % 3 < 2) == wanted]
            for i, head in enumerate(heads):
                values[head, :, part] = components[(i * dims + torch.arange(dims)) % self._width]
        return weights.flatten(0, 2)
